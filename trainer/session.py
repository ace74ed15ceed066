"""What one set of workers does, from its start to the run's end or its own."""

from dataclasses import dataclass
from pathlib import Path

from rlcore.checkpoint import Checkpoint, Identity, Manifest, Progress
from rlcore.errors import WorkersLost, writing_files
from rlcore.settings.schema import Settings
from trainer.checkpoints.resume import check_models, describe_resume, progress_of
from trainer.checkpoints.saver import Saver
from trainer.collector import Collector
from trainer.console import Console
from trainer.engines import Engines
from trainer.experience import SynchronousExperience, training_sampling
from trainer.learner import Learner
from trainer.loop import Loop
from trainer.plan import plan_rows
from trainer.preflight import Inputs, local_models
from trainer.recorder import Recorder
from trainer.reward_model import RewardModel
from trainer.run_folder import RunFolder
from trainer.signals import Signals
from trainer.stopwatch import Stopwatch
from trainer.tracking import Tracking
from trainer.validation import BestModel, Validator, validation_draw, validation_steps
from workers.cluster.connection import cluster_address
from workers.cluster.devices import Devices
from workers.cluster.group import WorkerGroup
from workers.cluster.pool import ResourcePool
from workers.cluster.visibility import check_nodes
from workers.hybrid import HybridWorker
from workers.reward_pool import RewardPool
from workers.rollout.worker import RolloutWorker
from workers.validation import ValidationWorker


@dataclass
class Session:
    """Its fields outlast the workers."""

    settings: Settings
    inputs: Inputs
    devices: Devices
    total_steps: int
    rewards: RewardPool
    folder: RunFolder
    tracking: Tracking
    recorder: Recorder
    console: Console
    signals: Signals

    def validate_alone(self, checkpoint: Checkpoint | None, wait_seconds: float) -> None:
        required, timed = self.settings.trainer.resume_mode == "resume_path", Stopwatch()
        with self._start(wait_seconds, ValidationWorker, checkpoint, required) as group:
            step = group.call(ValidationWorker.step_of_weights)
            (engines := Engines(group)).publish_weights(step)
            self.tracking.start(step, [])
            self.recorder.record_metrics(step, self._sampling_parts(engines, timed)[1].validate(step) | timed.take())

    def train(self, checkpoint: Checkpoint | None, wait_seconds: float) -> BestModel:
        """From `checkpoint`, or from the start. Nothing in the folder changes until the checkpoint has loaded."""
        settings, inputs, timed = self.settings, self.inputs, Stopwatch()
        with self._start(wait_seconds, HybridWorker) as group:
            identity = Identity(
                training_data=inputs.training.digest,
                validation_data=inputs.validation.digest,
                models=group.call(HybridWorker.fingerprints),
            )
            manifest = Manifest(
                run_id=self.folder.run_id,
                progress=self._restore(group, checkpoint, identity),
                identity=identity,
                settings=settings.model_dump(mode="json"),
            )
            start, tokenizer, steps = manifest.progress, inputs.codec.tokenizer, self.total_steps
            saver = Saver(group, self.folder, manifest, tokenizer, settings, steps, self.console, timed)
            same_validation = not checkpoint or checkpoint.manifest.identity.validation_data == identity.validation_data
            history = self.folder.rewind(start, keep_best=same_validation)
            saver.check_room(start.step)
            self.tracking.start(start.step + (start.unvalidated is None), history)

            def save_model(target: Path) -> None:
                group.call(HybridWorker.export, target)
                with writing_files(target):
                    tokenizer.save_pretrained(target)

            engines = Engines(group)
            collector, validator = self._sampling_parts(engines, timed)
            sampling = training_sampling(settings, inputs.stop_ids)
            loop = Loop(
                SynchronousExperience(
                    engines, collector, inputs.training, sampling, settings, self.console.warn, start
                ),
                Learner(group, settings, steps, timed, self.console.warn, start.kl_coefficient),
                validator,
                BestModel(self.folder, save_model, settings.trainer),
                saver,
                self.recorder,
                self.signals,
                timed,
                steps,
                validation_steps(settings, steps),
                self.devices.workers,
                start,
            )
            try:
                with self.signals.deferred():
                    loop.train()
                    with self.folder.writing_model("final") as target:
                        save_model(target)
            except WorkersLost:
                group.close()  # so that a save that waits for the dead worker ends
                saver.settle()
                raise
            except Exception:
                saver.settle()  # the last checkpoint may still be on its way to the disk
                raise
            return loop.best

    def _start(self, wait_seconds: float, worker: type, *arguments: object) -> WorkerGroup:
        self.console.say("\nStarting the workers and loading the model. A model from the hub is downloaded once.")
        pool, timeout = ResourcePool(self.devices, wait_seconds), self.settings.actor_rollout_ref.nccl_timeout
        try:
            if cluster_address():
                check_nodes(pool, self.folder.path, local_models(self.inputs.roles))
        except BaseException:
            pool.release()
            raise
        group = WorkerGroup(
            pool, worker, self.inputs.roles, *arguments, timeout_seconds=timeout, report=self.console.warn
        )
        try:
            self.console.say("\n".join(["Plan, on the devices", *plan_rows(group.call(RolloutWorker.describe)), ""]))
        except BaseException:
            group.close()
            raise
        return group

    def _restore(self, group: WorkerGroup, checkpoint: Checkpoint | None, identity: Identity) -> Progress:
        if checkpoint is None:
            return Progress()
        group.call(HybridWorker.load_checkpoint, checkpoint.path, check_models(checkpoint, identity.models))
        self.console.say(describe_resume(checkpoint, self.settings, identity.validation_data))
        return progress_of(checkpoint, self.settings)

    def _sampling_parts(self, engines: Engines, timed: Stopwatch) -> tuple[Collector, Validator]:
        settings, inputs = self.settings, self.inputs
        judge = RewardModel(engines, inputs.reward_reader, settings.reward, timed) if inputs.reward_reader else None
        collector = Collector(engines, self.rewards, inputs.codec, settings.trainer.seed, self.console.warn, judge)
        draw = validation_draw(settings, training_sampling(settings, inputs.stop_ids).stop_ids)
        return collector, Validator(collector, inputs.validation, draw, self.recorder, timed)
