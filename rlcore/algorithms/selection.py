"""Which samples are trained on, and what their length does to their reward."""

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
    """Length never raises a reward, so the discount and `zero_reward` leave a negative one as it is.

    The overlong penalty comes last, or being cut off would pay more than stopping just in time.
    """
    algorithm, overlong, grade = settings.algorithm, settings.reward.overlong_buffer, episode.grade
    length, parts = len(episode.sampled_ids), grade.parts
    score = min(grade.score, grade.score * algorithm.reward_discount**length)
    if algorithm.cut_off.zero_reward and episode.truncated:
        score = min(score, 0.0)
    if overlong.enable:
        start = (overlong.max_resp_len or settings.data.max_response_length) - overlong.len
        parts = parts | {"overlong_reward": min(0.0, (start - length) / overlong.len * overlong.penalty_factor)}
        score += parts["overlong_reward"]
    return replace(episode, grade=replace(grade, score=score, parts=parts))


def ties(group: Sequence[Episode], settings: Settings) -> bool:
    """Whether all that were graded have one value of the filter's metric, and so have nothing to teach."""
    metric = settings.algorithm.filter_groups.metric

    def value(episode: Episode) -> float:
        grade, shaped = episode.grade, shape_reward(episode, settings).grade
        values = shaped.parts | dict.fromkeys(_TRAINED_REWARD, shaped.score)
        values |= {"score": grade.score, "acc": grade.accuracy}
        if metric not in values:
            raise UserError(
                f"algorithm.filter_groups.metric={metric} is no part of the reward.{suggest(metric, values)} "
                f"There are {', '.join(values)}."
            )
        return values[metric]

    return len({value(episode) for episode in group if not episode.grade.error}) < 2


def resample(scores: Tensor, settings: ResamplingSettings, seed: int) -> list[int]:
    """PF-PPO: as many rows as `scores` [rows] has, drawn with replacement."""
    match settings.reweight_method:
        case "pow":
            weights = scores.abs() ** settings.weight_pow
        case "max_min":
            weights = ((scores == scores.max()) | (scores == scores.min())).double()
        case "max_random":
            weights = torch.where(scores == scores.max(), 0.4, 0.1)
    generator = torch.Generator().manual_seed(seed)
    return (weights + 1e-8).multinomial(len(scores), replacement=True, generator=generator).tolist()
