"""Decides what leaves the device between its turns, and how much the engine's cache gets. All sizes are in bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from rlcore.errors import UserError
from workers.memory.device import GIB

Kind = Literal["weights", "optimizer"]


@dataclass(frozen=True)
class Part:
    """One worker's share of something that can be offloaded."""

    role: str
    kind: Kind
    size: int
    offload: bool | None  # the user's word
    key: str  # the setting for that

    @property
    def traffic(self) -> int:
        """What offloading it moves in a step. A reference never changes, so it goes only one way."""
        return self.size * (1 if self.role == "reference" else 2)


@dataclass(frozen=True)
class Turn:
    """What a model's pass needs beside its weights."""

    gradient: int
    activations: int  # the least: the longest sequence, recomputed


@dataclass(frozen=True)
class EngineNeeds:
    asleep: int  # held at all times, and not allocated yet
    weights: int  # come with waking, unless they are there already
    least_cache: int
    useful_cache: int
    asked_cache: int | None  # from gpu_memory_utilization
    keep_cache: bool  # free_cache_engine is off


@dataclass(frozen=True)
class MemoryPlan:
    offloaded: tuple[Part, ...]
    streamed: frozenset[str]  # roles whose optimizer state is never on the device all at once
    activations: Mapping[str, int]  # the room that each role's pass has
    cache: int
    keeps_cache: bool

    def offloads(self, role: str, kind: Kind) -> bool:
        return any((part.role, part.kind) == (role, kind) for part in self.offloaded)


@dataclass(frozen=True)
class Needs:
    parts: tuple[Part, ...]
    turns: Mapping[str, Turn]
    engine: EngineNeeds

    def plan_on_cpu(self, room: int) -> MemoryPlan:
        """Offload frees nothing here, so only the user's word turns it on, and nothing is refused."""
        optimizers = sum(part.size for part in self.parts if part.kind == "optimizer")
        activations = {role: room - optimizers - turn.gradient for role, turn in self.turns.items()}
        offloaded = tuple(part for part in self.parts if part.offload)
        return MemoryPlan(offloaded, frozenset(), activations, self._capped(room), self.engine.keep_cache)

    def plan_on_gpu(self, room: int, margin: int) -> MemoryPlan:
        """The least offload that fits in `room`. A run is refused only if `room` and `margin` cannot hold it.

        Where no offload is enough, the cache first gets less than was asked for, and is then not kept.
        """
        engine, choices = self.engine, sorted(self._choices(), key=lambda parts: sum(p.traffic for p in parts))
        caches = [size for size in (engine.asked_cache, self._capped(engine.useful_cache)) if size is not None]
        for keep in dict.fromkeys([engine.keep_cache, False]):
            for cache in caches:
                for offloaded in choices:
                    generating = self._staying(offloaded) + engine.weights + cache
                    kept = engine.weights + cache if keep else 0
                    left = room - max(generating, kept + self._staying(offloaded) + self._busiest(offloaded))
                    if left >= 0:
                        # A kept cache shares what is left over with the update.
                        size = self._capped(cache + left // 2 if keep else room - generating + cache)
                        return self._plan(offloaded, size, keep, room)
        most = choices[-1]
        self._refuse_if_hopeless(most, room + margin)
        cache = max(room - self._staying(most) - engine.weights, engine.least_cache)
        return self._plan(most, self._capped(cache), False, room)

    def _choices(self) -> Iterator[tuple[Part, ...]]:
        automatic = [part for part in self.parts if part.offload is None]
        for count in range(len(automatic) + 1):
            for chosen in combinations(automatic, count):
                yield tuple(part for part in self.parts if part.offload or part in chosen)

    def _capped(self, cache: int) -> int:
        return cache if self.engine.asked_cache is None else min(cache, self.engine.asked_cache)

    def _staying(self, offloaded: tuple[Part, ...]) -> int:
        return self.engine.asleep + sum(part.size for part in self.parts if part not in offloaded)

    def _fetched(self, offloaded: tuple[Part, ...], role: str, kind: Kind) -> int:
        return sum(part.size for part in offloaded if (part.role, part.kind) == (role, kind))

    def _fixed(self, offloaded: tuple[Part, ...], role: str) -> int:
        """What a role's turn adds, whatever the micro-batch."""
        return self._fetched(offloaded, role, "weights") + self.turns[role].gradient

    def _busiest(self, offloaded: tuple[Part, ...]) -> int:
        return max((self._fixed(offloaded, role) + turn.activations for role, turn in self.turns.items()), default=0)

    def _plan(self, offloaded: tuple[Part, ...], cache: int, keep: bool, room: int) -> MemoryPlan:
        room -= self._staying(offloaded) + (self.engine.weights + cache if keep else 0)
        activations, streamed = {}, set()
        for role, turn in self.turns.items():
            left, state = room - self._fixed(offloaded, role), self._fetched(offloaded, role, "optimizer")
            if state and left - state < turn.activations:
                streamed.add(role)
            activations[role] = left if role in streamed else left - state
        return MemoryPlan(offloaded, frozenset(streamed), activations, cache, keep)

    def _refuse_if_hopeless(self, offloaded: tuple[Part, ...], free: int) -> None:
        phases = {f"the {role}'s turn": self._fixed(offloaded, role) for role in self.turns}
        phases["generation"] = self.engine.weights + self.engine.least_cache
        phase = max(phases, key=phases.__getitem__)
        if (needed := self._staying(offloaded) + phases[phase]) > free:
            held = [part.key for part in self.parts if part.offload is False]
            raise UserError(
                f"Each GPU needs {needed / GIB:.1f} GiB for {phase}, and has {free / GIB:.1f} GiB free.\n"
                + (f"Unset {', '.join(held)}, so that the run may offload. Or use" if held else "Use")
                + " more GPUs, leave fsdp_size at -1, train adapters with actor_rollout_ref.model.lora_rank=32, "
                "or choose a smaller model."
            )
