"""Writes a user's folders, and loads them here or in an interpreter of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from rlcore.user_code import load_module

REPOSITORY = Path(sys.modules["rlcore"].__file__).parents[1]


class UserFiles:
    def __init__(self, root):
        self.root = root

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(dedent(text))

    def install(self, files):
        """Puts modules where a distribution would."""
        self.write({f"site-packages/{name}": text for name, text in files.items()})
        sys.path.append(str(self.root / "site-packages"))

    def load(self, location):
        location = location if "://" in location else str(self.root / location)
        return load_module(location, "reward file", "custom_reward_function.path")

    def result_in_new_interpreter(self, file, working_folder="."):
        """What the file's `result()` returns, in a process that has imported nothing yet."""
        script = (
            "import json, sys; from rlcore.user_code import load_module; "
            "print(json.dumps(load_module(sys.argv[1], 'reward file', 'path').result()))"
        )
        finished = subprocess.run(
            [sys.executable, "-c", script, self.root / file],
            cwd=self.root / working_folder,
            env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert finished.returncode == 0, finished.stderr
        return json.loads(finished.stdout.splitlines()[-1])


@pytest.fixture(name="user")
def user_files(tmp_path, monkeypatch):
    """Afterwards, forgets the user's folders and all that was imported from them."""
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if type(entry) is str])
    earlier = set(sys.modules)
    yield UserFiles(tmp_path)
    from_the_test = [
        name
        for name in sys.modules.keys() - earlier
        if str(tmp_path) in str(getattr(sys.modules[name], "__spec__", "")) or name.startswith("verl_checkout")
    ]
    for name in from_the_test:
        del sys.modules[name]
