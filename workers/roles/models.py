"""The sharded models that a worker hosts, by name. They take turns with the device's memory."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from rlcore.batching.batch import Batch
from workers.cluster.dispatch import by_tokens, concatenate, dispatch
from workers.fsdp.build import build_critic, build_policy, build_reward_model, build_teacher
from workers.fsdp.model import ShardedModel
from workers.fsdp.optimizer import ShardedOptimizer
from workers.memory.budget import TokenBudget
from workers.memory.planning.needs import chunk_logits
from workers.model.architecture import Architecture
from workers.roles.planned_device import PlannedDevice

ModelName = Literal["actor", "reference", "critic", "reward_model"]

# The name of each model's forward-only pass, in the memory plan and in the metrics.
SCORING_PHASES: dict[ModelName, str] = {
    "reward_model": "reward_model",
    "actor": "old_log_prob",
    "reference": "ref",
    "critic": "values",
}


def _concatenate_each(results: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    return tuple(map(torch.cat, zip(*results, strict=True)))


@dataclass(frozen=True)
class TrainingState:
    """What a trained model has beside its weights."""

    optimizer: ShardedOptimizer
    budget: TokenBudget


class Models:
    """An offloaded model or optimizer is on the device only while it is in use."""

    def __init__(self, device: PlannedDevice, architecture: Architecture) -> None:
        """Loads the models that the memory plan has. `architecture` is the policy's."""
        self._device = device
        self.architecture = architecture
        self.trained: dict[str, TrainingState] = {}  # the `Trainer` fills this in
        self.sharded: dict[str, ShardedModel] = {}
        layout = device.plan.layout
        # Each model is sharded before the next is loaded, so host memory holds one full model at a time.
        for name in (*SCORING_PHASES, *(teacher.role for teacher in device.roles.teachers)):
            if name in device.needs.models:
                self.sharded[name] = self._load(name)
                self.sharded[name].place(
                    device.parallel,
                    reshards=device.needs.models[name].reshards(layout.reshards),
                    offloads=layout.offloads(name, "weights"),
                    sequence_parallel_size=device.plan.sequence_parallel_sizes[name],
                )

    @dispatch(split=by_tokens, join=concatenate)
    def score(self, batch: Batch, name: ModelName) -> Tensor:
        """Runs a model's forward pass, with no gradient.

        The actor and the reference give each response token's log-prob, and the critic the value of the state before
        it: [response tokens]. The reward model gives a score for each row: [rows].
        """
        model, budget = self._begin_scoring(SCORING_PHASES[name])
        # With LoRA, the reference is the actor without its adapters.
        with model.adapters.off() if name == "reference" and model.adapters else nullcontext():
            return model.score(batch, budget)

    @dispatch(split=by_tokens, join=_concatenate_each)
    def score_as_old_policy(self, batch: Batch, with_squares: bool) -> tuple[Tensor, ...]:
        """Returns the outputs of the actor's `ShardedModel.score_as_old_policy`."""
        model, budget = self._begin_scoring(SCORING_PHASES["actor"])
        return model.score_as_old_policy(batch, budget, with_squares)

    @dispatch(split=by_tokens, join=_concatenate_each)
    def score_as_teacher(self, batch: Batch, role: str, with_top_k: bool) -> tuple[Tensor, ...]:
        """Returns the outputs of `TeacherHead`: all three, or without `with_top_k` only the first."""
        model, budget = self._begin_scoring(role)
        # An output layer may be padded beyond the vocabulary, and the student's further than the teacher's.
        width = self._device.needs.models[role].memory.shape.vocabulary
        batch = replace(batch, token_ids=batch.token_ids.clamp(max=width - 1))
        return model.outputs(batch, budget, count=3 if with_top_k else 1)

    def activate(self, name: str, phase: str) -> ShardedModel:
        """Starts `phase`: offloads the other models, onloads this one, and returns it."""
        self.offload_all_but(name)  # first, or a larger model of the previous phase would set this one's peak
        self._device.peaks.enter(phase)
        self.sharded[name].offloader.onload()
        return self.sharded[name]

    def offload_all_but(self, active: str | None) -> None:
        for name, model in self.sharded.items():
            if name != active:
                model.offloader.offload()
        for name, state in self.trained.items():
            if name != active:
                state.optimizer.offload()

    def _begin_scoring(self, phase: str) -> tuple[ShardedModel, int]:
        """Starts a phase with no gradient. Returns its model, and the tokens of a micro-batch."""
        scoring = self._device.needs.scoring[phase]
        budget = self._device.plan.scoring_budgets[phase]
        # If the user set no token budget for this pass, it shrinks whenever the update's budget does.
        if scoring.token_budget is None and scoring.follows in self.trained:
            budget = min(budget, self.trained[scoring.follows].budget.size.token_budget)
        return self.activate(scoring.role, phase), budget

    def _load(self, name: str) -> ShardedModel:
        roles = self._device.roles
        device = self._device.context.device
        images = self._device.images
        if name == "reward_model":
            assert roles.reward_model
            splits = self._device.plan.sequence_parallel_sizes[name] > 1
            return build_reward_model(roles.reward_model, device, roles.longest_sequence, splits)
        if name == "critic":
            assert roles.critic
            return build_critic(roles, roles.critic, device, images)
        chunk = chunk_logits(self._device.needs.hardware)
        for teacher in roles.teachers:
            if name == teacher.role:
                return build_teacher(roles, teacher, device, chunk, self._device.needs.policy.vocabulary, images)
        return build_policy(roles, self.architecture, device, chunk, trainable=name == "actor", images=images)
