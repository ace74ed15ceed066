"""Runs the detectors after each step, and says what is new and whether the run should stop or roll back."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from rlcore.checkpoint import Progress
from rlcore.errors import RunStopped
from rlcore.repetition import loops
from rlcore.settings.schema import Settings
from rlcore.types import Episode, History, Metrics
from trainer.health.collapse import healthy_steps
from trainer.health.curves import CHANGED, Curves, comparable
from trainer.health.detectors import detect
from trainer.health.finding import Finding
from trainer.health.stall import StallGuard
from trainer.wording import count, shorten

logger = logging.getLogger(__name__)

# For each kind of finding, whether an episode is an example of it that can be shown to the user.
_IS_EXAMPLE = {
    "repetition": lambda episode: loops(episode.sampled_ids),
    "truncation": lambda episode: episode.truncated,
    "failed_grades": lambda episode: episode.grade.error is not None,
    "tools_unused": lambda episode: episode.agent and not episode.agent.calls,
    "invalid_calls": lambda episode: episode.agent and episode.agent.invalid_calls > 1,
    **dict.fromkeys(["dead_reward", "no_signal", "entropy"], lambda _: True),
}


class Collapsed(RunStopped):
    """Saves a checkpoint and stops the run, because it has collapsed."""


class RollBack(Exception):
    """Restarts the run from its last healthy checkpoint, at a lower learning rate."""

    def __init__(self, step: int) -> None:
        self.step = step  # the last healthy step


@dataclass(frozen=True)
class HealthCheck:
    new_findings: list[Finding]
    stop_reason: Exception | None = None  # the caller raises it, once it has saved what is due


class Monitor:
    """Writes no file. Its caller stores `findings` whenever a check has new ones."""

    def __init__(self, settings: Settings, earlier_findings: list[Finding]) -> None:
        """A finding's remedy may depend on any of the `settings`."""
        self._settings = settings
        self.healthy_steps: set[int] = set()  # those that a rollback may return to
        self._curves = Curves()
        self.findings = earlier_findings
        self.rollbacks = 0
        self.examples: Sequence[Episode] = []  # the last step's episodes, from which a finding quotes
        self._conditions_changed = False
        self._stall_guard = StallGuard()

    @property
    def lr_scale(self) -> float:
        return self._settings.health.lr_factor**self.rollbacks

    def start(self, progress: Progress, history: History, conditions_changed: bool) -> HealthCheck:
        """Call at the start of the run, and each time that it returns to a checkpoint."""
        self._curves = Curves([] if conditions_changed else comparable(history))
        self._conditions_changed = conditions_changed
        self.findings = [
            finding for finding in self.findings if finding.rollback or (history and finding.step <= history[-1][0])
        ]
        self.rollbacks = max([progress.rollbacks, *(finding.rollback or 0 for finding in self.findings)])
        self._update_healthy_steps()
        if self.rollbacks:
            after = count(self.rollbacks, "rollback")
            logger.info(f"After {after}, the actor's learning rate is {self.lr_scale:g} times the set one.")
        if self._settings.health.action == "warn":
            return HealthCheck([])
        return self._run_detectors()  # the run may have been saved in a collapsed state

    def begin_step(self) -> Metrics:
        """Returns the metric that marks the first step under changed conditions, or nothing."""
        conditions_changed = self._conditions_changed
        self._conditions_changed = False
        return {CHANGED: 1} if conditions_changed else {}

    def watch(self, step: int, metrics: Metrics) -> HealthCheck:
        """Checks a finished step's metrics."""
        self._curves.add(step, metrics)
        self._update_healthy_steps()
        check = self._run_detectors()
        return HealthCheck(check.new_findings, check.stop_reason or self._stall_guard.check(step, metrics))

    def _run_detectors(self) -> HealthCheck:
        found = detect(self._curves, self._settings)
        health = self._settings.health
        collapses = [finding.kind for finding in found if finding.collapse and health.action != "warn"]
        rolls_back = bool(collapses) and health.action == "rollback" and self.rollbacks < health.max_rollbacks
        reported = {finding.topic for finding in self.findings if not finding.rollback}
        new = []
        for finding in found:
            if rolls_back and finding.collapse:
                self.findings = [
                    old
                    for old in self.findings
                    if old.rollback or (old.step, old.topic) != (finding.step, finding.topic)
                ]
                new.append(self._add(finding.model_copy(update={"rollback": self.rollbacks + 1})))
            elif finding.topic not in reported:
                new.append(self._add(finding))
        if not collapses:
            return HealthCheck(new)
        healthy_step = min(healthy_steps(self._curves)[kind] for kind in collapses)
        return HealthCheck(new, RollBack(healthy_step) if rolls_back else self._stop(collapses, healthy_step))

    def _add(self, finding: Finding) -> Finding:
        """Completes a finding with an example and its last healthy step, keeps it, and tells the user."""
        is_example = _IS_EXAMPLE.get(finding.kind, lambda _: False)
        is_of_training = finding.topic[:2] != ("failed_grades", "validation")
        if is_of_training and (sample := next(filter(is_example, self.examples), None)):
            finding = finding.model_copy(update={"sample": shorten(sample.text, 600)})
        if finding.collapse:
            finding = finding.model_copy(update={"sound_until": healthy_steps(self._curves)[finding.kind]})
        self.findings.append(finding)
        logger.info(f"{'Collapse' if finding.collapse else 'Finding'}: {finding.describe()}")
        return finding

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
