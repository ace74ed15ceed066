"""A built-in reward's verdict on one response, before it is turned into a score."""

from dataclasses import dataclass
from typing import Any, Literal

Outcome = Literal["correct", "wrong", "no_answer", "unparsable"]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    answer: str | None = None  # normalised, so that equal values count together in a majority vote
    partial_credit: float = 0.0  # for a wrong answer, the share of a right one's score that it earns

    @property
    def credit(self) -> float:
        """The score on a scale from 0 to 1."""
        return 1.0 if self.outcome == "correct" else self.partial_credit


NO_ANSWER = Verdict("no_answer")
UNPARSABLE = Verdict("unparsable")


def judged(is_right: bool, answer: str) -> Verdict:
    return Verdict("correct" if is_right else "wrong", answer)


class BadGroundTruth(ValueError):
    """The row's ground truth cannot be used. This is an error in the data, not in the response."""

    def __init__(self, ground_truth: Any, wanted: str) -> None:
        super().__init__(f"the ground truth {str(ground_truth)[:200]!r} is not {wanted}")


def accepted_answers(ground_truth: Any) -> list[str]:
    """Returns the correct answers as text. A list gives several, and a float such as 2.0 becomes "2"."""
    if isinstance(ground_truth, str) and ground_truth.strip():
        return [ground_truth.strip()]
    truths = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    texts = [str(truth).removesuffix(".0") if isinstance(truth, float) else str(truth).strip() for truth in truths]
    if not all(texts) or not texts or any(t is None or t != t or isinstance(t, dict | list) for t in truths):
        raise BadGroundTruth(ground_truth, "an answer or a list of answers")
    return texts
