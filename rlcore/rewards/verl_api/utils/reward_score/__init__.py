"""Stands in for `verl.utils.reward_score`."""

from collections.abc import Callable
from typing import Any

from rlcore.rewards.built_in.final_answer import final_answer
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.rewards.built_in.layout import thinks_then_boxes
from rlcore.rewards.code import judge as code
from rlcore.rewards.code.current_sandbox import current_sandbox
from rlcore.rewards.verl_api._answers import judge_response
from rlcore.rewards.verl_api.utils.reward_score import math_dapo, prime_math, search_r1_like_qa_em
from rlcore.settings.schema.reward import RewardSettings

__all__ = ["default_compute_score"]


def default_compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Any = None,
    sandbox_fusion_url: str | None = None,
    concurrent_semaphore: Any = None,
    memory_limit_mb: int | None = None,
    **kwargs: Any,
) -> float | dict[str, Any]:
    """1.0 or 0.0 by the data source's reward. DAPO's sources and `aime*` get the dict of `math_dapo.compute_score`.

    geo3k gives a tenth for the layout. Code gets the share of tests that pass. A sandbox argument that is None follows
    `reward.sandbox_fusion`.
    """
    if data_source in ("math_dapo", "math_dapo_reasoning", "math") or data_source.startswith("aime"):
        return math_dapo.compute_score(solution_str, ground_truth)
    if data_source.startswith("numina_"):
        return float(prime_math.compute_score(solution_str, ground_truth)[0])
    if data_source.startswith("searchR1_"):
        return search_r1_like_qa_em.compute_score(solution_str, ground_truth)
    grader = grader_name(data_source, RewardSettings())
    if grader is None or grader not in GRADERS:
        raise NotImplementedError(f"there is no built-in reward for the data source {data_source!r}")
    if GRADERS[grader].runs_code:
        sandbox = current_sandbox(sandbox_fusion_url, memory_limit_mb)
        return code.judge_final_answer(final_answer(solution_str), ground_truth, sandbox, concurrent_semaphore).credit
    is_correct = judge_response(grader, solution_str, ground_truth).outcome == "correct"
    share = GRADERS[grader].layout_share
    return (1 - share) * is_correct + share * thinks_then_boxes(solution_str)


_default_compute_score = default_compute_score


def get_default_compute_score(reward_name: str | None) -> Callable[..., Any]:
    return default_compute_score
