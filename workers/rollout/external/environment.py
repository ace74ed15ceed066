"""The environment that an engine's processes start in."""

import os
import re
import sysconfig
from collections.abc import MutableMapping

import torch

from workers.cluster.allocator import users_tunables

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")


def engine_environment(gpus: list[str], ranks: range, threads: int) -> dict[str, str]:
    """An engine's environment variables.

    `gpus` are entries of CUDA_VISIBLE_DEVICES. On a CPU, each of the node's `ranks` gets `threads` threads.
    """
    environment = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus) or "-1",  # vLLM reads an empty one as GPUs not yet assigned
        "PATH": _path_with_scripts(),
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # where the cause of a failed start is looked for
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # the run has checked the lengths itself
        # An engine spans one node, so it needs no address but loopback. Usage reports are off.
        **dict.fromkeys(["VLLM_HOST_IP", "SGLANG_HOST_IP"], "127.0.0.1"),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
        **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"], "1"),
        **{name: os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ},
    }
    if gpus:
        return environment | {"SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1"}  # or its graphs keep their memory in sleep
    return environment | {
        "GLIBC_TUNABLES": users_tunables(),
        "OMP_NUM_THREADS": str(threads),
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": _core_lists(ranks, threads),
    }


def _path_with_scripts() -> str:
    """PATH with the Python environment's `bin` on it, even if the environment has not been activated.

    The engines compile kernels with tools that pip installs there, such as `ninja`, and run them by name.
    """
    scripts = sysconfig.get_path("scripts")
    folders = os.get_exec_path()
    if scripts not in folders:
        folders.insert(0, scripts)
    return os.pathsep.join(folders)


def _core_lists(ranks: range, threads: int) -> str:
    """Assigns CPU cores to each SGLang rank. By default SGLang would bind every engine to the same cores."""
    cores = sorted(os.sched_getaffinity(0))
    return "|".join(",".join(str(cores[(rank * threads + i) % len(cores)]) for i in range(threads)) for rank in ranks)


def without_expandable_segments(environment: MutableMapping[str, str]) -> str | None:
    """Rewrites the allocator's settings, and returns them, if they ask for expandable segments."""
    changed = None
    for name in _ALLOCATOR_VARIABLES:
        if _EXPANDABLE.search(environment.get(name, "")):
            changed = _EXPANDABLE.sub("expandable_segments:False", environment[name])
            environment[name] = changed
    return changed


def keep_memory_shareable(device: torch.device) -> list[str]:
    """Turns off expandable segments in this process and in its engines. Returns a note if they were on."""
    if device.type != "cuda":
        return []
    settings = without_expandable_segments(os.environ)
    if not settings:
        return []
    torch._C._accelerator_setAllocatorSettings(settings)
    return ["expandable_segments is turned off, since with it the engine could not free its memory in sleep."]
