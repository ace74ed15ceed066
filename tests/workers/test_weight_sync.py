"""The weight broadcast and its failures. Each rank is a thread, and the engine's rendezvous is a real TCPStore."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from workers.weight_sync.group import WeightSyncAddress, WeightSyncGroup, messages_for

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
BUCKET = [("weight", torch.arange(6.0).view(2, 3)), ("bias", torch.ones(2))]
BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


class Engine:
    def __init__(self):
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.address = WeightSyncAddress("sync", ("127.0.0.1", self._store.port), receivers=1)

    def die(self):
        del self._store


class StalledNccl:
    """Stands in for ProcessGroupNCCL with a peer that has gone: a broadcast never ends, and reports no error."""

    def __init__(self, store, rank, size, options):
        self.options = options
        self.has_watchdog = os.environ.get(BLOCKING_WAIT) != "1"
        self.is_aborted = False

    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace())

    def broadcast(self, tensors, options):
        return SimpleNamespace(is_completed=lambda: False, wait=lambda: True)

    def abort(self):
        self.is_aborted = True


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return Engine()


@pytest.fixture
def stalled_nccl(monkeypatch):
    monkeypatch.setattr(dist, "ProcessGroupNCCL", StalledNccl, raising=False)


def connect(engine):
    """The two ends of a weight sync group over gloo."""
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda rank: WeightSyncGroup(engine.address, rank, CPU, 60), range(2)))


def test_the_weights_arrive(engine):
    sender, receiver = connect(engine)
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(dict, receiver.receive())
        for bucket in (BUCKET, []):
            sender.send(messages_for(bucket, CPU))
    torch.testing.assert_close(received.result(), dict(BUCKET), rtol=0, atol=0)


def test_a_receiver_whose_sender_has_gone_raises(engine):
    sender, receiver = connect(engine)
    sender.close()
    del sender
    with pytest.raises(RuntimeError, match="gloo"):
        next(receiver.receive())


def test_an_engine_that_is_dead_already_is_a_failure_of_the_link(engine):
    engine.die()
    with pytest.raises(dist.DistNetworkError, match="Cannot connect to the engine"):
        WeightSyncGroup(engine.address, 0, CPU, 600)


def test_an_engines_death_aborts_the_broadcast_without_waiting_for_the_timeout(engine, stalled_nccl):
    sync_group = WeightSyncGroup(engine.address, 0, CUDA, 3600)
    engine.die()
    with pytest.raises(dist.DistNetworkError, match="engine died"):
        sync_group.send(messages_for(BUCKET, CPU))
    assert sync_group._group.is_aborted


def test_a_broadcast_that_hangs_times_out_and_is_aborted(engine, stalled_nccl):
    sync_group = WeightSyncGroup(engine.address, 0, CUDA, 0.05)
    with pytest.raises(dist.DistBackendError, match="timed out"):
        sync_group.send(messages_for(BUCKET, CPU))
    assert sync_group._group.is_aborted


def test_a_receiver_never_reads_a_buffer_that_was_not_filled(engine, stalled_nccl):
    sync_group = WeightSyncGroup(engine.address, 1, CUDA, 0.05)
    sync_group._device = CPU  # for its buffers
    with pytest.raises(dist.DistBackendError, match="timed out"):
        next(sync_group.receive())
    assert sync_group._group.is_aborted


def test_a_communicator_that_fails_to_connect_is_aborted(engine, stalled_nccl):
    sync_group = WeightSyncGroup(engine.address, 0, CUDA, 600)
    sync_group._group.broadcast = mock.Mock(side_effect=dist.DistBackendError("NCCL timeout"))
    with pytest.raises(dist.DistBackendError, match="NCCL timeout"):
        sync_group.send(messages_for(BUCKET, CPU))
    assert sync_group._group.is_aborted


@pytest.mark.parametrize("users_value", [None, "0"])
def test_only_the_links_group_goes_without_a_watchdog(engine, stalled_nccl, monkeypatch, users_value):
    monkeypatch.delenv(BLOCKING_WAIT, raising=False)
    if users_value is not None:
        monkeypatch.setenv(BLOCKING_WAIT, users_value)
    group = WeightSyncGroup(engine.address, 0, CUDA, 300)._group
    assert not group.has_watchdog
    assert os.environ.get(BLOCKING_WAIT) == users_value
    assert group.options.config.blocking == 0
    assert group.options._timeout == timedelta(seconds=300)


@pytest.mark.gpu
def test_over_nccl_a_receiver_that_never_joins_fails_the_sync_and_leaves_the_gpu_usable(engine):
    """In a new process, since torch reads the timeout for connecting only once."""
    script = f"""
import pytest, torch
from workers.weight_sync.group import WeightSyncAddress, WeightSyncGroup, messages_for
device = torch.device("cuda", 0)
group = WeightSyncGroup({engine.address!r}, 0, device, 30)
with pytest.raises(RuntimeError):
    group.send(messages_for([], device))
assert torch.ones(2, device=device).sum().item() == 2
"""
    environment = os.environ | {"TORCH_NCCL_NONBLOCKING_TIMEOUT": "3", "NCCL_SOCKET_IFNAME": "lo"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=180)
    assert result.returncode == 0, result.stderr.decode()
