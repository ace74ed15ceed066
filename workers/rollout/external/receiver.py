"""The receiving side of a weight sync, in each of an engine's ranks. The engine's loader shards and fuses tensors."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rlcore.errors import first_line
from workers.rollout.external.ipc_buckets import ipc_bucket_for, place_of


def mark_parameters(model: nn.Module, unused: tuple[str, ...] = ()) -> None:
    """Writes a NaN into each parameter, so that `check_marks` can find any that the loader silently skips.

    Those whose names begin with one of `unused` are left out.
    """
    for parameter in _marked(model, unused).values():
        parameter.data[(0,) * parameter.ndim] = torch.nan


def load_ipc_bucket(model: Any, ipc_buckets: bytes, device: torch.device) -> None:
    model.load_weights(ipc_bucket_for(place_of(device), pickle.loads(ipc_buckets)).open(device))
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the sender is about to reuse the memory


def check_marks(model: nn.Module, unused: tuple[str, ...] = ()) -> None:
    parameters = _marked(model, unused)
    marks = torch.stack([parameter.data[(0,) * parameter.ndim].isnan().cpu() for parameter in parameters.values()])
    if missed := [name for name, marked in zip(parameters, marks.tolist(), strict=True) if marked]:
        names = ", ".join(missed[:5])
        if len(missed) > 5:
            names += " and more"
        raise RuntimeError(f"no tensor reached its {names}")


def error_of(work: Callable[[], object]) -> str | None:
    """Runs `work` and returns its error as text, if any. Raising would end the engine's process and lose the cause."""
    try:
        with torch.no_grad():
            work()
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {first_line(error)}"
    return None


def _marked(model: nn.Module, unused: tuple[str, ...]) -> dict[str, nn.Parameter]:
    """The parameters of this rank that every sync must write to."""
    padding = {id(p) for module in model.modules() if _is_all_padding(module) for p in module.parameters()}
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and parameter.numel() and id(parameter) not in padding
        if not name.startswith(unused)
    }


def _is_all_padding(module: nn.Module) -> bool:
    """Whether this is a shard of an embedding or output layer that holds no token of the vocabulary.

    Both engines pad the vocabulary before they split it, so the last ranks may have nothing to load. The first rank
    always has real rows, and so still shows a tensor that did not arrive.
    """
    shard = getattr(module, "shard_indices", None)
    return shard is not None and shard.num_org_elements == 0
