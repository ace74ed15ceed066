"""What one worker hosts, and the memory that each part needs. It is worked out from config files alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from rlcore.errors import UserError
from rlcore.settings.schema.roles import FsdpSettings
from rlcore.settings.verl_keys import ACTOR, REF
from workers.memory.planning.activations import FLOAT32, Activations
from workers.memory.planning.empty_models import Vision, empty_critic, empty_policy, empty_reward_model
from workers.memory.planning.generation import EngineNeeds
from workers.memory.planning.hardware import Hardware
from workers.memory.planning.passes import ModelMemory
from workers.memory.planning.plan import Part
from workers.memory.planning.shapes import ModelShape
from workers.memory.planning.tower import ImageSizes
from workers.roles.hosted import Roles

_SECTIONS = {"actor": f"{ACTOR}.fsdp_config", "reference": f"{REF}.fsdp_config", "critic": "critic.fsdp"}
# The bytes for each token and each of the teacher's top k. The teacher holds ids and log-probs, and two copies of
# them. The student holds the ids three times, and the loss has up to twelve float32 tensors.
_TEACHER_TOP_K_BYTES = 24
_STUDENT_TOP_K_BYTES = 64


@dataclass(frozen=True)
class Shapes:
    policy: ModelShape
    critic: ModelShape | None
    reward_model: ModelShape | None
    teachers: Mapping[str, ModelShape] = field(default_factory=dict)  # by role

    @classmethod
    def read(cls, roles: Roles, trains: bool) -> Self:
        vision: Vision = "removed"
        if roles.images:
            vision = "trained" if roles.trains_vision_tower else "frozen"
        return cls(
            policy=ModelShape.of(empty_policy(roles.policy.model, vision=vision)),
            critic=ModelShape.of(empty_critic(roles.critic.model, vision)) if roles.critic and trains else None,
            reward_model=ModelShape.of(empty_reward_model(roles.reward_model)) if roles.reward_model else None,
            teachers={
                teacher.role: ModelShape.of(empty_policy(teacher.model, teacher.path_key, vision)).frozen()
                for teacher in (roles.teachers if trains else ())
            },
        )


@dataclass(frozen=True)
class HostedModel:
    memory: ModelMemory
    settings: FsdpSettings
    token_budget: int | None = None  # of its update, as the user set it
    recompute: bool | None = None  # as the user set it

    def reshards(self, if_not_sharded: bool) -> bool:
        if self.settings.reshard_after_forward is not None:
            return self.settings.reshard_after_forward
        return self.memory.shards > 1 or if_not_sharded

    @property
    def sequence_parallel_size(self) -> int:
        return self.memory.activations.sequence_parallel_size

    @property
    def longest_share(self) -> int:
        """The tokens that one rank has of the longest sequence."""
        return math.ceil(self.memory.activations.longest_sequence / self.sequence_parallel_size)

    def cannot_split(self, size: int) -> str | None:
        """Why `size` ranks cannot share its sequences, or None if they can."""
        shape = self.memory.shape
        if shape.unsplittable_because:
            return shape.unsplittable_because
        if shape.longrope_limit and self.memory.activations.longest_sequence > shape.longrope_limit:
            return f"its rotary frequencies change for a whole pass beyond {shape.longrope_limit:,} tokens"
        for heads in sorted(shape.head_counts):
            if heads % size:
                return f"that does not divide its {heads} attention heads"
        return None

    def split(self, size: int) -> Self:
        activations = replace(self.memory.activations, sequence_parallel_size=size)
        return replace(self, memory=replace(self.memory, activations=activations))

    @property
    def may_stay_gathered(self) -> bool:
        """Whether keeping its weights between micro-batches would save any traffic, and the user allows it."""
        return self.memory.shards > 1 and not self.settings.reshard_after_forward


@dataclass(frozen=True)
class ScoringPass:
    """A forward pass with no gradient."""

    role: str  # of the model that makes it
    token_budget: int | None  # as the user set it
    follows: str | None  # the role whose update budget applies if the user set none


@dataclass(frozen=True)
class Needs:
    roles: Roles
    hardware: Hardware
    models: Mapping[str, HostedModel]  # by role
    scoring: Mapping[str, ScoringPass]  # by phase
    engine: EngineNeeds | None
    policy: ModelShape
    validates_checkpoint: bool  # each worker then reads all of its weights, in float32

    @classmethod
    def of(
        cls,
        roles: Roles,
        shapes: Shapes,
        hardware: Hardware,
        *,
        trains: bool,
        generates: bool,
        validates_checkpoint: bool = False,
    ) -> Self:
        policy = roles.policy
        critic = roles.critic
        models: dict[str, HostedModel] = {}
        scoring: dict[str, ScoringPass] = {}
        top_k = max((teacher.top_k for teacher in roles.teachers), default=0)

        def memory(shape: ModelShape, settings: FsdpSettings, top_k_bytes: int = 0) -> ModelMemory:
            return replace(_model_memory(shape, settings, roles, hardware), top_k_bytes=top_k_bytes)

        if trains:
            actor = policy.actor
            models["actor"] = HostedModel(
                memory(shapes.policy, actor.fsdp_config, top_k * _STUDENT_TOP_K_BYTES),
                actor.fsdp_config,
                token_budget=actor.ppo_max_token_len_per_gpu,
                recompute=policy.model.enable_gradient_checkpointing,
            )
        if trains and roles.samples:
            scoring["old_log_prob"] = ScoringPass("actor", policy.rollout.log_prob_max_token_len_per_gpu, "actor")
        if trains and roles.reference:
            # With LoRA, the reference is the actor with its adapters off.
            role = "actor" if policy.model.uses_lora else "reference"
            if role == "reference":
                models[role] = HostedModel(
                    memory(shapes.policy.frozen(), policy.ref.fsdp_config), policy.ref.fsdp_config
                )
            scoring["ref"] = ScoringPass(role, policy.ref.log_prob_max_token_len_per_gpu, "actor")
        if trains and critic and shapes.critic:
            models["critic"] = HostedModel(
                memory(shapes.critic, critic.fsdp),
                critic.fsdp,
                token_budget=critic.ppo_max_token_len_per_gpu,
                recompute=critic.model.enable_gradient_checkpointing,
            )
            scoring["values"] = ScoringPass("critic", critic.forward_max_token_len_per_gpu, "critic")
        for teacher in roles.teachers if trains else ():
            teacher_memory = memory(shapes.teachers[teacher.role], teacher.fsdp, top_k * _TEACHER_TOP_K_BYTES)
            models[teacher.role] = HostedModel(teacher_memory, teacher.fsdp)
            scoring[teacher.role] = ScoringPass(teacher.role, None, "actor")
        if roles.reward_model and shapes.reward_model:
            settings = FsdpSettings(dtype=roles.reward_model.dtype)
            models["reward_model"] = HostedModel(memory(shapes.reward_model, settings), settings)
            scoring["reward_model"] = ScoringPass(
                "reward_model", roles.reward_model.forward_max_token_len_per_gpu, None
            )
        for role, asked in roles.sequence_parallel_sizes.items():
            size = min(asked, hardware.workers)
            if role in models and size > 1:
                if reason := models[role].cannot_split(size):
                    raise UserError(
                        f"The {role.replace('_', ' ')} cannot share a sequence among {size} workers, because {reason}."
                        "\nChange its ulysses_sequence_parallel_size, or leave that unset."
                    )
                models[role] = models[role].split(size)
        engine = None
        if generates:
            largest_image = ImageSizes.of(roles.images, roles.longest_sequence).in_image
            engine = EngineNeeds.of(shapes.policy, policy.rollout, roles.longest_sequence, hardware, largest_image)
        return cls(roles, hardware, models, scoring, engine, shapes.policy, validates_checkpoint)

    @property
    def trained_roles(self) -> list[str]:
        return [role for role in ("actor", "critic") if role in self.models]

    def parts(self) -> list[Part]:
        """What can be offloaded. Under LoRA, the weights include the frozen ones. A reward model always stays."""
        parts = []
        for role, section in (_SECTIONS | {teacher.role: teacher.section for teacher in self.roles.teachers}).items():
            if model := self.models.get(role):
                memory = model.memory
                settings = model.settings
                parts += [
                    Part(role, "weights", memory.weights, settings.param_offload, f"{section}.param_offload"),
                    Part(
                        role, "optimizer", memory.optimizer, settings.optimizer_offload, f"{section}.optimizer_offload"
                    ),
                ]
        return [part for part in parts if part.size]


def chunk_logits(hardware: Hardware) -> int:
    """How many logits exist at once. Each chunk makes a whole gradient for the output layer, so fewer are faster."""
    if hardware.kind == "cpu":
        return 2**26
    return min(2 ** (hardware.total // 256).bit_length() // 2, 2**28)


def _model_memory(shape: ModelShape, settings: FsdpSettings, roles: Roles, hardware: Hardware) -> ModelMemory:
    policy = roles.policy
    width = hardware.width(settings.dtype)
    # The softmax has three float32 copies of the logits at once, and more for each further step of arithmetic.
    copies = 3 + (policy.rollout.temperature != 1) + 2 * bool(policy.actor.entropy_coeff) + 2 * shape.transforms_logits
    if policy.model.fp32_output_layer:
        copies += 1
    return ModelMemory(
        Activations(shape, width, roles.longest_sequence, policy.rollout.n, on_gpu=hardware.kind == "cuda"),
        shards=settings.shard_count(hardware.workers),
        chunk_logits=chunk_logits(hardware),
        logit_bytes=width + FLOAT32 * copies,
        images=ImageSizes.of(roles.images, roles.longest_sequence),
    )
