"""The part of a worker that trains the actor and any critic, and saves them."""

import asyncio
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from rlcore.algorithms.objective import Objective
from rlcore.batching.batch import Batch
from rlcore.checkpoint import VISION_TOWER, Checkpoint, StoredFile
from rlcore.roofline import ModelCost, Rates
from rlcore.settings.schema.roles import ActorSettings, CriticSettings
from rlcore.types import Metrics
from workers.cluster.dispatch import add_up, by_tokens, dispatch, largest, merge
from workers.fsdp.checkpointing import Checkpointing
from workers.fsdp.export import export
from workers.fsdp.model import PassOutOfMemory
from workers.fsdp.optimizer import ShardedOptimizer
from workers.memory.budget import MeasuredPass, TokenBudget
from workers.memory.peaks import gpu_usage
from workers.memory.planning.sizes import LARGEST_BUDGET, UpdateSize
from workers.model.flash import describe_kernels
from workers.model.loading import compute_type
from workers.model.rates import measure_rates, model_cost
from workers.model.storage.untrained import Untrained
from workers.roles.models import Models, TrainingState
from workers.roles.planned_device import PlannedDevice

TrainedRole = Literal["actor", "critic"]


@dataclass(frozen=True)
class BackwardResult:
    """If any rank ran out of memory, the metrics and the gradient are incomplete. Call `use_less_memory` then."""

    metrics: Metrics
    out_of_memory: bool = False


def _join_backward(results: list[BackwardResult]) -> BackwardResult:
    metrics = add_up([result.metrics for result in results])
    return BackwardResult(metrics, out_of_memory=any(result.out_of_memory for result in results))


def measure_training_rates(device: PlannedDevice) -> Rates:
    """Measures the device's speed in the actor's compute type. Call it while the device's memory is still free."""
    torch_device = device.context.device
    return measure_rates(torch_device, compute_type(device.roles.policy.actor.fsdp_config.dtype, torch_device))


class Trainer:
    """Minimises whatever `Objective` a call brings, so it knows no algorithm."""

    def __init__(self, device: PlannedDevice, models: Models, rates: Rates) -> None:
        self._device = device
        self._torch_device = device.context.device
        self._models = models
        self._rates = rates
        self.actor = models.sharded["actor"]
        self.trained = models.trained

        roles = device.roles
        learners: dict[TrainedRole, ActorSettings | CriticSettings] = {"actor": roles.policy.actor}
        if roles.critic:
            learners["critic"] = roles.critic
        width = models.architecture.cache_width
        self._costs = {
            role: model_cost(models.sharded[role].model, width, self.actor.compute_type) for role in learners
        }
        for role, settings in learners.items():
            self.trained[role] = self._prepare(role, settings)
        self._untrained = Untrained.of_model(self.actor.model, roles.policy.model)
        self._checkpointing = Checkpointing(
            {role: (models.sharded[role], state.optimizer) for role, state in self.trained.items()},
            self._untrained,
            device.context.device_thread,
            in_pieces=device.plan.host.saves_in_pieces,
        )

    @dispatch(split=by_tokens, join=_join_backward)
    def backward(self, rows: Batch, objective: Objective, role: TrainedRole = "actor") -> BackwardResult:
        """Runs the forward and backward passes over `rows`, and accumulates the gradient."""
        model = self._models.activate(role, f"update_{role}")
        size = self.trained[role].budget.size
        try:
            return BackwardResult(model.forward_backward(rows, objective, size, backward=True))
        except PassOutOfMemory:
            return BackwardResult({}, out_of_memory=True)

    @dispatch(split=by_tokens, join=add_up)
    def forward(self, rows: Batch, objective: Objective, role: TrainedRole = "actor") -> Metrics:
        """Returns the metrics of rows that have no gradient, from a forward pass alone."""
        model = self._models.activate(role, f"update_{role}")
        return model.forward_backward(rows, objective, self.trained[role].budget.size, backward=False)

    @dispatch()
    def step(self, learning_rate: float, role: TrainedRole = "actor") -> float:
        """Applies the accumulated gradient, and returns its norm before clipping."""
        self._models.activate(role, f"update_{role}")
        if self._torch_device.type == "cuda" and self.trained[role].budget.may_grow:
            self._grow_budget(role)
        return self.trained[role].optimizer.step(learning_rate)

    @dispatch()
    def use_less_memory(self, role: TrainedRole, longest_row: int) -> UpdateSize | None:
        """Discards the gradient of a backward pass that ran out of memory, and shrinks the update.

        Returns the new size, or None if the update cannot be made smaller.
        """
        trained = self.trained[role]
        model = self._models.sharded[role]
        trained.optimizer.adamw.zero_grad()
        self._device.memory.release()
        if not trained.budget.shrink(math.ceil(longest_row / self._device.plan.sequence_parallel_sizes[role])):
            return None
        model.recompute_layers(trained.budget.size.recomputed_layers)
        return trained.budget.size

    @dispatch(join=largest)
    def end_step(self, step: int) -> Metrics:
        """Returns the step's peak memory, on a worker that has no weight sync to do so."""
        self._device.peaks.enter(None)
        self._device.seed(step)
        return self._device.peaks.take()

    @dispatch()
    def add_stop_tokens(self, token_ids: list[int]) -> None:
        """Adds to the stop tokens in the generation config that is saved with the actor."""
        generation = self.actor.model.generation_config
        stated = generation.eos_token_id
        earlier = [] if stated is None else stated if isinstance(stated, list) else [stated]
        generation.eos_token_id = list(dict.fromkeys([*earlier, *token_ids]))

    @dispatch()
    def costs(self) -> tuple[Rates, dict[TrainedRole, ModelCost]]:
        """Returns the device's measured speed and each trained model's cost, for the roofline metrics."""
        return self._rates, self._costs

    @dispatch()
    def fingerprints(self) -> dict[str, str]:
        """Returns the fingerprint of each trained model's starting weights, by role, and of any vision tower's."""
        tower = {VISION_TOWER: self.actor.tower_origin} if self.actor.tower_origin else {}
        return {role: self._models.sharded[role].origin for role in self.trained} | tower

    @dispatch()
    def bytes_on_disk(self) -> tuple[int, int]:
        """Returns the sizes of a checkpoint (float32 weights and two Adam moments) and of an exported model."""
        trained = [p for role in self.trained for p in self._models.sharded[role].model.parameters() if p.requires_grad]
        exported = sum(p.numel() for p in self.actor.model.parameters())
        checkpoint = 12 * sum(p.numel() for p in trained) + (0 if self.actor.adapters else self._untrained.nbytes)
        return checkpoint, self.actor.compute_type.itemsize * exported + self._untrained.nbytes

    @dispatch()
    def stage_checkpoint(self) -> bool:
        """Prepares the state for `write_checkpoint`. Returns whether training may continue while it is written."""
        return self._checkpointing.stage()

    @dispatch(join=merge)
    async def write_checkpoint(self, folder: Path) -> dict[str, StoredFile]:
        """Writes this rank's staged state on a background thread, so that the device thread stays free."""
        return await asyncio.to_thread(self._checkpointing.write, folder)

    @dispatch()
    def load_checkpoint(self, checkpoint: Checkpoint, roles: list[str]) -> None:
        self._checkpointing.load(checkpoint, roles)

    @dispatch()
    def export(self, folder: Path) -> None:
        export(self.actor, self._untrained, folder)

    def describe(self) -> list[tuple[str, str]]:
        """Returns the plan's rows on dtypes, trained parameters, attention kernels and device speed."""
        actor_dtype = str(self.actor.compute_type).removeprefix("torch.")
        engine_dtype = str(compute_type(self._device.roles.policy.rollout.dtype, self._torch_device)).removeprefix(
            "torch."
        )
        dtypes = f"training in {actor_dtype}"
        if self._device.roles.samples:
            dtypes += f" and sampling in {engine_dtype}"
        if self._device.roles.policy.actor.fsdp_config.dtype != actor_dtype:
            dtypes += ", since this device has no native bfloat16"
        choices = [("Precision", dtypes)]
        for role, trained in self.trained.items():
            parameters = list(self._models.sharded[role].model.parameters())
            trainable = sum(p.numel() for p in parameters if p.requires_grad)
            total = sum(p.numel() for p in parameters)
            share = f"{trainable:,} of its {total:,}" if trainable < total else f"its {total:,}"
            choices.append((role.title(), f"trains {share} parameters, in {trained.budget.size}"))
        if tensors := self._untrained.tensors:
            values = sum(tensor.numel() for tensor in tensors.values())
            choices.append(
                ("Untrained", f"{values:,} stored parameters, such as {min(tensors)}, are exported unchanged")
            )
        kernels = describe_kernels(self._torch_device, self.actor.compute_type, self._models.architecture.suits_flash)
        speed = f"{self._rates.flops / 1e12:.3g} TFLOP/s and {self._rates.bandwidth / 1e9:,.0f} GB/s"
        return [
            *choices,
            ("Attention", kernels if self._models.architecture.packs else "the model's own"),
            ("Speed", f"measured at {speed} per device"),
        ]

    def _grow_budget(self, role: TrainedRole) -> None:
        """Raises the update's token budget if the measured peak memory leaves room on every rank.

        The memory plan assumes eager layers, and compiled ones use less. Call this while the gradient is allocated.
        """
        trained = self.trained[role]
        phase = f"update_{role}"
        # The first step allocates the optimizer's state.
        if not (trained.optimizer.adamw.state and self._models.sharded[role].survives_out_of_memory):
            return
        resident, peak = gpu_usage(self._torch_device)
        planned = self._device.plan.phases[phase]
        # Offloaded moments are absent from a step's first mini-batch, and will be there for its later ones.
        absent = max(planned.total - planned.working - resident, 0)
        measured = MeasuredPass(self._models.sharded[role].largest_later_pass, resident + absent, peak + absent)
        tokens = torch.tensor(trained.budget.affordable(measured, self._device.plan.peak), device=self._torch_device)
        dist.all_reduce(tokens, dist.ReduceOp.MIN)
        if int(tokens) > trained.budget.size.token_budget:
            trained.budget.grow_to(int(tokens))
            self._device.peaks.planned[phase] = self._device.plan.peak

    def _prepare(self, role: str, settings: ActorSettings | CriticSettings) -> TrainingState:
        """Sets up activation checkpointing, the optimizer and the token budget of a trained model."""
        sharded = self._models.sharded[role]
        layout = self._device.plan.layout
        size = self._device.plan.updates[role]
        sharded.recompute_layers(size.recomputed_layers)
        optimizer = ShardedOptimizer(
            (parameter for parameter in sharded.model.parameters() if parameter.requires_grad),
            settings.optim,
            settings.grad_clip,
            offloads=layout.offloads(role, "optimizer"),
            streams=role in layout.streamed,
        )
        budget = TokenBudget(
            size,
            limit=settings.ppo_max_token_len_per_gpu or LARGEST_BUDGET[self._torch_device.type],
            layers=len(sharded.layers),
            longest_sequence=math.ceil(
                self._device.roles.longest_sequence / self._device.plan.sequence_parallel_sizes[role]
            ),
        )
        return TrainingState(optimizer, budget)
