"""The built-in rewards, and what becomes of a grade."""

import random
from itertools import permutations

import numpy as np
import pytest

from rlcore import rewards
from rlcore.errors import UserError
from rlcore.rewards import countdown_score, default_compute_score, gsm8k_score, last_boxed
from rlcore.rewards.built_in import countdown
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.rewards.built_in.layout import format_score, tag_score
from rlcore.rewards.built_in.scores import score_of_failure
from rlcore.rewards.built_in.verdict import BadGroundTruth
from rlcore.rewards.failures import settle_failures
from rlcore.rewards.grades import grade_from
from rlcore.rewards.scorer import Scorer
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Response
from tests.support.episodes import single_turn
from trainer.observability.metrics import sample_metrics
from trainer.rollout.step_episodes import StepEpisodes

PUZZLE = {"numbers": [3, 8, 3, 8], "target": 24}


def grade(text, source="openai/gsm8k", truth="42", cut_off=False, **settings):
    scorer = Scorer(CustomRewardSettings(), RewardSettings(**settings))
    return scorer.grade([Response(text, source, truth, cut_off=cut_off)])[0]


def metrics_of(grades):
    return sample_metrics(StepEpisodes(settle_failures([single_turn(grade) for grade in grades])))


@pytest.mark.parametrize(
    ("solution", "truth", "score"),
    [
        ("so\n#### 1,250", "1250", 1),
        ("#### 1250.", "1250", 1),
        ("#### 1250.0", "1250", 1),
        ("#### 1250.0", 1250, 1),
        ("#### 1250", 1250.0, 1),
        ("#### $1250", "1,250", 1),
        ("#### 25", "025", 1),
        ("#### 7", ["6\n", "7"], 1),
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
    assert gsm8k_score(solution, truth) == score


@pytest.mark.parametrize(
    ("solution", "score"), [("9 + 3 = 12.", 1), ("12", 1), ("12 + 1", 0), ("112", 0), ("-12", 0), ("none", 0)]
)
def test_last_number(solution, score):
    assert gsm8k_score(solution, "12", method="flexible") == score


@pytest.mark.parametrize(
    ("text", "inside"),
    [
        (r"\boxed{1} or \boxed {\frac{1}{2}}.", r"\frac{1}{2}"),
        (r"\fbox{\left\{ 1 \right.}", r"\left\{ 1 \right."),
        (r"$\boxed 2$", "2"),
        (r"\boxed{1} or \boxed{\frac{1}{2", None),
        (r"Use \boxed for the sum $1$", None),
        ("boxed{1}", None),
    ],
)
def test_last_boxed(text, inside):
    assert last_boxed(text) == inside


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        ("8 / (3 - 8 / 3)", "correct"),  # 23.99999999999999 in floats
        ("\n8 \u00f7 (3 \u2212 8/3) = 24\n", "correct"),
        (r"8 \div \left(3 - 8 \div 3\right)", "correct"),
        ("8 * 3", "wrong"),
        (r"8 \times 3 \cdot 8 / 8", "wrong"),
        ("8 + 8 + 3 + 3 = 24", "wrong"),
        ("24", "wrong"),
        ("8 * 8 / (3 - 3)", "unparsable"),
        ("8 // 3 * 8 + 3", "unparsable"),
        ("8 ** 8 ** 8 ** 8 ** 3", "unparsable"),
        ("8 (3) (8 3", "unparsable"),
        ("8 (3)", "unparsable"),
        ("-" * 5000 + "8", "unparsable"),
        ("", "no_answer"),
    ],
    ids=lambda value: value[:30],
)
@pytest.mark.parametrize("form", ["<answer>1</answer> no, <answer>{}</answer>", "\\boxed{{{}}}"], ids=["tags", "box"])
def test_countdown(form, answer, outcome):
    assert GRADERS["countdown"].judge(form.format(answer), PUZZLE).outcome == outcome


def test_countdown_never_runs_an_answer(tmp_path):
    assert countdown_score(f"<answer>open({str(tmp_path / 'ran')!r}, 'w') and 8/(3-8/3)</answer>", PUZZLE) == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("truth", ['{"nums": [2, 1], "target": 3}', {"numbers": np.array([1, 2]), "target": 3.0}])
def test_countdown_takes_other_spellings_of_a_puzzle(truth):
    assert countdown_score("<answer>1 + 2</answer>", truth) == 1


def test_the_countdown_solver_agrees_with_trying_every_expression():
    rng, forms, solved = random.Random(0), ["({} {} {}) {} {}", "{} {} ({} {} {})"], 0
    for _ in range(40):
        truth = {"numbers": rng.sample(range(1, 10), 3), "target": rng.randrange(1, 30)}
        expressions = [
            form.format(a, first, b, second, c)
            for a, b, c in permutations(truth["numbers"])
            for form in forms
            for first in "+-*/"
            for second in "+-*/"
        ]
        right = [text for text in expressions if abs(eval(text) - truth["target"]) < 1e-9]
        assert [text for text in expressions if countdown_score(f"<answer>{text}</answer>", truth)] == right
        found = countdown.solve(truth)
        assert countdown_score(f"<answer>{found}</answer>", truth) if right else found is None
        solved += bool(right)
    assert 0 < solved < 40


@pytest.mark.parametrize(
    ("solution", "outcome"),
    [
        (" New\n York ", "correct"),
        ("so <answer> New York </answer>", "correct"),
        (r"so \boxed{New York}", "correct"),
        ("so\n#### New York", "correct"),
        ("new york", "wrong"),
        ("It is New York", "wrong"),
        (" ", "no_answer"),
    ],
)
def test_exact(solution, outcome):
    assert GRADERS["exact"].judge(solution, ["NYC", "New York"]).outcome == outcome


@pytest.mark.parametrize("name", [name for name, grader in GRADERS.items() if not grader.runs_code])
def test_each_reward_accepts_an_answer_in_the_form_that_it_states(name):
    truth, answer = (PUZZLE, "8/(3-8/3)") if name == "countdown" else ("42", "42")
    assert GRADERS[name].judge(GRADERS[name].form.format(answer), truth).outcome == "correct"


@pytest.mark.parametrize(
    ("name", "truth"),
    [(name, truth) for name in GRADERS for truth in (None, " ", [], float("nan"), {"answer": 1})]
    + [("gsm8k", "many"), ("countdown", "24"), ("countdown", {"numbers": "[3, 8]", "target": 24})],
)
def test_a_bad_ground_truth_is_found_ahead_and_is_an_error_and_not_a_wrong_answer(name, truth):
    with pytest.raises(BadGroundTruth):
        GRADERS[name].check(truth)
    assert "the ground truth" in grade("#### 1", "mine", truth, default=name).error


@pytest.mark.parametrize(
    ("source", "settings", "name"),
    [
        ("openai/gsm8k", {"default": "exact"}, "gsm8k"),
        ("openai/gsm8k", {"gsm8k_method": "flexible"}, "last_number"),
        ("HuggingFaceH4/MATH-500", {}, "math"),
        ("math_dapo", {}, "math_dapo"),
        ("aime2025", {}, "math_dapo"),
        ("countdown", {}, "countdown"),
        ("poems", {}, None),
        ("poems", {"default": "math"}, "math"),
        ("poems", {"default": "gsm8k", "gsm8k_method": "flexible"}, "last_number"),
    ],
)
def test_the_reward_goes_by_data_source_and_then_by_the_default(source, settings, name):
    assert grader_name(source, RewardSettings(**settings)) == name


def test_the_default_scores_a_source_with_no_reward():
    assert [grade("it is 42", "poems", default=name).score for name in ("last_number", "exact")] == [1, 0]


def test_the_public_functions():
    names = {"countdown_score", "default_compute_score", "gsm8k_score", "last_boxed", "math_score"}
    assert names <= set(rewards.__all__) <= set(vars(rewards))
    sources = {"openai/gsm8k": 0, "lighteval/MATH": 1, "aime24": 1}
    assert {source: default_compute_score(source, r"\boxed{25}", "025", extra_info={}) for source in sources} == sources
    with pytest.raises(ValueError, match="no built-in reward for the data source 'poems'"):
        default_compute_score("poems", "", "1")


@pytest.mark.parametrize(
    ("response", "format_", "tag"),
    [
        (" <think>a\nb</think>\n<answer>1</answer>\n", 1, 1),
        ("Well <think>a</think><answer>1</answer>", 0, 1),
        ("<think>a</think> so <answer>1</answer>", 0, 1),
        ("<think>a</think><answer>1</answer> done", 0, 1),
        ("<answer>1</answer><think>a</think>", 0, 1),
        ("<think>a</think><answer>1</answer><answer>2</answer>", 0, 0.5),
        ("a</think><answer>1</answer>", 0, 0.75),
        ("", 0, 0),
    ],
)
def test_format_and_tag(response, format_, tag):
    assert (format_score(response), tag_score(response)) == (format_, tag)


def test_a_weighted_sum_logs_each_part():
    texts = ["<think>a</think><answer>42</answer>", "<think>a</think><answer>7</answer>", "<think>42"]
    grades = [grade(text, "lighteval/MATH", weights={"accuracy": 8, "format": 1, "tag": 2}) for text in texts]
    assert [(g.score, g.accuracy) for g in grades] == [(11, 1), (3, 0), (0.5, 0)]
    means = {"accuracy": 1 / 3, "format": 2 / 3, "tag": 0.75, "wrong_format": 1 / 3}
    assert {name: metrics_of(grades)[f"reward/{name}/mean"] for name in means} == pytest.approx(means)


def test_a_weight_for_no_part_is_refused():
    with pytest.raises(UserError, match=r"reward.weights.tags is not a part.*Did you mean tag"):
        grade("", weights={"tags": 1})


def test_the_outcome_table():
    texts = {"correct": r"\boxed{42}", "wrong": r"\boxed{7}", "no_answer": "42", "unparsable": r"\boxed{4 +* 2}"}
    finished = {"correct": 2, "wrong": -1, "no_answer": -2, "unparsable": -3}
    cut_off = {"correct": 0, "wrong": -4, "no_answer": -5, "unparsable": -6}

    def scores(is_cut, **table):
        return {name: grade(text, "lighteval/MATH", "42", is_cut, outcomes=table).score for name, text in texts.items()}

    assert scores(False) == scores(True) == {"correct": 1, "wrong": 0, "no_answer": 0, "unparsable": 0}
    assert scores(False, finished=finished, cut_off=cut_off) == scores(True, finished=finished) == finished
    assert scores(True, finished=finished, cut_off=cut_off) == cut_off
    assert grade("#### 42", cut_off=True, outcomes={"cut_off": cut_off}).accuracy == 1
    weighted = RewardSettings(outcomes={"finished": finished, "cut_off": cut_off}, weights={"accuracy": 2, "tag": 1})
    assert (score_of_failure(weighted, False), score_of_failure(weighted, True)) == (-6, -12)


def test_equal_numbers_are_spelled_alike_for_a_vote():
    assert {grade(f"#### {number}").answer for number in ("1,250", "1250.00", "2500/2")} == {"1250"}


@pytest.mark.parametrize("results", [*permutations([1.0, {"score": 0, "fmt": 1}, {"score": 1, "pred": "x"}])])
def test_results_of_mixed_shape(results):
    metrics = metrics_of(map(grade_from, results))
    assert metrics["critic/score/mean"] == pytest.approx(2 / 3)
    assert (metrics["reward/fmt/mean"], metrics["reward/errors"]) == (1, 0) and "reward/pred/mean" not in metrics


def test_grader_errors_are_counted_apart_from_wrong_answers():
    grades = [grade("#### 42"), grade("#### 7"), grade("#### 7", truth=None), grade_from(None), grade_from(np.nan)]
    metrics = metrics_of(grades)
    assert (metrics["reward/errors"], metrics["critic/score/mean"]) == (3, pytest.approx(0.2))
    assert np.isfinite(list(metrics.values())).all()


def test_results_that_are_grades():
    assert grade_from(True) == grade_from(np.float32(1)) == Grade(1.0, {"acc": 1.0})
    result = {"score": 0.5, "format": True, "pred": 7, "gap": float("nan")}
    assert grade_from(result) == Grade(0.5, {"format": 1}, answer="7")


@pytest.mark.parametrize("result", [None, float("nan"), float("inf"), 1e300, "1", [1, 2], {"acc": 1}, {"score": None}])
def test_results_that_are_not(result):
    assert "it returned" in grade_from(result).error


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("So $\\boxed{204}$.\n\n**Answer:** The walk takes 204 minutes.", 1),
        ("So $\\boxed{204}$.\n\nLet me check the answer: yes, it holds.", 1),
        ("**Final Answer:**\n$$\n204\n$$", 1),
        ("At first $\\boxed{204}$.\nAnswer: 7", 0),
    ],
)
def test_a_box_counts_where_the_answers_line_is_prose(text, score):
    assert grade(text, "aime2024", "204").score == score
