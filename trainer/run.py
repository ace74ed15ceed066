"""Sets up a run, with the cheapest checks first, and then trains or validates. Workers that die are replaced."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from rlcore.checkpoint import Checkpoint, DamagedCheckpoint
from rlcore.coded_warning import CodedWarning
from rlcore.errors import RunFailed, WorkersLost, first_line
from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from trainer.checkpoints.input_digests import model_fingerprints
from trainer.checkpoints.resume import check_finished, check_launch
from trainer.checkpoints.run_folder import RunFolder
from trainer.checkpoints.run_layout import check_run_path
from trainer.checkpoints.run_result import RunResult
from trainer.evaluation.best_model import BestModel
from trainer.health.curves import MOST_FAILURES
from trainer.health.failed_grades import beside_reward
from trainer.health.finding import Finding, read_findings
from trainer.health.monitor import Monitor, RollBack
from trainer.methods.interface import RunServices, TrainingMethod
from trainer.methods.reinforcement import ReinforcementLearning
from trainer.methods.supervised import SupervisedFineTuning
from trainer.observability.console import Console
from trainer.observability.messages import showing_messages
from trainer.observability.recorder import Recorder
from trainer.observability.tracking import Tracking
from trainer.plan.describe import check_sharding
from trainer.report.page import REPORT
from trainer.session import Session
from trainer.setup.models import exporting_checkpoints
from trainer.setup.restarts import Restarts
from trainer.setup.worker_groups import WorkerGroupStarter
from trainer.signals import Signals
from trainer.update.agreement import Disagreement
from trainer.wording import count
from workers.cluster.devices import choose_devices

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


def run(launch: Launch, console: Console, cluster: AbstractContextManager[object], signals: Signals) -> RunResult:
    """Carries out a launch from start to end, and shows its messages on `console`. Its errors are exceptions.

    The process belongs to the caller. Ray must be connected inside `cluster`, which is entered once the cheap checks
    have passed. `signals` says where the run may be interrupted, and the caller installs its handlers.
    """
    with showing_messages(console.say):
        return _run(launch, console, cluster, signals)


def _run(launch: Launch, console: Console, cluster: AbstractContextManager[object], signals: Signals) -> RunResult:
    check_run_path(launch.settings.trainer)
    with ExitStack() as stack:
        method: TrainingMethod[Any]
        if launch.settings.sft.enable:
            method = SupervisedFineTuning(launch.settings)
        else:
            method = ReinforcementLearning(launch.settings, console.log.write, stack)
        settings = method.settings
        trainer = settings.trainer
        steps = method.total_steps
        identity = method.identity
        stack.enter_context(cluster)
        devices = choose_devices(trainer)
        check_sharding(settings, devices.per_node)
        console.say(method.plan(replace(launch, settings=settings), devices))

        def check_resumable(checkpoint: Checkpoint) -> None:
            if not trainer.val_only:
                check_launch(checkpoint, settings, identity, steps)

        folder = stack.enter_context(RunFolder(settings, check_resumable))
        roles = stack.enter_context(exporting_checkpoints(method.roles, folder.path / ".starting_models"))
        if folder.start and folder.has_finished(steps):
            models = model_fingerprints(roles)
            check_finished(folder.start, settings, identity.model_copy(update={"models": models}))
            return _finished_run(folder.path, steps)
        console.log.attach(folder.log_path)
        if folder.earlier_run:
            console.say(f"The folder held an earlier run, which is now in {folder.earlier_run}.")
        tracking = stack.enter_context(Tracking(settings, folder.path, console.log, folder.run_id))
        stack.callback(lambda: tracking.abandon() if signals.urgent else None)
        recorder = Recorder(
            console=console,
            folder=folder,
            tracking=tracking,
            chat_tokenizer=method.chat_tokenizer,
            settings=trainer,
            total_steps=steps,
            validates=bool(settings.data.val_files) and trainer.test_freq > 0,
            streams=settings.streams,
        )
        starter = WorkerGroupStarter(
            roles=roles,
            devices=devices,
            wait_seconds=trainer.ray_wait_register_center_timeout,
            run_folder=folder.path,
            restarts=Restarts(trainer.max_restarts),
            log=console.log,
        )
        monitor = Monitor(settings, read_findings(folder.path))
        services = RunServices(starter, recorder, monitor)
        session = Session(method, services, folder, tracking, signals)

        def validate_alone(checkpoint: Checkpoint | None) -> None:
            assert isinstance(method, ReinforcementLearning)
            step, metrics = method.validate_alone(services, checkpoint)
            tracking.start(step, [])
            recorder.record_metrics(step, metrics)
            if new_findings := monitor.watch(step, metrics).new_findings:
                recorder.record_findings(monitor.findings, new_findings)

        with _writing_report_on_exit(session):
            best = _with_restarts(validate_alone if trainer.val_only else session.train, session, starter.restarts)
        result = RunResult.of(folder.path)
    recorder.show_answers()
    console.say(_closing_message(settings, folder.path, best))
    return result


def _finished_run(folder: Path, steps: int) -> RunResult:
    logger.warning(
        CodedWarning(
            "already_finished",
            f"nothing was trained. This run has finished its {count(steps, 'step')}, "
            f"and the model from that earlier launch is in {folder / 'final'}\n"
            "A launch does not notice a change to what your code reads, such as a file or a DataFrame, or to a reward "
            "model or teacher on the hub.\n"
            "To train again from the start, set trainer.resume_mode=disable, which keeps this run in earlier/. "
            "To continue it, raise trainer.total_training_steps.",
        )
    )
    return RunResult.of(folder)


@contextmanager
def _writing_report_on_exit(session: Session) -> Iterator[None]:
    """Writes report.html however the block ends, unless a second Ctrl-C asks for an immediate exit."""
    ending = ""
    try:
        yield
    except KeyboardInterrupt:
        ending = "It was interrupted."
        raise
    except Exception as error:
        ending = f"It ended early: {first_line(error)}"
        if isinstance(error, Disagreement):
            finding = Finding(step=error.step, kind="engine_mismatch", message=error.evidence)
            session.recorder.record_findings([*session.monitor.findings, finding], new=[finding])
        raise
    finally:
        if not (session.signals.urgent or session.folder.is_untouched) and session.recorder.write_report(ending):
            logger.info(f"\nThe report is in {session.folder.path / REPORT}")


def _with_restarts(work: Callable[[Checkpoint | None], Result], session: Session, restarts: Restarts) -> Result:
    """Calls `work`, and again with another checkpoint after a rollback, a damaged checkpoint or a lost worker."""
    trainer = session.settings.trainer
    checkpoint = session.folder.start
    while True:
        try:
            return work(checkpoint)
        except DamagedCheckpoint as damage:  # no worker has failed, so this does not count as a restart
            assert checkpoint is not None
            checkpoint = session.folder.fall_back(checkpoint, damage)
        except RollBack as rollback:
            checkpoint = session.folder.roll_back(rollback.step)
            if session.signals.received:
                raise KeyboardInterrupt from None
        except WorkersLost as loss:
            if session.signals.received:
                logger.warning(CodedWarning("workers_lost", f"{loss}\nSo nothing more is saved."))
                raise KeyboardInterrupt from loss
            checkpoint = session.folder.last_checkpoint()
            place = f"step {checkpoint.step}" if checkpoint else "the start, since there is no checkpoint"
            restart = restarts.take()
            if not restart:
                raise RunFailed(
                    f"{loss}\ntrainer.max_restarts={trainer.max_restarts} allows no more restarts. "
                    f"{trainer.resuming_command} resumes from {place}."
                ) from loss
            logger.warning(CodedWarning("workers_restarted", f"{loss}\n{restart}, from {place}."))


def _closing_message(settings: Settings, folder: Path, best: BestModel | None) -> str:
    """Tells the user where the results are. `best` is None for a run that only validated."""
    if best is None:
        return f"\nThe metrics are in {folder / 'metrics.jsonl'}"
    lines = [f"\nThe trained model is in {folder / 'final'}"]
    if settings.actor_rollout_ref.model.uses_lora:
        lines.append(f"Its adapter alone is in {folder / 'final/lora_adapter'}")
    if score := best.score:
        value = f"{score.measured:.3f}{beside_reward(score.failure_share)}"
        lines.append(
            f"The best model, with a held-out {score.measure} of {value} at step {score.step}, is in {folder / 'best'}"
        )
    if best.uncounted and settings.keeps_best:
        validations = count(best.uncounted, "validation")
        cause = "the loss was not finite" if settings.sft.enable else f"over {MOST_FAILURES:.0%} of grades failed"
        lines.append(f"{validations} did not count towards best/, because {cause}.")
    if settings.trainer.closing_note:
        lines.append(f"\n{settings.trainer.closing_note.rstrip()}")
    return "\n".join(lines)
