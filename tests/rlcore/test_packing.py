import random
from dataclasses import replace
from itertools import combinations, pairwise

import pytest
import torch

from rlcore.batching.batch import Batch
from rlcore.batching.packing import SHORTEST_SHARED_PREFIX, pack
from rlcore.batching.partition import split_by_budget, split_evenly, split_padded


def random_rows(rng, words=100):
    prompts, responses, groups = [], [], []
    for group in range(rng.randint(1, 4)):
        prompt = rng.choices(range(100), k=rng.randint(1, 9))
        for _ in range(rng.randint(1, 3)):
            prompts.append(prompt)
            responses.append(rng.choices(range(words), k=rng.randint(1, 12)))
            groups.append(group)
    return prompts, responses, groups


def cost(rows, prompts, responses, groups):
    return sum({groups[row]: len(prompts[row]) for row in rows}.values()) + sum(len(responses[row]) for row in rows)


def seen_by_each_place(row):
    segments = row.segments
    keys = (torch.arange(len(row.token_ids)) if segments.keys is None else segments.keys).split(segments.key_lengths)
    seen = [k[: len(k) - n + i + 1] for k, n in zip(keys, segments.query_lengths, strict=True) for i in range(n)]
    assert all(row.positions[places].tolist() == list(range(len(places))) for places in seen)
    return [row.token_ids[places].tolist() for places in seen]


def assert_each_label_sees_its_own_history(packed, prompts, responses):
    seen = seen_by_each_place(packed)
    histories = [p + r[:i] for p, r in zip(prompts, responses, strict=True) for i in range(len(r))]
    assert [seen[place] for place in packed.predictors] == histories
    assert packed.labels.tolist() == [token for response in responses for token in response]


@pytest.mark.parametrize("words", [1, 2, 100])
@pytest.mark.parametrize("seed", range(25))
def test_each_label_is_predicted_from_its_own_history_which_its_group_has_once(seed, words):
    prompts, responses, _ = rows = random_rows(random.Random(seed), words)
    packed = pack(Batch.from_rows(*rows))
    assert_each_label_sees_its_own_history(packed, prompts, responses)
    histories = {(g, *(p + r)[:end]) for p, r, g in zip(*rows, strict=True) for end in range(1, len(p + r))}
    assert len(packed.token_ids) == len(histories)


@pytest.mark.parametrize("seed", range(25))
def test_what_all_prompts_open_with_is_in_the_row_once(seed):
    rng = random.Random(seed)
    opening = list(range(100, 100 + SHORTEST_SHARED_PREFIX + rng.randint(0, 3)))
    distinct = [opening + rng.choices(range(2), k=rng.randint(0, 3)) for _ in range(rng.randint(2, 4))]
    groups = [group for group in range(len(distinct)) for _ in range(rng.randint(1, 2))]
    prompts, responses = [distinct[g] for g in groups], [rng.choices(range(9), k=rng.randint(1, 3)) for _ in groups]
    packed = pack(Batch.from_rows(prompts, responses, groups))
    assert_each_label_sees_its_own_history(packed, prompts, responses)
    assert [t for t in packed.token_ids.tolist() if t >= 100] == opening


@pytest.mark.parametrize("seed", range(25))
def test_micro_batches_keep_to_the_budget_and_an_oversized_row_goes_alone(seed):
    rng = random.Random(seed)
    rows, budget = random_rows(rng), rng.randint(1, 40)
    runs = split_by_budget(Batch.from_rows(*rows), budget)
    assert [row for run in runs for row in run] == list(range(len(rows[0])))
    assert all(cost(run, *rows) <= budget or len(run) == 1 for run in runs)
    assert all(cost([*run, following[0]], *rows) > budget for run, following in pairwise(runs))


@pytest.mark.parametrize("seed", range(25))
def test_the_busiest_rank_has_as_little_as_any_cut_gives(seed):
    rng = random.Random(seed)
    rows, parts = random_rows(rng), rng.randint(1, 4)
    count = len(rows[0])
    runs = split_evenly(Batch.from_rows(*rows), parts)
    best = min(
        max(cost(range(start, end), *rows) for start, end in pairwise([0, *cuts, count]))
        for cuts in combinations(range(1, count), min(parts, count) - 1)
    )
    assert len(runs) == parts and [row for run in runs for row in run] == list(range(count))
    assert max(cost(run, *rows) for run in runs) == best


def test_select_carries_tokens_mask_and_columns():
    batch = Batch.from_rows([[1], [2, 3], [4]], [[5, 6], [7], [8, 9, 10]], [0, 1, 2]).with_columns(x=torch.arange(6))
    batch.loss_mask[4] = False
    chosen = batch.select([2, 0])
    assert chosen.token_ids.tolist() == [4, 8, 9, 10, 1, 5, 6]
    assert chosen.columns["x"].tolist() == [3, 4, 5, 0, 1]
    assert chosen.loss_mask.tolist() == [True, False, True, True, True]
    assert len(batch.select([])) == 0 and split_evenly(batch.select([]), 2) == [range(0)] * 2


def test_padded_runs_stay_within_the_budget_with_their_padding():
    rng = random.Random(0)
    for _ in range(100):
        lengths = sorted(rng.choice([2, 3, 40]) for _ in range(rng.randint(1, 30)))
        batch = Batch.from_rows([[1] * length for length in lengths], [[]] * len(lengths), range(len(lengths)))
        budget = rng.randint(1, 200)
        needed = len(split_padded(batch, budget))
        runs = split_evenly(batch, needed + rng.randint(0, 2), split_padded)
        assert [row for run in runs for row in run] == list(range(len(lengths)))
        assert all(len(run) * lengths[run[-1]] <= budget for run in runs if len(run) > 1)


def test_a_short_prompt_is_shared_only_within_a_group():
    prompts = [[1, 2], [1, 2], [3, 4], [3, 4], [3, 4]]
    batch = Batch.from_rows(prompts, [[10 + row] for row in range(5)], groups=[0, 0, 0, 1, 1])
    assert pack(batch).token_ids.tolist() == [1, 2, 3, 4, 3, 4]


def episodes_that_drop_their_thinking(rng, groups, episodes, turns, prompt_length=30, words=10**6):
    """Each turn thinks for 5 tokens and answers in 3. The next prompt has the answer alone, and 4 tokens of a tool."""
    prompts, responses = [], []
    for _ in range(groups):
        first_prompt = rng.choices(range(words), k=prompt_length)
        for _ in range(episodes):
            history = first_prompt
            for _ in range(turns):
                prompts.append(history)
                responses.append(rng.choices(range(words), k=8))
                history = history + responses[-1][5:] + rng.choices(range(words), k=4)
    rows = torch.arange(len(prompts))
    batch = Batch.from_rows(prompts, responses, (rows // (episodes * turns)).tolist())
    return replace(batch, starts_episode=rows % turns == 0), prompts, responses


def test_the_history_that_an_episodes_rows_repeat_is_packed_and_counted_once():
    batch, prompts, responses = episodes_that_drop_their_thinking(random.Random(0), groups=2, episodes=4, turns=8)
    packed = pack(batch)
    assert_each_label_sees_its_own_history(packed, prompts, responses)
    assert len(batch.token_ids) == 4000
    assert len(packed.token_ids) == 2 * (30 + 4 * (8 * 7 + 7 * 7))
    group_tokens = 30 + 4 * (8 * 8 + 7 * 7)  # a budget counts each response's last token too
    assert split_by_budget(batch, group_tokens) == [range(32), range(32, 64)]
    assert split_by_budget(batch, group_tokens - 1)[0] == range(24)


@pytest.mark.parametrize("words", [2, 100])
@pytest.mark.parametrize("seed", range(15))
def test_micro_batches_of_long_episodes_keep_to_the_tokens_and_key_copies_of_the_memory_plan(seed, words):
    rng = random.Random(seed)
    group_size, turns, budget = rng.randint(1, 4), rng.randint(1, 8), rng.randint(200, 600)
    batch, prompts, responses = episodes_that_drop_their_thinking(rng, 3, group_size, turns, rng.randint(1, 80), words)
    for run in split_by_budget(batch, budget):
        packed = pack(batch.select(run))
        assert_each_label_sees_its_own_history(packed, prompts[run.start : run.stop], responses[run.start : run.stop])
        assert len(packed.token_ids) <= budget and run.start % turns == 0
        parts = list(packed.segments.parts())
        assert max(sum(part.key_lengths) for part in parts) <= (group_size + 1) * budget
        assert [length for part in parts for length in part.query_lengths] == packed.segments.query_lengths
