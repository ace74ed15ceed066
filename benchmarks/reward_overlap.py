"""Times 512 calls of an `async` reward that each wait 1 s, with default settings. Exits 1 if they take over 15 s."""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator

from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Response
from workers.reward.pool import RewardPool

CALLS = 512
GROUP_SIZE = 8
TARGET_SECONDS = 15


async def compute_score(solution_str: str) -> float:
    await asyncio.sleep(1)
    return 1.0


async def grade_step(pool: RewardPool) -> list[Grade]:
    """Grades all the groups at once, as a training step does."""

    async def group() -> AsyncIterator[tuple[int, Response]]:
        for number in range(GROUP_SIZE):
            yield number, Response("an answer", "benchmark", None)

    groups = await asyncio.gather(*(pool.grade(group()) for _ in range(CALLS // GROUP_SIZE)))
    return [grade for grades in groups for grade in grades.values()]


def main() -> None:
    started = time.monotonic()
    with RewardPool(CustomRewardSettings(path=__file__), RewardSettings(), graders=[], log=sys.stderr.write) as pool:
        pool.check()
        loaded = time.monotonic()
        grades = asyncio.run(grade_step(pool))
        seconds = time.monotonic() - loaded
    failures = sum(grade.error is not None for grade in grades)
    print(
        f"{len(grades)} calls took {seconds:.1f} s on {os.cpu_count()} cores, and {failures} failed. "
        f"The processes started in {loaded - started:.1f} s."
    )
    sys.exit(int(failures > 0 or seconds > TARGET_SECONDS))


if __name__ == "__main__":
    main()
