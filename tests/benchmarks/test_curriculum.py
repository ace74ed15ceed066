"""How the comparison with the group filter counts tokens."""

import pytest

from benchmarks.curriculum import Cost, cost_to_target
from benchmarks.toy_task import HELD_OUT_REWARD


def test_the_cost_counts_dropped_groups_and_is_interpolated_between_validations():
    step = {"response_length/mean": 5, "training/epoch": 1}
    history = [
        (0, {HELD_OUT_REWARD: 0.2}),
        (1, step | {HELD_OUT_REWARD: 0.7}),
        (2, step | {"filter_groups/generated_tokens": 150}),
        (3, step | {HELD_OUT_REWARD: 0.9}),
    ]
    cost = cost_to_target(history, samples_per_step=10)
    assert cost == Cost(pytest.approx(50 + 200 / 2), steps=3, epochs=2)
    assert cost_to_target(history[:3], samples_per_step=10) is None
