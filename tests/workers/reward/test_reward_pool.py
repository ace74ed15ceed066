import asyncio
import resource
import sys

import psutil
import pytest

from rlcore.errors import UserError
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Response
from tests.support.processes import is_gone, wait_until
from workers.reward.pool import RewardPool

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
    return RewardPool(custom, RewardSettings(num_workers=2, **settings), [], log)


def grade(pool, texts, source="arithmetic", **extra_info):
    async def arrivals():  # the last first, since an engine finishes them in any order
        for number, text in reversed([*enumerate(texts)]):
            yield number, Response(text, source, "42", extra_info)

    grades = asyncio.run(pool.grade(arrivals()))
    assert len(grades) == len(texts)
    return [grades[number] for number in range(len(texts))]


def test_the_built_in_reward_goes_by_data_source():
    with RewardPool(CustomRewardSettings(), RewardSettings(num_workers=1), ["last_number", "gsm8k"], print) as pool:
        assert [g.score for g in grade(pool, ["it is 42", "41"])] == [1, 0]
        assert [g.score for g in grade(pool, ["it is 42", "#### 42"], "openai/gsm8k")] == [0, 1]


def test_more_answers_that_hang_the_grader_than_processes():
    settings, others = RewardSettings(num_workers=2, memory_limit_mb=256), psutil.Process().children()
    texts = [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\frac{84}{2}}"] * 3 + [r"\boxed{41}"]
    with RewardPool(CustomRewardSettings(), settings, ["math"], print) as pool:
        grades = grade(pool, texts, "lighteval/MATH")
        if sys.platform == "linux":
            processes = set(psutil.Process().children()) - set(others)
            limits = [resource.prlimit(process.pid, resource.RLIMIT_DATA)[0] for process in processes]
            assert len(limits) == 2 and all(2**28 < limit < 2**31 for limit in limits)
    assert [(g.score, g.error is not None) for g in grades] == [(0, True), (1, False)] * 3 + [(0, False)]


def test_the_batch_manager_gets_all_the_responses_at_once_and_in_order(tmp_path):
    source = "def compute_score(solution_strs, **_):\n    return [int(''.join(solution_strs[i:])) for i in range(3)]"
    with pool_of(tmp_path, source, reward_manager={"name": "batch"}) as pool:
        assert [g.score for g in grade(pool, ["1", "2", "3"])] == [123, 23, 3]


def test_each_failure_costs_only_its_own_grade(tmp_path):
    log = []
    with pool_of(tmp_path, MOODY, log.append, memory_limit_mb=256) as pool:
        pool.check()
        right, crash, raised, none, greedy, nested, wrong = grade(
            pool, ["42", "crash", "raise", "none", "greedy", "processes", "7"]
        )
    assert (right, nested, wrong) == (Grade(1, {"length": 2}), Grade(9, {"acc": 9}), Grade(0, {"length": 1}))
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
        assert grade(pool, ["a", "b", "c"]) == [Grade(0.5, {"acc": 0.5})] * 3


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\nimport not_installed", r"No module named 'not_installed' \(line 2 of"),
        ("import os; os._exit(1)", "ended its process"),
    ],
)
def test_a_reward_file_that_does_not_load(tmp_path, source, words):
    with pool_of(tmp_path, source) as pool, pytest.raises(UserError, match=words):
        pool.check()


def test_grades_that_are_called_off_cost_no_process_and_little_work(tmp_path):
    source = "import os, time\ndef compute_score(**_):\n    print('graded'); time.sleep(0.05); return os.getpid()"
    log = []

    async def arrivals():
        for number in range(200):
            yield number, Response("", "x", "1")

    async def give_up(pool):
        grading = asyncio.ensure_future(pool.grade(arrivals()))
        await asyncio.sleep(0.1)
        grading.cancel()

    with pool_of(tmp_path, source, log.append) as pool:
        pool.check()
        processes = {process.pid for process in psutil.Process().children()}
        asyncio.run(give_up(pool))
        assert {g.score for g in grade(pool, [""] * 10)} <= processes
    assert 10 < "".join(log).count("graded") < 100


def test_a_file_that_loads_in_only_one_of_the_processes_is_refused(tmp_path):
    (tmp_path / "once.py").write_text(f"import os\nos.mkdir('{tmp_path}/taken')\ndef compute_score(**_): return 1\n")
    custom = CustomRewardSettings(path=str(tmp_path / "once.py"))
    with (
        RewardPool(custom, RewardSettings(num_workers=2), [], print) as pool,
        pytest.raises(UserError, match="FileExists"),
    ):
        pool.check()


def test_a_file_in_the_working_folder_does_not_hide_math_verify_from_the_built_in_reward(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise RuntimeError('the file in the working folder was imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does
    with RewardPool(CustomRewardSettings(), RewardSettings(num_workers=1), ["math"], print) as pool:
        pool.check()


def test_a_reward_file_that_calls_a_built_in_reward_knows_that_the_prompt_opened_the_thinking(tmp_path):
    source = (
        "from rlcore.rewards import gsm8k_score\n"
        "async def compute_score(solution_str, ground_truth): return gsm8k_score(solution_str, ground_truth)\n"
    )

    async def arrivals():
        for number, starts_in_thinking in enumerate([False, True]):
            yield number, Response("#### 7", "mine", "7", starts_in_thinking=starts_in_thinking)

    with pool_of(tmp_path, source) as pool:
        grades = asyncio.run(pool.grade(arrivals()))
    assert [grades[number].score for number in (0, 1)] == [1, 0]
