"""Chooses the fastest layout that fits. A run's workers and `trainer.estimate` both call `plan_memory`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations

from workers.memory.device import safety_margin
from workers.memory.planning.host_needs import plan_host
from workers.memory.planning.needs import Needs
from workers.memory.planning.phases import Phases
from workers.memory.planning.plan import Layout, MemoryPlan, Part, Phase
from workers.memory.planning.sizes import BUDGET_STEP, USEFUL_BUDGET, Kept, UpdateSize, largest_budget, size_update
from workers.memory.planning.wording import device_refusal, host_refusal

# Micro-batches beyond this gain too little to pay for more FSDP traffic, or for giving up the engine's weights and
# its CUDA graphs.
_AMPLE_BUDGET = 8192


def plan_memory(needs: Needs) -> MemoryPlan:
    plan = _plan_on_gpu(_with_sequences_split(needs)) if needs.hardware.kind == "cuda" else _plan_on_cpu(needs)
    if needs.engine and (refusal := needs.engine.refusal_of_share(needs.roles.longest_sequence)):
        return replace(plan, refusal=plan.refusal or refusal)
    return plan


def _plan_on_cpu(needs: Needs) -> MemoryPlan:
    """Plans a CPU run. Offload frees nothing there, so only the user turns it on, and no run is refused."""
    free = needs.hardware.free
    engine = needs.engine
    layout = Layout(
        offloaded=tuple(part for part in needs.parts() if part.offload),
        streamed=frozenset(),
        reshards=False,
        keeps_engine_weights=bool(engine and engine.can_keep_weights),
        keeps_cache=bool(engine) and not needs.roles.policy.rollout.free_cache_engine,
        cache=min(free, engine.asked_cache or free) if engine else 0,
    )
    phases = Phases(needs, layout)

    def fits(role: str, kept: Kept, tokens: int, recomputed_layers: int) -> bool:
        update = phases.update(role, tokens, recomputed_layers, kept)
        return update.optimizer + update.working <= free

    updates = {role: _size_update(needs, role, partial(fits, role), may_keep=True) for role in needs.trained_roles}
    budgets = {phase: _wanted_budget(needs, phase, updates) for phase in needs.scoring}
    return _assemble(phases, updates, budgets)


def _plan_on_gpu(needs: Needs) -> MemoryPlan:
    """Plans a GPU run. It may use up to half of the safety margin, and is refused if it needs more."""
    total = needs.hardware.total
    roomy = _Search(needs, total - safety_margin(total))
    tight = _tight_search(needs)
    if plan := roomy.comfortable_plan() or roomy.last_resort() or tight.last_resort():
        return plan
    # The plan that the host would have to hold, if the GPUs are not the obstacle.
    unlimited = replace(needs, hardware=replace(needs.hardware, host=None))
    if plan := _Search(unlimited, tight.limit).last_resort(least_offload=True):
        host = replace(plan.host, available=needs.hardware.host)
        return replace(plan, host=host, refusal=host_refusal(host, plan.layout))
    plan = _Search(unlimited, tight.limit).smallest_plan()
    return replace(plan, refusal=device_refusal(plan, needs, tight.limit))


def _tight_search(needs: Needs) -> "_Search":
    total = needs.hardware.total
    return _Search(needs, total - safety_margin(total) // 2)


def _with_sequences_split(needs: Needs) -> Needs:
    """Gives each model whose longest sequence fits no other way the smallest sequence-parallel size with which it does.

    A model that fits with no size gets its largest, so that a refusal states the least that it needs.
    """
    workers = needs.hardware.workers
    for size in (size for size in range(2, workers + 1) if workers % size == 0):
        search = _tight_search(needs)
        phases = search.smallest_plan().phases
        role_of_phase = {name: scoring.role for name, scoring in needs.scoring.items()}
        role_of_phase |= {f"update_{role}": role for role in needs.trained_roles}
        too_large = {role for name, role in role_of_phase.items() if phases[name].total > search.limit}
        if not too_large:
            break
        models = dict(needs.models)
        for role in too_large - set(needs.roles.sequence_parallel_sizes):
            if models[role].longest_share > BUDGET_STEP and not models[role].cannot_split(size):
                models[role] = models[role].split(size)
        needs = replace(needs, models=models)
    return needs


class _Search:
    """Looks for a plan whose every phase stays within `limit` bytes."""

    def __init__(self, needs: Needs, limit: int) -> None:
        self._needs = needs
        self.limit = limit
        self._offloads = sorted(_possible_offloads(needs.parts()), key=lambda parts: sum(p.traffic for p in parts))

    def comfortable_plan(self) -> MemoryPlan | None:
        """The plan with the least offload that leaves room for a useful cache and useful micro-batches.

        Where no offload is enough, the cache first gets less than was asked for, and is then not kept.
        """
        engine = self._needs.engine
        wants_cache_kept = bool(engine) and not self._needs.roles.policy.rollout.free_cache_engine
        caches = [0]
        if engine:
            asked = engine.asked_cache and max(engine.asked_cache, engine.least_cache)
            caches = [engine.useful_cache] if asked is None else [asked, min(asked, engine.useful_cache)]
        for keeps_cache in dict.fromkeys([wants_cache_kept, False]):
            for cache in caches:
                for offloaded in self._offloads:
                    layout = _leanest_layout(offloaded, cache, keeps_cache)
                    if self._fits(layout, comfortably=True):
                        return self._fill(layout)
        return None

    def last_resort(self, least_offload: bool = False) -> MemoryPlan | None:
        """The plan with the most offload that the host can hold, if one sequence at a time then fits."""
        for offloaded in self._offloads if least_offload else reversed(self._offloads):
            layout = _leanest_layout(offloaded, self._least_cache, keeps_cache=False)
            if self._fits(layout, comfortably=False):
                return self._fill(layout)
        return None

    def smallest_plan(self) -> MemoryPlan:
        """The plan that needs the least memory, whether or not it fits."""
        needs = self._needs
        phases = Phases(needs, _leanest_layout(self._offloads[-1], self._least_cache, keeps_cache=False))
        updates = {
            role: UpdateSize(BUDGET_STEP, needs.models[role].memory.shape.layers) for role in needs.trained_roles
        }
        return _assemble(phases, updates, dict.fromkeys(needs.scoring, BUDGET_STEP))

    @property
    def _least_cache(self) -> int:
        return self._needs.engine.least_cache if self._needs.engine else 0

    def _fits(self, layout: Layout, comfortably: bool) -> bool:
        phases = Phases(self._needs, layout)
        return plan_host(self._needs, layout).fits and self._least_peak(phases, comfortably) <= self.limit

    def _least_peak(self, phases: Phases, comfortably: bool) -> int:
        return max(
            phase.total for phase in (*self._least_passes(phases, comfortably), *_engine_phases(phases).values())
        )

    def _least_passes(self, phases: Phases, comfortably: bool) -> Iterator[Phase]:
        """Each model's passes on a useful micro-batch, or on the smallest."""
        for scoring in self._needs.scoring.values():
            yield phases.scoring(scoring.role, BUDGET_STEP)
        for role in self._needs.trained_roles:
            yield self._least_update(phases, role, comfortably)

    def _least_update(self, phases: Phases, role: str, comfortably: bool) -> Phase:
        model = self._needs.models[role]
        if not comfortably:
            return phases.update(role, BUDGET_STEP, model.memory.shape.layers)
        useful = USEFUL_BUDGET["cuda"]
        recomputed_layers = 0 if model.recompute is False else model.memory.shape.layers
        return phases.update(role, min(model.token_budget or useful, useful), recomputed_layers)

    def _fill(self, leanest: Layout) -> MemoryPlan:
        """Spends the room that a layout leaves: on the cache, on fewer transfers and on larger micro-batches."""
        needs = self._needs
        unstreamed = Phases(needs, replace(leanest, streamed=frozenset()))
        streamed = {r for r in leanest.streamed if self._least_update(unstreamed, r, True).total > self.limit}
        layout = self._with_larger_cache(replace(leanest, streamed=frozenset(streamed)))
        best = self._sized(layout)
        if best.peak > self.limit:  # a phase with no update of its own cannot hold the optimizer's state
            layout = self._with_larger_cache(leanest)
            best = self._sized(layout)
        can_keep = bool(needs.engine and needs.engine.can_keep_weights)
        for keeps_engine_weights, reshards in [(can_keep, False), (can_keep, True), (False, False)]:
            plan = self._sized(replace(layout, keeps_engine_weights=keeps_engine_weights, reshards=reshards))
            if plan.peak <= self.limit and all(
                _is_as_fast(needs, role, size, best.updates[role]) for role, size in plan.updates.items()
            ):
                return self._sized(plan.layout, may_keep=True)
        return self._sized(layout, may_keep=True)

    def _with_larger_cache(self, layout: Layout) -> Layout:
        engine = self._needs.engine
        if not engine:
            return layout
        phases = Phases(self._needs, layout)
        left = self.limit - phases.generation().total
        if "actor" not in self._needs.models:
            left = min(left, self.limit - phases.weight_sync().total)
        if layout.keeps_cache:  # it shares what is left over with the update
            left = (self.limit - self._least_peak(phases, comfortably=True)) // 2
        largest = engine.full_cache if engine.asked_cache is None else max(engine.asked_cache, engine.least_cache)
        return replace(layout, cache=min(layout.cache + max(left, 0), largest))

    def _sized(self, layout: Layout, may_keep: bool = False) -> MemoryPlan:
        needs = self._needs
        phases = Phases(self._needs, layout)

        def update_fits(role: str, kept: Kept, tokens: int, recomputed_layers: int) -> bool:
            return phases.update(role, tokens, recomputed_layers, kept).total <= self.limit

        def scoring_fits(role: str, tokens: int) -> bool:
            return phases.scoring(role, tokens).total <= self.limit

        updates = {
            role: _size_update(needs, role, partial(update_fits, role), may_keep) for role in needs.trained_roles
        }
        budgets = {
            phase: largest_budget(partial(scoring_fits, scoring.role), _wanted_budget(needs, phase, updates))
            for phase, scoring in needs.scoring.items()
        }
        return _assemble(phases, updates, budgets)


def _possible_offloads(parts: list[Part]) -> Iterator[tuple[Part, ...]]:
    """Every choice that obeys the user's settings."""
    automatic = [part for part in parts if part.offload is None]
    for count in range(len(automatic) + 1):
        for chosen in combinations(automatic, count):
            yield tuple(part for part in parts if part.offload or part in chosen)


def _leanest_layout(offloaded: tuple[Part, ...], cache: int, keeps_cache: bool) -> Layout:
    return Layout(
        offloaded=offloaded,
        streamed=frozenset(part.role for part in offloaded if part.kind == "optimizer"),
        reshards=True,
        keeps_engine_weights=False,
        keeps_cache=keeps_cache,
        cache=cache,
    )


def _size_update(needs: Needs, role: str, fits: Callable[[Kept, int, int], bool], may_keep: bool) -> UpdateSize:
    """With `may_keep`, it keeps as much between micro-batches as it can without making them slower."""
    model = needs.models[role]

    def keeping(kept: Kept) -> UpdateSize:
        size = size_update(
            partial(fits, kept),
            layers=model.memory.shape.layers,
            device_type=needs.hardware.kind,
            longest_sequence=model.longest_share,
            budget=model.token_budget,
            recompute=model.recompute,
        )
        return replace(size, kept=kept)

    leanest = keeping(Kept.NOTHING)
    if may_keep and model.may_stay_gathered:
        for size in map(keeping, (Kept.WEIGHTS_AND_GRADIENT, Kept.WEIGHTS)):
            if fits(size.kept, size.token_budget, size.recomputed_layers) and _is_as_fast(needs, role, size, leanest):
                return size
    return leanest


def _is_as_fast(needs: Needs, role: str, size: UpdateSize, best: UpdateSize) -> bool:
    ample = min(best.token_budget, needs.models[role].token_budget or _AMPLE_BUDGET)
    return size.recomputed_layers <= best.recomputed_layers and size.token_budget >= ample


def _wanted_budget(needs: Needs, phase: str, updates: dict[str, UpdateSize]) -> int:
    scoring = needs.scoring[phase]
    return scoring.token_budget or updates[str(scoring.follows)].token_budget


def _engine_phases(phases: Phases) -> dict[str, Phase]:
    generation = {"gen": phases.generation()} if phases.needs.engine else {}
    return {"update_weights": phases.weight_sync(), **generation}


def _assemble(phases: Phases, updates: dict[str, UpdateSize], scoring_budgets: dict[str, int]) -> MemoryPlan:
    by_name = _engine_phases(phases)
    for name, scoring in phases.needs.scoring.items():
        by_name[name] = phases.scoring(scoring.role, scoring_budgets[name])
    for role, size in updates.items():
        by_name[f"update_{role}"] = phases.update(role, size.token_budget, size.recomputed_layers, size.kept)
    host = plan_host(phases.needs, phases.layout)
    sizes = {role: model.sequence_parallel_size for role, model in phases.needs.models.items()}
    return MemoryPlan(phases.layout, updates, scoring_budgets, by_name, sizes, host, refusal=None)
