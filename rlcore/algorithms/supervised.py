"""The loss of supervised fine-tuning: the cross-entropy of the data's own answers."""

from dataclasses import dataclass

from torch import Tensor

from rlcore.algorithms.aggregation import loss_weights
from rlcore.algorithms.objective import Columns, Result
from rlcore.batching.batch import Batch
from rlcore.settings.schema.kinds import AggregationMode


@dataclass(frozen=True)
class CrossEntropy:
    """An `Objective`. By default it is the mean over all the trained tokens of a mini-batch."""

    aggregation: AggregationMode = "token-mean"
    scale_factor: float = 1.0  # the divisor of `seq-mean-token-sum-norm`

    def prepare(self, mini_batch: Batch, seed: int) -> Batch:
        weights = loss_weights(mini_batch, self.aggregation, self.scale_factor)
        return mini_batch.with_columns(loss_weights=weights, live=mini_batch.loss_mask)

    def __call__(self, outputs: tuple[Tensor, ...], columns: Columns) -> Result:
        logprobs, entropy = outputs
        loss = -(logprobs * columns["loss_weights"]).sum()
        return loss, {"train/loss": loss, "train/entropy": (entropy * columns["loss_weights"]).sum()}
