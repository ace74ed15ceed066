"""Decides when a prompt may start, and which finished groups a step takes, so that the bound on lag holds.

Version v is the weights after step v. Step s starts from version s - 1, so its tokens of version v have lag s - 1 - v.
"""

import math
from collections import deque
from typing import Generic, TypeVar

from rlcore.settings.schema.pipeline import PipelineSettings

Item = TypeVar("Item")


class Schedule(Generic[Item]):
    """Each group has a deadline: the last step that may train on it.

    Unless groups may be dropped, they are admitted and taken only so that every one can meet its deadline.
    """

    def __init__(self, settings: PipelineSettings, batch_size: int, steps_done: int, total_steps: int) -> None:
        self._lag = math.inf if settings.lag_bound is None else settings.lag_bound
        self._drops, self._batch_size = settings.when_full == "drop_oldest", batch_size
        self._most_generating, self._most_queued = settings.limits(batch_size)
        self._steps_done, self._total_steps = steps_done, total_steps
        self.version = steps_done  # no engine has older weights
        self._deadlines: dict[int, float] = {}  # of the groups that are generating or queued
        self._queue: dict[int, Item] = {}  # in the order of finishing
        self.dropped = deque[Item]()  # for the caller to count and clear

    @property
    def pending(self) -> list[int]:
        """The groups that have started, and have been neither taken nor dropped."""
        return sorted(self._deadlines)

    @property
    def queued(self) -> int:
        return len(self._queue)

    def room(self) -> int:
        """How many groups may start now."""
        last_step = self._total_steps if self._drops else min(self._deadline(self.version), self._total_steps)
        unbooked = self._batch_size * int(last_step - self._steps_done) - len(self._deadlines)
        is_full = self.queued >= self._most_queued and not self._drops
        return 0 if is_full else max(min(unbooked, self._most_generating - len(self._deadlines) + self.queued), 0)

    def start(self, group: int) -> None:
        self._deadlines[group] = self._deadline(self.version)

    def finish(self, group: int, item: Item, oldest_version: int) -> None:
        self._deadlines[group], self._queue[group] = self._deadline(oldest_version), item
        self._drop_expired()
        if self._drops and self.queued > self._most_queued:
            self.dropped.append(self._remove(next(iter(self._queue))))

    def forget(self, group: int) -> None:
        """Another may take the place of a group that is of no use."""
        del self._deadlines[group]

    def take(self) -> list[Item] | None:
        """The next step's, in the order of their groups. None while it has to wait."""
        chosen = set(sorted(self._queue, key=self._deadlines.__getitem__)[: self._batch_size])
        if len(chosen) < self._batch_size or not (self._drops or self._others_have_time(chosen)):
            return None
        items = [self._remove(group) for group in sorted(chosen)]
        self._steps_done += 1
        self._drop_expired()
        return items

    def _others_have_time(self, chosen: set[int]) -> bool:
        others = sorted(deadline for group, deadline in self._deadlines.items() if group not in chosen)
        after_next = self._steps_done + 2
        return all(after_next + place // self._batch_size <= deadline for place, deadline in enumerate(others))

    def _deadline(self, version: int) -> float:
        return version + 1 + self._lag

    def _drop_expired(self) -> None:
        expired = [group for group in self._queue if self._deadlines[group] <= self._steps_done]
        self.dropped.extend(map(self._remove, expired))

    def _remove(self, group: int) -> Item:
        del self._deadlines[group]
        return self._queue.pop(group)
