"""The hybrid engine: one worker hosts the actor, the reference and the rollout engine on one device."""

from pathlib import Path

from torch import Tensor

from rlcore.algorithms.objective import Objective
from rlcore.batch import Batch
from rlcore.settings.schema import FsdpSettings, WorkerSettings
from rlcore.types import Metrics
from workers.cluster.dispatch import add_up, by_tokens, concatenate, dispatch
from workers.cluster.host import WorkerContext
from workers.fsdp.export import export
from workers.fsdp.model import ShardedModel
from workers.fsdp.optimizer import ShardedOptimizer
from workers.fsdp.sharding import reshards_after_forward, shard_count
from workers.memory import CHUNK_LOGITS, UpdateCost, UpdateSize, size_update
from workers.model.head import PolicyHead
from workers.model.loading import compile_layers, open_model
from workers.rollout.worker import RolloutWorker
from workers.weights import in_buckets


class HybridWorker(RolloutWorker):
    """Generation and training take turns with the device's memory. A step calls, in this order:

    `start_generating`, `generate`, `start_training`, the scoring passes, and `backward` and `step` for each
    mini-batch. The trainer's spare memory goes before weights move, and the cache comes back last.
    """

    def __init__(self, context: WorkerContext, settings: WorkerSettings, longest_sequence: int) -> None:
        super().__init__(context, settings, longest_sequence)
        self._settings, self._device = settings, context.device
        actor = settings.actor
        self.reference = self._shard(settings.ref.fsdp_config, trainable=False) if actor.uses_reference else None
        self.actor = self._shard(actor.fsdp_config, trainable=True)
        self.optimizer = ShardedOptimizer(self.actor.model.parameters(), actor.optim, actor.grad_clip)
        self._size = self._size_update(longest_sequence)
        if self._size.recompute:
            self.actor.recompute_layers()

    @dispatch()
    async def start_generating(self, weight_version: int) -> None:
        limit = self._settings.rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        await self.engine.load_weights(in_buckets(self.actor.gather(self.engine.dtype), limit), weight_version)
        await self.wake()

    @dispatch()
    async def start_training(self) -> None:
        await self.engine.sleep()

    @dispatch(split=by_tokens, join=concatenate)
    def actor_logprobs(self, batch: Batch) -> Tensor:
        """[response tokens]"""
        budget = self._settings.rollout.log_prob_max_token_len_per_gpu
        return self.actor.logprobs(batch, budget or self._size.token_budget)

    @dispatch(split=by_tokens, join=concatenate)
    def reference_logprobs(self, batch: Batch) -> Tensor:
        """[response tokens]"""
        assert self.reference is not None
        budget = self._settings.ref.log_prob_max_token_len_per_gpu
        return self.reference.logprobs(batch, budget or self._size.token_budget)

    @dispatch(split=by_tokens, join=add_up)
    def backward(self, mini_batch: Batch, objective: Objective) -> Metrics:
        return self.actor.backward(mini_batch, objective, self._size.token_budget)

    @dispatch()
    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm."""
        return self.optimizer.step(learning_rate)

    @dispatch()
    def export(self, folder: Path) -> None:
        export(self.actor, folder)

    def _choices(self) -> list[str]:
        actor, engine = (str(t).removeprefix("torch.") for t in (self.actor.compute_type, self.engine.dtype))
        emulated = self._settings.actor.fsdp_config.dtype != actor
        return [
            f"Training in {actor} and sampling in {engine}"
            + (", since this device has no native bfloat16." if emulated else "."),
            f"Micro-batches of up to {self._size.token_budget:,} tokens, "
            f"{'with' if self._size.recompute else 'without'} recomputation.",
        ]

    def _shard(self, fsdp: FsdpSettings, trainable: bool) -> ShardedModel:
        settings, packs = self._settings, self._architecture.packs
        model = open_model(settings.model)
        compiled = packs and self._device.type == "cuda" and settings.actor.use_torch_compile
        if compiled:
            compile_layers(model)
        head = PolicyHead(
            self._architecture.logits,
            settings.rollout.temperature,
            CHUNK_LOGITS[self._device.type],
            entropy_gradient=bool(settings.actor.entropy_coeff),
            compiled=compiled,
        )
        return ShardedModel(model, head, fsdp, self._device, packs=packs, trainable=trainable)

    def _size_update(self, longest_sequence: int) -> UpdateSize:
        actor, kind = self._settings.actor, self._device.type
        shards, reshards = shard_count(actor.fsdp_config), reshards_after_forward(actor.fsdp_config)
        cost = UpdateCost.of(self.actor.model, self.actor.compute_type, shards, reshards, CHUNK_LOGITS[kind])
        if kind == "cuda":
            cost.require_room(self._memory.free_on_gpu())
        return size_update(
            cost,
            self._memory.spare(),
            kind,
            longest_sequence,
            actor.ppo_max_token_len_per_gpu,
            self._settings.model.enable_gradient_checkpointing,
        )
