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
    """1 or 0, by the built-in reward of the data source. verl's further arguments are for its code sandbox."""
    if (name := grader_name(data_source, RewardSettings())) not in GRADERS:
        raise ValueError(f"there is no built-in reward for the data source {data_source!r}")
    return _score(str(name), solution_str, ground_truth)


def gsm8k_score(
    solution_str: str,
    ground_truth: Any,
    method: Literal["strict", "flexible"] = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    """`score` for the right number, `format_score` for another, and 0 for none."""
    verdict = GRADERS[{"strict": "gsm8k", "flexible": "last_number"}[method]].judge(solution_str, ground_truth)
    return {"correct": score, "wrong": format_score}.get(verdict.outcome, 0.0)


def math_score(solution_str: str, ground_truth: Any) -> float:
    return _score("math", solution_str, ground_truth)


def countdown_score(solution_str: str, ground_truth: Any) -> float:
    return _score("countdown", solution_str, ground_truth)


def last_boxed(text: str) -> str | None:
    """What the last `\\boxed{...}` in the final answer of a response holds. A box in the thinking does not count."""
    return answers.last_boxed(final_answer(text).text)


def _score(grader: str, solution: str, ground_truth: Any) -> float:
    try:
        return float(GRADERS[grader].judge(solution, ground_truth).outcome == "correct")
    except TimeoutError:  # an answer that cannot be settled earns nothing
        return 0.0
