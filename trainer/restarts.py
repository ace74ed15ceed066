"""Counts a launch's restarts, of one engine or of all the workers."""

from dataclasses import dataclass

NEW_NODE_SECONDS = 600  # the least that a restart waits for its devices


@dataclass
class Restarts:
    most: int
    used: int = 0

    def take(self) -> str | None:
        """The next one in words, if there is one left."""
        if self.used == self.most:
            return None
        self.used += 1
        return f"Restart {self.used} of {self.most}"
