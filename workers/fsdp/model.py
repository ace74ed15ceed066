"""A sharded model that takes its head and its loss as functions. The actor and the reference are both this."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlcore.algorithms.objective import Objective, Scores
from rlcore.batch import Batch
from rlcore.packing import pack
from rlcore.partition import split_by_budget, split_evenly
from rlcore.settings.schema import FsdpSettings
from rlcore.types import Metrics
from workers.fsdp.sharding import shard
from workers.model.attention import route_attention
from workers.model.head import run_body
from workers.model.loading import compute_type, decoder_layers
from workers.model.packed_attention import PackedAttention

Head = Callable[[nn.Linear, Tensor, Tensor], tuple[Tensor, Tensor]]


class _Scorer(nn.Module):
    """FSDP's root. The head runs inside its forward pass, where the output layer is gathered."""

    def __init__(self, model: PreTrainedModel, head: Head, packs: bool) -> None:
        super().__init__()
        self.model, self.head, self.packs = model, head, packs

    def forward(self, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
        packed = pack(batch)
        layout = {}
        if self.packs:
            positions = packed.positions.to(device)[None]
            layout = {"position_ids": positions, "attend": PackedAttention(packed.segments, device)}
        token_ids, predictors, labels = (
            tensor.to(device) for tensor in (packed.token_ids, packed.predictors, packed.labels)
        )
        hidden, _ = run_body(self.model, token_ids, use_cache=False, **layout)
        return self.head(self.model.get_output_embeddings(), hidden.index_select(0, predictors), labels)


class ShardedModel:
    """Every rank must make the same calls in the same order, each with its own rows, or with none."""

    def __init__(
        self,
        model: PreTrainedModel,
        head: Head,
        settings: FsdpSettings,
        device: torch.device,
        *,
        packs: bool,
        trainable: bool,
    ) -> None:
        self.model, self.device = model.requires_grad_(trainable), device
        self.compute_type = compute_type(settings.dtype, device)
        if packs:
            route_attention(model)
        self._root = _Scorer(model, head, packs)
        stored_type = torch.float32 if trainable else self.compute_type
        shard(self._root, decoder_layers(model), settings, device, stored_type, self.compute_type)

    def recompute_layers(self) -> None:
        # transformers' own switch acts only in training mode, which would turn dropout on.
        for layer in decoder_layers(self.model):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    @torch.no_grad()
    def logprobs(self, batch: Batch, token_budget: int) -> Tensor:
        """[response tokens], on the CPU."""
        parts = [self._score(part).logprobs for part in self._micro_batches(batch, token_budget)]
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # with no backward pass to come, nothing else would free the gathered weights
        return torch.cat(parts).cpu()

    def backward(self, batch: Batch, objective: Objective, token_budget: int) -> Metrics:
        """Adds the gradient of all ranks' rows to the shards. Returns this rank's share of the metrics."""
        totals: dict[str, Tensor] = {}
        for part in self._micro_batches(batch, token_budget):
            columns = {name: column.to(self.device) for name, column in part.columns.items()}
            loss, metrics = objective(self._score(part), columns)
            loss.backward()
            totals = {name: value.detach() + totals.get(name, 0) for name, value in metrics.items()}
        return {name: float(value) for name, value in totals.items()}

    def gather(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Each parameter whole, one at a time. A tied one comes once, under its first name."""
        for name, parameter in self.model.named_parameters():
            sharded = parameter.detach().to(dtype)
            assert isinstance(sharded, DTensor)
            yield name, sharded.full_tensor()

    def _score(self, micro_batch: Batch) -> Scores:
        if len(micro_batch):
            return Scores(*self._root(micro_batch, self.device))
        # A rank that has run out of rows still takes part in the collectives. Its gradient is zero.
        logprobs, entropy = self._root(Batch.from_rows([[0, 0]], [[0]], [0]), self.device)
        return Scores(logprobs[:0], entropy[:0])

    def _micro_batches(self, batch: Batch, token_budget: int) -> Iterator[Batch]:
        """As many on this rank as on the busiest, since each pass is a collective."""
        needed = split_by_budget(batch, token_budget if self._root.packs else 0)
        count = torch.tensor(max(len(needed), 1), device=self.device)
        dist.all_reduce(count, dist.ReduceOp.MAX)
        return (batch.select(rows) for rows in split_evenly(batch, int(count)))
