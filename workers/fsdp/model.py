"""A sharded model that takes its head and its loss as functions. Actor, reference, critic and reward model are this."""

import gc
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from rlcore.algorithms.objective import Objective
from rlcore.batching.batch import Batch
from rlcore.batching.partition import split_evenly
from rlcore.errors import UserError
from rlcore.settings.schema.roles import FsdpSettings
from rlcore.types import Metrics
from workers.cluster import heartbeat
from workers.cluster.causes import is_out_of_memory
from workers.fsdp.catch_up import counting_collectives
from workers.fsdp.scorers import SequenceScorer, TokenScorer
from workers.fsdp.sharding import shard
from workers.memory.offload import Offloader
from workers.model.loading import compute_type, decoder_layers
from workers.model.lora import Adapters, plain_name
from workers.model.units import Units

OUT_OF_MEMORY = "out_of_memory"


class ShardedModel:
    """Every rank must make the same calls in the same order, each with its own rows, or with none.

    The parameters that require a gradient are trained. The model is whole and on the CPU until `place`.
    """

    def __init__(
        self,
        scorer: TokenScorer | SequenceScorer,
        settings: FsdpSettings,
        device: torch.device,
        adapters: Adapters | None = None,
        origin: str = "",
    ) -> None:
        """`origin` is the fingerprint of the weights that it starts from."""
        self._root, self.model, self.device, self.adapters = scorer, scorer.model, device, adapters
        self.settings, self.compute_type = settings, compute_type(settings.dtype, device)
        self.offloader, self.origin = Offloader(), origin
        self.layers, self._recomputed_layers = decoder_layers(self.model), 0
        # In tokens, the largest micro-batch of the last gradient that began with an earlier one's gradient in memory.
        self.largest_later_pass = 0

    @property
    def survives_out_of_memory(self) -> bool:
        """In a backward pass. It takes an FSDP that can forget a failed pass, which torch 2.11's cannot."""
        return hasattr(self._root, "reset_iter_state")

    def place(self, reshards: bool, offloads: bool) -> None:
        """Shards the model. If it `offloads`, a pass needs `offload.fetch` first."""
        shards = self.settings.shard_count(dist.get_world_size())
        shard(self._root, Units.of(self.model), shards, reshards, self.device, self.compute_type)
        for parameter in self.model.parameters() if offloads else ():
            self.offloader.add([parameter], changing=parameter.requires_grad)
        self.offloader.offload()

    def recompute_layers(self, count: int) -> None:
        """The first `count`, which never falls. Their turn in the backward pass comes when the others are freed."""
        # transformers' own switch acts only in training mode, which would turn dropout on.
        for layer in self.layers[self._recomputed_layers : count]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self._recomputed_layers = count

    @torch.no_grad()
    def score(self, batch: Batch, token_budget: int) -> Tensor:
        """The scorer's first output, on the CPU: [response tokens], or [rows] from a classifier."""
        parts = [self._forward(batch.select(rows))[0] for rows in self._micro_batches(batch, token_budget)]
        self._reshard()
        return torch.cat(parts).cpu()

    def forward_backward(self, batch: Batch, objective: Objective, token_budget: int, backward: bool) -> Metrics:
        """Returns this rank's share of the metrics. `backward` adds the gradient of all ranks' rows to the shards.

        A rank that runs out of memory in a backward pass returns `OUT_OF_MEMORY` alone, and every gradient is void.
        """
        totals: dict[str, Tensor] = {}
        parts = self._micro_batches(batch, token_budget)
        later_passes = []
        for number, rows in enumerate(parts, 1):
            self._prepare_pass(passes_left := len(parts) - number)
            try:
                with counting_collectives() as collectives:
                    metrics = self._pass(batch.select(rows), objective, backward)
            except Exception as error:
                if not (backward and is_out_of_memory(error) and self.survives_out_of_memory):
                    raise
                break  # the pass's memory is free only outside this block
            totals = {name: value.detach() + totals.get(name, 0) for name, value in metrics.items()}
            if number > 1:
                later_passes.append(self._root.last_pass_tokens)
        else:
            if backward:
                self.largest_later_pass = max(later_passes, default=0)
            self._reshard()
            return {name: float(value) for name, value in totals.items()}
        self._catch_up(collectives.made, passes_left)
        return {OUT_OF_MEMORY: 1}

    def gather(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Each parameter of the plain model whole, one at a time, with any adapter merged in.

        A tied one comes once, under its first name.
        """
        for own_name, parameter in self.model.named_parameters():
            if (name := plain_name(own_name)) is None:
                continue
            if self.adapters:
                yield name, self.adapters.merge(name, self.full_tensor(parameter), self.full_tensor).to(dtype)
            else:
                yield name, self.full_tensor(parameter, dtype)

    def full_tensor(self, parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A sharded parameter [any shape] on every rank, offloaded or not. It may change or go with the parameter."""
        with self.offloader.reading(parameter) as offloaded:
            sharded = parameter.detach().to(dtype or parameter.dtype, copy=offloaded)
        assert isinstance(sharded, DTensor)
        return sharded.full_tensor()

    def shard_on_cpu(self, tensor: Tensor) -> Tensor:
        """A copy of this rank's part of a parameter or buffer [any shape]."""
        with self.offloader.reading(tensor):
            return tensor.detach().to("cpu", copy=True)

    def abandon_failed_pass(self) -> None:
        """A pass that raised leaves gathered weights in the place of the shards. This puts the shards back."""
        if all(isinstance(parameter, DTensor) for parameter in self.model.parameters()):
            return
        if not self.survives_out_of_memory:
            raise UserError("this version of torch cannot restore a model's shards after a failed pass.")
        assert isinstance(self._root, FSDPModule)
        self._root.reset_iter_state()
        self._reshard()

    def _prepare_pass(self, passes_left: int) -> None:
        """Replicas add up their gradients in the last pass alone, since theirs is usually the slowest link."""
        assert isinstance(self._root, FSDPModule)
        self._root.set_requires_all_reduce(not passes_left)

    def _pass(self, micro_batch: Batch, objective: Objective, backward: bool) -> dict[str, Tensor]:
        columns = {name: column.to(self.device) for name, column in micro_batch.columns.items()}
        with torch.set_grad_enabled(backward):
            loss, metrics = objective(self._forward(micro_batch), columns)
        if backward:
            loss.backward()
        return metrics

    def _catch_up(self, collectives_made: int, passes_left: int) -> None:
        """Goes through the motions of the failed pass and the later ones, for the other ranks' sake."""
        gc.collect()
        assert isinstance(self._root, FSDPModule)
        self._root.reset_iter_state()
        self._root.zero_grad()
        for left in range(passes_left, -1, -1):
            self._prepare_pass(left)
            with counting_collectives(skip=collectives_made if left == passes_left else 0):
                self._forward(Batch.from_rows([], [], []))[0].sum().backward()

    def _forward(self, micro_batch: Batch) -> tuple[Tensor, ...]:
        heartbeat.beat()
        if len(micro_batch):
            return tuple(self._root(micro_batch, self.device))
        # A rank that has run out of rows still takes part in the collectives. Its gradient is zero.
        return tuple(output[:0] for output in self._root(Batch.from_rows([[0, 0]], [[0]], [0]), self.device))

    def _reshard(self) -> None:
        """After a pass with no backward pass, nothing else would free the gathered weights."""
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _micro_batches(self, batch: Batch, token_budget: int) -> list[range]:
        """The rows of each. As many on this rank as on the busiest, since each pass is a collective."""
        needed = self._root.split(batch, token_budget if self._root.takes_several else 0)
        count = torch.tensor(max(len(needed), 1), device=self.device)
        dist.all_reduce(count, dist.ReduceOp.MAX)
        return split_evenly(batch, int(count), self._root.split)
