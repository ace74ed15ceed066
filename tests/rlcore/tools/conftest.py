import asyncio
import sys

import pytest

from rlcore.rewards.verl_api.experimental.agent_loop import agent_loop
from rlcore.settings.schema.agents import MultiTurnSettings
from rlcore.tools.runner import UserCodeRunner
from rlcore.tools.toolbox import Toolbox
from rlcore.types import Task
from tests.support.user_files import user_files  # noqa: F401


@pytest.fixture
def runner():
    with UserCodeRunner() as opened:
        yield opened


@pytest.fixture
def load(user, runner):
    """Writes files and loads a toolbox. Paths in the settings are relative to the files."""

    def load_toolbox(files, extra_functions=(), **settings):
        user.write(files)
        paths = {key: str(user.root / value) for key, value in settings.items() if key.endswith("_path")}
        return Toolbox.load(MultiTurnSettings(**settings | paths), runner, extra_functions)

    return load_toolbox


@pytest.fixture(autouse=True)
def forget_registered_loops():
    yield
    agent_loop._agent_loop_registry.clear()


def task_of(extra_info=None, **columns):
    messages = [{"role": "user", "content": "go"}]
    return Task([1], "tools", "42", extra_info or {}, messages=messages, columns={"prompt": messages, **columns})


def play(toolbox, *calls, task=None):
    """Makes the calls in one episode. Returns their results, the final reward and the session."""
    task = task or task_of()

    async def episode():
        async with toolbox.open(task, list(task.messages)) as session:
            results = [await session.call(name, arguments) for name, arguments in calls]
            return results, await session.final_reward(), session

    return asyncio.run(episode())


def module_of(toolbox, tool):
    return sys.modules[type(toolbox.tools[tool].instance).__module__]
