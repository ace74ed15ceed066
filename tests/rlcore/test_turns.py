"""From the turns of an episode to its training rows."""

import random

from rlcore.turns import Turn, training_rows
from rlcore.types import Completion, TrainingRow


def turn(prompt_ids, token_ids, version):
    return Turn(prompt_ids, Completion(0, token_ids, [-1.0] * len(token_ids), [version] * len(token_ids), "stop"))


def test_a_turn_that_extends_the_last_continues_its_row_and_any_other_starts_one():
    turns = [turn([1, 2], [3, 4], 0), turn([1, 2, 3, 4, 9], [5], 1), turn([1, 2, 4, 9, 5], [6], 1)]
    assert training_rows(turns) == [
        TrainingRow([1, 2], [3, 4, 9, 5], [True, True, False, True], [-1, -1, 0, -1], [0, 0, 1, 1]),
        TrainingRow([1, 2, 4, 9, 5], [6], [True], [-1], [1]),
    ]


def test_interleaved_branches_each_continue_their_own_row_and_the_last_turn_ends_the_last_row():
    turns = [turn([1], [2], 0), turn([7], [8], 0), turn([1, 2, 9], [3], 0)]
    assert [(row.prompt_ids, row.response_ids) for row in training_rows(turns)] == [([7], [8]), ([1], [2, 9, 3])]


def test_a_turn_continues_the_longest_row_that_it_extends():
    turns = [turn([1], [2, 3], 0), turn([1], [2], 0), turn([1, 2, 3, 9], [4], 0)]
    assert [row.response_ids for row in training_rows(turns)] == [[2], [2, 3, 9, 4]]


def test_each_sampled_token_of_a_random_tree_is_trained_once_after_the_tokens_that_the_engine_saw():
    for seed in range(50):
        rng = random.Random(seed)
        contexts = [[0]]
        turns = []
        for _ in range(12):
            prompt = rng.choice(contexts) + rng.choices([1, 2], k=rng.randrange(3))
            turns.append(turn(prompt, rng.choices([1, 2], k=rng.randrange(1, 3)), 0))
            contexts.append(prompt + turns[-1].completion.token_ids)
        sampled = [
            t.prompt_ids + t.completion.token_ids[: n + 1] for t in turns for n in range(len(t.completion.token_ids))
        ]
        trained = [
            row.prompt_ids + row.response_ids[: n + 1]
            for row in training_rows(turns)
            for n, is_sampled in enumerate(row.loss_mask)
            if is_sampled
        ]
        assert sorted(trained) == sorted(sampled)
