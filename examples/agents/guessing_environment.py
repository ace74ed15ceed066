"""A game in which the model finds a number from the hints "higher" and "lower". Each episode has its own instance.

Use it with `actor_rollout_ref.rollout.multi_turn.environment_path=examples/agents/guessing_environment.py`.
A row needs a prompt and a column `secret`, with a number from 1 to 100.
"""

from typing import Any

MAX_GUESSES = 7  # a binary search needs no more


class GuessingGame:
    def reset(self, secret: int, **row: Any) -> str:
        """Gets the row's columns. The text that it returns is added to the prompt."""
        self._secret = int(secret)
        self._guesses = 0
        self._has_won = False
        return f"\nI am thinking of a number from 1 to 100. Find it in at most {MAX_GUESSES} guesses."

    def guess(self, number: int) -> str:
        """Guesses the number, and says whether it is higher or lower.

        Args:
            number: A whole number from 1 to 100.
        """
        if self._has_won or self._guesses == MAX_GUESSES:
            return "The game is over."
        self._guesses += 1
        self._has_won = number == self._secret
        if self._has_won:
            return "Correct."
        return "Higher." if number < self._secret else "Lower."

    def get_reward(self) -> float:
        return float(self._has_won)
