"""The FSDP2 wrapper for the actor, the reference, the critic and the reward model.

The roles differ only in the head and the loss, which are passed in as functions.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from rlcore.algorithms.objective import Objective
from rlcore.batching.batch import Batch
from rlcore.batching.kept_sets import KeptSets
from rlcore.batching.partition import split_evenly
from rlcore.errors import UserError, first_line
from rlcore.patching import replaced_attribute
from rlcore.settings.schema.roles import FsdpSettings
from rlcore.types import Metrics
from workers.cluster import heartbeat
from workers.cluster.causes import is_out_of_memory
from workers.cluster.parallel import ParallelDims
from workers.fsdp.collectives import Collectives
from workers.fsdp.scorers import SequenceScorer, TokenScorer
from workers.fsdp.sequence_parallel import SequenceGroup
from workers.fsdp.sharding import keep_gathered, shard
from workers.memory.offload import Offloader
from workers.memory.planning.sizes import Kept, UpdateSize
from workers.model.loading import compute_type, decoder_layers
from workers.model.lora import Adapters, plain_name
from workers.model.policy_head import PolicyHead
from workers.model.units import Units


class PassOutOfMemory(Exception):
    """A backward pass ran out of memory. No rank is left waiting, but the gradient on every rank is invalid."""


class ShardedModel:
    """A model that is sharded across the ranks, with methods to score batches and accumulate gradients.

    Every rank must make the same calls in the same order, each with its own rows, or with none. Ranks of one
    data-parallel rank get the same rows, and their results together count each row once. The parameters that require a
    gradient are trained. Until `place` is called, the model is unsharded and on the CPU.
    """

    def __init__(
        self,
        scorer: TokenScorer | SequenceScorer,
        settings: FsdpSettings,
        device: torch.device,
        adapters: Adapters | None = None,
        origin: str = "",
        tower_origin: str = "",
    ) -> None:
        """`origin` is the fingerprint of the starting weights, and `tower_origin` that of any vision tower's."""
        self._root = scorer
        self.model = scorer.model
        self.device = device
        self.adapters = adapters
        self.settings = settings
        self.compute_type = compute_type(settings.dtype, device)
        self.offloader = Offloader()
        self.origin = origin
        self.tower_origin = tower_origin
        self.layers = decoder_layers(self.model)
        self._recomputed_layers = 0
        self._units = Units.of(self.model)
        self._reshards = True
        self._collectives = Collectives()
        self._parallel = ParallelDims(1)
        self._sequence_parallel_size = 1
        self._has_run = False  # FSDP creates its state in the first forward pass
        # Tokens in the last backward call's largest micro-batch, ignoring the first, which has no gradient in memory.
        self.largest_later_pass = 0

    @property
    def survives_out_of_memory(self) -> bool:
        """Whether FSDP can recover from running out of memory in a backward pass. In torch 2.11 it cannot."""
        return hasattr(self._root, "reset_iter_state")

    def place(self, parallel: ParallelDims, reshards: bool, offloads: bool, sequence_parallel_size: int) -> None:
        """Shards the model. With `offloads`, call `offloader.onload` before each pass."""
        self._parallel = parallel
        self._sequence_parallel_size = sequence_parallel_size
        if sequence_parallel_size > 1:
            if not (isinstance(self._root, TokenScorer) and self._root.takes_several):
                raise UserError(
                    f"{type(self.model).__name__} cannot be packed, so workers cannot share its sequences exactly.\n"
                    "Set its ulysses_sequence_parallel_size to 1, and lower the length limits if it then does not fit."
                )
            if self._root.is_hybrid:
                raise UserError(
                    f"{type(self.model).__name__} has recurrent layers, which need the whole sequence on one worker.\n"
                    "Set its ulysses_sequence_parallel_size to 1, and lower the length limits if it then does not fit."
                )
            ranks = parallel.sequence_ranks(self.device.type, sequence_parallel_size)
            self._root.sequence_group = SequenceGroup(ranks, self._collectives.log)
        mesh = parallel.fsdp_mesh(self.device.type, self.settings.shard_count(parallel.world_size))
        shard(self._root, self._units, mesh, reshards, self.device, self.compute_type)
        self._reshards = reshards
        self._collectives.attach(self._root, has_replicas=mesh.ndim > 1)
        if offloads:
            for parameter in self.model.parameters():
                self.offloader.add([parameter], changing=parameter.requires_grad)
        self.offloader.offload()

    def recompute_layers(self, count: int) -> None:
        """Turns on activation checkpointing for the first `count` layers. `count` must never decrease.

        The backward pass reaches these layers last, when the activations of the others have been freed.
        """
        # transformers' own switch acts only in training mode, which would turn dropout on.
        for layer in self.layers[self._recomputed_layers : count]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self._recomputed_layers = count

    def score(self, batch: Batch, token_budget: int) -> Tensor:
        """Returns the scorer's first output on the CPU: [response tokens], or [rows] for a classifier."""
        return self.outputs(batch, token_budget, count=1)[0]

    @torch.no_grad()
    def outputs(self, batch: Batch, token_budget: int, count: int) -> tuple[Tensor, ...]:
        """Returns the scorer's first `count` outputs on the CPU."""
        batch = self._own_rows(batch)
        parts = [
            [output.cpu() for output in self._forward(batch.select(rows))[:count]]
            for rows in self._micro_batches(batch, token_budget)
        ]
        self._reshard()
        outputs = tuple(map(torch.cat, zip(*parts, strict=True)))
        return outputs if self._reports else tuple(output.new_empty(0, *output.shape[1:]) for output in outputs)

    def score_as_old_policy(self, batch: Batch, token_budget: int, with_squares: bool) -> tuple[Tensor, ...]:
        """Returns a policy's log-probs as sampled, and over the whole vocabulary: each [response tokens].

        With `with_squares`, a third output is the sum of the squares of all probabilities as sampled.
        """
        head = self._root.head
        assert isinstance(head, PolicyHead)
        with replaced_attribute(self._root, "head", head.with_squares if with_squares else head):
            whole, squares, *replayed = self.outputs(batch, token_budget, count=3)
        logprobs = (replayed[0] if replayed else whole, whole)
        return (*logprobs, squares) if with_squares else logprobs

    def forward_backward(self, batch: Batch, objective: Objective, size: UpdateSize, backward: bool) -> Metrics:
        """Computes the objective in micro-batches, and returns this rank's share of the metrics.

        With `backward`, the gradient of all ranks' rows is accumulated in the shards. A rank that then runs out of
        memory raises `PassOutOfMemory`.
        """
        batch = self._own_rows(batch)
        parts = self._micro_batches(batch, size.token_budget)
        if backward:
            # FSDP prefetches by the order of all forward passes since the last backward pass. A rank that has to
            # catch up loses that history, so every rank must start without it.
            self._reset_fsdp()
        with self._keeping(size.kept):
            return self._run_passes(batch, parts, objective, backward)

    def gather(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yields the name and the full tensor of each parameter, one at a time, with any LoRA adapter merged in.

        A tied parameter is yielded once, under its first name.
        """
        for own_name, parameter in self.model.named_parameters():
            name = plain_name(own_name)
            if name is None:
                continue
            if self.adapters:
                yield name, self.adapters.merge(name, self.full_tensor(parameter), self.full_tensor).to(dtype)
            else:
                yield name, self.full_tensor(parameter, dtype)

    def full_tensor(self, parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Gathers a sharded `parameter` [any shape] on every rank, whether or not it is offloaded.

        The result may share memory with the parameter, so it is only valid until that is updated or offloaded.
        """
        with self.offloader.reading(parameter) as offloaded:
            sharded = parameter.detach().to(dtype or parameter.dtype, copy=offloaded)
        assert isinstance(sharded, DTensor)
        return sharded.full_tensor()

    def shard_on_cpu(self, tensor: Tensor) -> Tensor:
        """Returns a CPU copy of this rank's shard of a parameter or buffer [any shape]."""
        with self.offloader.reading(tensor):
            return tensor.detach().to("cpu", copy=True)

    def abandon_failed_pass(self) -> None:
        """Restores the sharded parameters after a pass that raised, which leaves gathered weights in their place."""
        if all(isinstance(parameter, DTensor) for parameter in self.model.parameters()):
            return
        if not self.survives_out_of_memory:
            raise UserError("this version of torch cannot restore a model's shards after a failed pass.")
        self._reset_fsdp()

    @contextmanager
    def _keeping(self, kept: Kept) -> Iterator[None]:
        """Wraps an update's passes, which keep the gathered weights or the unreduced gradient between them."""
        self._keep_gathered(kept.weights)
        try:
            with self._collectives.updating(kept):
                yield
        finally:
            self._keep_gathered(False)

    def _keep_gathered(self, keeps: bool) -> None:
        keep_gathered(self._root, self._units, keeps, self._reshards)

    def _run_passes(self, batch: Batch, parts: list[range], objective: Objective, backward: bool) -> Metrics:
        totals: dict[str, Tensor] = {}
        later_passes = []
        for number, rows in enumerate(parts, 1):
            passes_left = len(parts) - number
            self._prepare_pass(passes_left)
            self._collectives.log.start_pass()
            try:
                metrics = self._pass(batch.select(rows), objective, backward)
                totals = {name: value.detach() + totals.get(name, 0) for name, value in metrics.items()}
            except Exception as error:
                if not (backward and self._can_recover_from(error)):
                    raise
                # The traceback keeps the pass's tensors alive until this block is left. A collective on one of FSDP's
                # streams may still be using them. The wait ends, since every rank issues the same collectives.
                torch.get_device_module(self.device).synchronize(self.device)
                break
            if number > 1:
                later_passes.append(self._root.last_pass_tokens)
        else:
            if backward:
                self.largest_later_pass = max(later_passes, default=0)
            self._reshard()
            return {name: float(value) for name, value in totals.items() if self._reports}
        self._catch_up(batch, parts[number - 1 :])
        raise PassOutOfMemory

    def _prepare_pass(self, passes_left: int) -> None:
        """Makes replicas all-reduce their gradients only in the last pass, as their connection is usually slowest."""
        assert isinstance(self._root, FSDPModule)
        self._root.set_requires_all_reduce(not passes_left)
        self._collectives.update.is_last_pass = not passes_left

    def _pass(self, micro_batch: Batch, objective: Objective, backward: bool) -> dict[str, Tensor]:
        """Runs one micro-batch, and returns its share of the metrics, each a scalar."""
        columns = {name: column.to(self.device) for name, column in micro_batch.columns.items()}
        with torch.set_grad_enabled(backward):
            loss, metrics = objective(self._forward(micro_batch), columns)
        if backward:
            loss.backward()
        return metrics

    def _can_recover_from(self, error: Exception) -> bool:
        return is_out_of_memory(error) and self.survives_out_of_memory and not self._collectives.log.inside_collective

    def _catch_up(self, batch: Batch, parts: list[range]) -> None:
        """Runs two-token passes in place of the failed and remaining ones, so that the other ranks' collectives finish.

        The first also uses up any unsharded gradient that the failed pass left behind, which FSDP's reset may keep.
        """
        self._collectives.start_catching_up()
        self._keep_gathered(False)
        gc.collect()
        self._root.zero_grad()  # the gradients of the units that are still gathered
        self._reset_fsdp()
        try:
            for number, rows in enumerate(parts, 1):
                self._root.zero_grad()
                self._prepare_pass(passes_left=len(parts) - number)
                with self._collectives.log.skipping_issued() if number == 1 else nullcontext():
                    self._forward(batch.select([]), in_place_of=batch.select(rows))[0].sum().backward()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # The other ranks are still waiting. The driver ends a call at its first error, without waiting for them.
            raise UserError(
                f"Worker {dist.get_rank()} ran out of memory in the update, and again in a pass of only two tokens, so "
                f"smaller micro-batches cannot help: {first_line(error)[:300]}\n"
                "Stop other programs that use its device, turn on param_offload and optimizer_offload, "
                "or use more devices."
            ) from error
        self._reset_fsdp()  # drops the partial sums of the all-reduces that were skipped

    def _forward(self, micro_batch: Batch, in_place_of: Batch | None = None) -> tuple[Tensor, ...]:
        heartbeat.beat()
        self._has_run = True
        real_batch = None if in_place_of is None else _or_stand_in(in_place_of)
        outputs = self._root(_or_stand_in(micro_batch), self.device, real_batch)
        return tuple(output if len(micro_batch) else output[:0] for output in outputs)

    def _own_rows(self, batch: Batch) -> Batch:
        """The rows of this rank's sequence group. The driver divides a batch for the model with the largest groups."""
        ranks = self._parallel.sequence_parallel_size
        if ranks == self._sequence_parallel_size:
            return batch
        parts = split_evenly(batch, ranks // self._sequence_parallel_size)
        return batch.select(parts[dist.get_rank() % ranks // self._sequence_parallel_size])

    @property
    def _reports(self) -> bool:
        """All ranks of a sequence group have the same outputs and metrics, so only the first returns them."""
        return dist.get_rank() % self._sequence_parallel_size == 0

    def _reset_fsdp(self) -> None:
        """Makes FSDP forget earlier passes and free the gathered weights. The gradient stays."""
        if not (self.survives_out_of_memory and self._has_run):
            return
        assert isinstance(self._root, FSDPModule)
        gradients = [(parameter, parameter.grad) for parameter in self._root.parameters()]
        self._root.reset_iter_state()
        for parameter, gradient in gradients:
            parameter.grad = gradient  # torch 2.15's reset drops it

    def _reshard(self) -> None:
        """Frees the gathered weights, which FSDP does not do after a forward pass that has no backward pass."""
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _micro_batches(self, batch: Batch, token_budget: int) -> list[range]:
        """Returns the rows of each micro-batch. All ranks get the same count, since each pass runs collectives."""
        tokens = token_budget * self._sequence_parallel_size if self._root.takes_several else 0
        needed = self._root.split(batch, tokens)
        count = torch.tensor(max(len(needed), 1), device=self.device)
        dist.all_reduce(count, dist.ReduceOp.MAX)
        return split_evenly(batch, int(count), self._root.split)


def _or_stand_in(micro_batch: Batch) -> Batch:
    """A rank that has run out of rows still takes part in the collectives, with two tokens whose gradient is zero."""
    if len(micro_batch):
        return micro_batch
    columns = {name: column.new_zeros(1, *column.shape[1:]) for name, column in micro_batch.columns.items()}
    stand_in = Batch.from_rows([[0, 0]], [[0]], [0]).with_columns(**columns)
    # The objective then expects the log-probs as sampled too.
    return replace(stand_in, kept_sets=KeptSets.unrecorded(1)) if micro_batch.replays else stand_in
