"""Settings under `pipeline`."""

from typing import Annotated, Literal

from pydantic import Field

from rlcore.settings.schema.kinds import Count, Section, Whole


class PipelineSettings(Section):
    rollout_gpus: Count | None = None
    """With `actor_rollout_ref.hybrid_engine=false`: the workers that [only generate](pipeline.md). Unset: half."""
    partial_rollouts: bool = False
    """With the hybrid engine: train as soon as enough groups are done. The others continue with the new weights."""
    max_lag: Annotated[Whole, Field(ge=-1)] = 2
    """How many steps old a trained token may be. -1: no bound."""
    weight_update_interval: Count = 1
    """Steps between weight syncs to the engines. A step that validates also syncs."""
    when_full: Literal["wait", "drop_oldest"] = "wait"
    """`wait` starts no prompt that could exceed `max_lag` or `max_queued`. `drop_oldest` keeps generating, and drops
    the oldest groups.
    """
    max_generating: Count | None = None
    """The most prompts that are generating at once. Unset: `max_lag` + 1 batches, or 3 batches if lag has no bound."""
    max_queued: Count | None = None
    """The most finished groups that wait for the trainer. Unset: `max_lag` + 1 batches, or 3 if lag has no bound."""

    @property
    def lag_bound(self) -> int | None:
        return None if self.max_lag < 0 else self.max_lag

    def limits(self, batch_size: int) -> tuple[int, int]:
        """Returns `max_generating` and `max_queued`, with their defaults filled in."""
        default = batch_size * (3 if self.max_lag < 0 else self.max_lag + 1)
        return self.max_generating or default, self.max_queued or default
