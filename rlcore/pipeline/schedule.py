"""What the rollout buffer asks of a schedule: when a group may start, and which groups a step takes.

A group is known by its task's position in the run. Version v is the weights after step v.
"""

from collections import deque
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Schedule(Protocol[Item]):
    rejected: deque[Item]  # by the group filter, and counted towards the coming step. The caller empties it
    dropped: deque[Item]  # for being too old or too many. The caller empties it

    @property
    def pending(self) -> list[int]:
        """The groups that have started, and that a later step may still take."""

    @property
    def queued(self) -> int:
        """The number of finished groups that wait for a step."""

    def publish(self, version: int) -> None:
        """Notes that no engine has older weights than `version`."""

    def room(self) -> int:
        """How many groups may start now."""

    def start(self, group: int) -> None: ...

    def finish(self, group: int, item: Item, oldest_version: int) -> None:
        """Queues a finished group, whose oldest token was sampled by `oldest_version`."""

    def reject(self, group: int, item: Item, oldest_version: int) -> None:
        """Gives the place of a finished group to another, unless the step has drawn as many as it may."""

    def take(self) -> tuple[list[Item], list[int]] | None:
        """Returns the next step's groups, and those that were started in vain and must be drawn again later.

        Returns None while the step has to wait.
        """
