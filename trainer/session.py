"""Starts a set of workers and builds the training loop or the validator around them."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path

from rlcore.checkpoint import Checkpoint, Identity, Manifest, Progress
from rlcore.data.responses import ResponseReader
from rlcore.errors import WorkersLost, writing_files
from rlcore.origin import Origin
from rlcore.settings.schema import Settings
from rlcore.settings.secrets import redacted_settings
from trainer.background import background_loop
from trainer.checkpoints.disk_budget import DiskBudget
from trainer.checkpoints.resume import changes_reward_meaning, check_models, describe_resume, progress_of
from trainer.checkpoints.run_folder import RunFolder
from trainer.checkpoints.saver import Saver
from trainer.checkpoints.schedule import SaveSchedule
from trainer.checkpoints.trained_weights import weights_to_validate
from trainer.evaluation.validation import BestModel, Validator, validation_steps
from trainer.health.monitor import Monitor
from trainer.loop import Loop
from trainer.observability.profiler import Profiler
from trainer.observability.recorder import Recorder
from trainer.observability.speed import Speedometer
from trainer.observability.stopwatch import Stopwatch
from trainer.observability.tracking import Tracking
from trainer.rollout.buffer import RolloutBuffer
from trainer.rollout.collector import Collector, Grading
from trainer.rollout.engines import Engines
from trainer.rollout.reward_model import RewardModel
from trainer.rollout.spec import training_spec, validation_spec
from trainer.rollout.task_source import TaskSource
from trainer.setup.preflight import Inputs
from trainer.setup.worker_groups import WorkerGroups, WorkerGroupStarter
from trainer.signals import Signals
from trainer.update.learner import Learner
from workers.cluster.group import WorkerGroup
from workers.reward.pool import RewardPool
from workers.roles.trainer import Trainer
from workers.roles.weight_sources import StoredWeights
from workers.roles.worker import inference_worker

logger = logging.getLogger(__name__)


@dataclass
class Session:
    """The parts of a run that survive a restart. Each call of `train` or `validate_alone` starts new workers."""

    settings: Settings
    inputs: Inputs
    identity: Identity  # without the models' fingerprints
    starter: WorkerGroupStarter
    total_steps: int
    rewards: RewardPool
    folder: RunFolder
    tracking: Tracking
    recorder: Recorder
    monitor: Monitor
    signals: Signals

    def validate_alone(self, checkpoint: Checkpoint | None) -> None:
        """Runs one validation and no training, for `trainer.val_only`."""
        timed = Stopwatch()
        trained = weights_to_validate(self.settings, checkpoint)
        with self.starter.shared(inference_worker, trained) as groups, background_loop() as events:
            step = groups.workers.call(StoredWeights.step_of_weights)
            groups.engines.publish_weights(step)
            self.tracking.start(step, [])
            validator = self._validator(self._collector(groups.engines, events, timed), timed)
            metrics = validator.validate(step, required=True) | timed.take()
            self.recorder.record_metrics(step, metrics)
            self.monitor.watch(step, metrics)

    def train(self, checkpoint: Checkpoint | None) -> BestModel:
        """Trains from `checkpoint`, or from the start. The run folder is unchanged until the checkpoint has loaded."""
        settings = self.settings
        inputs = self.inputs
        timed = Stopwatch()
        steps = self.total_steps
        steps_to_validate = validation_steps(settings, steps)
        starting = self.starter.pipelined(steps_to_validate) if settings.pipelined else self.starter.shared()
        with starting as groups, background_loop() as events:
            group = groups.workers
            identity = self.identity.model_copy(update={"models": group.call(Trainer.fingerprints)})
            manifest = Manifest(
                run_id=self.folder.run_id,
                progress=self._restore(group, checkpoint, identity),
                identity=identity,
                settings=redacted_settings(settings),
            )
            start = manifest.progress
            tokenizer = inputs.chat_tokenizer.tokenizer
            disk = DiskBudget(self.folder.checkpoints, settings, *group.call(Trainer.bytes_on_disk))
            disk.check(start.step, steps)
            self.folder.spare_bytes = disk.spare_bytes
            rewards_changed = bool(checkpoint and changes_reward_meaning(checkpoint, settings, identity))
            history = self.folder.rewind(start, keep_best=not rewards_changed)
            self.tracking.start(start.step + (start.unvalidated is None), history)
            self.monitor.start(start, history, rewards_changed)
            saver = Saver(
                workers=group,
                folder=self.folder,
                manifest=manifest,
                tokenizer=tokenizer,
                settings=settings,
                schedule=SaveSchedule(settings.trainer, steps),
                disk=disk,
                healthy_steps=lambda: self.monitor.healthy_steps,
                timed=timed,
            )

            def save_model(target: Path) -> None:
                group.call(Trainer.export, target)
                with writing_files(target):
                    tokenizer.save_pretrained(target)

            def write_final_model() -> None:
                with self.folder.writing_model("final") as target:
                    save_model(target)
                    Origin(step=steps, starting_model=identity.models["actor"]).write(target)

            collector = self._collector(groups.engines, events, timed)
            rates, costs = group.call(Trainer.costs)
            learner = Learner(
                workers=group,
                settings=settings,
                total_steps=steps,
                timed=timed,
                kl_coefficient=start.kl_coefficient,
                lr_scale=self.monitor.lr_scale,
            )
            profile_folder = self.folder.path / "profile"
            loop = Loop(
                buffer=self._buffer(groups, collector, start),
                learner=learner,
                validator=self._validator(collector, timed),
                best=BestModel(self.folder, save_model, settings.trainer),
                saver=saver,
                recorder=self.recorder,
                monitor=self.monitor,
                signals=self.signals,
                timed=timed,
                total_steps=steps,
                validation_steps=steps_to_validate,
                speed=Speedometer(
                    settings=settings,
                    rates=rates,
                    models=costs,
                    training=group.devices,
                    workers=self.starter.devices.workers,
                ),
                profiled=Profiler(settings.trainer, profile_folder, timed.spans, groups.by_name),
                write_final_model=write_final_model,
                progress=start,
            )
            try:
                with self.signals.deferred():
                    loop.train()
            except WorkersLost:
                group.close()  # so that a save that waits for the dead worker ends
                saver.settle()
                raise
            except Exception:
                saver.settle()  # the last checkpoint may still be being written
                raise
            return loop.best

    def _restore(self, group: WorkerGroup, checkpoint: Checkpoint | None, identity: Identity) -> Progress:
        """Loads the checkpoint into the workers, if there is one, and returns the progress to continue from."""
        if checkpoint is None:
            return Progress()
        group.call(Trainer.load_checkpoint, checkpoint, check_models(checkpoint, identity.models))
        logger.info(describe_resume(checkpoint, self.settings, identity))
        return progress_of(checkpoint, self.settings)

    def _buffer(self, groups: WorkerGroups, collector: Collector, start: Progress) -> RolloutBuffer:
        settings = self.settings
        return RolloutBuffer(
            engines=groups.engines,
            collector=collector,
            tasks=TaskSource(self.inputs.training, settings.data.train_batch_size, settings.data_seed, start),
            spec=training_spec(settings, self.inputs.stop_ids),
            settings=settings,
            steps_done=start.step,
            total_steps=self.total_steps,
            balance=groups.balance,
        )

    def _collector(self, engines: Engines, events: asyncio.AbstractEventLoop, timed: Stopwatch) -> Collector:
        settings = self.settings
        reward_reader = self.inputs.reward_reader
        grading = Grading(
            reader=ResponseReader(self.inputs.chat_tokenizer),
            pool=self.rewards,
            reward_model=RewardModel(engines, reward_reader, settings.reward, timed) if reward_reader else None,
            failure_score=settings.reward.failure_score,
        )
        return Collector(
            engines=engines,
            events=events,
            grading=grading,
            seed=settings.sampling_seed,
            max_model_len=settings.actor_rollout_ref.rollout.max_model_len,
        )

    def _validator(self, collector: Collector, timed: Stopwatch) -> Validator:
        spec = validation_spec(self.settings, self.inputs.stop_ids)
        return Validator(collector, self.inputs.validation, spec, self.recorder, timed)
