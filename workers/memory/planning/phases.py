"""Adds up what is on a device in each phase of a step under a given layout."""

from dataclasses import dataclass, replace

from workers.fsdp.optimizer import PIECE_BYTES
from workers.memory.planning.needs import Needs
from workers.memory.planning.plan import Layout, Phase
from workers.memory.planning.sizes import Kept
from workers.model.compiling import padded_token_count

# cuBLAS's workspaces, rotary tables, the padding of shards and the allocator's rounding.
_SMALL_BUFFERS = 2**27


@dataclass(frozen=True)
class Phases:
    needs: Needs
    layout: Layout

    def generation(self) -> Phase:
        """best/ and checkpoints are written while the engine is awake, so their working memory counts here too."""
        engine = self.needs.engine
        assert engine
        phase = self._at_rest(None, engine_is_awake=True)
        return replace(phase, working=phase.working + max(engine.working, self._exporting()), cache=self.layout.cache)

    def weight_sync(self) -> Phase:
        needs = self.needs
        rollout = needs.roles.policy.rollout
        width = needs.hardware.width(rollout.dtype)
        largest = width * needs.policy.largest_tensor.total
        limit = int(rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20)
        bucket = min(max(limit, largest), width * needs.policy.plain_parameters)

        actor = needs.models.get("actor")
        working = bucket
        if actor:
            working += actor.memory.gathering_one_tensor(width, self.layout.offloads("actor", "weights"))
        if not (actor and needs.engine and needs.engine.can_keep_weights):
            working += 2 * bucket  # it goes to another process as one buffer, while the previous one may still be held
        phase = self._at_rest(None, engine_is_awake=True)
        if not needs.engine:
            working = max(working, self._exporting())
        elif not actor:  # such an engine takes new weights without sleeping
            phase = replace(phase, cache=self.layout.cache)
        return replace(phase, working=phase.working + working)

    def scoring(self, role: str, budget: int) -> Phase:
        model = self.needs.models[role]
        tokens = self._most_tokens(role, budget)
        phase = self._at_rest(role)
        working = model.memory.scoring(tokens, model.memory.placeholders(budget), model.reshards(self.layout.reshards))
        if role == "reward_model" and model.sequence_parallel_size == 1:
            # Its own attention has a mask, as booleans and as a bias.
            working += tokens * self.needs.roles.longest_sequence * (2 + 2 * model.memory.activations.width)
        return replace(phase, working=phase.working + working)

    def update(self, role: str, budget: int, recomputed_layers: int, kept: Kept = Kept.NOTHING) -> Phase:
        model = self.needs.models[role]
        memory = model.memory
        tokens = self._most_tokens(role, budget)
        reshards = model.reshards(self.layout.reshards)
        working = memory.training(tokens, memory.placeholders(budget), recomputed_layers, reshards, kept)
        if role in self.layout.streamed:
            working = max(working, 2 * max(PIECE_BYTES // memory.shards, memory.largest_shard))
        phase = self._at_rest(role)
        return replace(phase, optimizer=phase.optimizer + memory.gradient, working=phase.working + working)

    def _most_tokens(self, role: str, budget: int) -> int:
        """Of one rank in a pass, with the padding that compiled layers get."""
        needs = self.needs
        tokens = max(budget, needs.models[role].longest_share)
        compiles = needs.hardware.kind == "cuda" and needs.roles.policy.actor.use_torch_compile
        return padded_token_count(tokens) if compiles and role != "reward_model" else tokens

    def _exporting(self) -> int:
        """Gathering one tensor for best/ or final/, or onloading an offloaded one for a checkpoint."""
        sizes = [0]
        for role in self.needs.trained_roles:
            memory = self.needs.models[role].memory
            if self.layout.offloads(role, "weights") or self.layout.offloads(role, "optimizer"):
                sizes.append(memory.largest_shard)
            if role == "actor":
                sizes.append(
                    memory.gathering_one_tensor(memory.activations.width, self.layout.offloads(role, "weights"))
                )
        return max(sizes)

    def _at_rest(self, role: str | None, engine_is_awake: bool = False) -> Phase:
        """What stays on the device throughout a phase in which the model of `role` works, or in which none does."""
        needs = self.needs
        layout = self.layout
        engine = needs.engine
        if role in (None, "reward_model") and not engine:
            # With no engine to make room for, the model that worked last is not offloaded.
            role = max(needs.trained_roles, key=lambda other: needs.models[other].memory.weights)
        weights = sum(
            model.memory.weights
            for other, model in needs.models.items()
            if other == role or not layout.offloads(other, "weights")
        )
        optimizer = sum(
            model.memory.optimizer
            for other, model in needs.models.items()
            if (other == role and role not in layout.streamed) or not layout.offloads(other, "optimizer")
        )
        engine_bytes = engine.processes if engine else 0
        if engine and (engine_is_awake or layout.keeps_engine_weights or layout.keeps_cache):
            engine_bytes += engine.weights + engine.graphs
        return Phase(
            weights=weights,
            optimizer=optimizer,
            engine=engine_bytes,
            cache=layout.cache if layout.keeps_cache else 0,
            working=_SMALL_BUFFERS,
            outside=needs.hardware.total - needs.hardware.free,
        )
