"""`python -m trainer.main`, as a user runs it."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.models import open_plain
from tests.support.processes import is_gone, wait_until
from tests.support.settings import spell_out, sums, write_rows
from tests.support.workers import read_lines

DIGIT_SHARE = """
from digits_beside import DIGITS
def compute_score(solution_str, **_):
    return sum(character in DIGITS for character in solution_str) / 8
"""


class Launcher:
    """Starts processes in a folder of their own, marked so that they can be found after their parent has gone."""

    def __init__(self, folder, model):
        self.folder, self.mark = folder, uuid.uuid4().hex
        (home := folder / "home").mkdir()
        (home / "reward.py").write_text(DIGIT_SHARE)
        (home / "digits_beside.py").write_text("DIGITS = '0123456789'")
        (folder / "config.py").write_text("raise RuntimeError('the config.py of a user was imported')")
        (folder / "tiny").symlink_to(model)
        write_rows(folder / "data", sums(16, chat=True))
        self.environment = os.environ | {"HOME": str(home), "TEST_MARK": self.mark}
        self.settings = [
            "model.path=tiny",
            "data.train_files=data/train.parquet",
            "data.train_batch_size=8",
            "data.max_prompt_length=16",
            "data.max_response_length=8",
            "rollout.n=8",
            "custom_reward_function.path=~/reward.py",
            "trainer.default_local_dir=run",
            "trainer.total_training_steps=2",
            "trainer.device=cpu",
        ]

    def spawn(self, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        # A shell's background job ignores SIGINT, and its children would inherit that.
        as_in_a_terminal = {
            "start_new_session": True,
            "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        }
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **as_in_a_terminal, **pipes)

    def start(self, *overrides):
        return self.spawn(sys.executable, "-m", "trainer.main", *spell_out([*self.settings, *overrides]))

    def finish(self, process, status=0):
        output, _ = process.communicate(timeout=400)
        assert process.returncode == status, output
        return output

    def run(self, *overrides, status=0):
        return self.finish(self.start(*overrides), status)

    def survivors(self):
        processes = psutil.process_iter(["environ"])
        return [p for p in processes if (p.info["environ"] or {}).get("TEST_MARK") == self.mark and not is_gone(p.pid)]

    def assert_no_process_is_left(self):
        assert wait_until(lambda: not self.survivors()), [process.cmdline() for process in self.survivors()]


@pytest.fixture
def launcher(tmp_path, model_path):
    launcher = Launcher(tmp_path, model_path())
    yield launcher
    for process in launcher.survivors():
        process.kill()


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
        slow("rollout.name=vllm", "rollout.name=native"),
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


def test_two_runs_started_together_both_finish_alike(launcher, tmp_path):
    runs = [launcher.start(f"trainer.default_local_dir={name}", "actor.optim.lr=0.01") for name in "ab"]
    for process in runs:
        launcher.finish(process)
    a, b = ((tmp_path / name / "final/model.safetensors").read_bytes() for name in "ab")
    assert a == b


@pytest.mark.parametrize(
    ("ending", "status"),
    [("SIGKILL", -9), ("SIGINT", 130), ("a dead worker", 1), slow("SIGTERM", 143), slow("a failing reward", 2)],
)
def test_no_process_outlives_the_driver(launcher, tmp_path, ending, status):
    (tmp_path / "home/reward.py").write_text(
        "import os, subprocess\n"
        "subprocess.Popen(['sleep', '600'])\n"
        f"def compute_score(**_): return None if os.path.exists('{tmp_path}/fail') else 1\n"
    )
    driver = launcher.start("trainer.total_training_steps=100000")
    assert wait_until((tmp_path / "run/metrics.jsonl").exists, 300)
    (worker,) = [p for p in launcher.survivors() if p.cmdline()[0].startswith("ray::Host")]
    if ending == "a dead worker":
        worker.kill()
    elif ending == "a failing reward":
        (tmp_path / "fail").touch()
    elif ending == "SIGINT":
        os.killpg(driver.pid, signal.SIGINT)  # as a terminal sends it
    else:
        driver.send_signal(getattr(signal, ending))
    output = launcher.finish(driver, status)
    launcher.assert_no_process_is_left()
    if status in (1, 2):
        assert "Traceback" in (tmp_path / "run/log.txt").read_text()
    assert ("Traceback" in output) == (status == 1)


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
