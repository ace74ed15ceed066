"""Plans a run's memory on GPUs that are only described, with the planner that its workers would use."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from rlcore.images.processor import IMAGE_MODELS
from rlcore.pipeline.split import choose_split
from rlcore.settings.schema import Settings
from rlcore.settings.schema.kinds import Section
from rlcore.types import ImageUse
from trainer.estimation.gpus import CONTEXT_BYTES, Gpu
from trainer.plan.describe import check_sharding
from trainer.plan.engine import check_heads
from trainer.plan.pipeline import engine_workers
from trainer.setup.models import locate_models
from workers.memory.device import GIB
from workers.memory.planning.hardware import Hardware
from workers.memory.planning.needs import Needs, Shapes
from workers.memory.planning.plan import MemoryPlan
from workers.memory.planning.planner import plan_memory
from workers.roles.hosted import Roles

AnySection = TypeVar("AnySection", bound=Section)


@dataclass(frozen=True)
class Group:
    """A set of workers that share one memory plan."""

    needs: Needs
    plan: MemoryPlan

    @classmethod
    def of(cls, needs: Needs) -> Self:
        return cls(needs, plan_memory(needs))


@dataclass(frozen=True)
class Fit:
    settings: Settings
    gpu: Gpu
    training: Group | None  # None for a run that only validates
    generating: Group  # the same group, unless the run is pipelined

    @property
    def groups(self) -> list[Group]:
        if self.training is None or self.training is self.generating:
            return [self.generating]
        return [self.training, self.generating]

    @property
    def reasons(self) -> list[str]:
        """Why the run does not fit, without the remedies that a launch would add."""
        return [group.plan.refusal.partition("\n")[0] for group in self.groups if group.plan.refusal]

    @property
    def fits(self) -> bool:
        return not self.reasons

    @property
    def peak(self) -> int:
        return max(group.plan.peak for group in self.groups)


def gpus_per_node(settings: Settings) -> int:
    return settings.trainer.n_gpus_per_node or 1


class Fitter:
    """Plans one launch, or variants of it. They have the same models, whose configs are read once."""

    def __init__(self, settings: Settings) -> None:
        self._located, config = locate_models(settings)
        self._config = config.get_text_config(decoder=True)
        self._takes_images = config.model_type in IMAGE_MODELS
        self._trains = not settings.trainer.val_only
        self._shapes: dict[tuple[int, int, bool], Shapes] = {}  # by the two LoRA ranks, and whether towers are trained

    def fit(self, settings: Settings, gpu: Gpu) -> Fit:
        """Raises `UserError` where a launch would, for GPUs that cannot be divided as the settings ask."""
        nodes = settings.trainer.nnodes
        per_node = gpus_per_node(settings)
        check_sharding(settings, per_node)
        check_heads(settings.actor_rollout_ref.rollout, engine_workers(settings, per_node) or 1, self._config)
        roles = Roles.of(settings, settings.longest_sequence, self._assumed_images(settings))
        shapes = self._shapes_of(roles)

        def hardware(workers: int, workers_per_node: int) -> Hardware:
            total = int(gpu.gib * GIB)
            return Hardware(
                kind="cuda",
                workers=workers,
                workers_per_node=workers_per_node,
                others_on_node=per_node - workers_per_node,
                total=total,
                free=total - CONTEXT_BYTES,
                native_bfloat16=gpu.native_bfloat16,
                host=None,
            )

        if not settings.pipelined:
            all_gpus = hardware(nodes * per_node, per_node)
            from_checkpoint = not self._trains and settings.trainer.resume_mode == "resume_path"
            group = Group.of(
                Needs.of(
                    roles, shapes, all_gpus, trains=self._trains, generates=True, validates_checkpoint=from_checkpoint
                )
            )
            return Fit(settings, gpu, group if self._trains else None, group)
        split = choose_split(settings, nodes, per_node)
        trainers = Needs.of(
            roles, shapes, hardware(split.training, split.trainers_per_node), trains=True, generates=False
        )
        engine_roles = replace(roles, reward_model=None)
        engines = Needs.of(engine_roles, shapes, hardware(split.span, split.span), trains=False, generates=True)
        return Fit(settings, gpu, Group.of(trainers), Group.of(engines))

    def _assumed_images(self, settings: Settings) -> ImageUse | None:
        """No data is read, so if the run can have images, each prompt is taken to be one image as long as its limit."""
        data = settings.data
        if not (self._takes_images and data.image_key) or settings.actor_rollout_ref.rollout.name == "sglang":
            return None
        return ImageUse(most_tokens=data.max_prompt_length, most_in_sequence=1)

    def _shapes_of(self, roles: Roles) -> Shapes:
        ranks = roles.policy.model.lora_rank, roles.critic.model.lora_rank if roles.critic else 0
        key = (*ranks, roles.trains_vision_tower)
        if key not in self._shapes:
            located = replace(self._located, images=roles.images)
            freezes = roles.policy.actor.freeze_vision_tower
            policy = changed(located.policy, {"model.lora_rank": ranks[0], "actor.freeze_vision_tower": freezes})
            critic = located.critic and changed(located.critic, {"model.lora_rank": ranks[1]})
            self._shapes[key] = Shapes.read(replace(located, policy=policy, critic=critic), self._trains)
        return self._shapes[key]


def changed(section: AnySection, values: Mapping[str, Any]) -> AnySection:
    """A copy with new values for some dotted keys."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        section = section.model_copy(update={name: changed(getattr(section, name), {rest: value}) if rest else value})
    return section
