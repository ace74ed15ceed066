"""Prints an estimate, for people or as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from trainer.estimation.disk import Disk
from trainer.estimation.estimate import Estimate
from trainer.estimation.fit import Fit, Group, gpus_per_node
from trainer.estimation.step_time import FAST
from trainer.plan.describe import plan_rows
from trainer.wording import count
from workers.memory.device import GIB
from workers.memory.planning.wording import (
    describe_host,
    describe_layout,
    gib,
    in_step_order,
    overruled_settings,
    phase_name,
    sequence_parallel_rows,
)

_COLUMNS = {
    "weights": "Weights",
    "optimizer": "Adam, grads",
    "engine": "Engine",
    "cache": "KV cache",
    "working": "Working",
    "outside": "CUDA, NCCL",
}


def to_json(estimate: Estimate) -> str:
    fit = estimate.fit
    main_plan = fit.groups[0].plan
    update = main_plan.updates.get("actor")
    phases: dict[str, int] = {}
    for group in fit.groups:
        phases |= {name: max(phase.total, phases.get(name, 0)) for name, phase in group.plan.phases.items()}
    return json.dumps(
        {
            "fits": fit.fits,
            "reason": " ".join(fit.reasons) or None,
            "peak_gib": _in_gib(fit.peak),
            "host_gib": _in_gib(main_plan.host.least),
            "micro_batch_tokens": update.token_budget if update else None,
            "recomputed_layers": update.recomputed_layers if update else None,
            "sequence_parallel_sizes": dict(main_plan.sequence_parallel_sizes),
            "assumes_images": fit.generating.needs.roles.images is not None,
            "gpu": fit.gpu.name,
            "gpu_gib": fit.gpu.gib,
            "gpus": fit.settings.trainer.nnodes * gpus_per_node(fit.settings),
            "phases_gib": {name: _in_gib(size) for name, size in phases.items()},
            "cache_gib": _in_gib(fit.generating.plan.layout.cache),
            "offloaded": [part.key for part in main_plan.layout.offloaded],
            "host_gib_for_background_saves": _in_gib(main_plan.host.with_background_saves),
            "disk_gib": _in_gib(estimate.disk.total) if estimate.disk else None,
            "estimated_step_seconds": estimate.step_seconds and [round(each, 1) for each in estimate.step_seconds],
            "changes_that_fit": [remedy.arguments() for remedy in estimate.remedies],
        }
    )


def to_text(estimate: Estimate) -> str:
    fit = estimate.fit
    lines = [_verdict(fit), "", *plan_rows(_rows(estimate))]
    for group in fit.groups:
        title = "GiB on each GPU"
        if len(fit.groups) > 1:
            title = "GiB on a trainer's GPU" if group is fit.training else "GiB on an engine's GPU"
        lines += ["", *_table(title, group)]
    if fit.fits:
        lines += ["", "The phases take turns, so the largest counts. The KV cache takes what generation leaves free."]
    elif estimate.remedies:
        lines += [
            "",
            "Each of these would fit:",
            *(f"  {' '.join(remedy.arguments())}" for remedy in estimate.remedies),
        ]
    else:
        lines += ["", "No change of up to three settings would fit. Choose a smaller model."]
    return "\n".join(lines)


def _verdict(fit: Fit) -> str:
    if fit.fits:
        return f"The run fits, with a peak of {gib(fit.peak)} of each GPU's {fit.gpu.gib:g} GiB."
    return "\n".join(fit.reasons)


def _rows(estimate: Estimate) -> Iterator[tuple[str, str]]:
    fit = estimate.fit
    settings = estimate.fit.settings
    group = fit.groups[0]
    policy = group.needs.policy
    adapters = f", and {policy.parameters.trained / 1e6:,.1f} million in adapters" if policy.has_adapters else ""
    yield (
        "Model",
        f"{settings.actor_rollout_ref.model.path}, {policy.plain_parameters / 1e9:.3g} billion parameters{adapters}",
    )

    gpus = f"{settings.trainer.nnodes * gpus_per_node(settings)} x {fit.gpu.name}"
    if settings.trainer.n_gpus_per_node is None:
        gpus += ", since trainer.n_gpus_per_node is not set"
    if settings.trainer.device == "cpu":
        gpus += "; trainer.device=cpu is left out of this estimate"
    if not fit.gpu.native_bfloat16:
        gpus += "; it has no native bfloat16, so the run computes in float32"
    yield "GPUs", gpus
    yield "Lengths", f"up to {settings.data.max_prompt_length:,} + {settings.longest_response:,} tokens"
    if group.needs.roles.images:
        tower = "trained" if fit.training and policy.tower.is_trained else "frozen"
        yield (
            "Images",
            f"assumed, each as long as the prompt limit, with a {tower} vision tower of "
            f"{policy.tower.parameters / 1e6:,.0f} million parameters. For a run on text, add data.image_key=null",
        )

    if fit.fits:
        yield from ((role.title(), str(size)) for role, size in group.plan.updates.items())
        yield "Memory", describe_layout(group.plan, group.needs)
        yield from sequence_parallel_rows(group.plan, group.needs)
        if fit.generating is not group:
            yield "Engines", describe_layout(fit.generating.plan, fit.generating.needs)
        yield from (("Note", note) for note in overruled_settings(group.plan, group.needs))
    yield "Host memory", describe_host(group.plan.host) if fit.training else f"{gib(group.plan.host.least)} a node"
    if estimate.disk:
        yield "Disk", _describe_disk(estimate.disk)
    if estimate.step_seconds:
        yield "Step time", _describe_time(fit, *estimate.step_seconds)


def _describe_disk(disk: Disk) -> str:
    checkpoints = f"{count(disk.checkpoints or 1, 'checkpoint')} of {gib(disk.checkpoint)}"
    if disk.checkpoints is None:
        checkpoints = f"{gib(disk.checkpoint)} for each checkpoint, all of which are kept"
    parts = [checkpoints, f"{gib(disk.model)} for " + ("each of best/ and final/" if disk.models > 1 else "final/")]
    if disk.samples_a_step:
        parts.append(f"up to {disk.samples_a_step / 2**20:,.0f} MiB of samples a step")
    bound = "about" if disk.checkpoints and disk.steps else "at least"
    return f"{bound} {gib(disk.total)}, beside the model's download: {'; '.join(parts)}"


def _describe_time(fit: Fit, fastest: float, slowest: float) -> str:
    settings = fit.settings
    samples = f"{settings.data.train_batch_size:,} x {settings.actor_rollout_ref.rollout.n} samples"
    speed = f", at the speed of the {fit.gpu.speed_of}" if fit.gpu.speed_of else ""
    return (
        f"an estimate, not a measurement: {_duration(fastest)} to {_duration(slowest)} for {samples}{speed}. "
        f"The low end is for lengths at {FAST.response_share:.0%} of their limits, the high end for all at the limit"
    )


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _table(title: str, group: Group) -> Iterator[str]:
    def line(label: str, cells: list[str]) -> str:
        return f"  {label:<24}" + "".join(f"{cell:>13}" for cell in cells)

    yield line(title, [*_COLUMNS.values(), "Peak"])
    for name in in_step_order(group.plan.phases):
        phase = group.plan.phases[name]
        sizes = [*(asdict(phase)[column] for column in _COLUMNS), phase.total]
        yield line(phase_name(name).removeprefix("the ").capitalize(), [f"{size / GIB:.1f}" for size in sizes])


def _in_gib(size: int) -> float:
    return round(size / GIB, 2)
