"""Runs the detectors after each step, tells of what is new, and decides what a collapse leads to."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rlcore.checkpoint import Progress
from rlcore.errors import RunStopped
from rlcore.repetition import loops
from rlcore.settings.schema import Settings
from rlcore.types import Episode, History, Metrics
from trainer.health.collapse import sound_steps
from trainer.health.curves import CHANGED, Curves, comparable
from trainer.health.detectors import detect
from trainer.health.finding import Finding, read_findings, write_findings
from trainer.health.stall import StallGuard
from trainer.observability.metrics import health_metrics
from trainer.observability.tracking import Tracking
from trainer.rollout.step_episodes import StepEpisodes
from trainer.wording import count, shorten

logger = logging.getLogger(__name__)

_SHOWN_BY = {
    "repetition": lambda episode: loops(episode.sampled_ids),
    "truncation": lambda episode: episode.truncated,
    "failed_grades": lambda episode: episode.grade.error is not None,
    **dict.fromkeys(["dead_reward", "no_signal", "entropy"], lambda _: True),
}


class Collapsed(RunStopped):
    """The run is to be saved, and to stop."""


class RollBack(Exception):
    def __init__(self, step: int) -> None:
        self.step = step  # the last that was sound


class Monitor:
    def __init__(self, settings: Settings, folder: Path, tracking: Tracking) -> None:
        self._settings = settings
        self._folder = folder
        self._tracking = tracking
        self.sound_steps: set[int] = set()  # those that a rollback may return to
        self._curves, self.findings, self.rollbacks = Curves(), read_findings(folder), 0
        self._samples: Sequence[Episode] = []
        self._changed = False
        self._stall_guard = StallGuard()

    @property
    def lr_scale(self) -> float:
        return self._settings.health.lr_factor**self.rollbacks

    def start(self, progress: Progress, history: History, conditions_changed: bool) -> None:
        """At the run's start, and each time that it goes back to a checkpoint."""
        self._curves, self._changed = Curves([] if conditions_changed else comparable(history)), conditions_changed
        self.findings = [f for f in self.findings if f.rollback or (history and f.step <= history[-1][0])]
        self.rollbacks = max([progress.rollbacks, *(f.rollback or 0 for f in self.findings)])
        write_findings(self._folder, self.findings)
        self._note_sound_steps()
        if self.rollbacks:
            after = count(self.rollbacks, "rollback")
            logger.info(f"After {after}, the actor's learning rate is {self.lr_scale:g} times the set one.")
        if self._settings.health.action != "warn" and (ending := self._judge()):  # as after a stop
            raise ending

    def measure(self, samples: StepEpisodes) -> Metrics:
        """Comes before the step's `watch`."""
        self._samples, changed, self._changed = samples.reported, self._changed, False
        return health_metrics(samples, self._settings) | ({CHANGED: 1} if changed else {})

    def watch(self, step: int, metrics: Metrics) -> Exception | None:
        """Returns what ends this stretch of the run, if anything does."""
        self._curves.add(step, metrics)
        self._note_sound_steps()
        return self._judge() or self._stall_guard.check(step, metrics)

    def _judge(self) -> Exception | None:
        found, health = detect(self._curves, self._settings), self._settings.health
        collapses = [finding.kind for finding in found if finding.collapse and health.action != "warn"]
        rolls_back = bool(collapses) and health.action == "rollback" and self.rollbacks < health.max_rollbacks
        told = {finding.topic for finding in self.findings if not finding.rollback}
        for finding in found:
            if rolls_back and finding.collapse:
                self.findings = [
                    f for f in self.findings if f.rollback or (f.step, f.topic) != (finding.step, finding.topic)
                ]
                self._tell(finding.model_copy(update={"rollback": self.rollbacks + 1}))
            elif finding.topic not in told:
                self._tell(finding)
        if not collapses:
            return None
        sound = min(sound_steps(self._curves)[kind] for kind in collapses)
        return RollBack(sound) if rolls_back else self._stop(collapses, sound)

    def record(self, finding: Finding) -> None:
        self.findings.append(finding)
        write_findings(self._folder, self.findings)
        self._tracking.tell(finding.step, finding.kind, _describe(finding))

    def _tell(self, finding: Finding) -> None:
        shows = _SHOWN_BY.get(finding.kind, lambda _: False)
        is_of_training = finding.topic[:2] != ("failed_grades", "validation")
        if is_of_training and (sample := next(filter(shows, self._samples), None)):
            finding = finding.model_copy(update={"sample": shorten(sample.text, 600)})
        if finding.collapse:
            finding = finding.model_copy(update={"sound_until": sound_steps(self._curves)[finding.kind]})
        self.record(finding)
        logger.info(f"{'Collapse' if finding.collapse else 'Finding'}: {_describe(finding)}")

    def _note_sound_steps(self) -> None:
        if self._settings.health.action != "warn":
            self.sound_steps = set(sound_steps(self._curves).values())

    def _stop(self, collapses: list[str], sound: int) -> Collapsed:
        health, step, kinds = self._settings.health, self._curves.step, " and ".join(collapses)
        why = "health.action=stop" if health.action == "stop" else f"health.max_rollbacks={health.max_rollbacks}"
        return Collapsed(
            f"the run has collapsed at step {step}, by {kinds}, and {why} ends it. It was sound up to step {sound}.\n"
            "With health.action=warn it would go on from here."
            + " With rollback it would go back, at a lower learning rate."
            * (health.action == "stop")
        )


def _describe(finding: Finding) -> str:
    sample = "" if finding.sample is None else f"\n  A sample: {finding.sample or '(empty)'}"
    return f"{finding.kind} at step {finding.step}: {finding.message}{sample}"
