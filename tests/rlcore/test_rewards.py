import numpy as np
import pytest

from rlcore.errors import UserError
from rlcore.rewards.functions import require_rewards_for
from rlcore.rewards.grades import failed, grade_from, settle_failures
from rlcore.rewards.numeric import gsm8k, last_number
from rlcore.types import Grade, Trajectory


@pytest.mark.parametrize(
    ("solution", "truth", "score"),
    [
        ("so\n#### 1,250", "1250", 1),
        ("#### 1250.", "1250", 1),
        ("#### 1250.0", 1250, 1),
        ("#### -3", "-3", 1),
        ("#### 3\nno wait\n#### 4", "4", 1),
        ("#### 3\nno wait\n#### 4", "3", 0),
        ("#### 1250.5", "1250", 0),
        ("#### -3", "3", 0),
        ("#### \u22123", "-3", 1),
        ("#### -$5", "-5", 1),
        ("#### 1/2", "1", 0),
        ("#### 1/2", "0.5", 1),
        ("the answer is 1250", "1250", 0),
        ("", "0", 0),
    ],
)
def test_gsm8k(solution, truth, score):
    assert gsm8k(solution, truth) == score


@pytest.mark.parametrize(
    ("solution", "score"), [("9 + 3 = 12.", 1), ("12", 1), ("12 + 1", 0), ("112", 0), ("-12", 0), ("none", 0)]
)
def test_last_number(solution, score):
    assert last_number(solution, "12") == score


def test_a_ground_truth_that_is_no_number_is_an_error_and_not_a_wrong_answer():
    with pytest.raises(ValueError, match="not a number"):
        gsm8k("#### 1", None)


def test_a_source_with_no_reward_is_refused():
    with pytest.raises(UserError, match=r"(?s)'poems'.*custom_reward_function.path"):
        require_rewards_for({"poems", "openai/gsm8k"})


def test_results_that_are_grades():
    assert grade_from(True) == grade_from(np.float32(1)) == Grade(1.0)
    assert grade_from({"score": 0.5, "format": True, "pred": "7", "gap": float("nan")}) == Grade(0.5, {"format": 1})


@pytest.mark.parametrize("result", [None, float("nan"), float("inf"), 1e300, "1", [1, 2], {"acc": 1}, {"score": None}])
def test_results_that_are_not(result):
    assert "it returned" in grade_from(result).error


def graded(*pairs):
    return [Trajectory(group, None, None, "", grade) for group, grade in pairs]


def test_a_failed_grade_gets_its_groups_lowest_score():
    trajectories = graded((0, Grade(3)), (0, failed("x")), (0, Grade(2)), (1, Grade(-1)), (2, failed("x")))
    assert [t.grade.score for t in settle_failures(trajectories)] == [3, 2, 2, -1, -1]


def test_failing_on_every_sample_stops_the_run():
    with pytest.raises(UserError, match=r"all 2 samples.*it raised KeyError"):
        settle_failures(graded((0, failed("it raised KeyError")), (1, failed("other"))))
