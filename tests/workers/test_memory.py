"""The memory plan, offload, and the parcels that carry weights to an engine."""

import itertools
import os
import random

import pytest
import torch

from rlcore.errors import UserError
from workers.memory.device import GIB
from workers.memory.offload import Offload
from workers.memory.plan import EngineNeeds, Needs, Part, Turn
from workers.rollout.external.environment import engine_environment, without_expandable_segments
from workers.rollout.external.parcels import Parcel, packed, parcel_for
from workers.weights import WeightSyncError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def needs_of(offload=None, asked=None, keep=False):
    """In GiB, about those of a 1.7B model on one card, with vLLM."""
    sizes = {("actor", "weights"): 7, ("actor", "optimizer"): 14, ("reference", "weights"): 3}
    parts = tuple(Part(*name, size * GIB, offload, "_".join(name)) for name, size in sizes.items())
    engine = EngineNeeds(GIB, 3 * GIB, GIB, 6 * GIB, asked and asked * GIB, keep)
    return Needs(parts, {"actor": Turn(7 * GIB, 6 * GIB), "reference": Turn(0, 4 * GIB)}, engine)


def names(plan):
    return {part.key for part in plan.offloaded}


@pytest.mark.parametrize(
    ("room", "asked", "offloaded", "streamed", "cache"),
    [
        (70, None, set(), False, 42),
        (38, None, set(), False, 10),
        (36, None, {"reference_weights"}, False, 11),
        (30, None, {"actor_optimizer"}, True, 16),
        (21, None, {"actor_optimizer", "reference_weights"}, True, 10),
        (70, 45, {"reference_weights"}, False, 45),
        (70, 55, {"actor_optimizer"}, False, 55),
        (70, 69, set(), False, 42),
    ],
)
def test_the_least_offload_that_fits_is_picked(room, asked, offloaded, streamed, cache):
    plan = needs_of(asked=asked).plan_on_gpu(room * GIB, 2 * GIB)
    assert (names(plan), bool(plan.streamed), plan.cache) == (offloaded, streamed, cache * GIB)


def test_the_users_word_is_obeyed_and_named_when_it_cannot_be():
    assert len(needs_of(offload=True).plan_on_gpu(500 * GIB, GIB).offloaded) == 3
    assert not needs_of(offload=False).plan_on_gpu(31 * GIB, GIB).offloaded
    with pytest.raises(UserError, match=r"needs 32.0 GiB for the actor's turn.* 21.0 GiB free.\nUnset actor_weights"):
        needs_of(offload=False).plan_on_gpu(20 * GIB, GIB)
    with pytest.raises(UserError, match=r"needs 15.0 GiB.*\nUse more GPUs"):
        needs_of().plan_on_gpu(10 * GIB, GIB)


def test_a_cache_is_kept_only_if_the_update_fits_beside_it():
    assert [needs_of(keep=True).plan_on_gpu(room * GIB, GIB).keeps_cache for room in (70, 30, 29)] == [
        True,
        True,
        False,
    ]


def test_no_phase_of_a_plan_is_over_the_room_and_no_cheaper_plan_fits():
    rng = random.Random(0)
    for _ in range(300):
        roles = {"actor": rng.randint(1, 9), "critic": rng.randint(1, 9)}
        parts = [
            Part(r, k, s * n, None, f"{r}{k}") for r, s in roles.items() for k, n in (("weights", 1), ("optimizer", 2))
        ]
        turns = {role: Turn(size, rng.randint(1, 9)) for role, size in roles.items()}
        engine, room = EngineNeeds(1, rng.randint(0, 5), 1, rng.randint(1, 9), None, False), rng.randint(30, 80)

        def on_device(offloaded, role=None, state=False, parts=parts):
            fetched = [("weights", role), ("optimizer", role if state else None)]
            return 1 + sum(p.size for p in parts if p not in offloaded or (p.kind, p.role) in fetched)

        plan = Needs(tuple(parts), turns, engine).plan_on_gpu(room, 0)
        assert plan.cache >= engine.useful_cache and on_device(plan.offloaded) + engine.weights + plan.cache <= room
        for role, turn in turns.items():
            held = on_device(plan.offloaded, role, role not in plan.streamed)
            assert turn.activations <= plan.activations[role] <= room - held - turn.gradient
        for other in itertools.chain(*(itertools.combinations(parts, count) for count in range(4))):
            if sum(p.size for p in other) < sum(p.size for p in plan.offloaded):
                phases = [on_device(other, role) + turn.gradient + turn.activations for role, turn in turns.items()]
                assert max(*phases, on_device(other) + engine.weights + engine.useful_cache) > room


@pytest.mark.parametrize("device", DEVICES)
def test_a_parked_tensor_has_no_memory_and_comes_back_as_it_last_was(device):
    trained, frozen, offload = torch.arange(6.0, device=device), torch.ones(4, device=device), Offload()
    offload.add([trained], changing=True)
    offload.add([frozen], changing=False)
    for _ in range(2):
        offload.park()
        with offload.reading(frozen):
            assert frozen.sum() == 4 and trained.untyped_storage().nbytes() == 0
        assert frozen.untyped_storage().nbytes() == 0
        offload.fetch()
        trained += 1
    assert trained.tolist() == [2, 3, 4, 5, 6, 7]


def test_a_parcel_holds_tensors_of_any_type_and_layout():
    bucket = [("a", torch.randn(3, 5).T), ("b", torch.randn(7).bfloat16()), ("c", torch.tensor(3))]
    with packed(bucket, torch.device("cpu")) as parcel:
        opened = parcel.open(torch.device("cpu"))
    torch.testing.assert_close(dict(opened), dict(bucket), atol=0, rtol=0)


def test_a_rank_takes_the_parcel_of_its_own_card():
    parcels = [Parcel(place, None, 0, []) for place in ("card-b", "card-a")]
    assert parcel_for("card-a", parcels) is parcels[1]
    with pytest.raises(WeightSyncError, match=r"runs on the device card-c, and its workers on card-b, card-a"):
        parcel_for("card-c", parcels)


def test_expandable_segments_reach_no_engine(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    assert without_expandable_segments(os.environ) == "max_split_size_mb:64,expandable_segments:False"
    assert "expandable_segments:False" in engine_environment(["3", "5"], range(2), 1)["PYTORCH_CUDA_ALLOC_CONF"]
    assert without_expandable_segments(os.environ) is None
