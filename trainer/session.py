"""Starts a set of workers, restores a checkpoint into them, and runs the training loop on them."""

import logging
from pathlib import Path
from typing import Any

from rlcore.checkpoint import Checkpoint, Identity, Manifest, Progress
from rlcore.errors import WorkersLost, writing_files
from rlcore.origin import Origin
from rlcore.pretrained import read_processor_files
from rlcore.settings.secrets import redacted_settings
from trainer.checkpoints.disk_budget import DiskBudget
from trainer.checkpoints.resume import changes_reward_meaning, check_models, describe_resume, progress_of
from trainer.checkpoints.run_folder import RunFolder
from trainer.checkpoints.saver import Saver
from trainer.checkpoints.schedule import SaveSchedule
from trainer.evaluation.best_model import BestModel
from trainer.evaluation.validator import validation_steps
from trainer.loop import Loop
from trainer.methods.interface import RunServices, TrainingMethod
from trainer.observability.profiler import Profiler
from trainer.observability.stopwatch import Stopwatch
from trainer.observability.tracking import Tracking
from trainer.signals import Signals
from workers.cluster.group import WorkerGroup
from workers.roles.trainer import Trainer

logger = logging.getLogger(__name__)


class Session:
    """The parts of a training run that survive a restart. Each call of `train` starts new workers."""

    def __init__(
        self,
        method: TrainingMethod[Any],
        services: RunServices,
        folder: RunFolder,
        tracking: Tracking,
        signals: Signals,
    ) -> None:
        self.method = method
        self.settings = method.settings
        self._processor_files = read_processor_files(method.roles.policy.model)
        self.total_steps = method.total_steps
        self.services = services
        self.recorder = services.recorder
        self.monitor = services.monitor
        self.folder = folder
        self.tracking = tracking
        self.signals = signals

    def train(self, checkpoint: Checkpoint | None) -> BestModel:
        """Trains from `checkpoint`, or from the start. The run folder is unchanged until the checkpoint has loaded."""
        settings = self.settings
        timed = Stopwatch()
        steps_to_validate = validation_steps(settings, self.total_steps)
        with self.method.start_workers(self.services.starter, steps_to_validate) as groups:
            group = groups.workers
            identity = self.method.identity.model_copy(update={"models": group.call(Trainer.fingerprints)})
            start = self._restore(group, checkpoint, identity)
            saver = self._saver(group, start, identity, timed)
            self._rewind(start, bool(checkpoint and changes_reward_meaning(checkpoint, settings, identity)))

            def save_model(target: Path) -> None:
                group.call(Trainer.export, target)
                with writing_files(target):
                    self._save_tokenizer(target)

            def write_final_model() -> None:
                with self.folder.writing_model("final") as target:
                    save_model(target)
                    Origin(step=self.total_steps, starting_model=identity.models["actor"]).write(target)

            with self.method.open_parts(self.services, groups, start, timed) as parts:
                loop = Loop(
                    parts=parts,
                    best=BestModel(self.folder, save_model, settings.keeps_best),
                    saver=saver,
                    recorder=self.recorder,
                    monitor=self.monitor,
                    signals=self.signals,
                    timed=timed,
                    total_steps=self.total_steps,
                    validation_steps=steps_to_validate,
                    profiled=Profiler(settings.trainer, self.folder.path / "profile", timed.spans, groups.by_name),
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

    def _save_tokenizer(self, folder: Path) -> None:
        """Writes the tokenizer and any processor, which go with each model and each checkpoint."""
        self.method.chat_tokenizer.tokenizer.save_pretrained(folder)
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)

    def _restore(self, group: WorkerGroup, checkpoint: Checkpoint | None, identity: Identity) -> Progress:
        """Loads the checkpoint into the workers, if there is one, and returns the progress to continue from."""
        if checkpoint is None:
            return Progress()
        group.call(Trainer.load_checkpoint, checkpoint, check_models(checkpoint, identity.models))
        logger.info(describe_resume(checkpoint, self.settings, identity))
        return progress_of(checkpoint, self.settings, identity)

    def _saver(self, group: WorkerGroup, start: Progress, identity: Identity, timed: Stopwatch) -> Saver:
        """Refuses a run whose result would not fit on the disk."""
        settings = self.settings
        sizes = group.call(Trainer.bytes_on_disk)
        disk = DiskBudget(self.folder.checkpoints, settings.trainer, settings.keeps_best, *sizes)
        disk.check(start.step, self.total_steps)
        self.folder.spare_bytes = disk.spare_bytes
        manifest = Manifest(
            run_id=self.folder.run_id, progress=start, identity=identity, settings=redacted_settings(settings)
        )
        return Saver(
            workers=group,
            folder=self.folder,
            manifest=manifest,
            save_tokenizer=self._save_tokenizer,
            settings=settings.trainer,
            timeout_seconds=settings.actor_rollout_ref.nccl_timeout,
            schedule=SaveSchedule(settings.trainer, self.total_steps),
            disk=disk,
            healthy_steps=lambda: self.monitor.healthy_steps,
            timed=timed,
        )

    def _rewind(self, start: Progress, rewards_changed: bool) -> None:
        """Takes the run folder, the trackers and the monitor back to `start`."""
        history = self.folder.rewind(start, keep_best=not rewards_changed)
        self.tracking.start(start.step + (start.unvalidated is None), history)
        health = self.monitor.start(start, history, rewards_changed)
        self.recorder.record_findings(self.monitor.findings, health.new_findings)
        if health.stop_reason:
            raise health.stop_reason
