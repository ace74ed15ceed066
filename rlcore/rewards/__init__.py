"""Rewards. The names here are public: a reward file may build on them."""

from typing import Any, Literal

from rlcore.rewards.built_in import answers
from rlcore.rewards.built_in.final_answer import final_answer
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.rewards.code.current_sandbox import current_sandbox
from rlcore.sandbox import RunResult
from rlcore.settings.schema.reward import RewardSettings

__all__ = [
    "code_score",
    "countdown_score",
    "default_compute_score",
    "gsm8k_score",
    "last_boxed",
    "math_score",
    "run_python",
]


def default_compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
) -> float:
    """Returns the score of the data source's built-in reward: 1 or 0, or for code the share of tests that pass."""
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


def code_score(solution_str: str, ground_truth: Any) -> float:
    """Returns the share of the tests that the response's program passes, as the built-in `code` reward does."""
    return _score("code", solution_str, ground_truth)


def run_python(code: str, stdin: str = "", timeout_seconds: float = 10.0) -> RunResult:
    """Runs `code` in the run's sandbox, and blocks until it has ended. Raises `SandboxError` if the sandbox fails."""
    return current_sandbox().run(code, stdin, timeout_seconds)


def last_boxed(text: str) -> str | None:
    """Returns the content of the last `\\boxed{...}` in a response's final answer, ignoring its thinking."""
    return answers.last_boxed(final_answer(text).text)


def _score(grader: str, solution: str, ground_truth: Any) -> float:
    try:
        return GRADERS[grader].judge(solution, ground_truth).credit
    except TimeoutError:  # an answer that cannot be checked in time scores 0
        return 0.0
