"""Settings under `distillation`."""

from typing import Literal

from rlcore.settings.schema.kinds import Count, NonNegative, Positive, Section

MOST_TEACHERS = 8


class TeacherSettings(Section):
    model_path: str | None = None
    key: str | None = None  # the rows that it teaches have this value in the column `teacher_key`
    trust_remote_code: bool = False
    param_offload: bool | None = None


class DistillationLossSettings(Section):
    loss_mode: Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "forward_kl_topk"] = "k3"
    """The [divergence](distillation.md#losses) from the teacher."""
    topk: Count = 32
    """How many of the teacher's most likely tokens `forward_kl_topk` and the held-out KL use."""
    use_task_rewards: bool = True
    """Add the distillation loss to the usual policy loss. Off: it is the whole loss, and rewards are only logged."""
    distillation_loss_coef: NonNegative = 1.0
    """The weight of the distillation loss beside the policy loss."""
    loss_max_clamp: Positive | None = None
    """Limit each token's divergence to this size."""
    log_prob_min_clamp: float | None = None
    """For `forward_kl_topk`: raise the student's and the teacher's log-probs to at least this."""
    use_policy_gradient: bool = False
    """Use the negative divergence as each token's advantage in PPO's loss. Off: differentiate the divergence."""
    policy_loss_mode: Literal["vanilla"] = "vanilla"
    """The policy loss of `use_policy_gradient`."""
    clip_ratio: NonNegative = 0.2
    """The clip range of `use_policy_gradient`, on both sides of a ratio of 1."""
    clip_ratio_low: NonNegative | None = None
    """The clip range below 1. Unset: `clip_ratio`."""
    clip_ratio_high: NonNegative | None = None
    """The clip range above 1. Unset: `clip_ratio`."""

    @property
    def uses_top_k(self) -> bool:
        return self.loss_mode == "forward_kl_topk"


class DistillationSettings(Section):
    enabled: bool = False
    """[Distil](distillation.md) a teacher into the model, on the model's own samples."""
    teacher_models: dict[str, TeacherSettings] = {}
    """The teachers, by any name. Each has a `model_path`, and may have `trust_remote_code` and `param_offload`. With
    several, each also has a `key`.
    """
    teacher_key: str = "data_source"
    """With several teachers: the column whose value is matched with each teacher's `key`."""
    distillation_loss: DistillationLossSettings = DistillationLossSettings()

    @property
    def teachers(self) -> dict[str, TeacherSettings]:
        """The teachers in use. verl's full config has an entry with no model, which is left out."""
        return {name: teacher for name, teacher in self.teacher_models.items() if self.enabled and teacher.model_path}
