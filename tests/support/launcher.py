"""Launches `trainer.main` as a user does."""

import os
import re
import signal
import subprocess
import sys
import uuid

import psutil

from tests.support.processes import is_gone, wait_until
from tests.support.settings import spell_out, sums, write_rows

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
        assert status or "nanobind: leaked" not in output, output
        return output

    def run(self, *overrides, status=0):
        return self.finish(self.start(*overrides), status)

    def survivors(self):
        processes = psutil.process_iter(["environ"])
        return [p for p in processes if (p.info["environ"] or {}).get("TEST_MARK") == self.mark and not is_gone(p.pid)]

    def workers(self):
        return [process for process in self.survivors() if process.name().startswith("ray::Host")]

    def engines(self):
        """The workers of a pipelined run that generate."""
        said = (self.folder / "run/log.txt").read_text()
        ids = {int(found) for found in re.findall(r"Process (\d+) is a worker of an engine", said)}
        return [process for process in self.workers() if process.pid in ids]

    def assert_no_process_is_left(self):
        assert wait_until(lambda: not self.survivors()), [process.cmdline() for process in self.survivors()]
