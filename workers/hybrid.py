"""The hybrid engine: one worker hosts the actor, the reference, the critic and the rollout engine on one device."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import Tensor

from rlcore.algorithms.objective import Objective
from rlcore.batch import Batch
from rlcore.settings.schema.roles import ActorSettings, CriticSettings, FsdpSettings, WeightsSettings
from rlcore.types import Metrics
from workers.cluster.dispatch import add_up, by_tokens, concatenate, dispatch
from workers.cluster.host import WorkerContext
from workers.fsdp.build import build_critic, build_policy
from workers.fsdp.export import export
from workers.fsdp.model import ShardedModel
from workers.fsdp.optimizer import ShardedOptimizer
from workers.fsdp.sharding import reshards_after_forward, shard_count
from workers.memory import CHUNK_LOGITS, UpdateCost, UpdateSize, optimizer_bytes, require_room, size_update
from workers.roles import Roles
from workers.rollout.worker import RolloutWorker
from workers.weights import in_buckets

TrainedRole = Literal["actor", "critic"]


@dataclass(frozen=True)
class _Trained:
    model: ShardedModel
    optimizer: ShardedOptimizer
    size: UpdateSize


class HybridWorker(RolloutWorker):
    """Generation and training take turns with the device's memory. A step calls, in this order:

    `start_generating`, `generate`, `sleep`, the scoring passes, and `backward` and `step` for each
    mini-batch. The trainer's spare memory goes before weights move, and the cache comes back last.
    """

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        super().__init__(context, roles)
        self._settings, self._device = roles.policy, context.device
        policy, critic = roles.policy, roles.critic
        own_reference = roles.reference and not policy.model.uses_lora
        self._reference = build_policy(roles, self._architecture, self._device, False) if own_reference else None
        self.actor = build_policy(roles, self._architecture, self._device, trainable=True)
        models: dict[TrainedRole, tuple[ShardedModel, ActorSettings | CriticSettings, FsdpSettings, WeightsSettings]]
        models = {"actor": (self.actor, policy.actor, policy.actor.fsdp_config, policy.model)}
        if critic:
            models |= {"critic": (build_critic(roles, critic, self._device), critic, critic.fsdp, critic.model)}
        # Both optimizers' state stays through either's update.
        optimizers = sum(optimizer_bytes(model.model, shard_count(fsdp)) for model, _, fsdp, _ in models.values())
        if self._device.type == "cuda":
            require_room(optimizers, self._memory.free_on_gpu())
        self.trained = {role: self._prepare(optimizers, *parts) for role, parts in models.items()}

    @dispatch()
    async def start_generating(self, weight_version: int) -> None:
        limit = self._settings.rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        await self.engine.load_weights(in_buckets(self.actor.gather(self.engine.dtype), limit), weight_version)
        await self.wake()

    @dispatch(split=by_tokens, join=concatenate)
    def actor_logprobs(self, batch: Batch) -> Tensor:
        """[response tokens]"""
        budget = self._settings.rollout.log_prob_max_token_len_per_gpu
        return self.actor.score(batch, budget or self.trained["actor"].size.token_budget)

    @dispatch(split=by_tokens, join=concatenate)
    def reference_logprobs(self, batch: Batch) -> Tensor:
        """[response tokens]. With LoRA, the reference is the actor with its adapters off."""
        assert self._roles.reference
        budget = self._settings.ref.log_prob_max_token_len_per_gpu or self.trained["actor"].size.token_budget
        with self.actor.adapters.off() if self.actor.adapters else nullcontext():
            return (self._reference or self.actor).score(batch, budget)

    @dispatch(split=by_tokens, join=concatenate)
    def values(self, batch: Batch) -> Tensor:
        """[response tokens], each of the state before the token."""
        assert self._roles.critic
        critic = self.trained["critic"]
        return critic.model.score(batch, self._roles.critic.forward_max_token_len_per_gpu or critic.size.token_budget)

    @dispatch(split=by_tokens, join=add_up)
    def backward(self, rows: Batch, objective: Objective, role: TrainedRole = "actor") -> Metrics:
        trained = self.trained[role]
        return trained.model.measure(rows, objective, trained.size.token_budget, backward=True)

    @dispatch(split=by_tokens, join=add_up)
    def forward(self, rows: Batch, objective: Objective, role: TrainedRole = "actor") -> Metrics:
        """For rows that count in the metrics and have no gradient."""
        trained = self.trained[role]
        return trained.model.measure(rows, objective, trained.size.token_budget, backward=False)

    @dispatch()
    def step(self, learning_rate: float, role: TrainedRole = "actor") -> float:
        """Returns the gradient's norm."""
        return self.trained[role].optimizer.step(learning_rate)

    @dispatch()
    def export(self, folder: Path) -> None:
        export(self.actor, folder)

    def _choices(self) -> list[str]:
        actor, engine = (str(t).removeprefix("torch.") for t in (self.actor.compute_type, self.engine.dtype))
        emulated = self._settings.actor.fsdp_config.dtype != actor
        choices = [
            f"Training in {actor} and sampling in {engine}"
            + (", since this device has no native bfloat16." if emulated else ".")
        ]
        for role, trained in self.trained.items():
            size, parameters = trained.size, list(trained.model.model.parameters())
            learning, total = sum(p.numel() for p in parameters if p.requires_grad), sum(p.numel() for p in parameters)
            share = f"{learning:,} of its {total:,}" if learning < total else f"its {total:,}"
            choices.append(
                f"The {role} trains {share} parameters, in micro-batches of up to {size.token_budget:,} tokens, "
                f"{'with' if size.recompute else 'without'} recomputation."
            )
        return choices

    def _prepare(
        self,
        optimizers: int,
        sharded: ShardedModel,
        settings: ActorSettings | CriticSettings,
        fsdp: FsdpSettings,
        weights: WeightsSettings,
    ) -> _Trained:
        kind, model = self._device.type, sharded.model
        cost = UpdateCost.of(model, sharded.compute_type, reshards_after_forward(fsdp), CHUNK_LOGITS[kind])
        budget, recompute = settings.ppo_max_token_len_per_gpu, weights.enable_gradient_checkpointing
        room = self._memory.spare() - optimizers
        size = size_update(cost, room, kind, self._roles.longest_sequence, budget, recompute)
        if size.recompute:
            sharded.recompute_layers()
        learning = (parameter for parameter in model.parameters() if parameter.requires_grad)
        return _Trained(sharded, ShardedOptimizer(learning, settings.optim, settings.grad_clip), size)
