"""What a failed grade counts for, in the scores, the metrics, the group filter and the findings."""

from dataclasses import replace

import pytest

from rlcore.algorithms.selection import RewardShaping
from rlcore.errors import UserError
from rlcore.rewards.failures import settle_failures
from rlcore.rewards.grades import NoGrades, failed, grade_from
from rlcore.types import Grade
from tests.support.episodes import single_turn
from tests.support.settings import settings_of
from trainer.evaluation.metrics import validation_metrics
from trainer.health.curves import Curves, held_out_reward
from trainer.health.detectors import detect
from trainer.health.stall import MOST_STALLED_STEPS, StallGuard
from trainer.observability.metrics import sample_metrics
from trainer.rollout.group_filter import GroupFilter
from trainer.rollout.step_episodes import StepEpisodes

FAILED = failed("it raised KeyError")


def scores(samples, failure_score=None):
    return [t.grade.score for t in settle_failures(samples, failure_score)]


def validation(right, wrong, failures):
    grades = [grade_from(1)] * right + [grade_from(0)] * wrong + [FAILED] * failures
    return validation_metrics(settle_failures([single_turn(grade, group) for group, grade in enumerate(grades)]))


def test_a_failure_gets_the_lower_of_zero_and_its_sources_lowest_score():
    positive = [single_turn(Grade(3)), single_turn(FAILED), single_turn(Grade(2), group=1)]
    negative = [single_turn(Grade(1), 2, "other"), single_turn(FAILED, 2, "other"), single_turn(Grade(-4), 3, "other")]
    assert scores(positive + negative) == [3, 0, 2, 1, -4, -4]
    assert scores(positive + negative, failure_score=-1) == [3, -1, 2, 1, -1, -4]


def test_a_built_in_rewards_failure_is_never_above_a_wrong_answer():
    unparsable = replace(FAILED, score=-0.5)
    assert scores([single_turn(Grade(1)), single_turn(unparsable)]) == [1, -0.5]
    assert scores([single_turn(Grade(-1)), single_turn(unparsable)]) == [-1, -1]


def test_a_reward_that_raises_on_bad_answers_does_not_look_solved():
    samples = settle_failures([single_turn(grade_from(1))] * 3 + [single_turn(FAILED)] * 117)
    metrics = sample_metrics(StepEpisodes(samples))
    assert metrics["critic/score/mean"] == metrics["reward/acc/mean"] == pytest.approx(0.025)
    assert metrics["reward/error_share"] == pytest.approx(0.975)
    held_out = validation(right=3, wrong=0, failures=117)
    assert held_out["val-core/x/reward/mean@1"] == held_out["val-core/x/acc/mean@1"] == pytest.approx(0.025)
    found = detect(Curves([(1, metrics | held_out)]), settings_of())
    assert [(f.kind, f.subject) for f in found] == [("failed_grades", "training"), ("failed_grades", "validation")]
    assert "97.5%" in found[0].message


def test_failing_on_every_sample_is_an_error_even_if_the_greedy_baseline_has_a_grade():
    with pytest.raises(NoGrades, match=r"all 2 samples.*it raised KeyError"):
        settle_failures([single_turn(FAILED), single_turn(FAILED), replace(single_turn(Grade(1)), greedy=True)])


def test_a_source_with_no_grade_left_is_reported_and_not_trained_on():
    drawn = [
        single_turn(Grade(1)),
        single_turn(FAILED),
        single_turn(FAILED, 1, "broken"),
        single_turn(FAILED, 1, "broken"),
    ]
    samples = StepEpisodes.of(settle_failures(drawn), RewardShaping.of(settings_of()), {}, None)
    assert [t.task.data_source for t in samples.trained] == ["x", "x"]
    metrics = sample_metrics(samples)
    assert (metrics["critic/score/mean"], metrics["reward/error_share"]) == (0.25, 0.75)
    assert metrics["reward/ungraded_samples"] == 2


@pytest.mark.parametrize(("failures", "counts"), [(5, True), (6, False)])
def test_a_validation_with_many_failures_is_neither_the_best_nor_a_collapse(failures, counts):
    history = [(0, validation(10, 90, 0)), (1, validation(90, 10, 0)), (2, validation(10, 90 - failures, failures))]
    assert (held_out_reward(history[-1][1]) is not None) == counts
    kinds = [finding.kind for finding in detect(Curves(history), settings_of())]
    assert kinds == (["validation_drop"] if counts else ["failed_grades"])


def test_a_result_without_acc_cannot_push_the_accuracy_out_of_its_range():
    grades = [grade_from({"score": 1, "acc": 1}), grade_from({"score": -5})]
    metrics = validation_metrics([single_turn(grade, group) for group, grade in enumerate(grades)])
    assert metrics["val-core/x/acc/mean@1"] == 0.5


def test_the_group_filter_ignores_failures_and_its_metrics_count_them():
    settings = settings_of("rollout.n=2", "data.train_batch_size=1", "algorithm.filter_groups.enable=true")
    group_filter = GroupFilter.of(settings)
    tied = [single_turn(grade_from(1)), single_turn(FAILED)]
    assert group_filter.rejects(tied)
    group_filter.count_rejected(tied, has_useful_group=False)
    metrics = group_filter.end_step([[single_turn(grade_from(1), 1), single_turn(grade_from(0), 1)]])
    assert (metrics["filter_groups/score_mean"], metrics["reward/error_share"]) == (0.5, 0.25)


def test_a_group_filter_that_has_drawn_only_failures_stops_the_step():
    group_filter = GroupFilter.of(settings_of("rollout.n=2", "algorithm.filter_groups.enable=true"))
    group_filter.count_rejected([single_turn(FAILED), single_turn(FAILED)], has_useful_group=False)
    with pytest.raises(NoGrades):
        group_filter.end_step([])


@pytest.mark.parametrize("score", [-1, 0, 1])
@pytest.mark.parametrize("shaping", ["algorithm.reward_discount=0.999", "algorithm.cut_off.zero_reward=true"])
def test_length_never_raises_a_reward(score, shaping):
    shape = RewardShaping.of(settings_of(shaping)).apply
    endings = [(100, "stop"), (500, "stop"), (512, "length")]
    shaped = [shape(single_turn(Grade(score), tokens=n, finish=end)).grade.score for n, end in endings]
    assert score >= shaped[0] >= shaped[1] >= shaped[2]
    assert (shaped[2] < shaped[0]) == (score > 0)


@pytest.mark.parametrize("metrics", [{"actor/grad_norm": float("nan")}, {"training/masked_share": 1}])
def test_a_long_stretch_of_steps_that_change_nothing_stops_the_run(metrics):
    guard = StallGuard()
    steps = [metrics] * (MOST_STALLED_STEPS - 1) + [{"actor/grad_norm": 0.0}] + [metrics] * MOST_STALLED_STEPS
    stops = [step for step, values in enumerate(steps, 1) if guard.check(step, values)]
    assert stops == [len(steps)]


@pytest.mark.parametrize(("grade", "error", "words"), [(FAILED, NoGrades, "KeyError"), (Grade(0), UserError, "256")])
def test_a_group_filter_gives_up_on_a_step_that_began_well(grade, error, words):
    settings = settings_of("rollout.n=2", "data.train_batch_size=4", "algorithm.filter_groups.enable=true")
    group_filter = GroupFilter.of(settings)
    assert not group_filter.rejects([single_turn(Grade(0)), single_turn(Grade(1))])
    with pytest.raises(error, match=words):
        for _ in range(256):
            group_filter.count_rejected([single_turn(grade)] * 2, has_useful_group=True)
