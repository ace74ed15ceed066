"""Reinforcement learning as a training method: the rollout buffer is its source, and a policy gradient its loss."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from rlcore.algorithms.selection import RewardShaping
from rlcore.checkpoint import Checkpoint, Progress
from rlcore.data.pass_rates import PassRates
from rlcore.pipeline.length_history import LengthHistory
from rlcore.settings.names import GROUP_ESTIMATORS
from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from rlcore.tools.runner import UserCodeRunner
from rlcore.types import Episode, Metrics
from trainer.checkpoints.input_digests import identify_inputs
from trainer.checkpoints.trained_weights import weights_to_validate
from trainer.evaluation.validator import Validator
from trainer.health.curves import HELD_OUT_KL
from trainer.inference import Inference, open_rewards
from trainer.methods.interface import RunServices, StepParts
from trainer.observability.episode_observer import EpisodeObserver
from trainer.observability.pass_rate_files import write_pass_rates
from trainer.observability.recorder import Recorder
from trainer.observability.speed import Speedometer
from trainer.observability.stopwatch import Stopwatch
from trainer.plan.describe import describe_plan, total_steps
from trainer.plan.engine import check_heads
from trainer.plan.facts import gather_facts
from trainer.plan.pipeline import engine_workers
from trainer.rollout.buffer import BufferSettings, RolloutBuffer
from trainer.rollout.collector import Collector
from trainer.rollout.group_filter import GroupFilter
from trainer.rollout.spec import training_spec, validation_spec
from trainer.rollout.step_episodes import StepEpisodes
from trainer.rollout.task_source import TaskSource
from trainer.setup.plugins import open_plugins
from trainer.setup.preflight import open_inputs
from trainer.setup.worker_groups import WorkerGroups, WorkerGroupStarter
from trainer.update.learner import LearnerSettings, PolicyGradientLearner
from trainer.update.teachers import Teachers
from workers.cluster.devices import Devices
from workers.roles.trainer import Trainer


class ReinforcementLearning:
    """The `TrainingMethod` of `trainer.main`, with or without a teacher. It gives each part the settings it needs."""

    def __init__(self, settings: Settings, log: Callable[[str], object], stack: ExitStack) -> None:
        """Opens the data, the tools and the rewards, which stay open as long as `stack`."""
        open_plugins(settings)
        inputs = open_inputs(settings, stack.enter_context(UserCodeRunner()))
        self.settings = settings
        self.roles = inputs.roles
        self.chat_tokenizer = inputs.chat_tokenizer
        self.total_steps = total_steps(settings, len(inputs.training))
        columns = inputs.training.column_names | inputs.validation.column_names
        rewards = stack.enter_context(open_rewards(settings, inputs.graders.values(), columns, log))
        self.identity = identify_inputs(settings, inputs, rewards.needs.columns)
        self._inputs = inputs
        self._reads_ground_truth = rewards.needs.ground_truth
        self._inference = Inference.of(settings, inputs, rewards, self.total_steps)

    def plan(self, launch: Launch, devices: Devices) -> str:
        settings = self.settings
        rollout = settings.actor_rollout_ref.rollout
        check_heads(rollout, engine_workers(settings, devices.per_node) or 1, self._inputs.config)
        return describe_plan(launch, gather_facts(settings, self._inputs, devices, self._reads_ground_truth))

    def start_workers(
        self, starter: WorkerGroupStarter, validation_steps: Container[int]
    ) -> AbstractContextManager[WorkerGroups]:
        if self.settings.pipelined:
            return starter.pipelined(self.settings, validation_steps)
        return starter.shared()

    @contextmanager
    def open_parts(
        self, services: RunServices, groups: WorkerGroups, start: Progress, timed: Stopwatch
    ) -> Iterator[StepParts[StepEpisodes]]:
        settings = self.settings
        inputs = self._inputs
        engines = groups.engines
        assert engines
        teachers = None
        if self.roles.teachers:
            teachers = Teachers.of(groups.workers, self.roles.teachers, settings.distillation, timed)

        def measure(episodes: Iterable[Episode]) -> Metrics:
            if teachers is None:
                return {}
            engines.sleep()
            return {HELD_OUT_KL: teachers.held_out_kl(episodes)}

        with self._inference.on_engines(engines, timed) as collector:
            buffer = RolloutBuffer(
                engines=engines,
                collector=collector,
                tasks=TaskSource(inputs.training, settings.data.train_batch_size, settings.data_seed, start),
                pass_rates=PassRates(len(inputs.training), start.pass_rates),
                spec=training_spec(settings, inputs.stop_ids, inputs.agents.roll_out, LengthHistory(start)),
                group_filter=GroupFilter.of(settings),
                shaping=RewardShaping.of(settings),
                settings=BufferSettings.of(settings),
                steps_done=start.step,
                total_steps=self.total_steps,
                balance=groups.balance,
            )
            if not settings.reward.is_from_model_alone:  # its score does not say whether a row is solved
                services.recorder.write_pass_rates = lambda folder: write_pass_rates(
                    folder, buffer.pass_rates, inputs.training
                )
            learner = PolicyGradientLearner(
                workers=groups.workers,
                settings=LearnerSettings.of(settings),
                total_steps=self.total_steps,
                timed=timed,
                kl_coefficient=start.kl_coefficient,
                lr_scale=services.monitor.lr_scale,
                teachers=teachers,
            )
            validator = self._validator(collector, services.recorder, timed, measure)
            yield StepParts(buffer, learner, self._observer(services, groups, timed), validator.validate)

    def validate_alone(self, services: RunServices, checkpoint: Checkpoint | None) -> tuple[int, Metrics]:
        """Validates the run's newest weights with no trainer. Returns their step and the metrics."""
        timed = Stopwatch()
        weights = weights_to_validate(self.settings, checkpoint)
        with self._inference.alone(services.starter, weights, timed) as (collector, step):
            validator = self._validator(collector, services.recorder, timed, measure=lambda _: {})
            return step, validator.validate(step, required=True).metrics | timed.take()

    def _validator(
        self,
        collector: Collector,
        recorder: Recorder,
        timed: Stopwatch,
        measure: Callable[[Iterable[Episode]], Metrics],
    ) -> Validator:
        inputs = self._inputs
        spec = validation_spec(self.settings, inputs.stop_ids, inputs.agents.roll_out)
        return Validator(collector, inputs.validation, spec, recorder.record_validation, timed, measure)

    def _observer(self, services: RunServices, groups: WorkerGroups, timed: Stopwatch) -> EpisodeObserver:
        settings = self.settings
        rollout = settings.actor_rollout_ref.rollout
        devices = groups.workers.devices
        rates, costs = groups.workers.call(Trainer.costs)
        speedometer = Speedometer(
            rates=rates,
            models=costs,
            updates={"actor": settings.actor_rollout_ref.actor, "critic": settings.critic_like_actor},
            training_workers=devices.workers,
            workers=services.starter.devices.workers,
            engine_devices=None if settings.streams else rollout.engine_devices(devices.per_node),
        )
        has_groups = settings.algorithm.adv_estimator in GROUP_ESTIMATORS and rollout.n > 1
        return EpisodeObserver(
            recorder=services.recorder,
            monitor=services.monitor,
            speedometer=speedometer,
            timed=timed,
            compares_within_groups=settings.uses_advantages and has_groups,
        )
