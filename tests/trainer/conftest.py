from contextlib import closing
from unittest import mock

import pytest

from tests.support.launcher import Launcher
from tests.support.reward_pools import NOISE, SharedPools
from tests.support.settings import sums, write_rows
from tests.support.workers import train


@pytest.fixture(scope="session")
def reward_pools():
    with closing(SharedPools()) as pools:
        yield pools


@pytest.fixture
def run(tmp_path, group_of, model_path, reward_pools):
    """Trains, and returns the run folder. `run.calls` has the worker methods that were called.

    `engines` are the groups of a pipelined run, beside the `workers` that train.
    """

    def run(*overrides, workers=1, kind="cpu", reward=NOISE, rows=None, name="run", engines=()):
        (tmp_path / "reward.py").write_text(reward)
        base = [
            f"model.path={model_path()}",
            f"data.train_files={write_rows(tmp_path, rows or sums(6))}",
            f"custom_reward_function.path={tmp_path}/reward.py",
            "data.train_batch_size=3",
            "data.max_prompt_length=16",
            "data.max_response_length=12",
            "rollout.n=4",
            "trainer.total_training_steps=1",
        ]
        with mock.patch("trainer.inference.RewardPool", reward_pools):
            run.calls = train(group_of(workers, kind), tmp_path / name, *base, *overrides, engines=engines)
        return tmp_path / name

    return run


@pytest.fixture
def launcher(tmp_path, model_path):
    launcher = Launcher(tmp_path, model_path())
    yield launcher
    for process in launcher.survivors():
        process.kill()
