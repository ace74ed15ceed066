"""Stands in for `verl.utils.reward_score.prime_math.math_normalize`."""

from rlcore.rewards.verl_api._answers import without_text_commands, without_unit
from rlcore.rewards.verl_api.utils.reward_score.math_reward import strip_string


def normalize_answer(answer: str | None) -> str | None:
    """An answer in a standard spelling, for callers that compare answers as text."""
    return None if answer is None else strip_string(without_text_commands(without_unit(answer)))
