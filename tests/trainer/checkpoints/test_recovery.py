"""Launches that are killed, stopped and restarted."""

import os
import random
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from tests.support.launcher import Launcher
from tests.support.processes import wait_until
from tests.support.workers import read_lines

STEPS = 30
SETTINGS = [
    f"trainer.total_training_steps={STEPS}",
    "trainer.save_freq=2",
    "trainer.max_actor_ckpt_to_keep=1",
    "trainer.n_gpus_per_node=2",
    "trainer.max_restarts=4",
    "data.train_batch_size=4",
    "data.val_files=data/train.parquet",
    "trainer.test_freq=7",
    "actor.optim.lr=0.001",
    "actor.use_kl_loss=true",
]


def outcome(folder):
    lines = read_lines(folder / "metrics.jsonl")
    figures = [{name: v for name, v in line.items() if not name.startswith(("timing", "perf"))} for line in lines]
    return figures, load_file(folder / "final/model.safetensors")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model_path):
    launcher = Launcher(tmp_path_factory.mktemp("unbroken"), model_path())
    launcher.run(*SETTINGS)
    return outcome(launcher.folder / "run")


def assert_ends_unbroken(launcher, unbroken):
    figures, weights = outcome(launcher.folder / "run")
    torch.testing.assert_close(weights, unbroken[1], atol=0, rtol=0)
    assert figures == unbroken[0]
    assert [path.name for path in launcher.folder.glob("run/global_step_*")] == [f"global_step_{STEPS}"]
    launcher.assert_no_process_is_left()


def wait_for_step(launcher, driver, step, since):
    """Until the step's samples are written anew."""
    file = launcher.folder / f"run/rollouts/{step}.jsonl"

    def written():
        assert driver.poll() is None, driver.stdout.read()
        return any(path.stat().st_mtime > since for path in file.parent.glob(file.name))

    assert wait_until(written, 300)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_a_run_killed_at_four_random_moments_ends_as_if_unbroken(launcher, unbroken, seed):
    rng = random.Random(seed)
    kills = [(victim, while_saving) for victim in ("driver", "worker") for while_saving in (False, True)]
    rng.shuffle(kills)
    driver, since = launcher.start(*SETTINGS), time.time()
    for number, (victim, while_saving) in enumerate(kills):
        wait_for_step(launcher, driver, 6 * number + rng.randint(1, 3), since)
        workers = launcher.workers()
        if while_saving:
            deadline = time.monotonic() + 60
            while not list(launcher.folder.glob("run/global_step_*.partial")):
                assert time.monotonic() < deadline
        time.sleep(rng.uniform(0, 0.02 if while_saving else 0.4))
        if victim == "worker":
            rng.choice(workers).kill()
        else:
            driver.kill()
            launcher.finish(driver, -signal.SIGKILL)
            launcher.assert_no_process_is_left()
            driver = launcher.start(*SETTINGS)
        since = time.time() + 1
    assert "Traceback" not in launcher.finish(driver)
    assert_ends_unbroken(launcher, unbroken)


@pytest.mark.slow
def test_a_worker_that_hangs_is_reported_and_then_replaced(launcher, unbroken):
    driver = launcher.start(*SETTINGS, "actor_rollout_ref.nccl_timeout=20")
    wait_for_step(launcher, driver, 5, 0)
    os.kill(launcher.workers()[1].pid, signal.SIGSTOP)
    output = launcher.finish(driver)
    assert "does not answer" in output and "Restart 1 of 4" in output and "Restart 2" not in output
    assert_ends_unbroken(launcher, unbroken)


@pytest.mark.slow
def test_a_fault_in_the_users_code_is_told_once_and_not_retried(launcher, tmp_path):
    (tmp_path / "home/loss.py").write_text(
        "import torch.distributed as dist\nfrom rlcore import plugins\n"
        "@plugins.policy_loss('faulty')\n"
        "def faulty(inputs, settings): return inputs.logprobs * (1 // (1 - dist.get_rank()))\n"
    )
    output = launcher.run(*SETTINGS, "trainer.plugins=~/loss.py", "actor.policy_loss.loss_mode=faulty", status=1)
    assert (
        output.count("ZeroDivisionError") == 1 and "Worker 1 failed in backward" in output and "Restart" not in output
    )


@pytest.mark.slow
def test_the_remax_recipe_survives_a_killed_engine_and_a_resume(launcher):
    tiny = ["data.val_files=data/train.parquet", "trainer.test_freq=50", "trainer.save_freq=50"]
    launch = ["--config-name=qwen25_math_remax", *tiny, "trainer.total_training_steps=100000", "reward.num_workers=1"]
    launch += ["data.max_prompt_length=96", "data.system_prompt=add", "data.train_batch_size=4", "actor.optim.lr=0.001"]
    driver, log = launcher.start(*launch), launcher.folder / "run/log.txt"
    wait_for_step(launcher, driver, 3, 0)
    first = launcher.engines()
    assert len(launcher.workers()) == 4 and len(first) == 3
    first[0].kill()
    assert wait_until(lambda: log.read_text().count("is a worker of an engine") == 4, 300)
    for engine in first[1:]:  # so the run goes on only if the new one works
        engine.kill()
    reached = len(read_lines(launcher.folder / "run/metrics.jsonl"))
    wait_for_step(launcher, driver, reached + 15, 0)
    driver.terminate()
    output = launcher.finish(driver, 128 + signal.SIGTERM)
    assert "3 workers for generation and 1 for training" in output and "Traceback" not in output
    assert (
        "Restart 2 of 2: that engine alone" in output and "from step" not in output and "from the start" not in output
    )
    saved = int((launcher.folder / "run/latest_checkpointed_iteration.txt").read_text())
    assert f"Resuming from step {saved}" in launcher.run(*launch, f"trainer.total_training_steps={saved + 20}")
    lines = read_lines(launcher.folder / "run/metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(saved + 21))
    assert lines[-1]["critic/score/mean"] > lines[1]["critic/score/mean"] + 0.3
    launcher.assert_no_process_is_left()


@pytest.mark.slow
def test_a_pipelined_run_that_loses_its_last_engine_for_good_saves(launcher):
    driver = launcher.start(
        *SETTINGS, "actor_rollout_ref.hybrid_engine=false", "trainer.max_restarts=0", "trainer.save_freq=-1"
    )
    wait_for_step(launcher, driver, 2, 0)
    launcher.engines()[0].kill()
    output = launcher.finish(driver, 1)
    (saved,) = launcher.folder.glob("run/global_step_*")
    assert f"resumes from step {saved.name.rpartition('_')[2]}" in output and "Traceback" not in output
    launcher.assert_no_process_is_left()


@pytest.mark.slow
def test_a_pipelined_run_outlives_its_only_engine_and_then_its_trainer(launcher):
    settings = [*SETTINGS, "actor_rollout_ref.hybrid_engine=false"]
    driver = launcher.start(*settings)
    wait_for_step(launcher, driver, 3, 0)
    (engine,) = launcher.engines()
    (trainer,) = set(launcher.workers()) - {engine}
    engine.kill()
    wait_for_step(launcher, driver, 16, 0)
    trainer.kill()
    output = launcher.finish(driver)
    assert "Restart 1 of 4: that engine alone" in output and "Restart 2 of 4, from step" in output
    steps = [read_lines(launcher.folder / f"run/rollouts/{step}.jsonl") for step in range(1, STEPS + 1)]
    assert sorted(group for step in steps for group in {s["group"] for s in step}) == list(range(4 * STEPS))
    assert max(line.get("pipeline/lag_max", 0) for line in read_lines(launcher.folder / "run/metrics.jsonl")) == 2
    launcher.assert_no_process_is_left()
