"""Finds the root cause among the errors of a call, since one rank's error makes the others' collectives fail."""

import re
from collections.abc import Mapping

import torch
import torch.distributed as dist
from ray.exceptions import RayError, RayTaskError

from rlcore.errors import RunFailed, UserError, WorkersLost, first_line

_TRANSPORT = re.compile(r"gloo/transport|NCCL|ProcessGroupGloo")
_NO_MEMORY = re.compile(r"can't allocate memory|CUDA( error:|\]:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_COLOURS = re.compile(r"\x1b\[\d+m")


def is_collective_failure(error: RayError) -> bool:
    """Whether a collective operation failed, which an error on another rank may explain."""
    cause = error.cause if isinstance(error, RayTaskError) else None
    return isinstance(cause, dist.DistError) or (type(cause) is RuntimeError and bool(_TRANSPORT.search(str(cause))))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_NO_MEMORY.search(str(error)))


def first_cause(call: str, errors: Mapping[int, RayError]) -> Exception:
    """Turns the ranks' errors, in order of arrival, into one to raise. Only `WorkersLost` is worth a restart."""
    rank, error = min(errors.items(), key=lambda item: is_collective_failure(item[1]))
    if not isinstance(error, RayTaskError):
        return WorkersLost(f"worker {rank} died in {call}: {_reason_for_death(error)}")
    cause = error.cause
    if isinstance(cause, UserError | WorkersLost):
        return type(cause)(str(cause))
    if is_out_of_memory(cause):
        return UserError(
            f"Worker {rank} ran out of memory in {call}: {first_line(cause)[:300]}\n"
            "Turn on param_offload and optimizer_offload, lower actor_rollout_ref.rollout.gpu_memory_utilization "
            "or the token budgets, or use more devices."
        )
    if is_collective_failure(error) or (
        isinstance(cause, torch.AcceleratorError) and "device-side assert" not in str(cause)
    ):
        return WorkersLost(f"worker {rank} lost its device or its peers in {call}: {first_line(cause)[:300]}")
    return RunFailed(f"Worker {rank} failed in {call}:\n{_COLOURS.sub('', str(error)).rstrip()}")


def _reason_for_death(error: RayError) -> str:
    """Extracts the reason from Ray's message, where it is in the first sentences of the last line."""
    lines = str(error).strip().splitlines()
    if not lines:
        return repr(error)
    sentences = lines[-1].split(". ")
    return ". ".join(sentences[:3])[:400]
