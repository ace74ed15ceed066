"""Calls of an `async` reward overlap, and none can fail another."""

import pytest

from tests.support.processes import is_gone, wait_until
from tests.support.reward_pools import grade_groups, open_pool, outcomes

# Each call waits until 12 have been in flight together, counted over all processes, and returns the most that it saw.
COUNTING = """
import asyncio, functools, pathlib, time
from rlcore.plugins import reward

FOLDER = pathlib.Path(__file__).parent
LOCK = asyncio.Lock()
LOOP = asyncio.get_event_loop()

def in_flight():
    count = len(list(FOLDER.glob("*.call")))
    if count >= 12:
        (FOLDER / "full").touch()
    return count

async def judge(text):
    async with LOCK:  # made at import time, as a client would be
        await asyncio.sleep(0)
    assert asyncio.get_running_loop() is LOOP
    (FOLDER / f"{text}.call").touch()
    most = in_flight()
    while not (FOLDER / "full").exists():
        await asyncio.sleep(0.02)
    await asyncio.sleep(0.05)
    most = max(most, in_flight())
    (FOLDER / f"{text}.call").unlink()
    return most
"""
KINDS_OF_FUNCTION = """
class Judge:
    async def __call__(self, solution_str):
        return await judge(solution_str)

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

async def forgets_to_await(solution_str):
    return judge(solution_str)

KINDS = [Judge(), logged(Judge().__call__), forgets_to_await, lambda text: asyncio.ensure_future(judge(text))]

def compute_score(solution_str):
    return KINDS[int(solution_str) % len(KINDS)](solution_str)
"""
TEXTS = [str(number) for number in range(30)]


def test_calls_overlap_up_to_the_limit_over_all_processes(tmp_path):
    with open_pool(
        tmp_path, COUNTING + KINDS_OF_FUNCTION, num_workers=2, max_concurrency=12, timeout_seconds=5
    ) as pool:
        grades = grade_groups(pool, TEXTS[:15], TEXTS[15:])
    assert not any(grade.error for grade in grades)
    assert max(outcomes(grades)) == 12


@pytest.mark.slow
def test_a_plugins_weighted_part_overlaps(tmp_path):
    source = COUNTING + "@reward('judged')\nasync def part(solution_str):\n    return await judge(solution_str)"
    settings = {"weights": {"accuracy": 1, "judged": 0.5}, "max_concurrency": 12, "timeout_seconds": 5}
    with open_pool(tmp_path, source, as_plugin=True, **settings) as pool:
        grades = grade_groups(pool, TEXTS)
    assert not any(grade.error for grade in grades)
    assert max(outcomes(grades)) == 6


MISBEHAVING = """
import asyncio, os, pathlib, subprocess, sys, threading, time

BARRIER = threading.Barrier(40)

async def block():
    time.sleep(600)

async def leave():
    sys.exit(3)

async def compute_score(solution_str):
    await asyncio.sleep(0.05)
    match solution_str:
        case "awaits for ever":
            child = subprocess.Popen(["sleep", "600"])
            pathlib.Path(__file__).with_name("pid").write_text(str(child.pid))
            await asyncio.sleep(600)
        case "blocks in a task":
            await asyncio.gather(block())
        case "hangs in C":
            9 ** 9 ** 9
        case "crashes":
            os._exit(7)
        case "crashes in a thread":
            await asyncio.to_thread(lambda: (time.sleep(0.02), os._exit(8)))
        case "exits in a task":
            await asyncio.gather(leave())
        case "blocks briefly":
            time.sleep(0.15)
        case "needs a thread":
            await asyncio.to_thread(BARRIER.wait)
    await asyncio.sleep(0.1)
    return 1
"""


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("blocks in a task", "reward.timeout_seconds=1"),
        pytest.param("hangs in C", "reward.timeout_seconds=1", marks=pytest.mark.slow),
        ("crashes", "status 7"),
        pytest.param("crashes in a thread", "status 8", marks=pytest.mark.slow),
        pytest.param("exits in a task", "SystemExit", marks=pytest.mark.slow),
    ],
)
def test_a_call_that_takes_its_process_down_fails_alone(tmp_path, text, words):
    with open_pool(tmp_path, MISBEHAVING, timeout_seconds=1) as pool:
        results = outcomes(grade_groups(pool, ["fine", "fine", text, "fine", "fine"]))
    assert words in results.pop(2)
    assert results == [1] * 4


def test_a_call_that_awaits_for_ever_is_ended_with_what_it_started(tmp_path):
    with open_pool(tmp_path, MISBEHAVING, timeout_seconds=1) as pool:
        error, score = outcomes(grade_groups(pool, ["awaits for ever", "fine"]))
        assert "reward.timeout_seconds=1" in error and score == 1
        assert wait_until(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_a_deadline_does_not_run_while_other_calls_block_or_queue(tmp_path):
    with open_pool(tmp_path, MISBEHAVING, timeout_seconds=1, max_concurrency=40) as pool:
        assert outcomes(grade_groups(pool, ["blocks briefly"] * 10 + ["needs a thread"] * 40)) == [1] * 50
