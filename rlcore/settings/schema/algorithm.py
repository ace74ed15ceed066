"""Settings under `algorithm`."""

from typing import Annotated, Any, Literal

from rlcore.settings.schema.correction import CorrectionSettings
from rlcore.settings.schema.kinds import (
    Count,
    KLForm,
    NonNegative,
    Positive,
    Ratio,
    Section,
    Share,
    one_or_more,
    spelled,
)


class KLControlSettings(Section):
    type: Literal["fixed", "adaptive", "linear"] = "fixed"
    """How the KL penalty's coefficient changes: never, adaptively to hold `target_kl`, or linearly to `final_kl_coef`.
    """
    kl_coef: NonNegative = 0.001
    """The initial coefficient of the KL penalty."""
    target_kl: Positive = 0.1
    """For `adaptive`: the target KL divergence per token."""
    horizon: Count = 10000
    """For `adaptive`: the coefficient changes by at most 20% over this many episodes."""
    final_kl_coef: NonNegative = 0.0
    """For `linear`: the coefficient at the last step."""


class ResamplingSettings(Section):
    reweight_method: Literal["pow", "max_min", "max_random"] = "pow"
    """How samples are weighted. `pow`: a power of the absolute score. `max_min`: only the best and the worst are drawn.
    `max_random`: the best count four times as much as the others.
    """
    weight_pow: NonNegative = 2.0
    """For `pow`: the exponent."""


class FilterSettings(Section):
    enable: bool = False
    """Drop a group whose samples all have the same `metric`, and sample another prompt instead."""
    metric: str = "reward"
    """What the filter compares: the `reward` that is trained on, the `score` before length shaping, `acc`, or another
    part of the reward.
    """
    max_num_gen_batches: int = 0
    """A step samples at most this many times `data.gen_batch_size` prompts, then trains on what it has. 0: no limit."""


class RedrawSettings(Section):
    attempts: Count = 1
    """A step with no good sample is sampled again, up to this many times in all. The last attempt is kept."""
    good_accuracy: float = 1.0
    """A sample is good if its `acc`, or else its score, is at least this."""


class CutOffSettings(Section):
    mask: bool = False
    """Do not train on a response that was truncated at the length limit. Its reward still counts in its group."""
    zero_reward: bool = False
    """In training, cap the reward of a truncated response at 0."""


class AlgorithmSettings(Section):
    adv_estimator: Annotated[str, spelled(grpo_vectorized="grpo", rloo_vectorized="rloo")] = "grpo"
    """One of [the estimators](algorithms.md#estimators), or a plugin's. If this is left out and `critic.model.path` is
    set, it is `gae`.
    """
    estimator_kwargs: dict[str, Any] = {}
    """Further keyword arguments for a plugin's estimator."""
    norm_adv_by_std_in_grpo: bool = True
    """In `grpo`, `grpo_passk` and `gdpo`, divide by the group's standard deviation."""
    gdpo_reward_keys: Annotated[list[str], one_or_more] = []
    """For `gdpo`: the parts of the reward that are each normalised within their group."""
    gdpo_reward_weights: list[float] = []
    """For `gdpo`: a weight for each of those parts. Unset: all are 1."""
    gamma: Ratio = 1.0
    """The discount factor of `gae` and `reinforce_plus_plus`."""
    lam: Ratio = 1.0
    """GAE's lambda."""
    use_kl_in_reward: bool = False
    """Subtract a penalty for the KL divergence from the starting model from each token's reward."""
    kl_penalty: KLForm = "kl"
    """The KL estimator for the penalty in the reward."""
    use_pf_ppo: bool = False
    """With `gae`, resample the step's episodes with replacement, weighted as `pf_ppo` says."""
    reward_discount: Share = 1.0
    """In training, a positive reward is multiplied by this once for each token of its response."""
    zero_negative_advantages: bool = False
    """Set negative advantages to 0, so that only samples above their baseline are reinforced."""
    curriculum: bool = False
    """Skip a prompt in most epochs while it is always or never solved. See [the curriculum](curriculum.md)."""
    kl_ctrl: KLControlSettings = KLControlSettings()
    pf_ppo: ResamplingSettings = ResamplingSettings()
    filter_groups: FilterSettings = FilterSettings()
    redraw: RedrawSettings = RedrawSettings()
    cut_off: CutOffSettings = CutOffSettings()
    rollout_correction: CorrectionSettings = CorrectionSettings()
