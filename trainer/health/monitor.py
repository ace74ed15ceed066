"""Runs the detectors after each step, reports new findings, and stops or rolls back a run that collapses."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rlcore.checkpoint import Progress
from rlcore.errors import RunStopped
from rlcore.repetition import loops
from rlcore.settings.schema import Settings
from rlcore.types import Episode, History, Metrics
from trainer.health.collapse import healthy_steps
from trainer.health.curves import CHANGED, Curves, comparable
from trainer.health.detectors import detect
from trainer.health.finding import Finding, read_findings, write_findings
from trainer.health.stall import StallGuard
from trainer.observability.metrics import health_metrics
from trainer.observability.tracking import Tracking
from trainer.rollout.step_episodes import StepEpisodes
from trainer.wording import count, shorten

logger = logging.getLogger(__name__)

# For each kind of finding, whether an episode is an example of it that can be shown to the user.
_IS_EXAMPLE = {
    "repetition": lambda episode: loops(episode.sampled_ids),
    "truncation": lambda episode: episode.truncated,
    "failed_grades": lambda episode: episode.grade.error is not None,
    **dict.fromkeys(["dead_reward", "no_signal", "entropy"], lambda _: True),
}


class Collapsed(RunStopped):
    """Saves a checkpoint and stops the run, because it has collapsed."""


class RollBack(Exception):
    """Restarts the run from its last healthy checkpoint, at a lower learning rate."""

    def __init__(self, step: int) -> None:
        self.step = step  # the last healthy step


class Monitor:
    def __init__(self, settings: Settings, folder: Path, tracking: Tracking) -> None:
        self._settings = settings
        self._folder = folder
        self._tracking = tracking
        self.healthy_steps: set[int] = set()  # those that a rollback may return to
        self._curves = Curves()
        self.findings = read_findings(folder)
        self.rollbacks = 0
        self._samples: Sequence[Episode] = []
        self._conditions_changed = False
        self._stall_guard = StallGuard()

    @property
    def lr_scale(self) -> float:
        return self._settings.health.lr_factor**self.rollbacks

    def start(self, progress: Progress, history: History, conditions_changed: bool) -> None:
        """Call at the start of the run, and each time that it returns to a checkpoint."""
        self._curves = Curves([] if conditions_changed else comparable(history))
        self._conditions_changed = conditions_changed
        self.findings = [
            finding for finding in self.findings if finding.rollback or (history and finding.step <= history[-1][0])
        ]
        self.rollbacks = max([progress.rollbacks, *(finding.rollback or 0 for finding in self.findings)])
        write_findings(self._folder, self.findings)
        self._update_healthy_steps()
        if self.rollbacks:
            after = count(self.rollbacks, "rollback")
            logger.info(f"After {after}, the actor's learning rate is {self.lr_scale:g} times the set one.")
        if self._settings.health.action != "warn":
            stop_reason = self._run_detectors()  # the run may have been saved in a collapsed state
            if stop_reason:
                raise stop_reason

    def measure(self, samples: StepEpisodes) -> Metrics:
        """Returns the health metrics of a step's samples. Call it before `watch` for the same step."""
        self._samples = samples.reported
        conditions_changed = self._conditions_changed
        self._conditions_changed = False
        metrics = health_metrics(samples, self._settings)
        if conditions_changed:
            metrics[CHANGED] = 1
        return metrics

    def watch(self, step: int, metrics: Metrics) -> Exception | None:
        """Checks a step's metrics. Returns the exception that should stop or roll back the run, or None."""
        self._curves.add(step, metrics)
        self._update_healthy_steps()
        return self._run_detectors() or self._stall_guard.check(step, metrics)

    def _run_detectors(self) -> Exception | None:
        found = detect(self._curves, self._settings)
        health = self._settings.health
        collapses = [finding.kind for finding in found if finding.collapse and health.action != "warn"]
        rolls_back = bool(collapses) and health.action == "rollback" and self.rollbacks < health.max_rollbacks
        reported = {finding.topic for finding in self.findings if not finding.rollback}
        for finding in found:
            if rolls_back and finding.collapse:
                self.findings = [
                    old
                    for old in self.findings
                    if old.rollback or (old.step, old.topic) != (finding.step, finding.topic)
                ]
                self._report(finding.model_copy(update={"rollback": self.rollbacks + 1}))
            elif finding.topic not in reported:
                self._report(finding)
        if not collapses:
            return None
        healthy_step = min(healthy_steps(self._curves)[kind] for kind in collapses)
        return RollBack(healthy_step) if rolls_back else self._stop(collapses, healthy_step)

    def record(self, finding: Finding) -> None:
        self.findings.append(finding)
        write_findings(self._folder, self.findings)
        self._tracking.tell(finding.step, finding.kind, _describe(finding))

    def _report(self, finding: Finding) -> None:
        is_example = _IS_EXAMPLE.get(finding.kind, lambda _: False)
        is_of_training = finding.topic[:2] != ("failed_grades", "validation")
        if is_of_training and (sample := next(filter(is_example, self._samples), None)):
            finding = finding.model_copy(update={"sample": shorten(sample.text, 600)})
        if finding.collapse:
            finding = finding.model_copy(update={"sound_until": healthy_steps(self._curves)[finding.kind]})
        self.record(finding)
        logger.info(f"{'Collapse' if finding.collapse else 'Finding'}: {_describe(finding)}")

    def _update_healthy_steps(self) -> None:
        if self._settings.health.action != "warn":
            self.healthy_steps = set(healthy_steps(self._curves).values())

    def _stop(self, collapses: list[str], healthy_step: int) -> Collapsed:
        health = self._settings.health
        step = self._curves.step
        kinds = " and ".join(collapses)
        why = "health.action=stop" if health.action == "stop" else f"health.max_rollbacks={health.max_rollbacks}"
        options = "With health.action=warn it would continue from here."
        if health.action == "stop":
            options += " With rollback it would go back, at a lower learning rate."
        return Collapsed(
            f"the run has collapsed at step {step}, by {kinds}, and {why} ends it. "
            f"It was healthy up to step {healthy_step}.\n{options}"
        )


def _describe(finding: Finding) -> str:
    sample = "" if finding.sample is None else f"\n  A sample: {finding.sample or '(empty)'}"
    return f"{finding.kind} at step {finding.step}: {finding.message}{sample}"
