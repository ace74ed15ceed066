"""Reward functions in TRL's form, against the same functions called directly."""

import pytest
import trl.rewards

from rlcore.errors import UserError
from rlcore.rewards.environment_copy import copy_attributes
from rlcore.rewards.scorer import Scorer
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Response, ResponseDetails
from rlcore.user_code.provided import providing
from tests.support.reward_pools import grade_groups
from workers.reward.pool import RewardPool

PROMPT = [{"role": "user", "content": "What is half of 1?"}]
TEXTS = [
    "<think>\nHalve it.\n</think>\n\\boxed{0.5}",
    "<think>\nIt is \\boxed{\\frac{1}{2}}.\n</think>\n\\boxed{2}",
    "\\boxed{\\frac{1}{2}}",
    "no no no no no no no no",
    "",
]
IDS = [[ord(character) for character in text] for text in TEXTS]
SOLUTION = "\\frac{1}{2}"

FROM_TRL = """
from trl import rewards

functions = [
    rewards.accuracy_reward,
    rewards.reasoning_accuracy_reward,
    rewards.think_format_reward,
    rewards.get_cosine_scaled_reward(max_len=64),
    rewards.get_repetition_penalty_reward(ngram_size=2),
    rewards.get_soft_overlong_punishment(max_completion_len=48, soft_punish_cache=30),
]
"""


def response_of(text, prompt=PROMPT, details=None, **columns):
    details = details or ResponseDetails(token_ids=[ord(character) for character in text])
    return Response(text, "halves", None, columns={"prompt": prompt, **columns}, details=details)


def grades_from(functions, responses, **settings):
    named = {function.__name__: function for function in functions}
    custom = CustomRewardSettings(path="python://reward", name=list(named))
    with providing({"python://reward": named}):
        return Scorer(custom, RewardSettings(**settings), columns=responses[0].columns).grade(responses)


def test_every_reward_of_trl_gives_the_same_numbers_in_a_reward_process_as_when_it_is_called(tmp_path):
    defined = {}
    exec(FROM_TRL, defined)
    functions = {function.__name__: function for function in defined["functions"]}
    assert len(functions) == len([name for name in trl.rewards.__all__ if callable(getattr(trl.rewards, name))])
    arguments = {
        "prompts": [PROMPT] * len(TEXTS),
        "completions": [[{"role": "assistant", "content": text}] for text in TEXTS],
        "completion_ids": IDS,
        "solution": [SOLUTION] * len(TEXTS),
    }
    expected = {name: function(**arguments) for name, function in functions.items()}
    assert all(len(set(scores)) > 1 for scores in expected.values())

    (tmp_path / "rewards.py").write_text(FROM_TRL)
    weights = {name: 0.5 + number for number, name in enumerate(functions)}
    custom = CustomRewardSettings(path=str(tmp_path / "rewards.py"), name="functions")
    with RewardPool(custom, RewardSettings(num_workers=1, weights=weights), [], print, columns=["solution"]) as pool:
        pool.check()
        grades = grade_groups(pool, [response_of(text, solution=SOLUTION) for text in TEXTS])

    assert {name: [grade.parts[name] for grade in grades] for name in functions} == expected
    totals = [sum(weights[name] * expected[name][number] for name in functions) for number in range(len(TEXTS))]
    assert [grade.score for grade in grades] == pytest.approx(totals)


@pytest.mark.parametrize(
    ("prompt", "completion"), [(PROMPT, [{"role": "assistant", "content": "ab"}]), ("Half of 1 is", "ab")]
)
def test_a_function_gets_trls_arguments_by_keyword(prompt, completion):
    calls = []

    def reward(completions, **others):
        calls.append(others | {"completions": completions})
        return [0.0] * len(completions)

    details = ResponseDetails(token_ids=[5, 6], steps_done=3, total_steps=10)
    grades_from([reward], [response_of("ab", prompt, details, level=level) for level in (1, 2)])
    (given,) = calls
    state = given.pop("trainer_state")
    assert (state.global_step, state.max_steps) == (3, 10)
    assert callable(given.pop("log_metric")) and callable(given.pop("log_extra"))
    assert given == {
        "prompts": [prompt] * 2,
        "completions": [completion] * 2,
        "completion_ids": [[5, 6]] * 2,
        "level": [1, 2],
    }


def maths_correct(completions, task, **_):
    return [1.0 if name == "maths" else None for name in task]


async def code_style(completions, task, **_):
    return [0.25 if name == "code" else None for name in task]


def test_none_leaves_a_function_out_of_the_sum_and_a_response_that_no_function_scores_is_marked():
    responses = [response_of("x", task=task) for task in ("maths", "code", "poem")]
    grades = grades_from([maths_correct, code_style], responses, weights={"maths_correct": 2, "code_style": 10})
    assert [(grade.score, grade.applies) for grade in grades] == [(2.0, True), (2.5, True), (0.0, False)]
    assert [grade.parts for grade in grades] == [{"maths_correct": 1.0, "acc": 1.0}, {"code_style": 0.25}, {}]


def test_functions_in_both_forms_add_up():
    def length(solution_str):
        return len(solution_str)

    grades = grades_from([maths_correct, length], [response_of(text, task="maths") for text in ("a", "bcd")])
    assert [grade.score for grade in grades] == [2.0, 4.0]


def test_what_a_function_logs_goes_with_each_grade():
    def reward(completions, log_metric, log_extra):
        log_metric("group_size", len(completions))
        log_extra("seen", [completion[0]["content"] for completion in completions])
        return [0.5] * len(completions)

    grades = grades_from([reward], [response_of("a"), response_of("b")])
    assert [(grade.score, grade.parts["group_size"], grade.texts) for grade in grades] == [
        (0.5, 2, {"seen": "a"}),
        (0.5, 2, {"seen": "b"}),
    ]


def test_a_function_reads_the_attributes_of_each_episodes_environment():
    class Game:
        def __init__(self, points):
            self.points = points

    def reward(environments, **_):
        return [game.points for game in environments]

    details = [ResponseDetails(environment=copy_attributes(Game(points))) for points in (3, 7)]
    assert [grade.score for grade in grades_from([reward], [response_of("a", details=d) for d in details])] == [3, 7]


@pytest.mark.parametrize("returned", [[1.0], 1.0, None, ["good", "bad"]])
def test_a_result_of_the_wrong_shape_fails_the_grades(returned):
    def reward(completions, **_):
        return returned

    assert all(grade.error for grade in grades_from([reward], [response_of("a"), response_of("b")]))


def test_a_misspelt_column_is_refused_with_the_right_name():
    def reward(completions, soluton, **_):
        return [0.0]

    with pytest.raises(UserError, match=r"'soluton'\. Did you mean .?solution"):
        grades_from([reward], [response_of("a", solution="1")])


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"maths_correct": 2}, "leaves out the function code_style"), ({"code_stile": 2}, "Did you mean .?code_style")],
)
def test_weights_must_name_each_function(weights, message):
    with pytest.raises(UserError, match=message):
        grades_from([maths_correct, code_style], [response_of("a", task="code")], weights=weights)
