"""The sharded models that a worker hosts, by name. They take turns with the device's memory."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from rlcore.batching.batch import Batch
from workers.cluster.dispatch import by_tokens, concatenate, dispatch
from workers.fsdp.build import build_critic, build_policy, build_reward_model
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
        for name in SCORING_PHASES:
            if name in device.needs.models:
                self.sharded[name] = self._load(name)
                self.sharded[name].place(
                    device.context.devices.parallel,
                    reshards=device.needs.models[name].reshards(layout.reshards),
                    offloads=layout.offloads(name, "weights"),
                )

    @dispatch(split=by_tokens, join=concatenate)
    def score(self, batch: Batch, name: ModelName) -> Tensor:
        """Runs a model's forward pass, with no gradient.

        The actor and the reference give each response token's log-prob, and the critic the value of the state before
        it: [response tokens]. The reward model gives a score for each row: [rows].
        """
        phase = SCORING_PHASES[name]
        scoring = self._device.needs.scoring[phase]
        budget = self._device.plan.scoring_budgets[phase]
        # If the user set no token budget for this pass, it shrinks whenever the update's budget does.
        if scoring.token_budget is None and scoring.follows in self.trained:
            budget = min(budget, self.trained[scoring.follows].budget.size.token_budget)
        model = self.activate(scoring.role, phase)
        # With LoRA, the reference is the actor without its adapters.
        with model.adapters.off() if name == "reference" and model.adapters else nullcontext():
            return model.score(batch, budget)

    def activate(self, name: str, phase: str) -> ShardedModel:
        """Starts `phase`: offloads the other models, onloads this one, and returns it."""
        self._device.peaks.enter(phase)
        self.offload_all_but(name)
        self.sharded[name].offloader.onload()
        return self.sharded[name]

    def offload_all_but(self, active: str | None) -> None:
        for name, model in self.sharded.items():
            if name != active:
                model.offloader.offload()
        for name, state in self.trained.items():
            if name != active:
                state.optimizer.offload()

    def _load(self, name: ModelName) -> ShardedModel:
        roles = self._device.roles
        device = self._device.context.device
        if name == "reward_model":
            assert roles.reward_model
            return build_reward_model(roles.reward_model, device)
        if name == "critic":
            assert roles.critic
            return build_critic(roles, roles.critic, device)
        chunk = chunk_logits(self._device.needs.hardware)
        return build_policy(roles, self.architecture, device, chunk, trainable=name == "actor")
