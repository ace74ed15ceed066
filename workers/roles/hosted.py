"""Which models a run's workers host, and with what settings."""

from dataclasses import dataclass
from typing import Self

from rlcore.settings.schema import Settings
from rlcore.settings.schema.reward import RewardModelSettings
from rlcore.settings.schema.roles import CriticSettings, WorkerSettings


@dataclass(frozen=True)
class Roles:
    policy: WorkerSettings
    longest_sequence: int
    reference: bool
    critic: CriticSettings | None
    reward_model: RewardModelSettings | None
    seed: int

    @classmethod
    def of(cls, settings: Settings, longest_sequence: int) -> Self:
        """The paths in `settings` must mean the same on a worker."""
        critic, judge = settings.critic if settings.uses_critic else None, settings.reward.reward_model
        return cls(
            settings.actor_rollout_ref,
            longest_sequence,
            settings.uses_reference,
            critic,
            judge if judge.enable else None,
            settings.trainer.seed,
        )
