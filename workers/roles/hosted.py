"""Which models a run's workers host, and with what settings."""

from dataclasses import dataclass
from typing import Self

from rlcore.settings.schema import Settings
from rlcore.settings.schema.reward import RewardModelSettings
from rlcore.settings.schema.roles import CriticSettings, WorkerSettings


@dataclass(frozen=True)
class Roles:
    """The settings of each model that a worker hosts. A model that the run does not use is None or False."""

    policy: WorkerSettings
    longest_sequence: int
    reference: bool
    critic: CriticSettings | None
    reward_model: RewardModelSettings | None
    seed: int

    @classmethod
    def of(cls, settings: Settings, longest_sequence: int) -> Self:
        """Picks the roles out of `settings`, whose paths must already be valid on a worker."""
        reward_model = settings.reward.reward_model
        return cls(
            policy=settings.actor_rollout_ref,
            longest_sequence=longest_sequence,
            reference=settings.uses_reference,
            critic=settings.critic if settings.uses_critic else None,
            reward_model=reward_model if reward_model.enable else None,
            seed=settings.trainer.seed,
        )
