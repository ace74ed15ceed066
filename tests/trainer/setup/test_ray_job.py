"""A job on a real cluster of several nodes, all on this machine's loopback addresses."""

import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from rlcore.errors import UserError
from tests.support.processes import wait_until
from tests.support.settings import settings_of
from tests.support.workers import read_lines
from trainer.checkpoints.run_layout import check_run_path
from workers.cluster.devices import Devices
from workers.cluster.pool import ResourcePool
from workers.cluster.visibility import _look, check_nodes

EXAMPLE = Path(__file__).parents[3] / "examples/cluster/ray_job.sh"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    def __init__(self, launcher, scratch):
        self.launcher, self.port, self.web = launcher, free_port(), free_port()
        # Ray's API server asks cloud metadata addresses where it is, unless this file exists.
        (launcher.folder / "home/ray_bootstrap_config.yaml").write_text("{}")
        launcher.environment |= {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.web}",
            "RAY_AUTH_MODE": "disabled",
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.add_node(1, "--head", f"--port={self.port}", f"--dashboard-port={self.web}")

    def add_node(self, number, *role):
        place = [f"--node-ip-address=127.0.1.{number}", f"--dashboard-agent-listen-port={free_port()}", "--num-cpus=1"]
        ports = [f"--min-worker-port={20 + number}000", f"--max-worker-port={20 + number}999"]
        role = role or [f"--address=127.0.1.1:{self.port}"]
        node = self.launcher.spawn("ray", "start", "--block", "--object-store-memory=200000000", *role, *place, *ports)
        assert any("Ray runtime started" in line for line in node.stdout)
        return node


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_job_trains_on_two_nodes_and_outlives_one_of_them(launcher, tmp_path):
    job = tmp_path / "job"
    (job / "cluster").mkdir(parents=True)
    shutil.copy(EXAMPLE, job / "cluster")
    shutil.copy(EXAMPLE.parents[1] / "variety_reward.py", job)
    for name in ("reward.py", "digits_beside.py"):
        (tmp_path / "home" / name).rename(job / name)
    settings = [
        f"actor_rollout_ref.model.path={(tmp_path / 'tiny').resolve()}",
        *(f"data.{name}_files={tmp_path}/data/train.parquet" for name in ("train", "val")),
        *("data.train_batch_size=4", "data.max_prompt_length=16", "data.max_response_length=8"),
        *("custom_reward_function.path=reward.py", "trainer.total_training_steps=30", "trainer.save_freq=3"),
        "trainer.device=cpu",
    ]
    with tempfile.TemporaryDirectory() as scratch:  # a socket's path must be short
        cluster, folder = Cluster(launcher, scratch), tmp_path / "runs/grpo"
        second = cluster.add_node(2)
        launcher.environment["SHARED"] = str(tmp_path)
        submission = launcher.spawn("bash", str(job / "cluster/ray_job.sh"), *settings)
        assert wait_until(lambda: (folder / "global_step_3").exists() or submission.poll() is not None, 400)
        assert submission.poll() is None, submission.stdout.read()
        of_second = [psutil.Process(second.pid), *psutil.Process(second.pid).children(recursive=True)]
        assert len(launcher.workers()) == 2 and len(set(launcher.workers()) & set(of_second)) == 1
        for process in of_second:
            process.kill()
        cluster.add_node(3)
        output = launcher.finish(submission)
        assert "2 CPU workers on 2 nodes" in output and "Restart 1 of 2, from step" in output
        assert "the reward failed" not in output
        assert [line["step"] for line in read_lines(folder / "metrics.jsonl")] == list(range(31))
        assert (folder / "final/model.safetensors").exists() and wait_until(lambda: not launcher.workers())
        for process in launcher.survivors():
            process.kill()


def test_a_node_that_lacks_the_model_or_the_run_folder_is_named(cluster, tmp_path):
    pool = ResourcePool(Devices("cpu", 1, 1), 60)
    try:
        check_nodes(pool, tmp_path, {"critic.model.path": str(tmp_path)})
        with pytest.raises(UserError, match=r"node 127\.0\.0\.1 has no model at /no/model\. Put critic\.model\.path"):
            check_nodes(pool, tmp_path, {"critic.model.path": "/no/model"})
    finally:
        pool.release()
    assert "does not see the run folder" in _look(str(tmp_path / "written elsewhere"), {})[0]
    assert not list(tmp_path.iterdir())


def test_a_run_folder_that_would_go_with_the_job_is_refused():
    inside = "/tmp/ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1/checkpoints"
    with pytest.raises(UserError, match="deleted with the job"):
        check_run_path(settings_of(f"trainer.default_local_dir={inside}").trainer)
