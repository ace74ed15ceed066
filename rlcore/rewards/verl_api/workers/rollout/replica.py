"""Stands in for the part of `verl.workers.rollout.replica` that agent loops use."""

from typing import Any

from pydantic import BaseModel


class TokenOutput(BaseModel):
    """What `server_manager.generate` returns."""

    token_ids: list[int]
    log_probs: list[float] | None = None
    routed_experts: Any = None
    stop_reason: str | None = None  # "completed" or "aborted"
    num_preempted: int | None = None
    extra_fields: dict[str, Any] = {}
