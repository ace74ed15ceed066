"""The schedule, in a simulation of engines and a trainer with random lengths and speeds."""

import random
from itertools import count, pairwise

import pytest

from rlcore.errors import UserError
from rlcore.pipeline.deadline_schedule import DeadlineSchedule
from rlcore.pipeline.in_order_schedule import InOrderSchedule
from rlcore.pipeline.split import Split, choose_split
from rlcore.settings.schema.pipeline import PipelineSettings
from tests.support.settings import settings_of


def simulate(rng, when_full):
    """A tick gives some groups a token, and may end the trainer's step. Returns the steps' groups and the dropped."""
    batch, lag, first = rng.randint(1, 5), rng.choice([-1, 0, 1, 2, 4]), rng.choice([0, 7])
    last, interval = first + rng.randint(1, 20), rng.randint(1, lag + 1 if lag >= 0 else 3)
    limits = {"max_generating": rng.choice([None, 1, 7, 50]), "max_queued": rng.choice([None, batch, 3 * batch])}
    settings = PipelineSettings(max_lag=lag, when_full=when_full, **limits)
    most_generating, most_queued = settings.limits(batch)
    schedule, numbers = DeadlineSchedule(settings, batch, first, last), count()
    slots, step_ticks, tie_share = rng.choice([1, 4, 100]), rng.choice([1, 5, 60]), rng.choice([0, 0, 0.4])
    lengths, versions, steps, dropped, tied = {}, {}, [], [], []
    step, busy, stalled = first, 0, 0

    while step < last or busy:
        for _ in range(schedule.room()):
            schedule.start(group := next(numbers))
            lengths[group], versions[group] = 1 + min(int(rng.lognormvariate(1.5, 1.2)), 200), []
        assert len(lengths) <= most_generating and len(schedule.pending) <= most_generating + most_queued
        moved = list(lengths)[:slots]
        for group in moved:
            if rng.random() < 0.002:  # its engine dies
                versions[group].clear()
            versions[group].append(schedule.version)
            if len(versions[group]) == lengths[group]:
                del lengths[group]
                if rng.random() < tie_share:
                    tied.append(group)
                    schedule.reject(group, group, versions[group][0])
                else:
                    schedule.finish(group, group, versions[group][0])
        if busy:
            if not (busy := busy - 1) and (step - schedule.version >= interval or rng.random() < 0.1):
                schedule.publish(step)
        elif taken := schedule.take():
            groups, _ = taken
            step, busy = step + 1, rng.randint(1, step_ticks)
            assert len(groups) == batch and groups == sorted(groups)
            assert lag < 0 or all(step - 1 - version <= lag for group in groups for version in versions[group])
            steps.append(groups)
        dropped += schedule.dropped
        schedule.dropped.clear()
        stalled = 0 if moved or busy else stalled + 1
        assert stalled < 3, "deadlock"

    assert not schedule.pending and len(steps) == last - first
    assert sorted([*(group for groups in steps for group in groups), *dropped, *tied]) == list(range(next(numbers)))
    return steps, dropped


@pytest.mark.parametrize("when_full", ["wait", "drop_oldest"])
def test_the_lag_is_kept_memory_is_bounded_and_every_group_is_trained_or_counted(when_full):
    runs = [simulate(random.Random(seed), when_full) for seed in range(300)]
    assert any(dropped for _, dropped in runs) == (when_full == "drop_oldest")
    overtaken = [any(a[-1] > b[0] for a, b in pairwise(steps)) for steps, _ in runs]
    assert sum(overtaken) > 50


@pytest.mark.parametrize("most_sampled", [None, 12])
def test_in_order_a_step_takes_the_first_useful_groups_whichever_ends_first(most_sampled):
    for seed in range(300):
        rng = random.Random(seed)
        batch_size = rng.randint(1, 4)
        at_once = batch_size + rng.choice([0, 1, 8])
        share = rng.choice([0.15, 0.5, 1])
        useful = [group for group in range(1000) if rng.random() < share]
        schedule = InOrderSchedule(batch_size, at_once, most_sampled, rng.choice([None, 2]), total_steps=2)
        assert schedule.room() == 0
        schedule.publish(0)
        generating, started = [], 0
        while (taken := schedule.take()) is None:
            for _ in range(schedule.room()):
                schedule.start(started)
                generating.append(started)
                started += 1
            assert 0 < len(generating) <= at_once
            group = generating.pop(rng.randrange(len(generating)))
            (schedule.finish if group in useful else schedule.reject)(group, group, 0)

        want = [group for group in useful if group < (most_sampled or 1000)][:batch_size]
        drawn = want[-1] + 1 if len(want) == batch_size else most_sampled
        assert taken == (want, list(range(drawn, started)))
        assert list(schedule.rejected) == [group for group in range(drawn) if group not in useful]
        assert schedule.room() == 0 and not schedule.pending


def test_a_step_overtakes_a_slow_group_only_while_that_has_time():
    schedule = DeadlineSchedule(PipelineSettings(max_lag=1), 1, 0, 9)
    assert schedule.room() == 2
    for group in (0, 1):
        schedule.start(group)
    schedule.finish(1, "quick", 0)
    assert schedule.take() == (["quick"], []) and schedule.room() == 0
    schedule.publish(1)
    schedule.start(2)
    schedule.finish(2, "later", 1)
    assert schedule.take() is None
    schedule.finish(0, "slow", 0)
    assert schedule.take() == (["slow"], [])


@pytest.mark.parametrize(
    ("overrides", "nodes", "per_node", "split"),
    [
        ("", 1, 3, Split(1, 1, 2, 1)),
        ("pipeline.rollout_gpus=3", 1, 4, Split(1, 1, 3, 1)),
        ("pipeline.rollout_gpus=8", 2, 8, Split(1, 8, 8, 1)),
        ("pipeline.rollout_gpus=4", 2, 8, Split(2, 6, 4, 1)),
        ("rollout.name=vllm rollout.tensor_model_parallel_size=2", 1, 3, Split(1, 1, 1, 2)),
    ],
)
def test_workers_are_split_into_an_even_trainer_and_whole_engines(overrides, nodes, per_node, split):
    assert choose_split(settings_of(*overrides.split()), nodes, per_node) == split


@pytest.mark.parametrize(
    ("overrides", "per_node", "words"),
    [
        ("", 1, "needs workers to generate and to train, and has 1"),
        ("pipeline.rollout_gpus=4", 4, "Use 1 or 2 or 3"),
        ("pipeline.rollout_gpus=3 rollout.name=vllm rollout.tensor_model_parallel_size=2", 6, "Use 2 or 4"),
        ("pipeline.max_lag=1 pipeline.weight_update_interval=3", 2, "get 2 steps old"),
        ("pipeline.max_queued=2", 2, "cannot fill a step"),
        ("algorithm.redraw.attempts=2", 2, "redraw.attempts=1"),
    ],
)
def test_a_pipeline_that_cannot_work_is_refused(overrides, per_node, words):
    with pytest.raises(UserError, match=words):
        choose_split(settings_of("actor_rollout_ref.hybrid_engine=false", *overrides.split()), 1, per_node)
