"""Settings under `pipeline`."""

from typing import Annotated, Literal

from pydantic import Field

from rlcore.settings.kinds import Count, Section, Whole


class PipelineSettings(Section):
    rollout_gpus: Count | None = None
    """With `actor_rollout_ref.hybrid_engine=false`: the workers that [only generate](pipeline.md). Unset: half."""
    partial_rollouts: bool = False
    """With the hybrid engine: a step starts once enough groups are done, and the rest go on under its new weights."""
    max_lag: Annotated[Whole, Field(ge=-1)] = 2
    """How many steps old a trained token may be. -1: no bound."""
    weight_update_interval: Count = 1
    """Steps between two broadcasts of the weights. A step that validates has one too."""
    when_full: Literal["wait", "drop_oldest"] = "wait"
    """`wait` starts no prompt that could outlast the lag or the queue. `drop_oldest` goes on, and drops groups."""
    max_generating: Count | None = None
    """Prompts being answered at once. Unset: `max_lag` + 1 batches, or 3 with no bound."""
    max_queued: Count | None = None
    """Finished groups that wait for the trainer. Unset: the same."""

    @property
    def lag_bound(self) -> int | None:
        return None if self.max_lag < 0 else self.max_lag

    def limits(self, batch_size: int) -> tuple[int, int]:
        """`max_generating` and `max_queued`, in effect."""
        usual = batch_size * (3 if self.max_lag < 0 else self.max_lag + 1)
        return self.max_generating or usual, self.max_queued or usual
