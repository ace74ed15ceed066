"""A worker that trains: it hosts the actor, and any reference and critic, on one device."""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from torch import Tensor

from rlcore.algorithms.objective import Objective
from rlcore.batch import Batch
from rlcore.checkpoint import Checkpoint, StoredFile
from rlcore.floor import ModelCost, Rates
from rlcore.settings.schema.roles import ActorSettings, CriticSettings, WeightsSettings
from rlcore.types import Metrics
from workers.checkpointing import Checkpointing
from workers.cluster.dispatch import add_up, by_tokens, concatenate, dispatch, merge
from workers.cluster.host import WorkerContext
from workers.fsdp.build import build_critic, build_policy
from workers.fsdp.export import export
from workers.fsdp.model import ShardedModel
from workers.fsdp.optimizer import ShardedOptimizer
from workers.memory.needs import model_parts, model_turn, update_cost
from workers.memory.plan import MemoryPlan
from workers.memory.sizes import UpdateSize, size_update, smaller_update
from workers.model.flash import describe_kernels
from workers.model.loading import compute_type
from workers.rates import measure_rates, model_cost
from workers.roles import Roles
from workers.worker import Worker

TrainedRole = Literal["actor", "critic"]


@dataclass(frozen=True)
class _Trained:
    optimizer: ShardedOptimizer
    size: UpdateSize


class TrainingWorker(Worker):
    """What is offloaded is on the device only during its own model's turn."""

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        super().__init__(context, roles)
        self._settings = roles.policy
        policy, critic = roles.policy, roles.critic
        self.actor = build_policy(roles, self._architecture, self._device, trainable=True)
        self._models = {"actor": self.actor}
        learners: dict[TrainedRole, tuple[ActorSettings | CriticSettings, WeightsSettings]]
        learners = {"actor": (policy.actor, policy.model)}
        if roles.reference and not policy.model.uses_lora:
            self._models["reference"] = build_policy(roles, self._architecture, self._device, trainable=False)
        if critic:
            self._models["critic"], learners["critic"] = (
                build_critic(roles, critic, self._device),
                (critic, critic.model),
            )

        self._rates = measure_rates(self._device, self.actor.compute_type)  # while the device is still empty
        width = self._architecture.cache_width
        self._costs = {role: model_cost(self._models[role].model, width, self.actor.compute_type) for role in learners}
        parts = [part for role, model in self._models.items() for part in model_parts(role, model)]
        plan = self._plan_memory(parts, {r: model_turn(m, roles.longest_sequence) for r, m in self._models.items()})
        for role, model in self._models.items():
            model.place(plan.offloads(role, "weights"))
        self.trained = {role: self._prepare(role, plan, *settings) for role, settings in learners.items()}
        self._checkpointing = Checkpointing(
            {role: (self._models[role], t.optimizer) for role, t in self.trained.items()}
        )

    @dispatch(split=by_tokens, join=concatenate)
    def actor_logprobs(self, batch: Batch) -> Tensor:
        """[response tokens]"""
        budget = self._settings.rollout.log_prob_max_token_len_per_gpu
        return self._take_turn("actor", "old_log_prob").score(batch, budget or self.trained["actor"].size.token_budget)

    @dispatch(split=by_tokens, join=concatenate)
    def reference_logprobs(self, batch: Batch) -> Tensor:
        """[response tokens]. With LoRA, the reference is the actor with its adapters off."""
        assert self._roles.reference
        budget = self._settings.ref.log_prob_max_token_len_per_gpu or self.trained["actor"].size.token_budget
        with self.actor.adapters.off() if self.actor.adapters else nullcontext():
            return self._take_turn("actor" if self.actor.adapters else "reference", "ref").score(batch, budget)

    @dispatch(split=by_tokens, join=concatenate)
    def values(self, batch: Batch) -> Tensor:
        """[response tokens], each of the state before the token."""
        assert self._roles.critic
        budget = self._roles.critic.forward_max_token_len_per_gpu or self.trained["critic"].size.token_budget
        return self._take_turn("critic", "values").score(batch, budget)

    @dispatch(split=by_tokens, join=add_up)
    def backward(self, rows: Batch, objective: Objective, role: TrainedRole = "actor") -> Metrics:
        model = self._take_turn(role, f"update_{role}")
        return model.measure(rows, objective, self.trained[role].size.token_budget, backward=True)

    @dispatch(split=by_tokens, join=add_up)
    def forward(self, rows: Batch, objective: Objective, role: TrainedRole = "actor") -> Metrics:
        """For rows that count in the metrics and have no gradient."""
        model = self._take_turn(role, f"update_{role}")
        return model.measure(rows, objective, self.trained[role].size.token_budget, backward=False)

    @dispatch()
    def step(self, learning_rate: float, role: TrainedRole = "actor") -> float:
        """Returns the gradient's norm."""
        self._take_turn(role, f"update_{role}")
        return self.trained[role].optimizer.step(learning_rate)

    @dispatch()
    def use_less_memory(self, role: TrainedRole, longest_row: int) -> UpdateSize | None:
        """After a backward pass has run out. Drops its gradient, and returns the new size if there is a smaller one."""
        trained, model = self.trained[role], self._models[role]
        trained.optimizer.adamw.zero_grad()
        self._memory.release()
        if size := smaller_update(trained.size, longest_row, len(model.layers)):
            model.recompute_layers(size.recomputed_layers)
            self.trained[role] = replace(trained, size=size)
        return size

    @dispatch()
    def costs(self) -> tuple[Rates, dict[TrainedRole, ModelCost]]:
        return self._rates, self._costs

    @dispatch()
    def fingerprints(self) -> dict[str, str]:
        return {role: self._models[role].origin for role in self.trained}

    @dispatch()
    def checkpoint_bytes(self) -> int:
        """Float32 weights and two moments."""
        return 12 * sum(
            p.numel() for role in self.trained for p in self._models[role].model.parameters() if p.requires_grad
        )

    @dispatch()
    def stage_checkpoint(self) -> bool:
        """Returns whether training may go on while the checkpoint is written."""
        return self._checkpointing.stage()

    @dispatch(join=merge)
    async def write_checkpoint(self, folder: Path) -> dict[str, StoredFile]:
        """Leaves the device's thread free."""
        return await asyncio.to_thread(self._checkpointing.write, folder)

    @dispatch()
    def load_checkpoint(self, checkpoint: Checkpoint, roles: list[str]) -> None:
        self._checkpointing.load(checkpoint, roles)

    @dispatch()
    def export(self, folder: Path) -> None:
        export(self.actor, folder)

    def _take_turn(self, role: str, phase: str) -> ShardedModel:
        self._peaks.enter(phase)
        self._park_all_but(role)
        self._models[role].offload.fetch()
        return self._models[role]

    def _park_all_but(self, user: str | None) -> None:
        for role, model in self._models.items():
            if role != user:
                model.offload.park()
        for role, trained in self.trained.items():
            if role != user:
                trained.optimizer.park()

    def _choices(self) -> list[tuple[str, str]]:
        types = self.actor.compute_type, compute_type(self._settings.rollout.dtype, self._device)
        actor, engine = (str(dtype).removeprefix("torch.") for dtype in types)
        emulated = ", since this device has no native bfloat16" * (self._settings.actor.fsdp_config.dtype != actor)
        choices = [("Types", f"training in {actor} and sampling in {engine}{emulated}")]
        for role, trained in self.trained.items():
            parameters = list(self._models[role].model.parameters())
            learning, total = sum(p.numel() for p in parameters if p.requires_grad), sum(p.numel() for p in parameters)
            share = f"{learning:,} of its {total:,}" if learning < total else f"its {total:,}"
            choices.append((role.title(), f"trains {share} parameters, in {trained.size}"))
        kernels = describe_kernels(self._device, self.actor.compute_type, self._architecture.suits_flash)
        speed = f"{self._rates.flops / 1e12:.3g} TFLOP/s and {self._rates.bandwidth / 1e9:,.0f} GB/s, as just measured"
        return [
            *choices,
            ("Attention", kernels if self._architecture.packs else "the model's own"),
            ("A device", speed),
        ]

    def _prepare(
        self, role: str, plan: MemoryPlan, settings: ActorSettings | CriticSettings, weights: WeightsSettings
    ) -> _Trained:
        sharded, kind = self._models[role], self._device.type
        budget, recompute = settings.ppo_max_token_len_per_gpu, weights.enable_gradient_checkpointing
        room = plan.activations[role]
        size = size_update(update_cost(sharded), room, kind, self._roles.longest_sequence, budget, recompute)
        sharded.recompute_layers(size.recomputed_layers)
        learning = (parameter for parameter in sharded.model.parameters() if parameter.requires_grad)
        offloads, streams = plan.offloads(role, "optimizer"), role in plan.streamed
        return _Trained(ShardedOptimizer(learning, settings.optim, settings.grad_clip, offloads, streams), size)
