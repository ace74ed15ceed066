import asyncio
import os
import platform
import re
import resource
import socket
import threading
import time
from pathlib import Path

import psutil
import pytest
import ray
import torch
import torch.distributed as dist

from rlcore.batching.batch import Batch
from rlcore.errors import RunFailed, UserError, WorkersLost
from rlcore.settings.schema.trainer import TrainerSettings
from workers.cluster import heartbeat
from workers.cluster.allocator import allocator_variables
from workers.cluster.connection import connect
from workers.cluster.devices import Devices, choose_devices, open_device
from workers.cluster.dispatch import add_up, by_count, by_tokens, concatenate, dispatch
from workers.cluster.group import WorkerGroup
from workers.cluster.pool import ResourcePool
from workers.cluster.watchdog import Watchdog
from workers.rollout.external.environment import engine_environment

WITHOUT_CUDA = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that has no usable GPU")


class Toy:
    def __init__(self, context, offset):
        self.rank, self.offset, self.context = context.rank, offset, context
        self.released = threading.Event()

    @dispatch(join=list)
    def sum_of_ranks(self):
        total = torch.tensor(self.rank + self.offset)
        dist.all_reduce(total)
        return int(total)

    @dispatch(split=by_tokens, join=concatenate)
    def owner_of_each_token(self, batch):
        return batch.per_token(torch.full((len(batch),), self.rank))

    @dispatch(split=by_count, join=add_up)
    def total(self, numbers, factor):
        return {"total": sum(numbers) * factor, f"count on {self.rank}": len(numbers)}

    @dispatch(split=by_count)
    async def echo_when_released(self, items):
        for item in items:
            if isinstance(item, Exception):
                raise item
            yield item
            await asyncio.wrap_future(self.context.device_thread.submit(self.released.wait, 60))

    @dispatch()
    async def release(self):
        self.released.set()

    @dispatch()
    def fail_on_one_rank(self):
        if self.rank == 1:
            raise UserError("the cause")
        dist.barrier()

    @dispatch()
    def take_a_while(self, seconds, beating):
        for _ in range(10 * seconds * self.rank):
            time.sleep(0.1)
            if beating:
                heartbeat.beat()
        dist.barrier()

    @dispatch()
    def fail_after_the_others_collective_has(self):
        if self.rank == 0:
            raise dist.DistBackendError("timed out")
        time.sleep(1)
        raise KeyError("the cause")

    @dispatch(join=list)
    def faults_from_filling_fresh_tensors(self):
        """Of 64 MB each, which glibc would otherwise map anew."""
        faults = []
        for _ in range(8):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            torch.ones(2**24)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        return faults

    def unmarked(self):
        pass


@pytest.fixture(scope="module")
def toys(cluster):
    with WorkerGroup(ResourcePool(Devices("cpu", 1, 2), 60), Toy, 10) as group:
        yield group


def test_arguments_are_split_and_results_joined(toys):
    assert toys.call(Toy.sum_of_ranks) == [21, 21]
    assert toys.call(Toy.total, [1, 2, 3, 4, 5], 2) == {"total": 30, "count on 0": 2, "count on 1": 3}
    batch = Batch.from_rows([[1]] * 4, [[1] * 6, [1], [1], [1, 1]], [0, 1, 2, 3])
    assert toys.call(Toy.owner_of_each_token, batch).tolist() == [0] * 6 + [1] * 4
    with pytest.raises(TypeError, match="@dispatch"):
        toys.call(Toy.unmarked)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_a_cpu_worker_takes_no_fresh_pages_for_a_tensor_like_one_that_it_freed(toys):
    assert all(min(faults) < 8 for faults in toys.call(Toy.faults_from_filling_fresh_tensors))  # 32 huge pages each


def test_the_users_own_allocator_settings_win(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "")
    assert allocator_variables("cpu")["GLIBC_TUNABLES"] == ""
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.arena_max=4")
    in_force = dict(entry.split("=") for entry in allocator_variables("cpu")["GLIBC_TUNABLES"].split(":"))
    assert (in_force["glibc.malloc.arena_max"], in_force["glibc.malloc.mmap_max"]) == ("4", "0")
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "500")
    assert allocator_variables("cpu")["LRU_CACHE_CAPACITY"] == "500"
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "")
    assert int(allocator_variables("cpu")["LRU_CACHE_CAPACITY"]) > 0
    assert list(allocator_variables("cuda")) == ["THP_MEM_ALLOC_ENABLE"]
    monkeypatch.setenv("GLIBC_TUNABLES", allocator_variables("cpu")["GLIBC_TUNABLES"])
    assert engine_environment([], range(1), 1)["GLIBC_TUNABLES"] == "glibc.malloc.arena_max=4"


def test_items_stream_and_control_calls_pass_while_the_device_is_busy(toys):
    async def scenario():
        stream = toys.stream(Toy.echo_when_released, ["a", "b", "c", "d"])
        early = {await anext(stream), await anext(stream)}
        await asyncio.to_thread(toys.call, Toy.release)
        return early, {item async for item in stream}

    assert asyncio.run(scenario()) == ({"a", "c"}, {"b", "d"})


def test_an_error_in_a_stream_reaches_the_driver(toys):
    async def scenario():
        return [item async for item in toys.stream(Toy.echo_when_released, [UserError("the cause")])]

    with pytest.raises(UserError, match=r"^the cause$"):
        asyncio.run(scenario())


def test_a_local_ray_listens_on_loopback_alone_and_starts_no_api_server(toys):
    toys.call(Toy.sum_of_ranks)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = {c.laddr.ip for p in processes for c in p.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


def test_other_users_cannot_read_the_logs_of_a_local_ray(toys):
    logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    assert list(logs.glob("worker-*"))
    assert any(not folder.stat().st_mode & 0o077 for folder in logs.parents)


def test_the_first_cause_is_told_and_not_the_failed_collective(toys):
    with pytest.raises(RunFailed, match=r"(?s)^Worker 1 failed in fail_after.*KeyError: 'the cause'$") as failure:
        toys.call(Toy.fail_after_the_others_collective_has)
    assert not isinstance(failure.value, WorkersLost)


def test_a_slow_call_goes_on_and_a_silent_one_is_reported_and_then_counts_as_a_death(toys, monkeypatch, caplog):
    monkeypatch.setattr(toys, "_watchdog", Watchdog(toys._hosts, 2))
    toys.call(Toy.take_a_while, 0, False)
    toys.call(Toy.take_a_while, 4, True)
    assert not caplog.messages
    monkeypatch.setattr(toys, "_watchdog", Watchdog(toys._hosts, 2))
    toys.call(Toy.take_a_while, 0, False)
    with pytest.raises(WorkersLost, match="take_a_while has made no progress"):
        toys.call(Toy.take_a_while, 7, False)
    (report,) = caplog.messages
    assert re.search(r"(?s)Worker 0 .* is in take_a_while.*dist\.barrier\(\).*Worker 1 .*time\.sleep", report)
    monkeypatch.undo()
    toys.call(Toy.sum_of_ranks)


def test_one_ranks_error_arrives_while_the_other_still_waits(toys):
    """Last of those that use the group, since it leaves rank 0 waiting."""
    with pytest.raises(UserError, match=r"^the cause$"):
        toys.call(Toy.fail_on_one_rank)


def test_devices_that_never_come_end_the_wait_with_the_numbers(cluster):
    with pytest.raises(UserError, match=r"no room for 2 node\(s\) with 64 cuda worker\(s\) each. It has 1 node"):
        ResourcePool(Devices("cuda", 2, 64), 0.5)
    assert all(group["state"] != "PENDING" for group in ray.util.placement_group_table().values())


def test_a_dead_address_is_refused(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)  # or the Ray that the tests share would be used
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(UserError, match="Cannot join a Ray cluster"), connect():
            pass


def test_several_nodes_need_a_cluster():
    with pytest.raises(UserError, match="RAY_ADDRESS"):
        choose_devices(TrainerSettings(nnodes=2))


@WITHOUT_CUDA
def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-1)'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match=r"(?s)NVIDIA H100\), but the installed torch.*trainer.device=cpu"):
        choose_devices(TrainerSettings())
    assert choose_devices(TrainerSettings(device="cpu", n_gpus_per_node=5)) == Devices("cpu", 1, 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_devices(TrainerSettings()) == Devices("cpu", 1, 1)
    with pytest.raises(UserError, match="no GPU is visible"):
        choose_devices(TrainerSettings(device="cuda"))
    with pytest.raises(UserError, match="cannot use its GPU"):
        open_device("cuda")
