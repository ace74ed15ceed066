"""Memory allocator settings for workers. By default, glibc maps new pages for most CPU tensors of every step."""

import os

HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
# oneDNN, and torch's layer over it, would each keep kernels for 1,024 shapes. Token counts rarely repeat.
_KERNEL_CACHES = dict.fromkeys(["ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"], "64")

_MALLOC = {
    # Keep what is freed, in one heap, as torch itself does on a GPU.
    "mmap_max": 0,
    "trim_threshold": 2**40,
    "arena_max": 1,
    # An aligned block leaves small fragments beside it. In these two caches they would stop free blocks from merging.
    "tcache_count": 0,
    "mxfast": 0,
}
_TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())


def allocator_variables(device_kind: str) -> dict[str, str]:
    """Environment variables to set before a worker starts.

    The user's own values take precedence, and an empty GLIBC_TUNABLES turns ours off.
    """
    variables = {name: os.environ.get(name, value) for name, value in HUGE_PAGES.items()}
    if device_kind == "cpu":
        # torch reads an empty capacity as 0, and crashes.
        variables |= {name: os.getenv(name) or value for name, value in _KERNEL_CACHES.items()}
        users = os.getenv("GLIBC_TUNABLES")  # These go last, so they override ours.
        variables["GLIBC_TUNABLES"] = "" if users == "" else ":".join(filter(None, [_TUNABLES, users]))
    return variables


def users_tunables() -> str:
    """A worker's GLIBC_TUNABLES without ours, for vLLM and SGLang, which manage their own memory."""
    return os.getenv("GLIBC_TUNABLES", "").removeprefix(_TUNABLES).removeprefix(":")
