"""How a CPU worker gets its memory. Left alone, glibc takes fresh pages for most tensors of every step."""

import os

HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
# oneDNN, and torch's layer over it, would each keep kernels for 1,024 shapes. Token counts seldom come again.
_KERNEL_CACHES = dict.fromkeys(["ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"], "64")

_MALLOC = {
    # Keep what is freed, in one heap, as torch itself does on a GPU.
    "mmap_max": 0,
    "trim_threshold": 2**40,
    "arena_max": 1,
    # An aligned block leaves scraps beside it. In these two caches they would keep freed blocks from joining.
    "tcache_count": 0,
    "mxfast": 0,
}
_TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())


def allocator_variables(device_kind: str) -> dict[str, str]:
    """They must be set before the process starts. The user's own values win, and empty tunables turn ours off."""
    variables = {name: os.environ.get(name, value) for name, value in HUGE_PAGES.items()}
    if device_kind == "cpu":
        # torch reads an empty capacity as 0, and crashes.
        variables |= {name: os.getenv(name) or value for name, value in _KERNEL_CACHES.items()}
        users = os.getenv("GLIBC_TUNABLES")  # they go last, where they count
        variables["GLIBC_TUNABLES"] = "" if users == "" else ":".join(filter(None, [_TUNABLES, users]))
    return variables


def users_tunables() -> str:
    """In a worker: GLIBC_TUNABLES without ours, for a program that has many threads and its own ways with memory."""
    return os.getenv("GLIBC_TUNABLES", "").removeprefix(_TUNABLES).removeprefix(":")
