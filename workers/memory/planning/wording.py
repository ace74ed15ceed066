"""Puts a memory plan, or the reason that there is none, into words."""

from collections.abc import Iterable, Iterator

from rlcore.settings.verl_keys import ROLLOUT
from workers.memory.device import GIB
from workers.memory.planning.host import HostPlan
from workers.memory.planning.needs import Needs
from workers.memory.planning.plan import Layout, MemoryPlan

_PHASE_NAMES = {
    "update_weights": "the weight sync",
    "gen": "generation",
    "reward_model": "the reward model",
    "old_log_prob": "the old log-probs",
    "ref": "the reference",
    "values": "the values",
    "update_critic": "the critic's update",
    "update_actor": "the actor's update",
}


def phase_name(phase: str) -> str:
    """A teacher's phase is called `teacher`, or `teacher_NAME` if there are several."""
    return _PHASE_NAMES.get(phase) or "the " + phase.replace("_", " ", 1)


def in_step_order(phases: Iterable[str]) -> list[str]:
    order = list(_PHASE_NAMES)
    return sorted(phases, key=lambda phase: order.index(phase if phase in order else "values"))


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


def plan_rows(plan: MemoryPlan, needs: Needs) -> list[tuple[str, str]]:
    """Describes the memory plan for the summary that a run prints at start-up."""
    rows = [("Memory", describe_layout(plan, needs)), *sequence_parallel_rows(plan, needs)]
    if needs.hardware.kind == "cuda":
        peaks = ", ".join(f"{phase_name(name)} {phase.total / GIB:.1f}" for name, phase in plan.phases.items())
        rows.append(("GPU peaks", f"at most {plan.peak / GIB:.1f} of {gib(needs.hardware.total)}: {peaks}"))
    if needs.trained_roles and (needs.hardware.kind == "cuda" or plan.host.saves_in_pieces):
        rows.append(("Host memory", describe_host(plan.host)))
    return rows + [("Note", note) for note in overruled_settings(plan, needs)]


def sequence_parallel_rows(plan: MemoryPlan, needs: Needs) -> list[tuple[str, str]]:
    """One row if any model shares its sequences among workers, and otherwise none."""
    clauses = []
    for role, size in plan.sequence_parallel_sizes.items():
        if size > 1:
            why = "as set" if role in needs.roles.sequence_parallel_sizes else "or the longest would not fit"
            clauses.append(f"the {role.replace('_', ' ', 1)} splits each sequence among {size} workers, {why}")
    return [("Ulysses", "; ".join(clauses))] if clauses else []


def describe_layout(plan: MemoryPlan, needs: Needs) -> str:
    layout = plan.layout
    offloaded = []
    for part in layout.offloaded:
        details = [gib(part.size)]
        if part.kind == "optimizer" and part.role in layout.streamed:
            details.append("a piece at a time")
        if part.offload:
            details.append("as set")
        offloaded.append(f"the {part.role}'s {part.kind} ({', '.join(details)})")
    clauses = [f"offloaded between turns: {', '.join(offloaded)}" if offloaded else "nothing is offloaded"]
    if needs.engine and needs.hardware.kind == "cuda":
        clauses.append(f"the engine's cache may take {gib(layout.cache)}")
    if needs.engine and needs.models:
        if layout.keeps_cache:
            clauses.append("the engine stays awake through the update")
        elif needs.engine.can_keep_weights and not layout.keeps_engine_weights:
            clauses.append("the engine frees its weights while it sleeps")
    return "; ".join(clauses)


def describe_host(host: HostPlan) -> str:
    text = f"{gib(host.least)} a node, of which {gib(host.offloaded)} is offloaded"
    if host.least == host.processes + host.loading and host.loading > host.offloaded:
        text = f"{gib(host.least)} a node while the model loads, and later {gib(host.offloaded)} is offloaded"
    background = f"saving a checkpoint while training goes on takes {gib(host.with_background_saves)}"
    if host.available is None:
        return f"{text}; {background}, and with less a save pauses training"
    if host.saves_in_pieces:
        return f"{text}; {background} and there is {gib(host.available)}, so a save goes in pieces and pauses training"
    return f"{text}; {background}, and there is {gib(host.available)}"


def overruled_settings(plan: MemoryPlan, needs: Needs) -> Iterator[str]:
    """Settings that cannot apply, or would run out of memory, as they are. None of them changes the result."""
    if needs.engine and not needs.roles.policy.rollout.free_cache_engine and not plan.layout.keeps_cache:
        yield "The engine sleeps in spite of free_cache_engine=false, or the update would not fit."
    for role, size in plan.updates.items():
        model = needs.models[role]
        if model.recompute is False and size.recomputed_layers:
            yield (
                f"The {role} recomputes layers in spite of enable_gradient_checkpointing=false, "
                "or the longest sequence would not fit."
            )
        if model.token_budget and size.token_budget < model.token_budget:
            yield (
                f"The {role}'s ppo_max_token_len_per_gpu={model.token_budget} is more than fits, "
                f"so it starts at {size.token_budget}. The result is the same."
            )
    for role, workers in plan.sequence_parallel_sizes.items():
        if workers < needs.roles.sequence_parallel_sizes.get(role, 1):
            name = role.replace("_", " ")
            yield f"The {name}'s ulysses_sequence_parallel_size is lowered to {workers}, the number of workers."
    for phase, budget in plan.scoring_budgets.items():
        if (wanted := needs.scoring[phase].token_budget) and budget < wanted:
            yield f"Micro-batches for {phase_name(phase)} have {budget} tokens, since {wanted} would not fit."


def device_refusal(plan: MemoryPlan, needs: Needs, limit: int) -> str:
    name = max(plan.phases, key=lambda phase: plan.phases[phase].total)
    held = [part.key for part in needs.parts() if part.offload is False]
    remedies = [f"Unset {', '.join(held)}, so that the run may offload."] if held else []
    remedies.append("`python -m trainer.estimate --gpu GIB` with the same arguments lists the changes that would fit.")
    in_use = f", with {gib(plan.phases[name].outside)} for CUDA, NCCL and any other program"
    return (
        f"The run does not fit: {phase_name(name)} needs at least {gib(plan.peak)} of each GPU{in_use}. "
        f"A plan may use {gib(limit)} of its {gib(needs.hardware.total)}.\n{' '.join(remedies)}"
    )


def host_refusal(host: HostPlan, layout: Layout) -> str:
    assert host.available is not None
    remedy = "Free some, raise the job's memory limit, train LoRA adapters, or use GPUs that need less offload."
    if chosen := [part.key for part in layout.offloaded if part.offload]:
        remedy = f"Unset {', '.join(chosen)}, so that the run offloads only what it must. {remedy}"
    if host.least == host.processes + host.loading:
        return (
            f"The run needs {gib(host.least)} of host memory on a node, and has {gib(host.available)}: "
            f"{gib(host.loading)} to load the model, of which each worker holds a copy for a while.\n"
            "Free some, raise the job's memory limit, or use fewer workers on each node."
        )
    largest = f"{gib(max(host.export, host.checkpoint_piece))} to write the model"
    if host.kept_sets > max(host.export, host.checkpoint_piece):
        largest = f"{gib(host.kept_sets)} for the kept sets of a step of full-length responses"
        remedy = f"Lower {ROLLOUT}.top_k, add a top_p, or set {ROLLOUT}.replay_sampling=false. {remedy}"
    return (
        f"The run needs {gib(host.least)} of host memory on a node, and has {gib(host.available)}: "
        f"{gib(host.offloaded)} for offloaded tensors, {gib(host.processes)} for its processes, and "
        f"{largest}.\n{remedy}"
    )
