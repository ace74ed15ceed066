"""Runs model-written Python in a sandbox: bubblewrap on this machine, or the user's SandboxFusion server."""

from functools import cache

from rlcore.sandbox.bubblewrap import Bubblewrap
from rlcore.sandbox.fusion import SandboxFusion
from rlcore.sandbox.interface import RunResult, Sandbox, SandboxError
from rlcore.sandbox.tool import python_tool
from rlcore.settings.schema.reward import SandboxSettings

__all__ = ["RunResult", "Sandbox", "SandboxError", "open_sandbox", "python_tool"]


def open_sandbox(settings: SandboxSettings) -> Sandbox:
    """Returns the sandbox that the settings ask for. Nothing starts yet, and nothing has to be closed.

    Callers in one process who give equal settings get one sandbox, and so share its `max_concurrent`.
    """
    return _open(settings.url, settings.max_concurrent, settings.memory_limit_mb)


@cache
def _open(url: str | None, max_concurrent: int, memory_limit_mb: int) -> Sandbox:
    if url:
        return SandboxFusion(url, max_concurrent, memory_limit_mb)
    return Bubblewrap(max_concurrent, memory_limit_mb)
