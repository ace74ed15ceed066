"""Tracks the run's position in its training data."""

from collections.abc import Collection, Iterable
from typing import Any, Generic, Protocol, TypeVar

from rlcore.checkpoint import Progress
from rlcore.data.order import epoch_size, row_at

Item = TypeVar("Item", covariant=True)  # a `Task`, or an example of supervised data


class Rows(Protocol[Item]):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Item: ...


class TaskSource(Generic[Item]):
    """Hands out tasks, each known by its position in the run. Those that were started and not trained come first."""

    def __init__(self, prompts: Rows[Item], batch_size: int, seed: int | None, start: Progress) -> None:
        """Without a `seed`, the tasks keep the order of the files."""
        self._prompts = prompts
        self._batch_size = batch_size
        self._seed = seed
        # A resumed run may have another batch size, and so another size of epoch.
        self._epoch_size = epoch_size(len(prompts), batch_size)
        self._next = start.epoch * self._epoch_size + min(start.place, self._epoch_size)
        self._again = [epoch * self._epoch_size + place for epoch, place in start.pending if place < self._epoch_size]

    @property
    def epoch(self) -> int:
        """The epoch of the last task that was taken."""
        return (self._next - 1) // self._epoch_size

    def peek(self, count: int) -> dict[int, Item]:
        """The coming tasks, by position, in order."""
        again = self._again[:count]
        positions = [*again, *range(self._next, self._next + count - len(again))]
        rows = len(self._prompts)
        return {position: self._prompts[row_at(position, rows, self._batch_size, self._seed)] for position in positions}

    def take(self, count: int) -> dict[int, Item]:
        tasks = self.peek(count)
        self._next += max(count - len(self._again), 0)
        del self._again[:count]
        return tasks

    def give_back(self, positions: Collection[int]) -> None:
        """Puts tasks that were taken in front of the coming ones."""
        if not positions:
            return
        self._again = sorted({position for position in (*self._again, *positions) if position < self._next})
        while self._again and self._again[-1] == self._next - 1:
            self._next = self._again.pop()

    def place(self, pending: Iterable[int] = ()) -> dict[str, Any]:
        """Returns the data position as fields of `Progress`. A resume samples the tasks at `pending` again."""
        epoch, place = divmod(self._next, self._epoch_size)
        again = [divmod(position, self._epoch_size) for position in sorted([*pending, *self._again])]
        return {"epoch": epoch, "place": place, "pending": again}
