"""Length-based reward shaping, the group filter and resampling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from rlcore.errors import UserError, suggest
from rlcore.settings.schema import Settings
from rlcore.settings.schema.algorithm import ResamplingSettings
from rlcore.settings.schema.reward import OverlongSettings
from rlcore.types import Episode

_TRAINED_REWARD = ("reward", "seq_reward", "seq_final_reward")


@dataclass(frozen=True)
class RewardShaping:
    """The length discount, the truncation rule and the overlong penalty.

    Length must never raise a reward, so the discount and `zero_truncated` leave a negative score unchanged. The
    overlong penalty is applied last. Otherwise a truncated response could earn more than one that stops just in time.
    """

    discount: float  # for each token
    zero_truncated: bool
    overlong: OverlongSettings
    response_limit: int

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            discount=settings.algorithm.reward_discount,
            zero_truncated=settings.algorithm.cut_off.zero_reward,
            overlong=settings.reward.overlong_buffer,
            response_limit=settings.data.max_response_length,
        )

    def apply(self, episode: Episode) -> Episode:
        overlong = self.overlong
        grade = episode.grade
        length = len(episode.sampled_ids)
        parts = grade.parts
        score = min(grade.score, grade.score * self.discount**length)
        if self.zero_truncated and episode.truncated:
            score = min(score, 0.0)
        if overlong.enable:
            start = (overlong.max_resp_len or self.response_limit) - overlong.len
            parts = parts | {"overlong_reward": min(0.0, (start - length) / overlong.len * overlong.penalty_factor)}
            score += parts["overlong_reward"]
        return replace(episode, grade=replace(grade, score=score, parts=parts))


def ties(group: Sequence[Episode], metric: str, shaping: RewardShaping) -> bool:
    """Returns whether all graded episodes have the same value of the filter's metric, and so give no signal."""

    def value(episode: Episode) -> float:
        grade = episode.grade
        shaped = shaping.apply(episode).grade
        values = shaped.parts | dict.fromkeys(_TRAINED_REWARD, shaped.score)
        values |= {"score": grade.score, "acc": grade.accuracy}
        if metric not in values:
            raise UserError(
                f"algorithm.filter_groups.metric={metric} is not a part of the reward.{suggest(metric, values)} "
                f"The choices are {', '.join(values)}."
            )
        return values[metric]

    return len({value(episode) for episode in group if episode.grade.applies and not episode.grade.error}) < 2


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
