"""What every worker has: a device's memory, what is known of the model, and any reward model."""

from collections.abc import Mapping

from torch import Tensor

from rlcore.batch import Batch
from rlcore.seeds import derive_seed, seed_globals
from workers.cluster.dispatch import by_tokens, concatenate, dispatch
from workers.cluster.host import WorkerContext
from workers.fsdp.build import build_reward_model
from workers.memory.device import DeviceMemory
from workers.memory.needs import describe_memory, plan_memory
from workers.memory.peaks import Peaks
from workers.memory.plan import MemoryPlan, Part, Turn
from workers.model.architecture import Architecture, inspect_architecture
from workers.model.lora import open_merged
from workers.roles import Roles
from workers.rollout.interface import Footprint


class Worker:
    """A subclass's constructor calls `_plan_memory`."""

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        self._roles, self._device, self._rank = roles, context.device, context.rank
        self._memory, self._peaks = DeviceMemory(context.device, context.devices.on_node), Peaks(context.device)
        self._bucket_bytes = roles.policy.rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        self._architecture, self._engine_footprint = self._open_model(context)
        self._reward_model = build_reward_model(roles.reward_model, context.device) if roles.reward_model else None
        if self._reward_model:
            self._reward_model.place()

    @dispatch()
    def describe(self) -> list[tuple[str, str]]:
        """What was decided on the device, as further rows of the plan."""
        memory = describe_memory(self._plan, self._roles, self._memory, bool(self._engine_footprint))
        return [*self._choices(), ("Memory", memory), *(("Note", note) for note in self._notes())]

    @dispatch(split=by_tokens, join=concatenate)
    def judge(self, conversations: Batch) -> Tensor:
        """The reward model's scores: [rows]."""
        assert self._reward_model and self._roles.reward_model
        self._peaks.enter("reward_model")
        return self._reward_model.score(conversations, self._roles.reward_model.forward_max_token_len_per_gpu)

    def _open_model(self, context: WorkerContext) -> tuple[Architecture, Footprint | None]:
        """With no engine, no device has the model whole, so it is tried on the CPU."""
        model = self._roles.policy.model
        return inspect_architecture(open_merged(model), self._roles.longest_sequence, model.fp32_output_layer), None

    def _choices(self) -> list[tuple[str, str]]:
        return []

    def _notes(self) -> list[str]:
        return list(self._architecture.notes)

    def _plan_memory(self, parts: list[Part], turns: Mapping[str, Turn]) -> MemoryPlan:
        self._plan = plan_memory(parts, turns, self._engine_footprint, self._roles, self._memory)
        return self._plan

    def _seed(self, weight_version: int) -> None:
        seed_globals(derive_seed(self._roles.seed, "worker", weight_version, self._rank))
