"""The run's place in its training data."""

from collections.abc import Iterable
from typing import Any

from rlcore.checkpoint import Progress
from rlcore.data.order import epoch_size, row_at
from rlcore.data.prompts import PromptSet
from rlcore.settings.schema import Settings
from rlcore.types import Prompt


class PromptSource:
    """A prompt is known by its position in the run. Those that a checkpoint had started and not trained come first."""

    def __init__(self, prompts: PromptSet, settings: Settings, start: Progress) -> None:
        self._prompts, self._batch_size, self._seed = prompts, settings.data.train_batch_size, settings.data_seed
        # A resumed run may have another batch size, and so another size of epoch.
        self._epoch_size = size = epoch_size(len(prompts), self._batch_size)
        self._next = start.epoch * size + min(start.place, size)
        self._again = [epoch * size + place for epoch, place in start.pending if place < size]

    @property
    def epoch(self) -> int:
        """Of the last prompt that was used."""
        return (self._next - 1) // self._epoch_size

    def peek(self, count: int, skip: int = 0) -> dict[int, Prompt]:
        """The coming prompts, by position, in order."""
        again = len(self._again)
        positions = (self._again[i] if i < again else self._next + i - again for i in range(skip, skip + count))
        return {at: self._prompts[row_at(at, len(self._prompts), self._batch_size, self._seed)] for at in positions}

    def advance(self, count: int) -> None:
        self._next += max(count - len(self._again), 0)
        del self._again[:count]

    def place(self, pending: Iterable[int] = ()) -> dict[str, Any]:
        """Its fields of `Progress`. `pending` are the positions of prompts that a resume would have to draw again."""
        epoch, place = divmod(self._next, self._epoch_size)
        again = [divmod(position, self._epoch_size) for position in sorted([*pending, *self._again])]
        return {"epoch": epoch, "place": place, "pending": again}
