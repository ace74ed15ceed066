"""What counts as solved, and what a row's record holds."""

import pytest

from rlcore.data.pass_rates import PassRates
from rlcore.errors import UserError
from rlcore.rewards.grades import failed
from rlcore.types import NOT_APPLICABLE, Grade
from tests.support.episodes import single_turn


def group(*grades):
    return [single_turn(grade if isinstance(grade, Grade) else Grade(grade)) for grade in grades]


def after(*groups):
    return PassRates(1).after((0, each) for each in groups)


@pytest.mark.parametrize(
    ("groups", "samples", "solved", "streak"),
    [
        ([[1, 1], [1, 1]], 4, 4, 4),
        ([[-1, -1], [-1, 1]], 4, 1, 0),
        ([[0, 0], [1, 1]], 4, 2, 2),
        ([[0.2, 0.9]], 2, 0, 0),
        ([[0.1], [0.1], [0.1]], 3, 0, 3),
        ([[0.1], [0.1], [0.3]], 3, 0, 1),
        ([[1e30, 1e30], [1e30]], 3, 3, 3),
        ([[Grade(0.4, {"acc": 1}), Grade(0.7, {"acc": 1})]], 2, 2, 2),
        ([[Grade(5, {"acc": 0})]], 1, 0, 1),
        ([[1, failed("late"), NOT_APPLICABLE, 1], [failed("late")]], 2, 2, 2),
    ],
)
def test_a_record_counts_the_graded_samples(groups, samples, solved, streak):
    rates = after(*(group(*grades) for grades in groups))
    assert (rates.samples[0], rates.solved[0], rates.streaks[0]) == (samples, solved, streak)


def test_the_recent_rate_starts_as_the_mean_and_then_forgets():
    early = [group(1, 0, 0, 0), group(0, 0, 0, 0)]
    assert after(*early).recent[0] == 1 / 8
    late = after(*early * 20, *[group(1, 1, 1, 1)] * 16)
    assert late.recent[0] > 0.98 and late.solved[0] / late.samples[0] == 84 / 224


def test_counts_do_not_overflow_or_forget_one_success():
    rates = after(group(1), *[group(0) * 40_000] * 4)
    assert rates.solved[0] == 1 and rates.samples[0] > 30_000 and rates.streaks[0] == 255


def test_counting_leaves_the_earlier_rates_as_they_were():
    before = PassRates(1_000_000)
    stored = before.after([(999_999, group(1, 0))]).stored
    assert len(stored) == 9_000_000 and not before.samples.any()
    assert PassRates(1_000_000, stored).solved.nonzero()[0].tolist() == [999_999]
    with pytest.raises(UserError, match="999,999 rows"):
        PassRates(999_999, stored)
