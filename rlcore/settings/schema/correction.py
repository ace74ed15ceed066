"""Settings under `algorithm.rollout_correction`."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from rlcore.settings.schema.kinds import Section

RejectionMode = Literal[
    "token_k1", "token_k2", "token_k3",
    "seq_sum_k1", "seq_sum_k2", "seq_sum_k3",
    "seq_mean_k1", "seq_mean_k2", "seq_mean_k3",
    "seq_max_k2", "seq_max_k3",
]  # fmt: skip


def bounds_of(threshold: float | str) -> tuple[float | None, float]:
    """Reads a number as an upper bound, and the text LOW_HIGH as both bounds."""
    low, _, high = str(threshold).rpartition("_")
    return float(low) if low else None, float(high)


def _check_threshold(threshold: float | str) -> float | str:
    try:
        low, high = bounds_of(threshold)
    except ValueError:
        raise ValueError("use a number, or a range such as 0.5_2.0") from None
    if not 0 < (high if low is None else low) <= high < math.inf:
        raise ValueError("its bounds must be positive, with the lower one first")
    return high if low is None else threshold


def _as_list(value: Any) -> Any:
    """verl separates the entries with commas, in one string."""
    if isinstance(value, str):
        return [entry.strip() for entry in value.split(",") if entry.strip()]
    if value is False:
        return []
    return [value] if isinstance(value, int | float) else value


Threshold = Annotated[float | str, AfterValidator(_check_threshold)]


class CorrectionSettings(Section):
    rollout_is: Literal["token", "sequence"] | None = None
    """Weight the policy loss by the trainer's probability over the sampler's. Unset: `token` if samples can lag,
    otherwise no weights.
    """
    rollout_is_threshold: Threshold = 2.0
    """Importance weights are truncated at this value. With a range such as `0.5_2.0`, those outside it become 0."""
    rollout_is_batch_normalize: bool = False
    """Divide the importance weights by their mean over the step."""
    rollout_rs: Annotated[list[RejectionMode], BeforeValidator(_as_list)] = []
    """Do not train on tokens or responses that [fail these tests](algorithms.md#rejection)."""
    rollout_rs_threshold: Annotated[list[Threshold], BeforeValidator(_as_list)] = []
    """The threshold of each test in `rollout_rs`, or one for all of them."""
    bypass_mode: bool = False
    """Use the sampler's log-probs as the old log-probs. This learns more slowly when samples lag."""
    loss_type: Literal["ppo_clip", "reinforce"] = "ppo_clip"
    """In bypass mode: `ppo_clip` is the policy loss, with no importance weights. `reinforce` is the plain policy
    gradient, with the weights that `rollout_is` asks for.
    """

    @property
    def normalizes_weights(self) -> bool:
        return self.rollout_is is not None and self.rollout_is_batch_normalize

    @property
    def replaces_policy_loss(self) -> bool:
        return self.bypass_mode and self.loss_type == "reinforce"

    @property
    def rejection_tests(self) -> list[tuple[RejectionMode, float | str]]:
        """Each mode with its threshold."""
        thresholds = self.rollout_rs_threshold
        if len(thresholds) == 1:
            thresholds = thresholds * len(self.rollout_rs)
        return list(zip(self.rollout_rs, thresholds, strict=False))  # a launch is refused if the lengths differ
