"""Rewards. The names here are public: a reward file may build on them."""

from typing import Any, Literal

from rlcore.rewards.built_in import answers
from rlcore.rewards.built_in.final_answer import final_answer
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.settings.schema.reward import RewardSettings

__all__ = ["countdown_score", "default_compute_score", "gsm8k_score", "last_boxed", "math_score"]


def default_compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
) -> float:
    """Returns 1 or 0 from the data source's built-in reward. verl's code sandbox arguments are ignored."""
    name = grader_name(data_source, RewardSettings())
    if name not in GRADERS:
        raise ValueError(f"there is no built-in reward for the data source {data_source!r}")
    return _score(str(name), solution_str, ground_truth)


def gsm8k_score(
    solution_str: str,
    ground_truth: Any,
    method: Literal["strict", "flexible"] = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    """Returns `score` for the correct number, `format_score` for a wrong number, and 0 for no number."""
    verdict = GRADERS[{"strict": "gsm8k", "flexible": "last_number"}[method]].judge(solution_str, ground_truth)
    return {"correct": score, "wrong": format_score}.get(verdict.outcome, 0.0)


def math_score(solution_str: str, ground_truth: Any) -> float:
    """Returns 1 if the built-in `math` reward accepts the response, and otherwise 0."""
    return _score("math", solution_str, ground_truth)


def countdown_score(solution_str: str, ground_truth: Any) -> float:
    """Returns 1 if the built-in `countdown` reward accepts the response, and otherwise 0."""
    return _score("countdown", solution_str, ground_truth)


def last_boxed(text: str) -> str | None:
    """Returns the content of the last `\\boxed{...}` in a response's final answer, ignoring its thinking."""
    return answers.last_boxed(final_answer(text).text)


def _score(grader: str, solution: str, ground_truth: Any) -> float:
    try:
        return float(GRADERS[grader].judge(solution, ground_truth).outcome == "correct")
    except TimeoutError:  # an answer that cannot be checked in time scores 0
        return 0.0
