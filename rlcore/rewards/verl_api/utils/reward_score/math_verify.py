"""Stands in for `verl.utils.reward_score.math_verify`."""

from typing import Any

from rlcore.rewards.built_in.graders import GRADERS
from rlcore.rewards.built_in.verdict import BadGroundTruth, accepted_answers


def compute_score(model_output: str, ground_truth: Any, timeout_score: float = 0, timeout: float = 30.0) -> float:
    """1.0 or 0.0, or `timeout_score` for an answer that cannot be settled within the maths reward's own time limit.

    The answer need not be boxed: math-verify then looks for it in the text after any thinking.
    """
    try:
        verdict = GRADERS["math"].judge(model_output, ground_truth)
    except TimeoutError:
        return timeout_score
    except BadGroundTruth:
        return 0.0
    reply = model_output.rpartition("</think>")[2]
    if verdict.outcome != "no_answer" or "<think>" in reply:
        return float(verdict.outcome == "correct")

    from math_verify import parse, verify  # only rewards that need sympy wait for it

    answer = parse(reply)
    return float(any(verify(parse(f"\\boxed{{{truth}}}"), answer) for truth in accepted_answers(ground_truth)))
