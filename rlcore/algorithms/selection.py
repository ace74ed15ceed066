"""Length-based reward shaping, the group filter and resampling."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlcore.errors import UserError, suggest
from rlcore.settings.schema import Settings
from rlcore.settings.schema.algorithm import ResamplingSettings
from rlcore.types import Episode

_TRAINED_REWARD = ("reward", "seq_reward", "seq_final_reward")


def shape_reward(episode: Episode, settings: Settings) -> Episode:
    """Returns the episode with the length discount, the truncation rule and the overlong penalty applied.

    Length must never raise a reward, so the discount and `zero_reward` leave a negative score unchanged. The overlong
    penalty is applied last. Otherwise a truncated response could earn more than one that stops just in time.
    """
    algorithm = settings.algorithm
    overlong = settings.reward.overlong_buffer
    grade = episode.grade
    length = len(episode.sampled_ids)
    parts = grade.parts
    score = min(grade.score, grade.score * algorithm.reward_discount**length)
    if algorithm.cut_off.zero_reward and episode.truncated:
        score = min(score, 0.0)
    if overlong.enable:
        start = (overlong.max_resp_len or settings.data.max_response_length) - overlong.len
        parts = parts | {"overlong_reward": min(0.0, (start - length) / overlong.len * overlong.penalty_factor)}
        score += parts["overlong_reward"]
    return replace(episode, grade=replace(grade, score=score, parts=parts))


def ties(group: Sequence[Episode], settings: Settings) -> bool:
    """Returns whether all graded episodes have the same value of the filter's metric, and so give no signal."""
    metric = settings.algorithm.filter_groups.metric

    def value(episode: Episode) -> float:
        grade = episode.grade
        shaped = shape_reward(episode, settings).grade
        values = shaped.parts | dict.fromkeys(_TRAINED_REWARD, shaped.score)
        values |= {"score": grade.score, "acc": grade.accuracy}
        if metric not in values:
            raise UserError(
                f"algorithm.filter_groups.metric={metric} is not a part of the reward.{suggest(metric, values)} "
                f"The choices are {', '.join(values)}."
            )
        return values[metric]

    return len({value(episode) for episode in group if not episode.grade.error}) < 2


def resample(scores: Tensor, settings: ResamplingSettings, seed: int) -> list[int]:
    """Draws as many indices as `scores` [episodes] has, with replacement and weighted by score, as in PF-PPO."""
    match settings.reweight_method:
        case "pow":
            weights = scores.abs() ** settings.weight_pow
        case "max_min":
            weights = ((scores == scores.max()) | (scores == scores.min())).double()
        case "max_random":
            weights = torch.where(scores == scores.max(), 0.4, 0.1)
    generator = torch.Generator().manual_seed(seed)
    return (weights + 1e-8).multinomial(len(scores), replacement=True, generator=generator).tolist()
