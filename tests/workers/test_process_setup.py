"""How the processes of workers and engines are set up."""

import os
import shutil
import sysconfig

import torch

from tests.support.workers import ReusableWorker
from workers.rollout.external.environment import engine_environment


def test_a_worker_has_the_drivers_priority(group_of):
    assert group_of(1).call(ReusableWorker.run, lambda _: os.nice(0)) == [os.nice(0)]


def cudnn_attention_is_on(_):
    return torch.backends.cuda.cudnn_sdp_enabled()


def test_a_worker_does_not_use_cudnn_attention(group_of):
    assert group_of(1).call(ReusableWorker.run, cudnn_attention_is_on) == [False]


def test_a_worker_limits_the_wait_for_an_nccl_peer_to_half_of_its_groups_timeout(group_of):
    assert group_of(1).call(ReusableWorker.run, lambda _: os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"]) == ["60"]


def test_an_engine_finds_the_tools_of_an_environment_that_is_not_activated(monkeypatch, tmp_path):
    scripts = sysconfig.get_path("scripts")
    monkeypatch.setenv("PATH", str(tmp_path))
    path = engine_environment(["0"], range(1), 1)["PATH"]
    assert path.split(os.pathsep) == [scripts, str(tmp_path)]
    assert shutil.which("pytest", path=path) == os.path.join(scripts, "pytest")

    users_order = os.pathsep.join([str(tmp_path), scripts])
    monkeypatch.setenv("PATH", users_order)
    assert engine_environment(["0"], range(1), 1)["PATH"] == users_order
