"""What a reward function is given, how its result is read, and which of its errors are retried."""

import asyncio
import json
import math
import sys
import time
import urllib.error
from copy import deepcopy
from email.utils import formatdate

import aiohttp
import httpx
import numpy as np
import pytest
import requests

from rlcore.errors import UserError
from rlcore.rewards import retries
from rlcore.rewards.event_loop import RewardLoop
from rlcore.rewards.grades import grade_from
from rlcore.rewards.registered import REWARDS
from rlcore.rewards.scorer import Scorer
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Response

CHAT = [{"role": "user", "content": "Why?"}]
RESPONSES = [
    Response("Because.", "essays", "gold", {"level": 1}, columns={"prompt": CHAT, "rubric": "Be brief.", "task": "a"}),
    Response("No.", "essays", None, {"level": 2}, columns={"prompt": "How?", "task": "b"}),
]
COLUMNS = {"prompt", "rubric", "task", "data_source"}


@pytest.fixture
def scorer_of(monkeypatch):
    """Makes a scorer around a function of the test's own."""

    def scorer_of(function, manager="naive", options=None, arguments=None, **settings):
        monkeypatch.setattr(sys.modules[__name__], "compute_score", function, raising=False)
        custom = CustomRewardSettings(path=f"pkg://{__name__}", reward_kwargs=options or {})
        reward = RewardSettings(reward_manager={"name": manager}, **settings)
        return Scorer(custom, reward, columns=COLUMNS, **(arguments or {}))

    return scorer_of


def seen(*values):
    return {"score": 1, "seen": json.dumps(values)}


def seen_by(scorer):
    return [grade.error or json.loads(grade.texts["seen"]) for grade in scorer.grade(RESPONSES)]


@pytest.mark.parametrize(
    ("manager", "function"),
    [
        ("naive", lambda prompt, solution_str, rubric: seen(prompt, solution_str, rubric)),
        ("naive", lambda prompt, /, *, rubric, **rest: seen(prompt, rest["solution_str"], rubric)),
        ("prime", lambda prompt, solution_str, rubric: seen(prompt, solution_str, rubric)),
        ("prime", lambda solution_str, rubric, prompt: seen(prompt, solution_str, rubric)),
        ("prime", lambda source, text, gold, info, prompt, *, rubric: seen(prompt, text, rubric)),
        ("batch", lambda prompts, solution_strs, rubrics: list(map(seen, prompts, solution_strs, rubrics))),
        ("batch", lambda prompt, solution_strs, rubric: list(map(seen, prompt, solution_strs, rubric))),
    ],
)
def test_required_parameters_are_filled_from_the_row(scorer_of, manager, function):
    scorer = scorer_of(function, manager)
    assert seen_by(scorer) == [[CHAT, "Because.", "Be brief."], ["How?", "No.", None]]
    assert scorer.needs.columns == {"prompt", "rubric"}


def test_reward_kwargs_and_defaults_come_before_the_row(scorer_of):
    scorer = scorer_of(lambda prompt, ground_truth, rubric="own": seen(prompt, rubric), options={"prompt": "template"})
    assert seen_by(scorer) == [["template", "own"]] * 2
    assert scorer.needs.columns == set()


def test_prime_keeps_its_positions_when_a_column_has_a_parameters_name(scorer_of):
    scorer = scorer_of(lambda task, completion, reference: seen(task, completion, reference), "prime")
    assert seen_by(scorer)[0] == ["essays", "Because.", "gold"]


def test_a_plugins_part_gets_columns_and_keeps_its_strings(scorer_of, monkeypatch):
    monkeypatch.setitem(REWARDS, "style", lambda task: {"score": 2, "reason": task})
    scorer = scorer_of(lambda solution_str: {"score": 1, "note": "own"}, weights={"accuracy": 1, "style": 1})
    grade = scorer.grade(RESPONSES)[0]
    assert (grade.score, grade.texts) == (3, {"note": "own", "style/reason": "a"})


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda solution_str, rubrik: 1, "(?s)'rubrik'.*columns: 'prompt', 'rubric', 'task'. Did you mean rubric"),
        (lambda solution_str, reward_router_address: 1, "reward_kwargs.reward_router_address=HOST:PORT"),
        (lambda response="", answer="": 1, "takes none of a reward's arguments"),
    ],
)
def test_a_parameter_that_nothing_fills_is_refused(scorer_of, function, words):
    with pytest.raises(UserError, match=words):
        scorer_of(function)


def test_a_file_for_a_judge_that_verl_hosts_runs_once_it_has_an_address(scorer_of):
    def judge(solution_str, reward_router_address, reward_model_tokenizer):
        return seen(reward_router_address, reward_model_tokenizer)

    assert seen_by(scorer_of(judge, options={"reward_router_address": "127.0.0.1:1"}))[0] == ["127.0.0.1:1", None]


@pytest.mark.parametrize("manager", ["naive", "batch"])
def test_no_call_sees_what_another_did_to_its_arguments(scorer_of, manager):
    def spoil(ground_truth, extra_info, prompt):
        extra_info["turn_scores"].append(1)
        extra_info["nested"].append(1)
        return ground_truth.pop() + prompt.pop() + sum(extra_info["turn_scores"] + extra_info["nested"])

    def spoil_all(ground_truths, extra_infos, prompts):
        return list(map(spoil, ground_truths, extra_infos, prompts))

    response = Response("", "x", [100], {"nested": []}, columns={"prompt": [10]})
    before = deepcopy(response)
    scorer = scorer_of(spoil_all if manager == "batch" else spoil, manager)
    assert [grade.score for grade in scorer.grade([response, response])] == [112, 112]
    assert response == before


def test_the_rows_own_extra_info_comes_before_what_verl_adds(scorer_of):
    scorer = scorer_of(lambda extra_info: extra_info["num_turns"])
    responses = [Response("", "x", None, {"num_turns": 5}), Response("", "x", None)]
    assert [grade.score for grade in scorer.grade(responses)] == [5, 2]


def test_strings_in_a_result_are_kept_even_if_the_grade_fails():
    grade = grade_from({"score": np.float32(1), "acc": np.True_, "pred": "7", "reason": np.str_("fine"), "list": ["a"]})
    assert (grade.parts, grade.answer, grade.texts) == ({"acc": 1}, "7", {"pred": "7", "reason": "fine"})
    assert type(grade.texts["reason"]) is str
    failure = grade_from({"score": None, "reason": "no verdict"})
    assert math.isnan(failure.score) and failure.texts == {"reason": "no verdict"}


@pytest.mark.filterwarnings("ignore:Only the first")
def test_a_huge_or_odd_result_keeps_its_score_and_is_bounded():
    deep = []
    for _ in range(100_000):
        deep = [deep]
    odd = {"\x1b[2J\n": 1, ("a", 1): 2, "k" * 10**6: 3, "\ud800": "\ud800", "deep": deep}
    texts = {f"text {number}": "x" * 10**6 for number in range(20)}
    many = {f"number {number}": 0 for number in range(10_000)}
    grade = grade_from(odd | texts | many | {"score": 0.5, "acc": 1, "pred": deep, "weighted": 4}, needed=["weighted"])
    assert (grade.score, grade.accuracy, grade.parts["weighted"]) == (0.5, 1, 4)
    assert len(json.dumps([grade.parts, grade.texts, grade.answer], ensure_ascii=False).encode()) < 110_000
    assert all(name.isprintable() and len(name) < 150 for name in [*grade.parts, *grade.texts])


def test_an_error_whose_message_cannot_be_made_is_a_failed_grade(scorer_of):
    class Mute(Exception):
        def __str__(self):
            return self.missing

    def reward(solution_str):
        raise Mute

    errors = [error.partition(" (line")[0] for error in seen_by(scorer_of(reward))]
    assert errors == ["it raised Mute: its message cannot be shown"] * 2


class RecordingLoop(RewardLoop):
    def __init__(self):
        super().__init__()
        self.waits = []

    async def back_off(self, seconds):
        self.waits.append(seconds)


def requests_error(status, headers=None):
    response = requests.Response()
    response.status_code = status
    response.headers.update(headers or {})
    return requests.HTTPError(response=response)


def httpx_error(status, headers=None):
    request = httpx.Request("GET", "http://127.0.0.1")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status, headers=headers))


def urllib_error(status, headers=None):
    return urllib.error.HTTPError("http://127.0.0.1", status, "", headers, None)


def aiohttp_error(status, headers=None):
    request = aiohttp.RequestInfo("http://127.0.0.1", "GET", {})
    return aiohttp.ClientResponseError(request, (), status=status, headers=headers)


def caused_by(cause):
    error = RuntimeError("the judge failed")
    error.__cause__ = cause
    return error


HTTP_ERRORS = [requests_error, httpx_error, urllib_error, aiohttp_error]
TRANSIENT = [
    ConnectionRefusedError(),
    urllib.error.URLError(TimeoutError()),
    requests.ConnectionError(),
    requests.ReadTimeout(),
    httpx.ConnectError(""),
    httpx.ReadTimeout(""),
    aiohttp.ServerDisconnectedError(),
    type("APIConnectionError", (Exception,), {})(),
    type("RateLimitError", (Exception,), {})(),
    type("OverloadedError", (Exception,), {"status_code": 529})(),
    caused_by(caused_by(httpx_error(429))),
    ExceptionGroup("", [KeyError(), ConnectionError()]),
    *(make(status) for make in HTTP_ERRORS for status in (429, 502, 503, 504)),
]
LASTING = [
    ValueError("429"),
    TimeoutError(),
    FileNotFoundError(),
    urllib.error.URLError("unknown url type"),
    caused_by(KeyError()),
    *(make(status) for make in HTTP_ERRORS for status in (401, 500)),
]


def fails_at_first(scorer_of, error, times):
    """Returns the grade, and the waits between the attempts."""
    errors = [error] * times

    def reward(solution_str):
        if errors:
            raise errors.pop()
        return 1

    loop = RecordingLoop()
    (grade,) = scorer_of(reward, arguments={"loop": loop, "retry": True}).grade(RESPONSES[:1])
    return grade, loop.waits


@pytest.mark.parametrize("error", TRANSIENT + LASTING, ids=lambda error: type(error).__name__)
def test_only_connection_errors_and_rate_limits_are_retried(scorer_of, error):
    grade, waits = fails_at_first(scorer_of, error, times=2)
    assert (grade.error is None, len(waits)) == ((True, 2) if error in TRANSIENT else (False, 0))


def test_the_waits_have_jitter_and_a_bound_that_doubles(scorer_of):
    _, waits = fails_at_first(scorer_of, ConnectionError(), times=50)
    assert all(0.25 <= wait <= min(0.5 * 2**number, 4) for number, wait in enumerate(waits))
    assert len(set(waits)) == 50 and max(waits) > 1


@pytest.mark.parametrize("make", HTTP_ERRORS)
def test_retry_after_is_honoured(scorer_of, make):
    for header in ("90", formatdate(time.time() + 100)):
        _, (wait,) = fails_at_first(scorer_of, make(429, {"Retry-After": header}), times=1)
        assert 90 < wait < 101
    grade, waits = fails_at_first(scorer_of, make(429, {"Retry-After": "86400"}), times=1)
    assert grade.error and not waits


def test_a_call_keeps_trying_while_others_get_through(monkeypatch):
    now = 0
    monkeypatch.setattr(retries, "time", type("Clock", (), {"monotonic": lambda: now}))

    async def sleep(seconds):
        nonlocal now
        now += seconds
        if now < 100:
            await retrier.call(succeed)

    async def succeed():
        return 1

    async def fail():
        raise ConnectionError

    retrier = retries.Retrier(sleep)
    with pytest.raises(retries.RetriesExhausted):
        asyncio.run(retrier.call(fail))
    assert 116 < now < 124  # 20 s after the last success, within one wait of 4 s
