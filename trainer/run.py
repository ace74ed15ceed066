"""Sets up a run, with the cheapest checks first, and then trains or validates. Workers that die are replaced."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from rlcore.checkpoint import Checkpoint, DamagedCheckpoint
from rlcore.coded_warning import CodedWarning
from rlcore.errors import RunFailed, WorkersLost, first_line
from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from rlcore.tools.runner import UserCodeRunner
from rlcore.types import Metrics
from trainer.checkpoints.input_digests import identify_inputs, model_fingerprints
from trainer.checkpoints.resume import check_finished, check_launch
from trainer.checkpoints.run_folder import RunFolder
from trainer.checkpoints.run_layout import check_run_path
from trainer.checkpoints.trained_weights import weights_to_validate
from trainer.evaluation.best_model import BestModel
from trainer.evaluation.validator import Validator
from trainer.health.curves import MOST_FAILURES
from trainer.health.failed_grades import beside_reward
from trainer.health.finding import Finding, read_findings
from trainer.health.monitor import Monitor, RollBack
from trainer.inference import Inference
from trainer.methods.reinforcement import ReinforcementLearning
from trainer.observability.console import Console
from trainer.observability.messages import showing_messages
from trainer.observability.metrics_file import MetricsFile
from trainer.observability.recorder import Recorder
from trainer.observability.stopwatch import Stopwatch
from trainer.observability.tracking import Tracking
from trainer.plan.describe import check_sharding, describe_plan, total_steps
from trainer.plan.engine import check_heads
from trainer.plan.facts import gather_facts
from trainer.plan.pipeline import engine_workers
from trainer.report.page import REPORT
from trainer.rollout.spec import validation_spec
from trainer.session import Session
from trainer.setup.plugins import open_plugins
from trainer.setup.preflight import open_inputs
from trainer.setup.restarts import Restarts
from trainer.setup.worker_groups import WorkerGroupStarter
from trainer.signals import Signals
from trainer.update.agreement import Disagreement
from trainer.wording import count
from workers.cluster.devices import choose_devices
from workers.reward.pool import RewardPool

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class RunResult:
    """A run's metrics and the paths of its results. A path is None if the run did not write it."""

    folder: Path
    final: Path | None
    best: Path | None
    report: Path | None

    @cached_property
    def metrics(self) -> list[Metrics]:
        """One dict a step, from metrics.jsonl."""
        return [{"step": step, **metrics} for step, metrics in MetricsFile(self.folder / "metrics.jsonl").read()]

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        def if_written(name: str) -> Path | None:
            return folder.path / name if (folder.path / name).exists() else None

        return cls(
            folder=folder.path,
            final=if_written("final"),
            best=if_written("best"),
            report=if_written(REPORT),
        )


def run(launch: Launch, console: Console, cluster: AbstractContextManager[object], signals: Signals) -> RunResult:
    """Carries out a launch from start to end, and shows its messages on `console`. Its errors are exceptions.

    The process belongs to the caller. Ray must be connected inside `cluster`, which is entered once the cheap checks
    have passed. `signals` says where the run may be interrupted, and the caller installs its handlers.
    """
    with showing_messages(console.say):
        return _run(launch, console, cluster, signals)


def _run(launch: Launch, console: Console, cluster: AbstractContextManager[object], signals: Signals) -> RunResult:
    settings = launch.settings
    trainer = settings.trainer
    check_run_path(trainer)
    open_plugins(settings)
    with ExitStack() as stack:
        inputs = open_inputs(settings, stack.enter_context(UserCodeRunner()))
        steps = total_steps(settings, len(inputs.training))
        pool = RewardPool(
            settings.custom_reward_function,
            settings.reward,
            graders=inputs.graders.values(),
            log=console.log.write,
            plugins=trainer.plugins,
            columns=inputs.training.column_names | inputs.validation.column_names,
        )
        rewards = stack.enter_context(pool)
        rewards.check()
        identity = identify_inputs(settings, inputs, rewards.used_columns)
        stack.enter_context(cluster)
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
            return RunResult.of(folder)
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
            settings=trainer,
            total_steps=steps,
            validates=bool(settings.data.val_files) and trainer.test_freq > 0,
            streams=settings.streams,
        )
        starter = WorkerGroupStarter(
            roles=inputs.roles,
            devices=devices,
            wait_seconds=trainer.ray_wait_register_center_timeout,
            run_folder=folder.path,
            restarts=Restarts(trainer.max_restarts),
            log=console.log,
        )
        inference = Inference.of(settings, inputs, rewards)
        monitor = Monitor(settings, read_findings(folder.path))
        session = Session(
            settings=settings,
            method=ReinforcementLearning(
                settings=settings,
                inputs=inputs,
                total_steps=steps,
                starter=starter,
                inference=inference,
                recorder=recorder,
                monitor=monitor,
            ),
            tokenizer=inputs.chat_tokenizer.tokenizer,
            identity=identity,
            total_steps=steps,
            folder=folder,
            tracking=tracking,
            recorder=recorder,
            monitor=monitor,
            signals=signals,
        )

        def validate_alone(checkpoint: Checkpoint | None) -> None:
            timed = Stopwatch()
            with inference.alone(starter, weights_to_validate(settings, checkpoint), timed) as (collector, step):
                tracking.start(step, [])
                spec = validation_spec(settings, inputs.stop_ids, inputs.agents.roll_out)
                validator = Validator(collector, inputs.validation, spec, recorder.record_validation, timed)
                metrics = validator.validate(step, required=True).metrics | timed.take()
            recorder.record_metrics(step, metrics)
            if new_findings := monitor.watch(step, metrics).new_findings:
                recorder.record_findings(monitor.findings, new_findings)

        with _writing_report_on_exit(session):
            best = _with_restarts(validate_alone if trainer.val_only else session.train, session, starter.restarts)
        result = RunResult.of(folder)
    recorder.show_answers()
    console.say(_closing_message(settings, folder.path, best))
    return result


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
        reward = f"{score.value:.3f}{beside_reward(score.failure_share)}"
        lines.append(
            f"The best model, with a held-out reward of {reward} at step {score.step}, is in {folder / 'best'}"
        )
    if best.uncounted and settings.keeps_best:
        validations = count(best.uncounted, "validation")
        lines.append(f"{validations} did not count towards best/, because over {MOST_FAILURES:.0%} of grades failed.")
    if settings.trainer.closing_note:
        lines.append(f"\n{settings.trainer.closing_note.rstrip()}")
    return "\n".join(lines)
