"""The schedule at a staleness of 0, which is synchronous training."""

import math
from collections import deque
from typing import Generic

from rlcore.pipeline.schedule import Item


class InOrderSchedule(Generic[Item]):
    """A step takes the first groups that are not rejected, in the order in which they started.

    So the step does not depend on which group finishes first, or on how many were started at once.
    """

    def __init__(
        self, batch_size: int, at_once: int, most_sampled: int | None, most_generating: int | None, total_steps: int
    ) -> None:
        """Up to `at_once` groups are generating or useful at a time, and a step starts `most_sampled` at most."""
        self._batch_size = batch_size
        self._at_once = at_once
        self._most_sampled = most_sampled or math.inf
        self._most_generating = most_generating or math.inf
        self._total_steps = total_steps
        self.rejected = deque[Item]()
        self.dropped = deque[Item]()  # nothing gets old here
        self._is_open = False  # the engines have the weights that the coming step starts from
        self._begin_step()

    @property
    def pending(self) -> list[int]:
        return list(self._uncounted)

    @property
    def queued(self) -> int:
        return len(self._accepted)

    def publish(self, version: int) -> None:
        self._is_open = version < self._total_steps

    def room(self) -> int:
        if not self._is_open or self._useful >= self._batch_size:
            return 0
        limits = (
            self._at_once - self._useful - self._generating,
            self._most_generating - self._generating,
            self._most_sampled - self._started,
        )
        return int(max(min(limits), 0))

    def start(self, group: int) -> None:
        self._uncounted.append(group)
        self._started += 1
        self._generating += 1

    def finish(self, group: int, item: Item, oldest_version: int) -> None:
        self._useful += 1
        self._note_end(group, item, is_useful=True)

    def reject(self, group: int, item: Item, oldest_version: int) -> None:
        self._note_end(group, item, is_useful=False)

    def take(self) -> tuple[list[Item], list[int]] | None:
        has_started_all = self._started >= self._most_sampled and not self._uncounted
        if len(self._accepted) < self._batch_size and not has_started_all:
            return None
        result = self._accepted, list(self._uncounted)
        self._is_open = False
        self._begin_step()
        return result

    def _begin_step(self) -> None:
        self._uncounted = deque[int]()  # the groups that have started, from the first that is not counted yet
        self._ended: dict[int, tuple[Item, bool]] = {}  # those of them that have ended, and whether each is useful
        self._accepted: list[Item] = []
        self._started = 0
        self._generating = 0
        self._useful = 0

    def _note_end(self, group: int, item: Item, is_useful: bool) -> None:
        """A group counts only once all that started before it have ended."""
        self._generating -= 1
        self._ended[group] = (item, is_useful)
        while self._uncounted and self._uncounted[0] in self._ended and len(self._accepted) < self._batch_size:
            first, first_is_useful = self._ended.pop(self._uncounted.popleft())
            if first_is_useful:
                self._accepted.append(first)
            else:
                self.rejected.append(first)
