"""Reinforcement learning as a training method: the rollout buffer is its source, and a policy gradient its loss."""

from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from rlcore.algorithms.selection import RewardShaping
from rlcore.checkpoint import Progress
from rlcore.settings.names import GROUP_ESTIMATORS
from rlcore.settings.schema import Settings
from trainer.evaluation.validator import Validator
from trainer.health.monitor import Monitor
from trainer.inference import Inference
from trainer.methods.interface import StepParts
from trainer.observability.episode_observer import EpisodeObserver
from trainer.observability.recorder import Recorder
from trainer.observability.speed import Speedometer
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.buffer import BufferSettings, RolloutBuffer
from trainer.rollout.group_filter import GroupFilter
from trainer.rollout.spec import training_spec, validation_spec
from trainer.rollout.step_episodes import StepEpisodes
from trainer.rollout.task_source import TaskSource
from trainer.setup.preflight import Inputs
from trainer.setup.worker_groups import WorkerGroups, WorkerGroupStarter
from trainer.update.learner import LearnerSettings, PolicyGradientLearner
from workers.roles.trainer import Trainer


@dataclass(frozen=True)
class ReinforcementLearning:
    """The `TrainingMethod` of `trainer.main`. It gives each part the settings that the part needs."""

    settings: Settings
    inputs: Inputs
    total_steps: int
    starter: WorkerGroupStarter
    inference: Inference
    recorder: Recorder
    monitor: Monitor

    def start_workers(self, validation_steps: Container[int]) -> AbstractContextManager[WorkerGroups]:
        if self.settings.pipelined:
            return self.starter.pipelined(self.settings, validation_steps)
        return self.starter.shared()

    @contextmanager
    def open_parts(self, groups: WorkerGroups, start: Progress, timed: Stopwatch) -> Iterator[StepParts[StepEpisodes]]:
        settings = self.settings
        inputs = self.inputs
        with self.inference.on_engines(groups.engines, timed) as collector:
            buffer = RolloutBuffer(
                engines=groups.engines,
                collector=collector,
                tasks=TaskSource(inputs.training, settings.data.train_batch_size, settings.data_seed, start),
                spec=training_spec(settings, inputs.stop_ids, inputs.agents.roll_out),
                group_filter=GroupFilter.of(settings),
                shaping=RewardShaping.of(settings),
                settings=BufferSettings.of(settings),
                steps_done=start.step,
                total_steps=self.total_steps,
                balance=groups.balance,
            )
            learner = PolicyGradientLearner(
                workers=groups.workers,
                settings=LearnerSettings.of(settings),
                total_steps=self.total_steps,
                timed=timed,
                kl_coefficient=start.kl_coefficient,
                lr_scale=self.monitor.lr_scale,
            )
            validator = Validator(
                collector=collector,
                prompts=inputs.validation,
                spec=validation_spec(settings, inputs.stop_ids, inputs.agents.roll_out),
                record=self.recorder.record_validation,
                timed=timed,
            )
            yield StepParts(buffer, learner, self._observer(groups, timed), validator.validate)

    def _observer(self, groups: WorkerGroups, timed: Stopwatch) -> EpisodeObserver:
        settings = self.settings
        rollout = settings.actor_rollout_ref.rollout
        devices = groups.workers.devices
        rates, costs = groups.workers.call(Trainer.costs)
        speedometer = Speedometer(
            rates=rates,
            models=costs,
            updates={"actor": settings.actor_rollout_ref.actor, "critic": settings.critic_like_actor},
            training_workers=devices.workers,
            workers=self.starter.devices.workers,
            engine_devices=None if settings.streams else rollout.engine_devices(devices.per_node),
        )
        return EpisodeObserver(
            recorder=self.recorder,
            monitor=self.monitor,
            speedometer=speedometer,
            timed=timed,
            compares_within_groups=settings.algorithm.adv_estimator in GROUP_ESTIMATORS and rollout.n > 1,
        )
