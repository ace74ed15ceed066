"""The report on the GSM8K recipe, from made-up metrics. test_scripts.py runs the recipe itself."""

import math

from benchmarks.recipe import find_errors, summarize


def line(**changes):
    metrics = {"timing_s/step": 30.0, "perf/floor_s/step": 20.0, "actor/grad_norm": 0.5, "actor/skipped_updates": 0}
    return metrics | changes


def test_a_phases_largest_peak_stands_beside_the_plans_if_there_is_one():
    lines = [
        line(**{"perf/peak_memory_gb/gen": 61.0, "perf/planned_memory_gb/gen": 64.0}),
        line(**{"perf/peak_memory_gb/gen": 60.0, "perf/planned_memory_gb/gen": 64.0, "perf/peak_memory_gb/ref": 30.0}),
    ]
    report = summarize(lines)
    assert report["peak_memory_gib"] == {
        "gen": {"measured": 61.0, "planned": 64.0},
        "ref": {"measured": 30.0, "planned": None},
    }
    assert report["steps"][1]["seconds"] == {"step": {"measured": 30.0, "roofline": 20.0}}


def test_a_run_that_does_not_train_is_an_error_and_a_slow_one_is_not():
    def errors(*lines):
        return find_errors(summarize(list(lines))["steps"])

    assert errors(line(), line(), line(**{"timing_s/step": 3000.0})) == []
    assert errors(line()) == ["The run finished 1 of its 3 steps."]
    for fault in ({"actor/grad_norm": 0.0}, {"actor/grad_norm": math.nan}, {"actor/skipped_updates": 1}):
        (error,) = errors(line(), line(**fault), line())
        assert "step 2" in error.lower()
