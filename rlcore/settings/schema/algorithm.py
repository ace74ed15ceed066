"""Settings under `algorithm`."""

from typing import Annotated, Any, Literal

from rlcore.settings.kinds import (
    Count,
    KLForm,
    NonNegative,
    Positive,
    Ratio,
    Section,
    Share,
    spelled,
)


class KLControlSettings(Section):
    type: Literal["fixed", "adaptive", "linear"] = "fixed"
    """How the coefficient moves: not at all, so as to hold `target_kl`, or to `final_kl_coef` at the last step."""
    kl_coef: NonNegative = 0.001
    """The coefficient at the start."""
    target_kl: Positive = 0.1
    """For `adaptive`: the KL of a token to aim for."""
    horizon: Count = 10000
    """For `adaptive`: the coefficient moves by at most a fifth over this many sequences."""
    final_kl_coef: NonNegative = 0.0
    """For `linear`."""


class ResamplingSettings(Section):
    reweight_method: Literal["pow", "max_min", "max_random"] = "pow"
    """A sample's weight: its score's size to a power; 1 for the best and worst alone; or 4 for the best to 1."""
    weight_pow: NonNegative = 2.0
    """That power."""


class FilterSettings(Section):
    enable: bool = False
    """Drop a group whose samples all tie, and draw another prompt in its place."""
    metric: str = "reward"
    """What ties: the `reward` that is trained on, the `score` before length counts, `acc`, or another part."""
    max_num_gen_batches: int = 0
    """A step draws at most this many times `data.gen_batch_size` prompts, then trains on what it has. 0: no limit."""


class RedrawSettings(Section):
    attempts: Count = 1
    """A step with no good sample is sampled again, up to this many times in all. The last attempt is kept."""
    good_accuracy: float = 1.0
    """A sample is good if its `acc`, or else its score, is at least this."""


class CutOffSettings(Section):
    mask: bool = False
    """A response that was cut off at the limit is not trained on. Its reward still counts in its group."""
    zero_reward: bool = False
    """Its reward in training is 0, unless it is lower already."""


class CorrectionSettings(Section):
    rollout_is: Literal["token", "sequence"] | None = None
    """Weight the policy loss by the trainer's probability over the sampler's. Unset: `token` under lag, else none."""
    rollout_is_threshold: Positive = 2.0
    """The largest weight."""
    rollout_is_batch_normalize: bool = False
    """Divide the weights by their mean over the step."""
    bypass_mode: bool = False
    """Take the sampler's log-probs as the old ones. There are then no weights. Under lag it learns more slowly."""

    @property
    def normalizes_weights(self) -> bool:
        return self.rollout_is is not None and self.rollout_is_batch_normalize


class AlgorithmSettings(Section):
    adv_estimator: Annotated[str, spelled(grpo_vectorized="grpo", rloo_vectorized="rloo")] = "grpo"
    """One of [the estimators](algorithms.md#estimators), or a plugin's. Left out, `critic.model.path` means `gae`."""
    estimator_kwargs: dict[str, Any] = {}
    """Further keyword arguments for a plugin's estimator."""
    norm_adv_by_std_in_grpo: bool = True
    """In `grpo` and `grpo_passk`, divide by the group's standard deviation."""
    gamma: Ratio = 1.0
    """The discount of `gae` and `reinforce_plus_plus`."""
    lam: Ratio = 1.0
    """GAE's lambda."""
    use_kl_in_reward: bool = False
    """Take the KL divergence from the starting model off each token's reward."""
    kl_penalty: KLForm = "kl"
    """Its estimate."""
    use_pf_ppo: bool = False
    """With `gae`, train on a draw with replacement from the step's samples, weighted by `pf_ppo`."""
    reward_discount: Share = 1.0
    """In training, a positive reward is multiplied by this once for each token of its response."""
    zero_negative_advantages: bool = False
    """Learn from the samples that did better than their baseline alone."""
    kl_ctrl: KLControlSettings = KLControlSettings()
    pf_ppo: ResamplingSettings = ResamplingSettings()
    filter_groups: FilterSettings = FilterSettings()
    redraw: RedrawSettings = RedrawSettings()
    cut_off: CutOffSettings = CutOffSettings()
    rollout_correction: CorrectionSettings = CorrectionSettings()
