"""Tracks the run's position in its training data."""

from collections.abc import Callable, Collection, Iterable
from itertools import count, islice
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
        self._skips: Callable[[int, int], bool] = lambda row, epoch: False
        self._skipped_from: dict[int, int] = {}  # for a task that follows skipped positions, the first of those

    @property
    def epoch(self) -> int:
        """The epoch of the last task that was taken."""
        return (self._next - 1) // self._epoch_size

    def row_at(self, position: int) -> int:
        return row_at(position, len(self._prompts), self._batch_size, self._seed)

    def skip_where(self, skips: Callable[[int, int], bool]) -> None:
        """From now on, passes over each position for which `skips(row, epoch)` is true."""
        self._skips = skips
        self._skipped_from.clear()

    def peek(self, number: int) -> dict[int, Item]:
        """The coming tasks, by position, in order."""
        rows = {position: self.row_at(position) for position in self._again[:number]}
        coming = ((position, self.row_at(position)) for position in count(self._next))
        drawn = ((position, row) for position, row in coming if not self._skips(row, position // self._epoch_size))
        rows.update(islice(drawn, number - len(rows)))
        return {position: self._prompts[row] for position, row in rows.items()}

    def take(self, number: int) -> dict[int, Item]:
        tasks = self.peek(number)
        for position in islice(tasks, len(self._again), None):
            if position > self._next:
                self._skipped_from[position] = self._next
            self._next = position + 1
        del self._again[:number]
        return tasks

    def give_back(self, positions: Collection[int]) -> None:
        """Puts tasks that were taken in front of the coming ones.

        The skips before them are undone too. So the place does not depend on how many tasks were started in vain.
        """
        if not positions:
            return
        self._again = sorted({position for position in (*self._again, *positions) if position < self._next})
        while self._again and self._again[-1] == self._next - 1:
            last = self._again.pop()
            self._next = self._skipped_from.pop(last, last)

    def place(self, pending: Iterable[int] = ()) -> dict[str, Any]:
        """Returns the data position as fields of `Progress`. A resume samples the tasks at `pending` again."""
        epoch, place = divmod(self._next, self._epoch_size)
        again = [divmod(position, self._epoch_size) for position in sorted([*pending, *self._again])]
        return {"epoch": epoch, "place": place, "pending": again}
