"""Sets up a run, with the cheapest checks first, and then trains or validates. Workers that die are replaced."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from rlcore.checkpoint import Checkpoint, DamagedCheckpoint
from rlcore.errors import RunFailed, WorkersLost, first_line
from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from trainer.checkpoints.input_digests import identify_inputs, model_fingerprints
from trainer.checkpoints.resume import check_finished, check_launch
from trainer.checkpoints.run_folder import RunFolder
from trainer.checkpoints.run_layout import check_run_path
from trainer.evaluation.validation import BestModel
from trainer.health.curves import MOST_FAILURES
from trainer.health.failed_grades import beside_reward
from trainer.health.finding import Finding
from trainer.health.monitor import Monitor, RollBack
from trainer.observability.console import Console
from trainer.observability.messages import showing_messages
from trainer.observability.recorder import Recorder
from trainer.observability.tracking import Tracking
from trainer.plan.describe import check_sharding, describe_plan, total_steps
from trainer.plan.engine import check_heads
from trainer.plan.facts import gather_facts
from trainer.plan.pipeline import engine_workers
from trainer.report.page import REPORT
from trainer.restarts import Restarts
from trainer.session import Session
from trainer.setup.plugins import open_plugins
from trainer.setup.preflight import open_inputs
from trainer.setup.worker_groups import WorkerGroupStarter
from trainer.signals import Signals
from trainer.update.agreement import Disagreement
from trainer.wording import count
from workers.cluster.connection import connect
from workers.cluster.devices import choose_devices
from workers.reward.pool import RewardPool

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


def run(launch: Launch, console: Console) -> None:
    """Carries out a launch from start to end, and shows its messages on `console`."""
    with showing_messages(console.say):
        _run(launch, console)


def _run(launch: Launch, console: Console) -> None:
    settings = launch.settings
    trainer = settings.trainer
    signals = Signals()
    check_run_path(trainer)
    open_plugins(settings)
    inputs = open_inputs(settings)
    steps = total_steps(settings, len(inputs.training))
    with ExitStack() as stack:
        rewards = RewardPool(
            settings.custom_reward_function,
            settings.reward,
            graders=inputs.graders.values(),
            log=console.log.write,
            plugins=trainer.plugins,
            columns=inputs.training.column_names | inputs.validation.column_names,
        )
        stack.enter_context(rewards)
        rewards.check()
        identity = identify_inputs(settings, inputs, rewards.used_columns)
        stack.enter_context(connect())
        stack.enter_context(signals.handled())  # after Ray has set a handler of its own
        devices = choose_devices(trainer)
        check_sharding(settings, devices.per_node)
        check_heads(settings.actor_rollout_ref.rollout, engine_workers(settings, devices.per_node) or 1, inputs.config)
        console.say(describe_plan(launch, gather_facts(settings, inputs, devices)))

        def check_resumable(checkpoint: Checkpoint) -> None:
            if not trainer.val_only:
                check_launch(checkpoint, settings, identity, steps)

        folder = stack.enter_context(RunFolder(settings, check_resumable))
        if folder.start and folder.has_finished(steps):
            models = model_fingerprints(inputs.roles)
            check_finished(folder.start, settings, identity.model_copy(update={"models": models}))
            console.say(f"\nThis run has finished its {steps:,} steps. The trained model is in {folder.path / 'final'}")
            return
        console.log.attach(folder.log_path)
        if folder.earlier_run:
            console.say(f"The folder held an earlier run, which is now in {folder.earlier_run}.")
        tracking = stack.enter_context(Tracking(settings, folder.path, console.log, folder.run_id))
        stack.callback(lambda: tracking.abandon() if signals.urgent else None)
        recorder = Recorder(
            console=console,
            folder=folder,
            tracking=tracking,
            chat_tokenizer=inputs.chat_tokenizer,
            settings=settings,
            total_steps=steps,
        )
        starter = WorkerGroupStarter(
            settings=settings,
            roles=inputs.roles,
            devices=devices,
            run_folder=folder.path,
            restarts=Restarts(trainer.max_restarts),
            log=console.log,
        )
        session = Session(
            settings=settings,
            inputs=inputs,
            identity=identity,
            starter=starter,
            total_steps=steps,
            rewards=rewards,
            folder=folder,
            tracking=tracking,
            recorder=recorder,
            monitor=Monitor(settings, folder.path, tracking),
            signals=signals,
        )
        with _writing_report_on_exit(session):
            best = _with_restarts(session, session.validate_alone if trainer.val_only else session.train)
    recorder.show_answers()
    console.say(_closing_message(settings, folder.path, best))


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
            session.monitor.record(Finding(step=error.step, kind="engine_mismatch", message=error.evidence))
        raise
    finally:
        if not (session.signals.urgent or session.folder.is_untouched) and session.recorder.write_report(ending):
            logger.info(f"\nThe report is in {session.folder.path / REPORT}")


def _with_restarts(session: Session, work: Callable[[Checkpoint | None], Result]) -> Result:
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
                logger.warning(f"{loss}\nSo nothing more is saved.")
                raise KeyboardInterrupt from loss
            checkpoint = session.folder.last_checkpoint()
            place = f"step {checkpoint.step}" if checkpoint else "the start, since there is no checkpoint"
            restart = session.starter.restarts.take()
            if not restart:
                raise RunFailed(
                    f"{loss}\ntrainer.max_restarts={trainer.max_restarts} allows no more restarts. "
                    f"{trainer.resuming_command} resumes from {place}."
                ) from loss
            logger.warning(f"{loss}\n{restart}, from {place}.")


def _closing_message(settings: Settings, folder: Path, best: BestModel | None) -> str:
    """Tells the user where the results are. `best` is None for a run that only validated."""
    if best is None:
        return f"\nThe metrics are in {folder / 'metrics.jsonl'}"
    lines = [f"\nThe trained model is in {folder / 'final'}"]
    if settings.actor_rollout_ref.model.uses_lora:
        lines.append(f"Its adapter alone is in {folder / 'final/lora_adapter'}")
    if best.step is not None:
        reward = f"{best.reward:.3f}{beside_reward(best.failure_share)}"
        lines.append(f"The best on held-out data, with {reward} at step {best.step}, is in {folder / 'best'}")
    if best.uncounted and settings.keeps_best:
        validations = count(best.uncounted, "validation")
        lines.append(f"{validations} did not count towards best/, because over {MOST_FAILURES:.0%} of grades failed.")
    if settings.trainer.closing_note:
        lines.append(f"\n{settings.trainer.closing_note.rstrip()}")
    return "\n".join(lines)
