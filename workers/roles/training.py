"""A worker that trains: it hosts the actor, and any reference and critic, on one device."""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.algorithms.objective import Objective
from rlcore.batching.batch import Batch
from rlcore.checkpoint import Checkpoint, StoredFile
from rlcore.roofline import ModelCost, Rates
from rlcore.settings.schema.roles import ActorSettings, CriticSettings
from rlcore.types import Metrics
from workers.cluster.dispatch import add_up, by_tokens, concatenate, dispatch, merge
from workers.cluster.host import WorkerContext
from workers.fsdp.build import build_critic, build_policy
from workers.fsdp.checkpointing import Checkpointing
from workers.fsdp.export import export
from workers.fsdp.model import ShardedModel
from workers.fsdp.optimizer import ShardedOptimizer
from workers.memory.budget import MeasuredPass, TokenBudget
from workers.memory.peaks import gpu_usage
from workers.memory.planning.needs import chunk_logits
from workers.memory.planning.sizes import LARGEST_BUDGET, UpdateSize
from workers.model.flash import describe_kernels
from workers.model.loading import compute_type
from workers.model.rates import measure_rates, model_cost
from workers.roles.hosted import Roles
from workers.roles.worker import Worker

TrainedRole = Literal["actor", "critic"]


@dataclass(frozen=True)
class _Trained:
    optimizer: ShardedOptimizer
    budget: TokenBudget


class TrainingWorker(Worker):
    """Scores and trains the models. An offloaded model or optimizer is on the device only while it is in use."""

    trains = True

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        super().__init__(context, roles)
        self._settings = roles.policy
        actor_type = compute_type(roles.policy.actor.fsdp_config.dtype, self._device)
        self._rates = measure_rates(self._device, actor_type)  # while the device's memory is still free

        # Each model is sharded before the next is loaded, so host memory holds one full model at a time.
        self._models: dict[str, ShardedModel] = {}
        for role in ("actor", "reference", "critic"):
            if role in self._needs.models:
                self._models[role] = self._build(role)
                self._place(self._models[role], role)
        self.actor = self._models["actor"]

        learners: dict[TrainedRole, ActorSettings | CriticSettings] = {"actor": roles.policy.actor}
        if roles.critic:
            learners["critic"] = roles.critic
        width = self._architecture.cache_width
        self._costs = {role: model_cost(self._models[role].model, width, actor_type) for role in learners}
        self.trained = {role: self._prepare(role, settings) for role, settings in learners.items()}
        self._checkpointing = Checkpointing(
            {role: (self._models[role], trained.optimizer) for role, trained in self.trained.items()},
            context.device_thread,
            in_pieces=self.plan.host.saves_in_pieces,
        )

    @dispatch(split=by_tokens, join=concatenate)
    def actor_logprobs(self, batch: Batch) -> Tensor:
        """Returns the actor's log-prob of each response token: [response tokens]."""
        return self._score("old_log_prob", batch)

    @dispatch(split=by_tokens, join=concatenate)
    def reference_logprobs(self, batch: Batch) -> Tensor:
        """Returns the reference model's log-probs: [response tokens]. With LoRA, it is the actor without adapters."""
        with self.actor.adapters.off() if self.actor.adapters else nullcontext():
            return self._score("ref", batch)

    @dispatch(split=by_tokens, join=concatenate)
    def values(self, batch: Batch) -> Tensor:
        """Returns the critic's value of the state before each response token: [response tokens]."""
        return self._score("values", batch)

    @dispatch(split=by_tokens, join=add_up)
    def backward(self, rows: Batch, objective: Objective, role: TrainedRole = "actor") -> Metrics:
        """Runs the forward and backward passes over `rows`, accumulates the gradient, and returns the metrics."""
        model = self._activate(role, f"update_{role}")
        return model.forward_backward(rows, objective, self.trained[role].budget.size.token_budget, backward=True)

    @dispatch(split=by_tokens, join=add_up)
    def forward(self, rows: Batch, objective: Objective, role: TrainedRole = "actor") -> Metrics:
        """Returns the metrics of rows that have no gradient, from a forward pass alone."""
        model = self._activate(role, f"update_{role}")
        return model.forward_backward(rows, objective, self.trained[role].budget.size.token_budget, backward=False)

    @dispatch()
    def step(self, learning_rate: float, role: TrainedRole = "actor") -> float:
        """Applies the accumulated gradient, and returns its norm before clipping."""
        self._activate(role, f"update_{role}")
        if self._device.type == "cuda" and self.trained[role].budget.may_grow:
            self._grow_budget(role)
        return self.trained[role].optimizer.step(learning_rate)

    @dispatch()
    def use_less_memory(self, role: TrainedRole, longest_row: int) -> UpdateSize | None:
        """Discards the gradient of a backward pass that ran out of memory, and shrinks the update.

        Returns the new size, or None if the update cannot be made smaller.
        """
        trained = self.trained[role]
        model = self._models[role]
        trained.optimizer.adamw.zero_grad()
        self._memory.release()
        if not trained.budget.shrink(longest_row):
            return None
        model.recompute_layers(trained.budget.size.recomputed_layers)
        return trained.budget.size

    @dispatch()
    def costs(self) -> tuple[Rates, dict[TrainedRole, ModelCost]]:
        """Returns the device's measured speed and each trained model's cost, for the roofline metrics."""
        return self._rates, self._costs

    @dispatch()
    def fingerprints(self) -> dict[str, str]:
        """Returns the fingerprint of each trained model's starting weights, by role."""
        return {role: self._models[role].origin for role in self.trained}

    @dispatch()
    def bytes_on_disk(self) -> tuple[int, int]:
        """Returns the sizes of a checkpoint (float32 weights and two Adam moments) and of an exported model."""
        trained = [p for role in self.trained for p in self._models[role].model.parameters() if p.requires_grad]
        exported = sum(p.numel() for p in self.actor.model.parameters())
        return 12 * sum(p.numel() for p in trained), self.actor.compute_type.itemsize * exported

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
        export(self.actor, folder)

    def _build(self, role: str) -> ShardedModel:
        if role == "critic":
            assert self._roles.critic
            return build_critic(self._roles, self._roles.critic, self._device)
        chunk = chunk_logits(self._needs.hardware)
        return build_policy(self._roles, self._architecture, self._device, chunk, trainable=role == "actor")

    def _score(self, phase: str, batch: Batch) -> Tensor:
        """Runs the forward-only pass of `phase`: [response tokens].

        If the user set no token budget for the pass, it shrinks whenever the update's budget does.
        """
        scoring = self._needs.scoring[phase]
        budget = self.plan.scoring_budgets[phase]
        for role, trained in self.trained.items():
            if role == scoring.follows and scoring.token_budget is None:
                budget = min(budget, trained.budget.size.token_budget)
        return self._activate(scoring.role, phase).score(batch, budget)

    def _grow_budget(self, role: TrainedRole) -> None:
        """Raises the update's token budget if the measured peak memory leaves room on every rank.

        The memory plan assumes eager layers, and compiled ones use less. Call this while the gradient is allocated.
        """
        trained = self.trained[role]
        phase = f"update_{role}"
        # The first step allocates the optimizer's state.
        if not (trained.optimizer.adamw.state and self._models[role].survives_out_of_memory):
            return
        resident, peak = gpu_usage(self._device)
        planned = self.plan.phases[phase]
        # Offloaded moments are absent from a step's first mini-batch, and will be there for its later ones.
        absent = max(planned.total - planned.working - resident, 0)
        measured = MeasuredPass(self._models[role].largest_later_pass, resident + absent, peak + absent)
        tokens = torch.tensor(trained.budget.affordable(measured, self.plan.peak), device=self._device)
        dist.all_reduce(tokens, dist.ReduceOp.MIN)
        if int(tokens) > trained.budget.size.token_budget:
            trained.budget.grow_to(int(tokens))
            self._peaks.planned[phase] = self.plan.peak

    def _activate(self, role: str, phase: str) -> ShardedModel:
        """Starts `phase`: offloads the other models, onloads that of `role`, and returns it."""
        self._peaks.enter(phase)
        self._offload_all_but(role)
        self._models[role].offloader.onload()
        return self._models[role]

    def _offload_all_but(self, active_role: str | None) -> None:
        for role, model in self._models.items():
            if role != active_role:
                model.offloader.offload()
        for role, trained in self.trained.items():
            if role != active_role:
                trained.optimizer.offload()

    def _choices(self) -> list[tuple[str, str]]:
        """Returns the plan's rows on dtypes, trained parameters, attention kernels and device speed."""
        actor_dtype = str(self.actor.compute_type).removeprefix("torch.")
        engine_dtype = str(compute_type(self._settings.rollout.dtype, self._device)).removeprefix("torch.")
        dtypes = f"training in {actor_dtype} and sampling in {engine_dtype}"
        if self._settings.actor.fsdp_config.dtype != actor_dtype:
            dtypes += ", since this device has no native bfloat16"
        choices = [("Types", dtypes)]
        for role, trained in self.trained.items():
            parameters = list(self._models[role].model.parameters())
            trainable = sum(p.numel() for p in parameters if p.requires_grad)
            total = sum(p.numel() for p in parameters)
            share = f"{trainable:,} of its {total:,}" if trainable < total else f"its {total:,}"
            choices.append((role.title(), f"trains {share} parameters, in {trained.budget.size}"))
        kernels = describe_kernels(self._device, self.actor.compute_type, self._architecture.suits_flash)
        speed = f"{self._rates.flops / 1e12:.3g} TFLOP/s and {self._rates.bandwidth / 1e9:,.0f} GB/s, as just measured"
        return [
            *choices,
            ("Attention", kernels if self._architecture.packs else "the model's own"),
            ("A device", speed),
        ]

    def _prepare(self, role: str, settings: ActorSettings | CriticSettings) -> _Trained:
        """Sets up activation checkpointing, the optimizer and the token budget of a trained model."""
        sharded = self._models[role]
        layout = self.plan.layout
        size = self.plan.updates[role]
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
            limit=settings.ppo_max_token_len_per_gpu or LARGEST_BUDGET[self._device.type],
            layers=len(sharded.layers),
            longest_sequence=self._roles.longest_sequence,
        )
        return _Trained(optimizer, budget)
