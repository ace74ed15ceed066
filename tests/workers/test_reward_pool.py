import asyncio
import sys

import pytest

from rlcore.errors import UserError
from rlcore.settings.schema import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Prompt
from tests.support.processes import is_gone, wait_until
from workers.reward_pool import RewardPool

MOODY = """
import multiprocessing, os, subprocess, sys
from helper_beside import RIGHT

def square(x):
    return x * x

def compute_score(*, data_source, solution_str, ground_truth, extra_info):
    match solution_str:
        case "hang":
            with open(extra_info["pid_file"], "w") as file:
                file.write(str(subprocess.Popen(["sleep", "600"]).pid))
            9 ** 9 ** 9  # in C, where no signal handler or other thread gets to run
        case "crash":
            os._exit(7)
        case "raise":
            raise KeyError("missing")
        case "greedy":
            bytearray(2**30)
        case "none":
            return None
        case "processes":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(square, [3])
    print("graded", solution_str)
    subprocess.run(["echo", "from a child"], stderr=sys.stderr)
    return {"score": RIGHT * (solution_str == ground_truth), "length": len(solution_str)}
"""


def pool_of(folder, source, log=print, name="compute_score", **settings):
    (folder / "helper_beside.py").write_text("RIGHT = 1.0\n")
    (folder / "my_reward.py").write_text(source)
    custom = CustomRewardSettings(path=str(folder / "my_reward.py"), name=name)
    return RewardPool(custom, RewardSettings(num_workers=2, **settings), log)


def grade(pool, responses, **extra_info):
    async def grade_all():
        return await asyncio.gather(*(pool.grade(Prompt([1], "arithmetic", "42", extra_info), r) for r in responses))

    return asyncio.run(grade_all())


def test_the_built_in_reward_goes_by_data_source():
    with RewardPool(CustomRewardSettings(), RewardSettings(num_workers=1), print) as pool:
        assert grade(pool, ["it is 42", "41"]) == [Grade(1), Grade(0)]


def test_each_failure_costs_only_its_own_grade(tmp_path):
    log = []
    with pool_of(tmp_path, MOODY, log.append, memory_limit_mb=256) as pool:
        pool.check()
        right, crash, raised, none, greedy, nested, wrong = grade(
            pool, ["42", "crash", "raise", "none", "greedy", "processes", "7"]
        )
    assert (right, nested, wrong) == (Grade(1, {"length": 2}), Grade(9), Grade(0, {"length": 1}))
    assert "status 7" in crash.error and "returned None" in none.error
    assert f"KeyError: 'missing' (line 17 of {tmp_path}/my_reward.py)" in raised.error
    assert sys.platform != "linux" or "reward.memory_limit_mb" in greedy.error
    assert all(words in "".join(log) for words in ("graded 42", "from a child", "Traceback"))


def test_a_stuck_grade_is_killed_with_what_it_started(tmp_path):
    with pool_of(tmp_path, MOODY, timeout_seconds=1) as pool:
        grades = grade(pool, ["hang", "42", "42"], pid_file=str(tmp_path / "pid"))
        assert "reward.timeout_seconds=1" in grades[0].error and [g.score for g in grades[1:]] == [1, 1]
        assert wait_until(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_an_async_function_and_a_slow_import(tmp_path):
    source = "import asyncio, time\ntime.sleep(2)\nasync def judge(**_):\n    return await asyncio.sleep(0, 0.5)\n"
    with pool_of(tmp_path, source, name="judge", timeout_seconds=1) as pool:
        assert grade(pool, ["a", "b", "c"]) == [Grade(0.5)] * 3


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def compute_scores(): pass", "no function compute_score. Did you mean compute_scores"),
        ("\nimport not_installed", r"No module named 'not_installed' \(line 2 of"),
        ("def compute_score(solution_str, ground_truth): pass", r"Define it as compute_score\(data_source, "),
        ("def broken(:", "SyntaxError.*line 1"),
        ("import os; os._exit(1)", "ended its process"),
    ],
)
def test_a_reward_file_that_does_not_load(tmp_path, source, words):
    with pool_of(tmp_path, source) as pool, pytest.raises(UserError, match=words):
        pool.check()
