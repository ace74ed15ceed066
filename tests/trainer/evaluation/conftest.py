import json
import re
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

from tests.support.modeling.tool_models import save_tool_model
from tests.support.reward_pools import NOISE
from tests.support.settings import sums, write_rows
from tests.support.workers import borrowing
from tests.trainer.sft.conftest import fine_tune  # noqa: F401
from trainer.observability.console import Console
from trainer.signals import Signals

# In float32, no sample depends on which others share its batch.
SMALL = ["data.max_prompt_length=16", "data.max_response_length=6", "rollout.dtype=float32"]
NOISY = "custom_reward_function.path=noise.py"


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != "log.txt"}


class Commands:
    """Runs `trainer.evaluate` and `trainer.generate` in this process, on a shared worker group. Errors are raised."""

    def __init__(self, group_of, reward_pools):
        self._group_of = group_of
        self._reward_pools = reward_pools
        self.calls = []  # the worker methods that the last command called

    def evaluate(self, *arguments, output="out", workers=1):
        """Returns the metrics. With no `workers`, a command that started any would fail."""
        self._run("trainer.evaluate", [*arguments, "--output", output, "reward.num_workers=1"], workers)
        return json.loads((Path(output) / "metrics.json").read_text())

    def generate(self, *arguments, output="out.jsonl", workers=1):
        self._run("trainer.generate", [*arguments, "--output", output], workers)
        return Path(output)

    def _run(self, name, arguments, workers):
        console = Console()
        cluster = nullcontext() if workers else None
        command = import_module(name)
        in_this_process = {
            "as_command": lambda job: job(console, cluster, Signals()),
            "exit_on_error_or_interrupt": nullcontext,
        }
        devices = ["trainer.device=cpu", f"trainer.n_gpus_per_node={workers or 1}"]
        with (
            borrowing(self._group_of(workers)) if workers else nullcontext() as borrowed,
            mock.patch.object(sys, "argv", [name, *map(str, arguments), *devices]),
            mock.patch.multiple(command, **in_this_process),
            mock.patch("trainer.inference.RewardPool", self._reward_pools),
        ):
            try:
                command.main()
            finally:
                console.log.release()
                self.calls = borrowed.calls if borrowed else []


@pytest.fixture
def commands(tmp_path, monkeypatch, group_of, model_path, reward_pools):
    """The working directory has the model `tiny`, the reward `noise.py`, and six rows in `test.parquet`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").symlink_to(model_path())
    (tmp_path / "noise.py").write_text(NOISE)
    write_rows(tmp_path, sums(6), "test")
    return Commands(group_of, reward_pools)


@pytest.fixture
def warned(capsys):
    """`warned()`: the codes of the warnings that were shown since the last call."""
    return lambda: re.findall(r" \[(\w+)\]$", capsys.readouterr().out, re.MULTILINE)


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    return save_tool_model(tmp_path_factory.mktemp("tool_model"))
