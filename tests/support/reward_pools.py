"""Real reward pools on a reward given as source text."""

import asyncio
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Response
from workers.reward.pool import RewardPool

# Put before a reward's source, it makes every wait and limit of the retries a hundred times shorter.
QUICK_RETRIES = "import rlcore.rewards.retries\nrlcore.rewards.retries.PATIENCE_SECONDS = 0.2\n"


NOISE = "import zlib\ndef compute_score(solution_str, **_):\n    return zlib.crc32(solution_str.encode()) % 5 / 4\n"


class SharedPools:
    """Takes the place of `RewardPool` in a run. Runs share the processes of `NOISE`, which has no state."""

    def __init__(self):
        self._pools = {}
        self._stack = ExitStack()

    def __call__(self, custom, settings, *, plugins, **others):
        is_noise = custom.path and Path(custom.path).is_file() and Path(custom.path).read_text() == NOISE
        if plugins or not is_noise:
            return RewardPool(custom, settings, plugins=plugins, **others)
        key = (custom.model_dump_json(exclude={"path"}), settings.model_dump_json())
        if key not in self._pools:
            self._pools[key] = self._stack.enter_context(RewardPool(custom, settings, **others))
        return nullcontext(self._pools[key])

    def close(self):
        self._stack.close()


@contextmanager
def open_pool(folder, source, log=print, columns=(), options=None, as_plugin=False, **settings):
    file = folder / "my_reward.py"
    file.write_text(source)
    custom = CustomRewardSettings(path=None if as_plugin else str(file), reward_kwargs=options or {})
    reward = RewardSettings(**{"num_workers": 1} | settings)
    plugins = [str(file)] if as_plugin else []
    with RewardPool(custom, reward, [], log, plugins=plugins, columns=columns) as pool:
        pool.check()
        yield pool


def grade_groups(pool, *groups):
    """Grades the groups at once, as the collector does. A group lists texts or responses. Returns one flat list."""

    async def arrivals(group):
        for number, item in enumerate(group):
            yield number, Response(item, "arithmetic", "42") if isinstance(item, str) else item

    async def step():
        tasks = [asyncio.create_task(pool.grade(arrivals(group))) for group in groups]
        await asyncio.gather(*tasks, return_exceptions=True)
        return [task.result() for task in tasks]

    return [grades[number] for grades in asyncio.run(step()) for number in range(len(grades))]


def outcomes(grades):
    return [grade.error or grade.score for grade in grades]
