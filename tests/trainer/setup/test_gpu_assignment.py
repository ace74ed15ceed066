"""Which GPUs the workers and their engine see, on a Ray that is told that it has two."""

import json
import sys
import tempfile

import pytest

from tests.trainer.setup.test_ray_job import Cluster

DRIVER = """
import json, os
from dataclasses import replace
import ray, torch
from workers.cluster.connection import connect
from workers.cluster.devices import Devices
from workers.cluster.dispatch import dispatch
from workers.cluster.group import WorkerGroup
from workers.cluster.pool import ResourcePool
from workers.rollout.external.tensor_parallel import TensorParallelGroup

def look(_):
    return os.environ["CUDA_VISIBLE_DEVICES"], os.nice(0)

class Probe:
    def __init__(self, context):
        self.tp_group = TensorParallelGroup.form(replace(context, device=torch.device("cuda", 0)), 2)

    @dispatch(join=list)
    def report(self):
        return look(None), ray.get(self.tp_group.server.__ray_call__.remote(look))

with connect():
    pool = ResourcePool(Devices("cuda", 1, 2), 60)
    pool.devices = Devices("cpu", 1, 2)  # each worker still reserves a GPU, but does not open it
    with WorkerGroup(pool, Probe) as group:
        print("REPORT", json.dumps([os.nice(0), group.call(Probe.report)]))
"""
NODE = {
    "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}',
    "CUDA_VISIBLE_DEVICES": "5,3",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}


@pytest.mark.slow
@pytest.mark.parametrize("joins_a_cluster", [False, True])
def test_each_worker_gets_one_of_the_users_gpus_and_the_drivers_priority(launcher, joins_a_cluster):
    launcher.environment |= NODE
    with tempfile.TemporaryDirectory() as scratch:  # a socket's path must be short
        if joins_a_cluster:
            cluster = Cluster(launcher, scratch)
            launcher.environment["RAY_ADDRESS"] = f"127.0.1.1:{cluster.port}"
            for name in NODE:  # only the node has them
                del launcher.environment[name]
        output = launcher.finish(launcher.spawn(sys.executable, "-c", DRIVER))
        for process in launcher.survivors():
            process.kill()
    (line,) = (line for line in output.splitlines() if line.startswith("REPORT "))
    nice, reports = json.loads(line.removeprefix("REPORT "))
    workers = [worker for worker, _ in reports]
    assert sorted(workers) == [["3", nice], ["5", nice]]
    tp_group_gpus = ",".join(gpu for gpu, _ in workers)
    assert [engine for _, engine in reports] == [[tp_group_gpus, nice]] * 2
