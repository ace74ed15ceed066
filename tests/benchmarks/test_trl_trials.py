"""The search for TRL's best settings, on made-up times."""

import math
import os

import pytest
import torch

from benchmarks.trl_trials import TRIES, TrlTrials
from benchmarks.workloads import WORKLOADS


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Gives each trial the next outcome. Returns the best time, each trial's settings, and the lines."""

    def run(dtype, *outcomes):
        tried, remaining = [], list(outcomes)

        def trial(*arguments):
            tried.append(arguments[-1])
            if isinstance(outcome := remaining.pop(0), Exception):
                raise outcome
            return [1000.0, outcome]

        monkeypatch.setattr("benchmarks.trl_trials.in_new_process", trial)
        trials = TrlTrials(WORKLOADS["quickstart"], "model", [], "cpu", dtype, tmp_path)
        return trials.tune(list(TRIES)), tried, trials.lines

    return run


def test_a_change_is_kept_only_if_it_is_faster(tune):
    best, tried, _ = tune("bfloat16", 10.0, 12.0, 8.0, 9.0)
    assert best == 8
    assert tried[1:3] == [{"bf16": True, "gradient_checkpointing": False}, {"bf16": False}]
    _, tried, _ = tune("bfloat16", 10.0, 9.0, 8.0, 9.0)
    assert tried[2] == {"bf16": False, "gradient_checkpointing": False}


def test_float32_has_no_autocast_to_turn_off(tune):
    _, _, lines = tune("float32", 10.0, 9.0, 11.0)
    assert list(lines) == ["TRL", "TRL, no-recomputation", "TRL, continuous-batching"]


def test_a_trial_that_does_not_fit_is_passed_over_and_any_other_failure_leaves_the_best_unknown(tune):
    assert tune("float32", 10.0, torch.OutOfMemoryError("full"), 11.0)[0] == 10
    best, _, lines = tune("float32", 10.0, 9.0, ValueError("broken"))
    assert math.isnan(best)
    assert lines["TRL, continuous-batching"] == "failed: ValueError: broken (see --trl-tries)"


def test_the_allocator_variables_are_set_for_their_trial_alone(monkeypatch, tmp_path):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    before = dict(os.environ)
    seen = {}

    def trial(*arguments):
        seen.update(os.environ)
        return [1000.0, 5.0]

    monkeypatch.setattr("benchmarks.trl_trials.in_new_process", trial)
    trials = TrlTrials(WORKLOADS["quickstart"], "model", [], "cpu", "float32", tmp_path)
    assert trials.time_with_allocator() == 5
    assert "glibc.malloc" in seen["GLIBC_TUNABLES"]
    assert dict(os.environ) == before
