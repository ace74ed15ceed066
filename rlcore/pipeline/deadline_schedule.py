"""The schedule where samples may lag. It keeps every trained token within the bound on lag.

Version v is the weights after step v. Step s starts from version s - 1, so its tokens of version v have lag s - 1 - v.
"""

import math
from collections import deque
from typing import Generic

from rlcore.pipeline.schedule import Item
from rlcore.settings.schema.pipeline import PipelineSettings


class DeadlineSchedule(Generic[Item]):
    """Each group has a deadline: the last step that may train on it.

    Unless groups may be dropped, they are admitted and taken only so that every one can meet its deadline.
    """

    def __init__(
        self,
        settings: PipelineSettings,
        batch_size: int,
        steps_done: int,
        total_steps: int,
        most_sampled: int | None = None,
    ) -> None:
        """A step replaces the groups that the filter rejects until it has started `most_sampled` groups."""
        self._lag = math.inf if settings.lag_bound is None else settings.lag_bound
        self._drops = settings.when_full == "drop_oldest"
        self._batch_size = batch_size
        self._max_generating, self._max_queued = settings.limits(batch_size)
        self._max_rejections = (most_sampled or math.inf) - batch_size
        self._steps_done = steps_done
        self._total_steps = total_steps
        self.version = steps_done  # no engine has older weights
        self._deadlines: dict[int, float] = {}  # of the groups that are generating or queued
        self._queue: dict[int, Item | None] = {}  # in finishing order; None is an empty slot in a step
        self._rejections = 0  # since the last step
        self.rejected = deque[Item]()
        self.dropped = deque[Item]()

    @property
    def pending(self) -> list[int]:
        """The groups that have started, and have been neither taken nor dropped."""
        return sorted(self._deadlines)

    @property
    def queued(self) -> int:
        return len(self._queue)

    def publish(self, version: int) -> None:
        self.version = version

    def room(self) -> int:
        """How many groups may start now."""
        last_step = self._total_steps if self._drops else min(self._deadline(self.version), self._total_steps)
        if self.queued >= self._max_queued and not self._drops:
            return 0
        free_step_slots = self._batch_size * int(last_step - self._steps_done) - len(self._deadlines)
        free_generating_slots = self._max_generating - len(self._deadlines) + self.queued
        return max(min(free_step_slots, free_generating_slots), 0)

    def start(self, group: int) -> None:
        self._deadlines[group] = self._deadline(self.version)

    def finish(self, group: int, item: Item | None, oldest_version: int) -> None:
        self._deadlines[group] = self._deadline(oldest_version)
        self._queue[group] = item
        self._drop_expired()
        if self._drops and self.queued > self._max_queued:
            self.dropped.extend(self._remove([next(iter(self._queue))]))

    def reject(self, group: int, item: Item, oldest_version: int) -> None:
        self.rejected.append(item)
        self._rejections += 1
        if self._rejections > self._max_rejections and self.queued < self._batch_size:
            self.finish(group, None, oldest_version)
        else:
            del self._deadlines[group]

    def take(self) -> tuple[list[Item], list[int]] | None:
        """Takes the groups with the earliest deadlines, in task order. No group has to be started again later."""
        chosen = set(sorted(self._queue, key=lambda group: self._deadlines[group])[: self._batch_size])
        if len(chosen) < self._batch_size or not (self._drops or self._others_have_time(chosen)):
            return None
        items = self._remove(sorted(chosen))
        self._steps_done += 1
        self._rejections = 0
        self._drop_expired()
        return items, []

    def _others_have_time(self, chosen: set[int]) -> bool:
        """Returns whether all other groups can still meet their deadlines if the next step takes `chosen`."""
        others = sorted(deadline for group, deadline in self._deadlines.items() if group not in chosen)
        after_next = self._steps_done + 2
        return all(after_next + place // self._batch_size <= deadline for place, deadline in enumerate(others))

    def _deadline(self, version: int) -> float:
        return version + 1 + self._lag

    def _drop_expired(self) -> None:
        expired = [group for group in self._queue if self._deadlines[group] <= self._steps_done]
        self.dropped.extend(self._remove(expired))

    def _remove(self, groups: list[int]) -> list[Item]:
        for group in groups:
            del self._deadlines[group]
        items = [self._queue.pop(group) for group in groups]
        return [item for item in items if item is not None]
