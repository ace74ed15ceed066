"""Counts a launch's restarts, of one engine or of all the workers."""

from dataclasses import dataclass

NEW_NODE_SECONDS = 600  # a restart waits at least this long for its devices


@dataclass
class Restarts:
    most: int
    used: int = 0

    def take(self) -> str | None:
        """Uses up one restart and returns its label, such as "Restart 1 of 2". Returns None if none is left."""
        if self.used == self.most:
            return None
        self.used += 1
        return f"Restart {self.used} of {self.most}"
