"""Finds the smallest changes with which a run would fit. Each one is planned before it is offered."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, product
from operator import attrgetter
from typing import Any

from rlcore.errors import UserError
from rlcore.settings.contradictions import contradictions
from rlcore.settings.verl_keys import ACTOR, MODEL, REF, ROLLOUT
from trainer.estimation.fit import Fit, Fitter, changed, gpus_per_node
from trainer.estimation.gpus import TYPICAL, Gpu, find_gpu

_MOST_CHANGES_AT_ONCE = 3
_MOST_REMEDIES = 6
_GPUS_IN_A_NODE = 8
_MOST_NODES = 32
_LORA_RANK = 32
_LENGTH_STEP = 256
_LENGTH_SHARES = (3 / 4, 1 / 2, 3 / 8, 1 / 4, 1 / 8, 1 / 16)


@dataclass(frozen=True)
class Change:
    values: dict[str, Any] = field(default_factory=dict)  # by dotted key
    gpu: Gpu | None = None

    def __add__(self, other: "Change") -> "Change":
        return Change(self.values | other.values, self.gpu or other.gpu)

    def arguments(self) -> list[str]:
        """As on a command line."""
        overrides = [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in self.values.items()
        ]
        return overrides + (["--gpu", self.gpu.name] if self.gpu else [])


def find_remedies(fitter: Fitter, fit: Fit) -> list[Change]:
    """Returns changes that make the run fit, single ones first.

    A combination is offered only if no part of it is enough.
    """
    kinds = [steps for steps in _kinds_of_change(fit) if steps]

    def helps(change: Change) -> bool:
        settings = changed(fit.settings, change.values)
        try:
            return not any(contradictions(settings)) and fitter.fit(settings, change.gpu or fit.gpu).fits
        except UserError:  # such as a tensor-parallel size that does not divide the GPUs
            return False

    enough: list[set[int]] = []
    remedies = []
    for count in range(1, _MOST_CHANGES_AT_ONCE + 1):
        for chosen in combinations(range(len(kinds)), count):
            if any(smaller <= set(chosen) for smaller in enough):
                continue
            # Sorted by the total size of the change, so that the first one that helps is the mildest.
            levels = sorted(product(*(range(len(kinds[kind])) for kind in chosen)), key=sum)
            changes = (
                sum((kinds[kind][level] for kind, level in zip(chosen, each, strict=True)), Change()) for each in levels
            )
            if remedy := next(filter(helps, changes), None):
                enough.append(set(chosen))
                remedies.append(remedy)
        if len(remedies) >= count + 1:
            break
    return remedies[:_MOST_REMEDIES]


def _kinds_of_change(fit: Fit) -> list[list[Change]]:
    """Returns each kind of change with its options, mildest first. Kinds that keep the results the same come first."""
    return [
        list(_automatic_settings(fit)),
        list(_more_gpus(fit)),
        list(_tensor_parallel_engine(fit)),
        [Change(gpu=gpu) for gpu in map(find_gpu, TYPICAL) if gpu.gib > fit.gpu.gib + 1],
        list(_frozen_tower(fit)),
        list(_lora(fit)),
        list(_shorter_responses(fit)),
        [Change({"data.max_prompt_length": length}) for length in _shorter(fit.settings.data.max_prompt_length)],
    ]


def _automatic_settings(fit: Fit) -> Iterator[Change]:
    """Each setting that keeps the planner from saving memory, and then all of them."""
    roles = fit.settings.actor_rollout_ref
    values = dict[str, Any]()
    sections = {f"{ACTOR}.fsdp_config": roles.actor.fsdp_config, f"{REF}.fsdp_config": roles.ref.fsdp_config}
    for section, fsdp in (sections | {"critic.fsdp": fit.settings.critic.fsdp}).items():
        for name in ("param_offload", "optimizer_offload", "reshard_after_forward"):
            if getattr(fsdp, name) is False:
                values[f"{section}.{name}"] = None
        if fsdp.fsdp_size != -1:
            values[f"{section}.fsdp_size"] = -1
        if fsdp.dtype == "float32":
            values[f"{section}.dtype"] = "bfloat16"
    values |= _unset_sequence_parallel_sizes(fit)
    defaults = type(roles.rollout)()
    for name in ("max_num_seqs", "max_num_batched_tokens"):
        if getattr(roles.rollout, name) > getattr(defaults, name):
            values[f"{ROLLOUT}.{name}"] = getattr(defaults, name)
    if roles.rollout.gpu_memory_utilization is not None:
        values[f"{ROLLOUT}.gpu_memory_utilization"] = None
    if roles.rollout.dtype == "float32":
        values[f"{ROLLOUT}.dtype"] = "bfloat16"
    yield from (Change({key: value}) for key, value in values.items())
    if len(values) > 1:
        yield Change(values)


def _unset_sequence_parallel_sizes(fit: Fit) -> dict[str, None]:
    sections = (
        ACTOR,
        f"{ACTOR}.fsdp_config",
        REF,
        f"{REF}.fsdp_config",
        "critic",
        "critic.fsdp",
        "reward.reward_model",
    )
    keys = (f"{section}.ulysses_sequence_parallel_size" for section in sections)
    return {key: None for key in keys if attrgetter(key)(fit.settings)}


def _more_gpus(fit: Fit) -> Iterator[Change]:
    nodes = fit.settings.trainer.nnodes
    per_node = gpus_per_node(fit.settings)
    yield from (Change({"trainer.n_gpus_per_node": more}) for more in (2, 4, _GPUS_IN_A_NODE) if more > per_node)
    full_nodes = {"trainer.n_gpus_per_node": _GPUS_IN_A_NODE} if per_node < _GPUS_IN_A_NODE else {}
    nodes *= 2
    while nodes <= _MOST_NODES:
        yield Change(full_nodes | {"trainer.nnodes": nodes})
        nodes *= 2


def _tensor_parallel_engine(fit: Fit) -> Iterator[Change]:
    """Yields larger tensor-parallel sizes, with vLLM in place of the native engine, which cannot split a model."""
    rollout = fit.settings.actor_rollout_ref.rollout
    engine = {f"{ROLLOUT}.name": "vllm"} if rollout.name == "native" else {}
    for size in (2, 4, _GPUS_IN_A_NODE):
        if engine or size > rollout.tensor_model_parallel_size:
            yield Change(engine | {f"{ROLLOUT}.tensor_model_parallel_size": size})


def _frozen_tower(fit: Fit) -> Iterator[Change]:
    if fit.training and fit.training.needs.policy.tower.is_trained:
        yield Change({f"{ACTOR}.freeze_vision_tower": True})


def _lora(fit: Fit) -> Iterator[Change]:
    settings = fit.settings
    keys = [] if settings.actor_rollout_ref.model.uses_lora else [f"{MODEL}.lora_rank"]
    if settings.uses_critic and not settings.critic.model.uses_lora:
        keys.append("critic.model.lora_rank")
    if keys and fit.training:
        yield Change(dict.fromkeys(keys, _LORA_RANK))


def _shorter_responses(fit: Fit) -> Iterator[Change]:
    settings = fit.settings
    for length in _shorter(settings.longest_response):
        values = {"data.max_response_length": length} if settings.data.max_response_length > length else {}
        if (settings.actor_rollout_ref.rollout.val_kwargs.max_tokens or 0) > length:
            values[f"{ROLLOUT}.val_kwargs.max_tokens"] = length
        yield Change(values)


def _shorter(length: int) -> list[int]:
    """Round lengths, longest first."""
    lengths = (int(length * share) // _LENGTH_STEP * _LENGTH_STEP for share in _LENGTH_SHARES)
    return [length for length in dict.fromkeys(lengths) if length]
