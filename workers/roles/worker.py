"""The base class of all workers. It holds the memory plan, the model's architecture and any reward model."""

from dataclasses import replace

from torch import Tensor

from rlcore.batching.batch import Batch
from rlcore.errors import UserError
from rlcore.seeds import derive_seed, seed_globals
from workers.cluster.dispatch import by_tokens, concatenate, dispatch
from workers.cluster.host import WorkerContext
from workers.fsdp.build import build_reward_model
from workers.fsdp.model import ShardedModel
from workers.memory.device import DeviceMemory
from workers.memory.peaks import Peaks
from workers.memory.planning.hardware import Hardware
from workers.memory.planning.needs import Needs, Shapes
from workers.memory.planning.planner import plan_memory
from workers.memory.planning.wording import plan_rows
from workers.model.architecture import Architecture, inspect_architecture
from workers.model.lora import open_merged
from workers.roles.hosted import Roles


class Worker:
    """One process on one device.

    It plans its memory from the models' config files, so a run that cannot fit fails before any weights are loaded.
    """

    trains = False
    generates = False
    validates_checkpoint = False

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        self._roles = roles
        self._device = context.device
        self._rank = context.rank
        self._memory = DeviceMemory(context.device, context.devices.on_node)
        self._bucket_bytes = roles.policy.rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20

        hardware = Hardware.measure(self._memory, context.devices.per_node)
        if context.devices.others_on_node and not self.trains:
            # The trainer's plan already counts this engine's host memory. A restarted engine must not count it again.
            hardware = replace(hardware, host=None)
        self._needs = Needs.of(
            roles,
            Shapes.read(roles, self.trains),
            hardware,
            trains=self.trains,
            generates=self.generates,
            validates_checkpoint=self.validates_checkpoint,
        )
        self.plan = plan_memory(self._needs)
        if self.plan.refusal:
            raise UserError(self.plan.refusal)
        planned = {name: phase.total for name, phase in self.plan.phases.items()} if hardware.kind == "cuda" else {}
        self._peaks = Peaks(context.device, planned)

        self._architecture = self._open_model(context)
        self._reward_model = build_reward_model(roles.reward_model, context.device) if roles.reward_model else None
        if self._reward_model:
            self._place(self._reward_model, "reward_model")

    @dispatch()
    def describe(self) -> list[tuple[str, str]]:
        """Returns the decisions that were made on the device, as (label, text) rows for the printed plan."""
        return [*self._choices(), *plan_rows(self.plan, self._needs), *(("Note", note) for note in self._notes())]

    @dispatch(split=by_tokens, join=concatenate)
    def judge(self, conversations: Batch) -> Tensor:
        """Returns the reward model's score of each conversation: [rows]."""
        assert self._reward_model
        self._peaks.enter("reward_model")
        return self._reward_model.score(conversations, self.plan.scoring_budgets["reward_model"])

    def _open_model(self, context: WorkerContext) -> Architecture:
        """Inspects the model's architecture. Without an engine no device holds the full model, so this uses the CPU."""
        model = self._roles.policy.model
        return inspect_architecture(open_merged(model), self._roles.longest_sequence, model.fp32_output_layer)

    def _choices(self) -> list[tuple[str, str]]:
        return []

    def _notes(self) -> list[str]:
        return list(self._architecture.notes)

    def _place(self, model: ShardedModel, role: str) -> None:
        """Shards a model, with the resharding and offloading that the memory plan chose for its role."""
        layout = self.plan.layout
        model.place(self._needs.models[role].reshards(layout.reshards), layout.offloads(role, "weights"))

    def _seed(self, weight_version: int) -> None:
        seed_globals(derive_seed(self._roles.seed, "worker", weight_version, self._rank))
