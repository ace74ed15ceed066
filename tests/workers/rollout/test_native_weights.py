"""A native engine that frees its weights while it sleeps."""

import asyncio

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rlcore.types import SamplingParams
from tests.support.modeling.models import make_model, open_plain
from tests.workers.rollout.test_native_engine import (
    DEVICES,
    answers,
    assert_plain,
    build,
    requests_of,
    some_steps,
    weights_of,
)
from workers.weight_sync.buckets import WeightSyncError


def holds_no_weights(engine):
    return all(p.untyped_storage().nbytes() <= p.element_size() for p in engine.core.model.parameters())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "mamba"])  # tied, untied with sinks, and unpackable
def test_weights_exist_only_between_a_sync_and_the_next_sleep(model_path, architecture, device):
    engine = build(model_path(architecture), device, keeps_weights=False)
    requests = requests_of(SamplingParams(4), (5, 9))
    assert not engine.footprint.keeps_weights
    for version in (1, 2):
        assert holds_no_weights(engine)
        model = make_model(architecture, seed=version)
        model.set_attn_implementation("eager")
        asyncio.run(engine.load_weights(weights_of(model), version))
        assert engine.footprint.weights == sum(p.untyped_storage().nbytes() for p in engine.core.model.parameters())
        assert engine.footprint.weights == sum(p.nbytes for p in model.parameters())
        assert_plain(model, requests, asyncio.run(answers(engine, requests)))
        storages = [StorageWeakRef(p.untyped_storage()) for p in engine.core.model.parameters()]
        asyncio.run(engine.sleep())
        assert all(storage.expired() for storage in storages)


def test_a_request_continues_after_a_sleep_without_weights(model_path):
    model = open_plain(model_path())
    requests = requests_of(SamplingParams(30), [9])

    async def scenario(engine):
        await engine.load_weights(weights_of(model), 1)
        await engine.wake()
        results = asyncio.gather(*map(engine.generate, requests))
        await some_steps(engine)
        await engine.sleep()
        await engine.load_weights(weights_of(model), 2)
        await engine.wake()
        return await results

    completions = asyncio.run(scenario(build(model_path(), keeps_weights=False)))
    assert_plain(model, requests, completions)
    assert set(completions[0].weight_versions) == {1, 2}


def test_waking_or_stepping_without_all_the_weights_is_an_error(model_path):
    engine = build(model_path(), keeps_weights=False)
    with pytest.raises(RuntimeError, match="load_weights before wake"):
        asyncio.run(engine.wake())
    with pytest.raises(WeightSyncError):
        asyncio.run(engine.load_weights([list(make_model().named_parameters())[1:]], 1))
    with pytest.raises(RuntimeError, match="load_weights before wake"):
        asyncio.run(engine.wake())
    with pytest.raises(RuntimeError, match="load_weights before wake"):
        engine.core.step()


@pytest.mark.gpu
def test_cuda_graphs_are_captured_again_for_weights_at_new_addresses(model_path):
    engine = build(model_path("qwen3"), "cuda", keeps_weights=False, enforce_eager=False)
    requests = requests_of(SamplingParams(20), samples=5)
    in_the_old_places = []
    for version in (1, 2, 3):
        model = make_model("qwen3", seed=version)
        model.set_attn_implementation("eager")
        asyncio.run(engine.load_weights(weights_of(model), version))
        assert_plain(model, requests, asyncio.run(answers(engine, requests)))
        assert engine.core.runner._decode._graphs
        asyncio.run(engine.sleep())
        assert not engine.core.runner._decode._graphs
        in_the_old_places += [torch.full(p.shape, torch.nan, device="cuda") for p in model.parameters()]
