"""Loading a user's reward function, and calling it as each of verl's managers does."""

import sys

import pytest

from rlcore.errors import UserError
from rlcore.rewards.scorer import Scorer
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Response

RESPONSES = [Response("<think>7", "sums", "7", {"level": 1}), Response("no", "poems", [8], {"level": 2})]
FROM_VERL = {"num_turns": 2, "rollout_reward_scores": {}, "turn_scores": [], "tool_rewards": []}
ROWS = [("sums", "<think>7", "7", {"level": 1} | FROM_VERL), ("poems", "no", [8], {"level": 2} | FROM_VERL)]
NAMES = ["data_source", "solution_str", "ground_truth", "extra_info"]
DEFINE = "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n    "


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def load(source, manager="naive", file="my_reward.py", path=None, options=None, **settings):
        (tmp_path / file).write_text(source)
        custom = CustomRewardSettings(path=path or str(tmp_path / file), reward_kwargs=options or {})
        return Scorer(custom, RewardSettings(reward_manager={"name": manager}, **settings))

    yield load
    for name in ("my_reward", "custom_reward", "beside"):
        sys.modules.pop(name, None)


def scores(scorer):
    return [grade.error or grade.score for grade in scorer.grade(RESPONSES)]


BY_KEYWORD = [((), dict(zip(NAMES, row, strict=True)) | {"bonus": 3}) for row in ROWS]
AS_LISTS = {f"{name}s": [row[place] for row in ROWS] for place, name in enumerate(NAMES)}


@pytest.mark.parametrize(
    ("manager", "result", "calls"),
    [
        ("naive", "0.5", BY_KEYWORD),
        ("dapo", "{'score': 0.5}", BY_KEYWORD),
        ("prime", "(0.5, 'notes')", [(row, {"bonus": 3}) for row in ROWS]),
        ("batch", "[0.5, {'score': 0.5}]", [((), AS_LISTS | {"bonus": 3, "scale": 2})]),
    ],
)
def test_each_managers_calling_convention(load, manager, result, calls):
    source = f"calls = []\ndef compute_score(*args, **kwargs):\n    calls.append((args, kwargs))\n    return {result}"
    assert scores(load(source, manager, options={"bonus": 3}, reward_kwargs={"scale": 2, "bonus": 0})) == [0.5, 0.5]
    assert sys.modules["my_reward"].calls == calls


@pytest.mark.parametrize(
    ("manager", "source"),
    [
        ("naive", "def compute_score(ground_truth, solution_str, data_source): return len(solution_str)"),
        ("prime", "def compute_score(task, completion, reference): return len(completion)"),
        ("batch", "async def compute_score(data_sources, solution_strs, ground_truths): return [8, 2]"),
        ("batch", "import numpy\ndef compute_score(**_): return numpy.array([8, 2])"),
        (
            "naive",
            "class Reward:\n    def __call__(self, **k): return len(k['solution_str'])\ncompute_score = Reward()",
        ),
    ],
)
def test_other_ways_to_define_it(load, manager, source):
    assert scores(load(source, manager)) == [8, 2]


@pytest.mark.parametrize("result", ["[1]", "1.0", "{'score': [1, 1], 'acc': [1, 1]}"])
def test_a_batch_result_of_the_wrong_shape_fails_every_sample(load, result):
    errors = scores(load(f"def compute_score(**_): return {result}", "batch"))
    assert len(errors) == 2 and all("needs a list of 2 results" in error for error in errors)


def test_one_bad_result_in_a_batch_fails_alone(load):
    error, score = scores(load("def compute_score(**_): return [None, 1]", "batch"))
    assert "it returned None" in error and score == 1


def test_even_an_exit_is_only_a_failed_grade(load):
    assert "SystemExit: 3 (line 2 of" in scores(load(DEFINE + "raise SystemExit(3)"))[0]


def test_weights_take_a_functions_own_parts(load):
    source = DEFINE + "return {'score': 1, 'pred': 7} | ({'brevity': 0.5} if data_source == 'sums' else {})"
    weighed, lacking = load(source, weights={"accuracy": 8, "brevity": -2, "tag": 1}).grade(RESPONSES)
    assert weighed == Grade(7.25, {"accuracy": 1, "acc": 1, "brevity": 0.5, "tag": 0.25}, answer="7")
    assert "no finite 'brevity'" in lacking.error


@pytest.mark.parametrize(
    ("source", "arguments", "words"),
    [
        ("def compute_scores(): pass", {}, "no function compute_score. Did you mean compute_scores"),
        ("def compute_score(solution, ground_truth): pass", {}, r"Define it as compute_score\(data_source, "),
        (DEFINE + "pass", {"options": {"bonus": 1}}, r"(?s)'bonus'.*extra_info, bonus\)"),
        (DEFINE + "pass", {"manager": "batch"}, r"Define it as compute_score\(data_sources, "),
        ("def compute_score(data_sources, solution_strs, ground_truths): pass", {}, "reward_manager.name=batch"),
        ("def broken(:", {}, "SyntaxError.*line 1"),
        ("raise SystemExit(2)", {}, "does not load: SystemExit"),
        ("", {"path": "elsewhere.py"}, "no reward file at .*elsewhere.py"),
        ("", {"path": "pkg://not_installed"}, "No module named 'not_installed'"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused(load, source, arguments, words):
    with pytest.raises(UserError, match=words):
        load(source, **arguments)
