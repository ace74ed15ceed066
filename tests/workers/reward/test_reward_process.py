"""What a reward may do in its process, what it is sent, and the limits on what it sends back."""

import logging
import sys
import threading

import pytest

from rlcore.types import Response
from tests.support.reward_pools import grade_groups, open_pool, outcomes

CHECKER = """
import asyncio, contextlib, multiprocessing, os, signal, sys, time
from concurrent.futures import ProcessPoolExecutor

def square(x):
    return x * x

def compute_score(solution_str):
    match solution_str:
        case "local function":
            with multiprocessing.Manager() as manager:
                results = manager.list()
                process = multiprocessing.Process(target=lambda: results.append(square(2)))
                process.start()
                process.join()
                return results[0]
        case "pool":
            with multiprocessing.Pool(1) as pool:
                return pool.apply(square, [3])
        case "executor":
            with ProcessPoolExecutor(1) as executor:
                return executor.submit(square, 4).result()
        case "fork":
            return os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(20), 0)[1])
        case "alarm":
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            try:
                time.sleep(60)
            except ZeroDivisionError:
                return 25
        case "own loop":
            return asyncio.run(asyncio.sleep(0.01, 36))
        case "current loop":
            with contextlib.closing(asyncio.get_event_loop()) as loop:
                return loop.run_until_complete(asyncio.sleep(0.01, 49))
        case "forgotten alarm":
            signal.alarm(60)
            return 64
        case "seconds to the alarm":
            return signal.alarm(0)
"""


@pytest.mark.skipif(sys.platform != "linux" or sys.version_info >= (3, 14), reason="fork is not the default")
def test_a_checker_works_as_it_does_in_a_script(tmp_path):
    expected = {
        "local function": 4,
        "pool": 9,
        "executor": 16,
        "fork": 20,
        "alarm": 25,
        "own loop": 36,
        "current loop": 49,
        "forgotten alarm": 64,
        "seconds to the alarm": 0,
    }
    with open_pool(tmp_path, CHECKER) as pool:
        assert outcomes(grade_groups(pool, list(expected))) == list(expected.values())


def test_only_the_columns_that_the_reward_takes_are_sent(tmp_path):
    source = "def compute_score(prompt, rubric, level=0):\n    return {'score': 1, 'reason': f'{prompt} {rubric}'}"
    columns = {"prompt": "Why?", "rubric": "Be brief.", "level": 3, "cannot be pickled": threading.Lock()}
    deep = {}
    for _ in range(5000):
        deep = {"inner": deep}
    with open_pool(tmp_path, source, columns=columns) as pool:
        assert pool.needs.columns == {"prompt", "rubric"}
        graded, too_deep = grade_groups(pool, [Response("", "x", None, columns=columns), Response("", "x", None, deep)])
    assert graded.texts == {"reason": "Why? Be brief."}
    assert "recursion" in too_deep.error


FLOODING = """
def compute_score(solution_str):
    match solution_str:
        case "one line":
            for _ in range(200):
                print("x" * 10**6, end="")
            print("\\nthe next line")
        case "many lines":
            print(("y" * 99 + "\\n") * 10**5)
        case "huge error":
            raise ValueError("z" * 10**7)
        case _:
            return {"score": 1} | {f"{solution_str} {number}": 0 for number in range(200)}
    return 1
"""


def test_what_a_reward_prints_and_returns_is_bounded(caplog, tmp_path):
    caplog.set_level(logging.INFO)
    log = []
    with open_pool(tmp_path, FLOODING, log.append) as pool:
        error, *scores = outcomes(grade_groups(pool, ["huge error", "one line"] + ["many lines"] * 20))
        with_new_names = grade_groups(pool, list("abcdefghij"))
    assert scores == [1] * 21 and len(error) < 3000
    logged = "".join(log)
    assert 10**7 < len(logged) < 1.1 * 10**7
    assert "64,000 bytes a line.]\nthe next line\n" in logged
    assert logged.count("printed over 10 MB") == 1
    assert outcomes(with_new_names) == [1] * 10
    assert len({name for grade in with_new_names for name in grade.parts}) <= 1000
    assert sum("1,000 names" in line for line in caplog.messages) == 1
