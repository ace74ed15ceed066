"""When the scheduler starts sequences and drafts for them, by its counts on answers that are known beforehand."""

import random
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.counts.replay import Answer, passes_for_longest, recipe_steps, replay
from rlcore.checkpoint import Progress
from rlcore.pipeline.length_history import LengthHistory
from rlcore.types import Episode, Request, SamplingParams, Task, TrainingRow
from tests.workers.rollout.test_scheduler import Player, group
from trainer.rollout.client import single_turn
from trainer.rollout.spec import RolloutSpec
from workers.rollout.native.limits import Limits
from workers.rollout.native.scheduling.drafts import Drafter, look_up
from workers.rollout.native.scheduling.reservations import Reservations
from workers.rollout.native.scheduling.sequence import Sequence


def test_the_gsm8k_recipe_prefills_in_a_few_batches():
    """Admitting each request as soon as a row is free takes 1,848 steps, of which 549 carry a prefill."""
    ((counts, prompt_tokens),) = recipe_steps(median=300, steps=1)
    assert counts.steps_with_prefill <= 60 and counts.steps <= 1.05 * 1848
    assert counts.prefilled_tokens <= prompt_tokens and counts.preemptions == 0


@pytest.mark.slow
def test_full_length_answers_are_not_preempted_once_their_length_is_known():
    (first, prompt_tokens), (second, _) = recipe_steps(median=None, steps=2)
    assert first.prefilled_tokens > 5 * prompt_tokens
    assert second.prefilled_tokens <= prompt_tokens and second.preemptions == 0
    assert second.steps <= 0.8 * 8 * 1024  # The cache holds an eighth of the answers at their full length.


def run_to_the_end(player, sequences):
    """Returns the number of steps."""
    for sequence in sequences:
        player.scheduler.add(sequence)
    left, steps = len(sequences), 0
    while left:
        left -= len(player.step(lambda _: 0))
        steps += 1
    return steps


@pytest.mark.parametrize("expected", [(), (16,)])
def test_known_lengths_reserve_room_and_stagger_the_starts(expected):
    player = Player(pages=60, page_size=2, limits=Limits(64, 100))
    sequences = [s for number in range(48) for s in group(number, [number] * 2, 1, 16, expected_lengths=expected)]
    steps = run_to_the_end(player, sequences)
    assert (player.scheduler.preemptions == 0) == bool(expected)
    assert steps < 48 / (59 // 9) * 16  # as many as if full batches took turns


def test_the_reservation_is_the_peak_of_a_simulated_future():
    """With one likely length each, nothing is left to chance."""
    rng = random.Random(0)
    sequences = [
        Sequence(Request(i, [1] * rng.randint(1, 30), SamplingParams(40, expected_lengths=(rng.randint(1, 50),)), 0))
        for i in range(20)
    ]

    def pages(sequence, passes):
        runs = passes < min(sequence.sampling.expected_lengths[0], 40)
        return -(-(sequence.length + passes) // 4) if runs else sequence.length // 4

    want = [max(sum(pages(s, t) - pages(s, 0) for s in sequences[:count]) for t in range(40)) for count in range(21)]
    none = np.zeros(0, np.int64)
    assert Reservations(1).pages(none, none, sequences, page_size=4).tolist() == want


def test_the_longest_of_those_that_arrive_together_start_first_and_overtake_no_earlier_request():
    player = Player(pages=50, page_size=4, limits=Limits(1, 100))
    ended = []
    for arrivals in [[(0, 2), (1, 9), (2, 5)], [(3, 5), (4, 99)], [], [], []]:
        for number, expected in arrivals:
            player.scheduler.add(*group(number, [number], 1, max_tokens=1, expected_lengths=(expected,)))
        ended += [completion.request_id for completion in player.step(lambda _: 0)]
    assert ended == [1, 2, 0, 4, 3]


def test_a_lone_request_waits_only_a_few_steps_for_others_to_join_it():
    player = Player(pages=500, page_size=4, limits=Limits(100, 100))
    for sequence in group(0, [1], 32, max_tokens=20):
        player.scheduler.add(sequence)
    player.step(lambda _: 0)
    player.scheduler.add(*group(99, [2, 3], 1, max_tokens=1))
    assert [len(player.step(lambda _: 0)) for _ in range(10)] == [0] * 8 + [1, 0]


def episodes_of(lengths, turns=1):
    """`lengths` has a list for each row of the data."""
    return [
        Episode(index, task_of(index), [TrainingRow([1], [2] * n, [True] * n, [], [])], "stop", num_turns=2 * turns)
        for index, own in lengths.items()
        for n in own
    ]


def task_of(index):
    return Task([1], "", None, {}, index=index)


def test_the_history_scales_the_last_steps_lengths_by_each_rows_own_and_survives_a_checkpoint():
    history = LengthHistory(Progress())
    assert history.expected(task_of(3)) == ()
    history.record(episodes_of({3: [300, 500], 70: [25] * 8}))  # The mean is 100.
    history.record(episodes_of({5: range(20, 340, 20), 6: [0]}, turns=2))
    restored = LengthHistory(Progress.model_validate_json(Progress(**history.state()).model_dump_json()))
    for index, scale in [(3, 2), (70, 0.5), (5, 1), (6, 1), (1000, 1)]:
        want = tuple(int(scale * length) for length in range(10, 170, 10))
        assert history.expected(task_of(index)) == restored.expected(task_of(index)) == want
        spec = RolloutSpec(single_turn, SamplingParams(9), samples=2, greedy=True, lengths=restored)
        assert [sampling.expected_lengths for sampling in spec.sampling_of_episodes(task_of(index))] == [want] * 3


@pytest.mark.parametrize(
    ("tokens", "others", "want"),
    [
        ([1, 2, 3], [[9, 3, 7, 7], [2, 3, 4, 5, 6, 8]], [4, 5, 6]),
        ([1, 2], [[2, 5, 6], [2, 4, 9], [2, 5, 7, 8], [2, 5, 7, 3]], [5, 7, 3]),
        ([1, 2], [[1, 2, 3], [4, 4]], [3]),
        ([1, 2], [[1, 2], [2, 6]], [6]),
        ([5, 6, 7, 5], [], [6, 7, 5]),
        ([1, 2], [[3, 1]], []),
    ],
    ids=["longest match", "majority", "end of an answer", "nothing follows", "itself", "no match"],
)
def test_a_draft_is_what_followed_the_last_tokens_elsewhere(tokens, others, want):
    assert look_up(np.array(tokens), [np.array(other) for other in others], 3).tolist() == want


def test_an_answer_that_repeats_a_finished_one_takes_a_pass_for_every_eight_tokens():
    answer = Answer([0], list(range(1, 81)))
    assert passes_for_longest([replace(answer, token_ids=answer.token_ids[:-1]), answer], Drafter()) == (10, 80)


def test_automatic_drafting_pauses_where_it_gains_nothing_and_each_rollout_starts_afresh():
    """The first 100 tokens cannot be guessed, and the rest repeat them."""
    answers = [Answer([0], [*range(1, 101)] * 5)]
    always, automatic = Drafter(), Drafter(spare_reads=10**6)
    assert replay(answers, always).steps == pytest.approx(101 + 399 / 8, abs=1)
    steps = replay(answers, automatic).steps
    assert steps == pytest.approx(32 + 256 + 212 / 8, abs=2)
    replay([Answer([0], list(range(1, 41)))], automatic)  # It ends in a pause.
    assert replay(answers, automatic).steps == steps


def test_drafts_shorten_with_the_batch_and_with_what_they_read():
    def length(drafter, sequences, tokens, most=1024):
        return drafter.draft_length(np.full(sequences, tokens), most)

    assert [length(Drafter(), sequences, 1000) for sequences in (1, 8, 16, 17)] == [7, 7, 3, 0]
    assert [length(Drafter(30_000), 8, tokens) for tokens in (100, 1000, 4000)] == [7, 3, 0]
    assert length(Drafter(), 4, 10, most=12) == 2
