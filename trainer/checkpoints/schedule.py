"""Decides when a checkpoint is due: by step for regular ones, and by time for recovery ones."""

import time
from collections.abc import Callable

from rlcore.settings.schema.trainer import DEFAULT_AUTOSAVE_MINUTES, TrainerSettings

# The default interval is at least this many times as long as training waited for the last save, so that saving
# takes under 2% of a run.
_TRAINING_TO_SAVING_RATIO = 60


class SaveSchedule:
    def __init__(
        self, settings: TrainerSettings, total_steps: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._save_freq = settings.save_freq
        self._autosave_minutes = settings.autosave_minutes
        self._total_steps = total_steps
        self._clock = clock
        self._last_save = clock()
        self._last_step_end = clock()
        self._seconds_waited = 0.0

    @property
    def autosaves(self) -> bool:
        return self._autosave_minutes > 0

    @property
    def interval_seconds(self) -> float:
        """The time between recovery checkpoints."""
        seconds = 60 * self._autosave_minutes
        if self._autosave_minutes == DEFAULT_AUTOSAVE_MINUTES:
            return max(seconds, _TRAINING_TO_SAVING_RATIO * self._seconds_waited)
        return seconds

    def is_regular(self, step: int) -> bool:
        """Whether a checkpoint of `step`, if one is written, stays when newer ones arrive."""
        return step == self._total_steps or self._is_on_save_freq(step)

    def end_step(self, step: int, has_checkpoint: bool) -> bool:
        """Notes that `step` has ended, and returns whether to save it.

        A run that has any checkpoint saves its last step, so that it can be lengthened.
        """
        now = self._clock()
        step_seconds = now - self._last_step_end
        self._last_step_end = now
        if step == 0:
            return False
        if self._is_on_save_freq(step):
            return True
        if step == self._total_steps:
            return has_checkpoint or self._save_freq > 0 or self._is_overdue(now)
        return self._is_overdue(now + step_seconds)  # the next chance comes only after another step

    def note_save(self, seconds_waited: float) -> None:
        """Starts a new interval. `seconds_waited` is how long the save held training up."""
        self._last_save = self._clock()
        self._last_step_end = self._last_save
        self._seconds_waited = seconds_waited

    def _is_on_save_freq(self, step: int) -> bool:
        return self._save_freq > 0 and step % self._save_freq == 0

    def _is_overdue(self, moment: float) -> bool:
        return self.autosaves and moment - self._last_save >= self.interval_seconds
