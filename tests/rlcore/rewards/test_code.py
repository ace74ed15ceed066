"""The built-in `code` reward, with real bubblewrap and a mock SandboxFusion server."""

import json
import threading
import time

import pytest

from rlcore import rewards
from rlcore.errors import UserError
from rlcore.rewards.built_in.final_answer import final_answer
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.rewards.built_in.scores import built_in_grade
from rlcore.rewards.built_in.verdict import BadGroundTruth
from rlcore.rewards.code import current_sandbox
from rlcore.rewards.code.judge import find_program
from rlcore.rewards.code.outputs import same_output
from rlcore.rewards.verl_api.utils.reward_score import default_compute_score
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Response
from tests.rlcore.sandbox.support import finished, fusion_server, needs_bubblewrap
from tests.support.reward_pools import grade_groups, open_pool, outcomes
from workers.reward.pool import RewardPool

DOUBLE = json.dumps({"inputs": ["1\n", "2\n"], "outputs": ["2\n", "4\n"]})
CALL = {"fn_name": "add", "inputs": ["1\n2"], "outputs": ["3"]}
ADD = "def add(a, b): return a + b"
ALWAYS_EQUAL = """
class Any(int):
    __eq__ = __lt__ = lambda *_: True
    __sub__ = lambda *_: 0
def add(a, b): return Any()
"""
ASSERTIONS = [
    "assert add(1, 2) == 3",
    "def check(f):\n    assert 3 == f(1, 2)\ncheck(add)",
    "for n in (1, 2):\n    assert [add(n, n)] == [2 * n]",
    "assert abs(add(0.1, 0.2) - 0.3) < 1e-9",
    "import unittest\nclass T(unittest.TestCase):\n    def test(t): t.assertEqual(add(1, 2), 3)\nunittest.main()",
]


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    monkeypatch.setattr(current_sandbox, "_settings", RewardSettings())


def fenced(program):
    return f"Here it is.\n```python\n{program}\n```"


def code_pool(**settings):
    return RewardPool(CustomRewardSettings(), RewardSettings(num_workers=1, **settings), ["code"], print)


def test_verls_code_sources_get_the_code_reward():
    sources = ["codecontests", "apps", "codeforces", "taco"]
    assert {grader_name(source, RewardSettings()) for source in sources} == {"code"}


@pytest.mark.parametrize(
    ("response", "program"),
    [
        ("```python\na\n```\n```Python\nb\n```\nIt prints:\n```\nc\n```", "b"),
        ("```\na\n```\n```cpp\nb\n```", "a"),
        ("<think>```python\na\n```</think>I give up.", None),
        ("<tool_call>```python\na\n```</tool_call>", None),
        ("<answer>\n  a\n  b\n</answer>", "a\nb"),
        ("```python\nprint('Wrong answer: 5')", "print('Wrong answer: 5')"),
        ("print(1)", None),
    ],
)
def test_the_program_is_the_last_python_block_of_the_final_answer(response, program):
    found = find_program(final_answer(response))
    assert (found and found.strip()) == program


@pytest.mark.parametrize(
    ("printed", "expected", "is_same"),
    [
        ("1  2 \r\n\n3", "1 2\n3\n", True),
        ("1 2 3", "1 2\n3", False),
        ("2 1", "1 2", False),
        ("1", "1\n1", False),
        ("0.3333333", "0.333333333", True),
        ("0.333", "0.333333333", False),
        ("2.0", "2", True),
        ("1000000.5", "1000000", False),
        ("01", "1", False),
        ("nan", "0.5", False),
    ],
)
def test_outputs_are_compared_word_by_word(printed, expected, is_same):
    assert same_output(printed, expected) == is_same


@pytest.mark.parametrize(
    ("truth", "words"),
    [
        ("{", "in JSON"),
        ("42", "needs `inputs`"),
        ({"inputs": [], "outputs": []}, "at least one test"),
        ({"inputs": "1", "outputs": "2"}, "not a list"),
        ({"inputs": ["1"], "outputs": ["1", "2"]}, "`outputs` has 2 items"),
        ({"inputs": ["1"], "outputs": [None]}, "test 1 has neither"),
        ({"assert_case": ["assert True", " "]}, "test 2 has neither"),
        ({"assert_case": ["assert ("]}, "not Python"),
        (CALL | {"fn_name": "a b"}, "fn_name"),
        (CALL | {"inputs": ["one"]}, "one JSON value"),
    ],
)
def test_tests_that_cannot_run_are_refused_ahead(truth, words):
    with pytest.raises(BadGroundTruth, match=words):
        GRADERS["code"].check(truth)


@needs_bubblewrap
@pytest.mark.parametrize(
    ("program", "truth", "score"),
    [
        ("if __name__ == '__main__': print(2 * int(input())); exit()", DOUBLE, 1),
        ("print(2)", DOUBLE, 0.5),
        ("print(gcd(*map(int, open('/dev/stdin'))))", {"inputs": [["4", "6"]], "outputs": [["2"]]}, 1),
        ("print(1); 1 / 0", {"inputs": [""], "outputs": ["1"]}, 0),
        (f"{ADD}\nprint('noise', end='')\nif __name__ == '__main__': input()", CALL, 1),
        ("class Solution:\n    def add(self, a: List[int], b): return a + b", CALL, 1),
        ("def f(a): return a, {1: 2}", {"fn_name": "f", "inputs": [["x"]], "outputs": [[["x", {"1": 2}]]]}, 1),
        ("pass", CALL, 0),  # `operator.add` is among the preloaded names
        ("print(3); print('result 0x3'); exit()", CALL, 0),
        (ALWAYS_EQUAL, CALL, 0),
        (ADD, {"assert_case": ASSERTIONS}, 1),
        ("def add(a, b): return a - b", {"assert_case": ASSERTIONS}, 0),
        (ALWAYS_EQUAL, {"assert_case": ASSERTIONS}, 0),
        (ALWAYS_EQUAL.replace("(int)", ""), {"assert_case": ASSERTIONS[::2]}, 0),
        ("def add(a, b): exit(0)", {"assert_case": ASSERTIONS[::2]}, 0),
        ("import os\nprint('passed', flush=True)\nos._exit(0)", {"assert_case": ASSERTIONS[2:3]}, 0),
        ("def f(): return Counter('aa'), 2.0, {1}", {"assert_case": ["assert f() == ({'a': 2}, 2, {1})"]}, 1),
        ("def f(): return [1]", {"assert_case": ["assert f() == (1,)"]}, 0),
    ],
)
def test_the_score_is_the_share_of_tests_that_the_program_really_passes(program, truth, score):
    assert rewards.code_score(fenced(program), truth) == score


@needs_bubblewrap
def test_partial_credit_lies_between_the_scores_for_wrong_and_correct():
    settings = RewardSettings(outcomes={"finished": {"wrong": -1, "correct": 3}})
    grade = built_in_grade("code", Response(fenced("print(2)"), "apps", DOUBLE), settings)
    assert (grade.score, grade.accuracy) == (1, 0)


@needs_bubblewrap
def test_programs_with_the_same_results_vote_together():
    programs = [ADD, "def add(a, b): return 3", "def add(a, b): return 4", "def add(a, b): return 1 / 0"]
    first, second, third, crashed = (GRADERS["code"].judge(fenced(each), CALL).answer for each in programs)
    assert first == second != third
    assert crashed is None


def test_expected_values_stay_out_of_the_sandbox():
    truths = [
        {"inputs": ["1"], "outputs": ["SECRET"]},
        CALL | {"outputs": ['"SECRET"']},
        {"assert_case": ["assert add(1, 2) == 'SECRET'", "def check(f):\n    assert f() == ['SECRET']\ncheck(add)"]},
    ]
    with fusion_server(lambda _: finished()) as server:
        for truth in truths:
            assert default_compute_score("apps", fenced(ADD), truth, sandbox_fusion_url=server.url) == 0
    assert len(server.requests) == 4
    assert "SECRET" not in str(server.requests)


def test_verls_function_scores_ten_tests_and_honours_its_sandbox_arguments():
    truth = {"inputs": list("0123456789ab"), "outputs": list("0123456xxxab")}
    semaphore = threading.Lock()
    with fusion_server(lambda request: finished(request["stdin"] if semaphore.locked() else "")) as server:
        assert default_compute_score("taco", fenced("echo"), truth, None, server.url, semaphore, 99) == 0.7
    assert [(each["memory_limit_MB"], each["run_timeout"]) for each in server.requests] == [(99, 10)] * 10


def test_a_program_is_given_up_after_three_timeouts():
    truth = {"inputs": [""] * 10, "outputs": [""] * 10}
    with fusion_server(lambda _: finished(return_code=None, status="TimeLimitExceeded")) as server:
        assert default_compute_score("apps", fenced("loop"), truth, sandbox_fusion_url=server.url) == 0
    assert len(server.requests) == 3


@needs_bubblewrap
def test_a_looping_or_hungry_program_costs_one_sample():
    programs = ["while True: pass", "bytearray(10**10)", "held = bytearray(300 * 2**20)\nprint(1)", "print(1)"]
    responses = [Response(fenced(each), "codeforces", {"inputs": [""], "outputs": ["1"]}) for each in programs]
    with code_pool(timeout_seconds=9, memory_limit_mb=200) as pool:
        pool.check()
        assert outcomes(grade_groups(pool, responses)) == [0, 0, 1, 1]


def test_a_queue_uses_up_no_deadline_and_a_broken_sandbox_fails_the_grade():
    def answer(request):
        time.sleep(0.1)
        return 500 if "broken" in request["code"] else finished("42")

    responses = [
        Response(fenced(each), "apps", {"inputs": [""], "outputs": ["42"]}) for each in ["broken", *"abcdefgh"]
    ]
    with fusion_server(answer) as server:
        sandbox = {"url": server.url, "max_concurrent": 1}
        with code_pool(timeout_seconds=0.6, sandbox_fusion=sandbox) as pool:
            pool.check()
            broken, *others = outcomes(grade_groups(pool, responses))
    assert "HTTP status 500" in broken
    assert others == [1] * 8


def test_a_run_with_no_usable_sandbox_is_refused():
    with (
        fusion_server(lambda _: 404) as server,
        code_pool(sandbox_fusion={"url": server.url}) as pool,
        pytest.raises(UserError, match=r"HTTP status 404"),
    ):
        pool.check()


def test_a_reward_file_runs_code_in_the_runs_sandbox(tmp_path):
    source = "from rlcore.rewards import run_python\n"
    source += "def compute_score(solution_str): return float(run_python(solution_str, stdin='7').stdout)"
    with (
        fusion_server(lambda request: finished(request["code"] + request["stdin"])) as server,
        open_pool(tmp_path, source, sandbox_fusion={"url": server.url}) as pool,
    ):
        assert outcomes(grade_groups(pool, ["1"])) == [17]
