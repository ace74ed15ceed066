"""`python -m trainer.main`, as a user runs it."""

import os
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.support.modeling.models import open_plain
from tests.support.processes import wait_until
from tests.support.workers import read_lines


def test_a_run_on_two_workers_learns_and_its_paths_are_the_users(launcher, tmp_path):
    output = launcher.run(
        "trainer.n_gpus_per_node=2",
        "+trainer.total_training_steps=15",
        "++trainer.test_freq=15",
        "data.val_files=[data/train.parquet]",
        "actor.optim.lr=0.01",
        "actor.use_kl_loss=true",
        "trainer.show_answers=1",
        "trainer.rollout_data_dir=~/dumps",
    )
    first, *_, last = read_lines(tmp_path / "run/metrics.jsonl")
    assert last["val-core/arithmetic/reward/mean@1"] > first["val-core/arithmetic/reward/mean@1"] + 0.5
    assert output.index("8 prompts x 8 samples") < output.index("loading the model") < output.index("0:00:00 left")
    assert "2 CPU workers" in output and "(expected: 0)" in output
    assert open_plain(tmp_path / "run/final").config.vocab_size == 64
    assert len(read_lines(tmp_path / "home/dumps/15.jsonl")) == 64
    assert {path.name for path in tmp_path.iterdir()} == {"home", "config.py", "tiny", "data", "run"}
    launcher.assert_no_process_is_left()


def test_a_dry_run_of_a_recipe_opens_nothing(launcher, tmp_path):
    command = ["-X", "importtime", "-m", "trainer.main", "trainer.dry_run=true", "--config-name", "quickstart"]
    overrides = ["+data.train_files=missing.parquet", "actor_rollout_ref.actor.optim=null", "trainer.seed=1"]
    output = launcher.finish(launcher.spawn(sys.executable, *command, *overrides))
    assert "8 prompts x 8 samples" in output and "learning rate 1e-06" in output
    assert not {line.split("|")[-1].strip() for line in output.splitlines()} & {"torch", "ray", "transformers"}
    assert not (tmp_path / "checkpoints").exists()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("+trainer.total_epoch=2", "Did you mean trainer.total_epochs?"),
        ("--config-name=quikstart", "quickstart"),
        ("data.train_batch_size=17", "16 rows.\nLower the batch size"),
        slow("data.train_files=gone.parquet", "no data file at"),
        slow("data.prompt_key=question", "Set data.prompt_key"),
        slow("model.path=./gone", "no such folder"),
        slow("custom_reward_function.path=gone.py", "Correct custom_reward_function.path"),
        slow("trainer.device=cuda", "trainer.device=cpu"),
    ],
)
def test_a_users_fault_exits_2_in_a_few_lines(launcher, tmp_path, override, words):
    launcher.environment["CUDA_VISIBLE_DEVICES"] = ""
    output = launcher.run(override, status=2)
    assert words in output and "Traceback" not in output and len(output.splitlines()) <= 4
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_two_runs_started_together_both_finish_alike(launcher, tmp_path):
    runs = [launcher.start(f"trainer.default_local_dir={name}", "actor.optim.lr=0.01") for name in "ab"]
    for process in runs:
        launcher.finish(process)
    a, b = ((tmp_path / name / "final/model.safetensors").read_bytes() for name in "ab")
    assert a == b


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        slow("SIGKILL", -9),
        ("SIGINT", 130),
        slow("a dead worker", 1),
        slow("SIGTERM", 143),
        slow("SIGHUP", 129),
        slow("a failing reward", 2),
    ],
)
def test_no_process_outlives_the_driver(launcher, tmp_path, ending, status):
    (tmp_path / "home/reward.py").write_text(
        "import os, subprocess\n"
        "subprocess.Popen(['sleep', '600'])\n"
        f"def compute_score(**_): return None if os.path.exists('{tmp_path}/fail') else 1\n"
    )
    driver = launcher.start("trainer.total_training_steps=100000", "trainer.max_restarts=0")
    assert wait_until((tmp_path / "run/metrics.jsonl").exists, 300)
    (worker,) = launcher.workers()
    if ending == "a dead worker":
        worker.kill()
    elif ending == "a failing reward":
        (tmp_path / "fail").touch()
    elif ending == "SIGKILL":
        driver.kill()
    else:
        os.killpg(driver.pid, getattr(signal, ending))  # as a terminal and `timeout` send them
    output = launcher.finish(driver, status)
    launcher.assert_no_process_is_left()
    if status in (1, 2):
        assert "Traceback" in (tmp_path / "run/log.txt").read_text()
    assert "Traceback" not in output and ("worker 0 died" in output) == (status == 1)
    assert bool(list(tmp_path.glob("run/global_step_*/checkpoint.json"))) == (status in (2, 129, 130, 143))


@contextmanager
def ray_head(launcher):
    """A cluster that another process owns."""
    script = (
        "import sys, time; from workers.cluster.connection import connect; import ray\n"
        "with connect():\n"
        "    print('address', ray.get_runtime_context().gcs_address, flush=True); time.sleep(600)"
    )
    head = launcher.spawn(sys.executable, "-c", script)
    try:
        yield next(line.split()[1] for line in head.stdout if line.startswith("address"))
    finally:
        head.terminate()
        head.wait()


@pytest.mark.slow
def test_a_run_joins_the_cluster_at_ray_address_and_leaves_it_running(launcher, tmp_path):
    launcher.environment["RAY_AUTH_MODE"] = "token"
    with ray_head(launcher) as address:
        launcher.environment["RAY_ADDRESS"] = address
        launcher.run()
        assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["data"]["train_batch_size"] == 8
        assert sum(Path(p.cmdline()[0]).name == "gcs_server" for p in launcher.survivors()) == 1
        assert wait_until(lambda: not any(p.cmdline()[0].startswith("ray::Host") for p in launcher.survivors()))
        host, port = address.split(":")
        socket.create_connection((host, int(port)), 5).close()


def test_a_users_code_inherits_the_variables_that_keep_a_ray_private(launcher, tmp_path):
    """The reward loads before the run starts its Ray, and it might start one of its own."""
    names = ["RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_ENABLE_AUTO_CONNECT"]
    for name in names:
        launcher.environment.pop(name, None)
    (tmp_path / "home/reward.py").write_text(f"import os\nraise ValueError([os.environ.get(name) for name in {names}])")
    assert "['0', '0', '0']" in launcher.run(status=2)
