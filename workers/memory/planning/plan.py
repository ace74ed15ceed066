"""The memory plan: what one worker keeps where, and the peak of each phase of a step. All sizes are in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from workers.memory.planning.host import HostPlan
from workers.memory.planning.sizes import UpdateSize

Kind = Literal["weights", "optimizer"]


@dataclass(frozen=True)
class Part:
    """One worker's shard of something that can be offloaded."""

    role: str
    kind: Kind
    size: int
    offload: bool | None  # what the user set
    key: str  # the setting for that

    @property
    def traffic(self) -> int:
        """What offloading it moves in a step. A model that is not trained never changes, so it goes only one way."""
        return self.size * (2 if self.role in ("actor", "critic") else 1)


@dataclass(frozen=True)
class Layout:
    """The choices that trade time for memory."""

    offloaded: tuple[Part, ...]
    streamed: frozenset[str]  # roles whose optimizer state is never on the device all at once
    reshards: bool  # applies to a model that is not sharded, if the user has not set reshard_after_forward
    keeps_engine_weights: bool  # while the engine sleeps
    keeps_cache: bool  # the engine does not sleep at all
    cache: int

    def offloads(self, role: str, kind: Kind) -> bool:
        return any((part.role, part.kind) == (role, kind) for part in self.offloaded)


@dataclass(frozen=True)
class Phase:
    """What is on the device at the peak of one phase."""

    weights: int  # the shards of the trainer's models
    optimizer: int  # Adam's moments, and the gradient
    engine: int  # its weights, and what it holds outside PyTorch's allocator
    cache: int
    working: int  # activations, logits, gathered weights and communication buffers
    outside: int  # in use before the plan was made: the CUDA context, NCCL and other programs

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.engine + self.cache + self.working + self.outside


@dataclass(frozen=True)
class MemoryPlan:
    layout: Layout
    updates: Mapping[str, UpdateSize]  # by the role that is trained
    scoring_budgets: Mapping[str, int]  # tokens a micro-batch, by phase
    phases: Mapping[str, Phase]  # by their names in the metrics
    sequence_parallel_sizes: Mapping[str, int]  # by role
    host: HostPlan
    refusal: str | None  # why the run cannot fit. The rest is then the smallest plan that there is

    @property
    def peak(self) -> int:
        """The bytes of the largest phase. Phases never overlap, so they are not added up."""
        return max(phase.total for phase in self.phases.values())
