"""What a built-in reward makes of one response, before that becomes a score."""

from dataclasses import dataclass
from typing import Any, Literal

Outcome = Literal["correct", "wrong", "no_answer", "unparsable"]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    answer: str | None = None  # spelled alike for equal values, so that they vote together


NO_ANSWER, UNPARSABLE = Verdict("no_answer"), Verdict("unparsable")


def judged(is_right: bool, answer: str) -> Verdict:
    return Verdict("correct" if is_right else "wrong", answer)


class BadGroundTruth(ValueError):
    """A fault of the row, and not of the response."""

    def __init__(self, ground_truth: Any, wanted: str) -> None:
        super().__init__(f"the ground truth {str(ground_truth)[:200]!r} is not {wanted}")


def accepted_answers(ground_truth: Any) -> list[str]:
    """As text. A list holds answers that are each right, and a whole float loses its `.0`."""
    if isinstance(ground_truth, str) and (text := ground_truth.strip()):
        return [text]
    truths = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    texts = [str(truth).removesuffix(".0") if isinstance(truth, float) else str(truth).strip() for truth in truths]
    if not all(texts) or not texts or any(t is None or t != t or isinstance(t, dict | list) for t in truths):
        raise BadGroundTruth(ground_truth, "an answer or a list of answers")
    return texts
