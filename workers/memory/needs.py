"""Measures what a worker has and needs for its memory plan, and puts the plan into words."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from rlcore.errors import UserError
from rlcore.settings.verl_keys import ACTOR, REF, ROLLOUT
from workers.fsdp.model import ShardedModel
from workers.fsdp.sharding import reshards_after_forward
from workers.memory.device import GIB, DeviceMemory
from workers.memory.plan import EngineNeeds, MemoryPlan, Needs, Part, Turn
from workers.memory.sizes import CHUNK_LOGITS, UpdateCost
from workers.roles import Roles
from workers.rollout.interface import Footprint

_SECTIONS = {"actor": f"{ACTOR}.fsdp_config", "reference": f"{REF}.fsdp_config", "critic": "critic.fsdp"}
_USEFUL_SEQUENCES = 64  # of the longest kind. With less cache than this, offload costs less time than it wins
_PAGE_TOKENS = 192  # what whole pages may add to a sequence
_NO_ENGINE = EngineNeeds(asleep=0, weights=0, least_cache=0, useful_cache=0, asked_cache=0, keep_cache=False)


def model_parts(role: str, model: ShardedModel) -> list[Part]:
    """Under LoRA, the weights include the frozen ones."""
    section, settings, trained = _SECTIONS[role], model.settings, model.shard_bytes(trained=True)
    weights = trained + model.shard_bytes(trained=False)
    parts = [
        Part(role, "weights", weights, settings.param_offload, f"{section}.param_offload"),
        Part(role, "optimizer", 2 * trained, settings.optimizer_offload, f"{section}.optimizer_offload"),
    ]
    return [part for part in parts if part.size]


def update_cost(model: ShardedModel) -> UpdateCost:
    chunk = CHUNK_LOGITS[model.device.type]
    return UpdateCost.of(model.model, model.compute_type, reshards_after_forward(model.settings), chunk)


def model_turn(model: ShardedModel, longest_sequence: int) -> Turn:
    cost = update_cost(model)
    return Turn(model.shard_bytes(trained=True), cost.working + longest_sequence * cost.per_token(cost.layers))


def plan_memory(
    parts: list[Part], turns: Mapping[str, Turn], engine: Footprint | None, roles: Roles, memory: DeviceMemory
) -> MemoryPlan:
    """Every rank calls this, and all come to the same plan."""
    on_gpu = memory.device.type == "cuda"
    room, total = _least_over_ranks([memory.spare(), memory.total()], memory.device)
    needs = Needs(tuple(parts), turns, _engine_needs(engine, roles, total, on_gpu) if engine else _NO_ENGINE)
    return needs.plan_on_gpu(room, memory.margin()) if on_gpu else needs.plan_on_cpu(room)


def describe_memory(plan: MemoryPlan, roles: Roles, memory: DeviceMemory, has_engine: bool) -> str:
    offloaded = [
        f"the {part.role}'s {part.kind} ({part.size / GIB:.1f} GiB"
        + (", a piece at a time" if part.kind == "optimizer" and part.role in plan.streamed else "")
        + (", as set)" if part.offload else ")")
        for part in plan.offloaded
    ]
    text = f"offloaded between turns: {', '.join(offloaded)}" if offloaded else "nothing is offloaded"
    if not has_engine:
        return text
    if memory.device.type == "cuda":
        text += f"; the engine's cache may take {plan.cache / GIB:.1f} GiB"
    if plan.keeps_cache:
        return f"{text}; the engine stays awake through the update"
    overruled = not roles.policy.rollout.free_cache_engine
    return text + "; the engine sleeps in spite of free_cache_engine=false, or the update would not fit" * overruled


def _engine_needs(engine: Footprint, roles: Roles, total: int, on_gpu: bool) -> EngineNeeds:
    rollout, sequence = roles.policy.rollout, (roles.longest_sequence + _PAGE_TOKENS) * engine.token
    working = engine.working if on_gpu else 0
    least, full, asked = sequence + working // 4, rollout.max_num_seqs * sequence + 2 * working, None
    if rollout.gpu_memory_utilization is not None:
        given = int(rollout.gpu_memory_utilization * total)
        asked = min(given - engine.weights, full)
        if asked < least:
            raise UserError(
                f"The engine needs {(engine.weights + least) / GIB:.3g} GiB for its weights and one sequence of "
                f"{roles.longest_sequence} tokens, and is given {given / GIB:.3g} GiB.\n"
                f"Raise or unset {ROLLOUT}.gpu_memory_utilization, or lower data.max_response_length."
            )
    return EngineNeeds(
        asleep=engine.processes,
        weights=0 if engine.keeps_weights else engine.weights,
        least_cache=least,
        useful_cache=min(_USEFUL_SEQUENCES * sequence + working, full, max(total // 4, least)),
        asked_cache=asked,
        keep_cache=not rollout.free_cache_engine,
    )


def _least_over_ranks(sizes: list[int], device: torch.device) -> list[int]:
    least = torch.tensor(sizes, device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return least.tolist()
