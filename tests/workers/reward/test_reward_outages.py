"""A reward that hangs or cannot reach its service: retries, progress, and giving up."""

import logging
import re

import pytest

from rlcore.rewards.grades import NoGrades
from tests.support.reward_pools import QUICK_RETRIES, grade_groups, open_pool, outcomes

HANGING = """
import asyncio, pathlib

async def compute_score(solution_str):
    print("called")
    if solution_str.startswith("hang") or pathlib.Path(__file__).with_name("down").exists():
        await asyncio.sleep(600)
    if solution_str == "last before the outage":
        pathlib.Path(__file__).with_name("down").touch()
    return 1
"""
SHORT_DEADLINE = {"timeout_seconds": 0.3, "max_concurrency": 8}


def groups_of(word, groups, size=8):
    return [[f"{word} {group} {number}" for number in range(size)] for group in range(groups)]


def test_when_every_call_hangs_the_pool_shows_progress_gives_up_and_stays_usable(caplog, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.reward.progress.PROGRESS_SECONDS", 0.1)
    caplog.set_level(logging.INFO)
    log = []
    with open_pool(tmp_path, HANGING, log.append, **SHORT_DEADLINE) as pool:
        with pytest.raises(NoGrades, match=r"no answer to \d+ calls in a row.*reward.timeout_seconds=0.3"):
            grade_groups(pool, *groups_of("hang", 128))
        assert outcomes(grade_groups(pool, ["fine"] * 3)) == [1] * 3
    assert "".join(log).count("called") < 40
    assert any(re.match(r"Grading: 0 graded, \d+ failed, [\d,]+ waiting", line) for line in caplog.messages)
    assert any("remaining calls are not made" in line for line in caplog.messages)


@pytest.mark.slow  # each deadline costs a new process
@pytest.mark.parametrize(
    "definition", ["def compute_score(**_):", "async def compute_score(**_):\n    await sleep(0.05)"]
)
def test_a_reward_that_always_blocks_its_process_is_given_up(tmp_path, definition):
    source = f"import time\nfrom asyncio import sleep\n{definition}\n    time.sleep(600)"
    with (
        open_pool(tmp_path, source, num_workers=2, timeout_seconds=0.3) as pool,
        pytest.raises(NoGrades, match=r"no answer to 1\d calls in a row"),
    ):
        grade_groups(pool, *groups_of("hang", 128))


@pytest.mark.slow
def test_an_outage_that_begins_in_the_middle_of_a_step_is_noticed(tmp_path):
    with open_pool(tmp_path, HANGING, **SHORT_DEADLINE) as pool, pytest.raises(NoGrades):
        grade_groups(pool, ["fine", "last before the outage"], *groups_of("fine", 128))


@pytest.mark.parametrize("hanging_first", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_whole_groups_of_hanging_answers_are_no_outage(tmp_path, hanging_first):
    hanging, fine = groups_of("hang", 3, size=7), groups_of("fine", 1)
    with open_pool(tmp_path, HANGING, **SHORT_DEADLINE) as pool:
        grades = grade_groups(pool, *(hanging + fine if hanging_first else fine + hanging))
    expected = [True] * 21 + [False] * 8
    assert [grade.error is not None for grade in grades] == (expected if hanging_first else expected[::-1])


def test_a_service_that_is_down_for_good_ends_the_step_without_calling_for_each_sample(tmp_path):
    source = "def compute_score(solution_str):\n    print('called', solution_str)\n    raise ConnectionError('refused')"
    log = []
    with open_pool(tmp_path, QUICK_RETRIES + source, log.append, max_concurrency=16) as pool:
        with pytest.raises(NoGrades, match="ConnectionError: refused"):
            grade_groups(pool, *groups_of("sample", 128))
        few = grade_groups(pool, ["a", "b"])
    assert len(set(re.findall("called (sample.*)", "".join(log)))) < 100
    assert all("ConnectionError: refused (line 5" in grade.error for grade in few)


def test_an_outage_that_outlasts_the_deadline_fails_no_grade(tmp_path):
    source = """
import functools, time

outage_began = functools.cache(time.monotonic)

def compute_score(solution_str):
    if time.monotonic() - outage_began() < 0.5:
        raise ConnectionResetError
    return 1
"""
    with open_pool(tmp_path, source, timeout_seconds=0.3) as pool:
        assert outcomes(grade_groups(pool, *groups_of("sample", 4))) == [1] * 32


def test_a_batch_call_that_hangs_does_not_get_a_deadline_for_each_of_its_many_samples(tmp_path):
    source = "import time\ndef compute_score(solution_strs):\n    time.sleep(20)\n    return [1] * len(solution_strs)"
    with open_pool(tmp_path, source, reward_manager={"name": "batch"}, timeout_seconds=0.02) as pool:
        grades = grade_groups(pool, ["a"] * 2000)
    assert all("timeout_seconds" in grade.error for grade in grades)
