"""Tells a reward that answers no call from one that hangs on some responses."""

import time
from collections.abc import Collection
from enum import Enum, auto

from workers.reward.calls import Call, CallGroup

PROBES = 8
_MIN_GROUPS = 3
_CONTROL_GROUP = CallGroup()


class Diagnosis(Enum):
    UNDECIDED = auto()
    NEEDS_CONTROL = auto()  # `OutageDetector.control` has to be graded again
    OUTAGE = auto()


class OutageDetector:
    """Follows the streak of unanswered calls: those that passed their deadline, or could not reach their service.

    Hanging responses tend to come together, so a streak alone proves nothing. During one, the next calls are probes,
    chosen to be unlike those that hung. If they hang too, the control decides: a response that the same step has
    already had graded. Any answer ends the streak.
    """

    def __init__(self) -> None:
        self.unanswered: list[Call] = []
        self.control: Call | None = None
        self._control_graded_at = 0.0
        self._probes: list[Call] = []
        self._repeated_control: Call | None = None
        self._isolates_probes = False

    def record_answer(self, call: Call, succeeded: bool) -> None:
        if succeeded and call.group is not _CONTROL_GROUP:
            self.control = call
            self._control_graded_at = time.monotonic()
        self.end_streak()

    def end_streak(self) -> None:
        self.unanswered = []
        self._probes = []
        self._repeated_control = None
        self._isolates_probes = False

    def record_start(self, call: Call) -> None:
        if self.wants_probe and call.runs_user_code and call not in self._probes:
            self._probes.append(call)

    def record_interruption(self, call: Call) -> None:
        """Another call has taken down the process of `call`. So that probes can finish, they now run alone."""
        self._isolates_probes = True
        if call in self._probes:
            self._probes.remove(call)

    @property
    def wants_probe(self) -> bool:
        """A probe that was cancelled shows nothing, so another takes its place."""
        probes = [probe for probe in self._probes if not probe.grades.cancelled()]
        return bool(self.unanswered) and len(probes) < PROBES

    def choose_probe(self, waiting: Collection[Call]) -> Call:
        """Prefers a new text, then a new group, then the call that arrived furthest from any that was tried."""
        tried = [*self.unanswered[:PROBES], *self._probes]
        texts = {call.responses[0].text for call in (*self.unanswered, *tried)}
        groups = {call.group for call in (*self.unanswered, *tried)}

        def novelty(call: Call) -> tuple[bool, bool, int]:
            distance = min(abs(call.number - other.number) for other in tried)
            return call.responses[0].text not in texts, call.group not in groups, distance

        probe = max(waiting, key=novelty)
        if self._isolates_probes:
            probe.max_calls_in_process = 1
        return probe

    def repeat_control(self, number: int) -> Call:
        """Returns a new call with the control's response. Nobody waits for its grade."""
        assert self.control is not None
        self._repeated_control = Call(number, self.control.responses, _CONTROL_GROUP, runs_user_code=True)
        if self._isolates_probes:
            self._repeated_control.max_calls_in_process = 1
        return self._repeated_control

    def record_no_answer(self, call: Call, open_groups: Collection[CallGroup]) -> Diagnosis:
        if call is self._repeated_control:
            return Diagnosis.OUTAGE
        if call.group is _CONTROL_GROUP:
            return Diagnosis.UNDECIDED
        self.unanswered.append(call)
        if self._repeated_control or len(set(self._probes).intersection(self.unanswered)) < PROBES:
            return Diagnosis.UNDECIDED
        groups = {unanswered.group for unanswered in self.unanswered}
        are_few_groups = len(groups) < _MIN_GROUPS
        is_control_recent = self._control_graded_at > min(group.opened_at for group in groups)
        if self.control and (is_control_recent or are_few_groups):
            return Diagnosis.NEEDS_CONTROL
        if are_few_groups and not groups.issuperset(open_groups):
            return Diagnosis.UNDECIDED  # the other groups' responses are still being generated
        return Diagnosis.OUTAGE
