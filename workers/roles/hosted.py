"""Which models a run's workers host, and with what settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from rlcore.settings.schema import Settings
from rlcore.settings.schema.reward import RewardModelSettings
from rlcore.settings.schema.roles import CriticSettings, FsdpSettings, WeightsSettings, WorkerSettings
from rlcore.settings.schema.rollout import RolloutSettings
from rlcore.settings.verl_keys import TEACHERS
from rlcore.types import ImageUse


@dataclass(frozen=True)
class Teacher:
    """A frozen model that the policy is distilled from."""

    role: str  # its name among a worker's models, which is also that of its phase in a step
    section: str  # of the settings
    model: WeightsSettings
    fsdp: FsdpSettings
    top_k: int
    # Both are empty unless it ends its answers with other tokens than the policy does.
    student_stop_ids: tuple[int, ...] = ()
    own_stop_ids: tuple[int, ...] = ()

    @property
    def path_key(self) -> str:
        return f"{self.section}.model_path"


@dataclass(frozen=True)
class Roles:
    """The settings of each model that a worker hosts. A model that the run does not use is None or False."""

    policy: WorkerSettings
    longest_sequence: int
    reference: bool
    critic: CriticSettings | None
    reward_model: RewardModelSettings | None
    seed: int
    teachers: tuple[Teacher, ...] = ()
    samples: bool = True  # false in supervised fine-tuning, where no worker has an engine
    sequence_parallel_sizes: Mapping[str, int] = field(default_factory=dict)  # by role, where the user set one
    images: ImageUse | None = None  # with them, the policy, the critic and the teachers keep their vision towers
    kept_set_bytes: int = 0  # of one step

    @property
    def trains_vision_tower(self) -> bool:
        """Whether a trained model without LoRA trains its vision tower too."""
        return bool(self.images and self.images.in_training_data and not self.policy.actor.freeze_vision_tower)

    @classmethod
    def of(cls, settings: Settings, longest_sequence: int, images: ImageUse | None = None) -> Self:
        """Picks the roles out of `settings`, whose paths must already be valid on a worker."""
        reward_model = settings.reward.reward_model
        policy = settings.actor_rollout_ref
        if settings.sft.enable:  # log-probs are at the sampling temperature, which must then be 1
            policy = policy.model_copy(update={"rollout": RolloutSettings()})
        return cls(
            policy=policy,
            longest_sequence=longest_sequence,
            reference=settings.uses_reference,
            critic=settings.critic if settings.uses_critic else None,
            reward_model=reward_model if reward_model.enable and not settings.sft.enable else None,
            seed=settings.trainer.seed,
            teachers=_teachers(settings) if settings.distills else (),
            samples=not settings.sft.enable,
            sequence_parallel_sizes=settings.sequence_parallel_sizes,
            images=images,
            kept_set_bytes=0 if settings.sft.enable else settings.kept_set_bytes,
        )


def _teachers(settings: Settings) -> tuple[Teacher, ...]:
    teachers = settings.distillation.teachers
    dtype = settings.actor_rollout_ref.actor.fsdp_config.dtype
    return tuple(
        Teacher(
            role="teacher" if len(teachers) == 1 else f"teacher_{name}",
            section=f"{TEACHERS}.{name}",
            model=WeightsSettings(path=teacher.model_path, trust_remote_code=teacher.trust_remote_code),
            fsdp=FsdpSettings(dtype=dtype, param_offload=teacher.param_offload),
            top_k=settings.distillation.distillation_loss.topk,
        )
        for name, teacher in teachers.items()
    )
