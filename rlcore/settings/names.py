"""The names of the built-in algorithms, for checks that must not wait for torch to import."""

from collections.abc import Collection, Iterator

from rlcore.errors import suggest
from rlcore.settings.schema import Settings
from rlcore.settings.schema.kinds import AggregationMode
from rlcore.settings.verl_keys import ACTOR

# These weight a group's tokens by the size of their gradients, which takes a forward pass of the actor.
TOKEN_BASELINES = ("optimal_token_baseline", "tir_optimal_token_baseline")
GROUP_ESTIMATORS = (
    "grpo",
    "grpo_passk",
    "gdpo",
    "rloo",
    "opo",
    "gpg",
    "reinforce_plus_plus_baseline",
    *TOKEN_BASELINES,
)
ESTIMATORS = (*GROUP_ESTIMATORS, "remax", "reinforce_plus_plus", "gae")
POLICY_LOSSES = (
    "vanilla",
    "gspo",
    "cispo",
    "sapo",
    "gpg",
    "geo_mean",
    "clip_cov",
    "kl_cov",
    "dppo_tv",
    "dppo_kl",
    "dro",
)
REWARDS = ("math", "math_dapo", "math_geo3k", "gsm8k", "last_number", "countdown", "exact", "code")
# The policy losses that do not follow `loss_agg_mode`.
FIXED_AGGREGATION: dict[str, AggregationMode] = dict.fromkeys(["sapo", "geo_mean"], "seq-mean-token-mean")


def unknown_names(
    settings: Settings,
    estimators: Collection[str] = ESTIMATORS,
    policy_losses: Collection[str] = POLICY_LOSSES,
    rewards: Collection[str] = REWARDS,
) -> Iterator[str]:
    """Yields an error message for each configured estimator, policy loss or default reward that does not exist."""
    for key, name, known in [
        ("algorithm.adv_estimator", settings.algorithm.adv_estimator, estimators),
        (f"{ACTOR}.policy_loss.loss_mode", settings.actor_rollout_ref.actor.policy_loss.loss_mode, policy_losses),
        ("reward.default", settings.reward.default, rewards),
    ]:
        if name and name not in known:
            yield (
                f"{key}={name} is not supported.{suggest(name, known)} Choose from {', '.join(known)}, "
                "or register it in a file of trainer.plugins."
            )
