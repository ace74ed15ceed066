"""Offloading, and the IPC buckets that carry weights to an engine."""

import math
import os
import random

import pytest
import torch

from workers.memory.offload import Offloader, block_sizes
from workers.rollout.external.environment import engine_environment, without_expandable_segments
from workers.rollout.external.ipc_buckets import IpcBucket, ipc_bucket_for, packed
from workers.weight_sync.buckets import WeightSyncError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_pinned_blocks_waste_next_to_nothing_and_are_few():
    rng = random.Random(0)
    for size in [0, 1, 2**28, 2**28 + 1, 4 * 18944 * 3584, *(rng.randrange(2**33) for _ in range(300))]:
        blocks = block_sizes(size)
        pinned = sum(2 ** math.ceil(math.log2(block)) for block in blocks)
        assert sum(blocks) == size and pinned <= 1.004 * size and len(blocks) <= 9


@pytest.mark.parametrize("device", DEVICES)
def test_a_parked_tensor_has_no_memory_and_comes_back_as_it_last_was(device):
    trained, frozen, offloader = torch.arange(7.0, device=device), torch.ones(4, device=device), Offloader()
    offloader.add([trained], changing=True)
    offloader.add([frozen], changing=False)
    for _ in range(2):
        offloader.offload()
        with offloader.reading(frozen):
            assert frozen.sum() == 4 and trained.untyped_storage().nbytes() == 0
        assert frozen.untyped_storage().nbytes() == 0
        offloader.onload()
        trained += 1
    assert trained.tolist() == [2, 3, 4, 5, 6, 7, 8]


def test_a_parcel_holds_tensors_of_any_type_and_layout():
    bucket = [("a", torch.randn(3, 5).T), ("b", torch.randn(7).bfloat16()), ("c", torch.tensor(3))]
    with packed(bucket, torch.device("cpu")) as ipc_bucket:
        opened = ipc_bucket.open(torch.device("cpu"))
    torch.testing.assert_close(dict(opened), dict(bucket), atol=0, rtol=0)


def test_a_rank_takes_the_parcel_of_its_own_card():
    ipc_buckets = [IpcBucket(place, None, 0, []) for place in ("gpu-b", "gpu-a")]
    assert ipc_bucket_for("gpu-a", ipc_buckets) is ipc_buckets[1]
    with pytest.raises(WeightSyncError, match=r"runs on the device gpu-c, and its workers on gpu-b, gpu-a"):
        ipc_bucket_for("gpu-c", ipc_buckets)


def test_expandable_segments_reach_no_engine(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    assert without_expandable_segments(os.environ) == "max_split_size_mb:64,expandable_segments:False"
    assert "expandable_segments:False" in engine_environment(["3", "5"], range(2), 1)["PYTORCH_CUDA_ALLOC_CONF"]
    assert without_expandable_segments(os.environ) is None
