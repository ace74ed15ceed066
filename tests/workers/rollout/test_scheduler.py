import random

import pytest

from rlcore.types import Request, SamplingParams
from workers.rollout.native.limits import Limits
from workers.rollout.native.pages import SCRATCH_PAGE, PagePool
from workers.rollout.native.scheduler import Scheduler
from workers.rollout.native.sequence import Sequence


def group(first_id, prompt, samples, max_tokens=4):
    return [Sequence(Request(first_id + i, prompt, SamplingParams(max_tokens), 0)) for i in range(samples)]


@pytest.mark.parametrize("seed", range(60))
def test_every_sequence_finishes_and_always_reads_its_own_tokens(seed):
    """Plays the schedule on a cache that holds token ids, with arrivals, aborts and sleeps at random."""
    rng = random.Random(seed)
    page_size = rng.choice([1, 2, 4])
    pages = -(-20 // page_size) + 2 + rng.randint(0, 12)
    max_sequences = rng.randint(1, 8)
    max_prefill_tokens = rng.randint(1, 20)
    scheduler, pool, cache = Scheduler(Limits(max_sequences, max_prefill_tokens)), PagePool(pages, page_size), {}
    scheduler.replace_pool(pool)
    arriving = [
        group(10 * g, rng.choices(range(3), k=rng.randint(1, 10)), rng.randint(1, 5), rng.randint(1, 10))
        for g in range(8)
    ]
    live = {}

    def slot(owned, position):
        assert owned[position // page_size] != SCRATCH_PAGE
        return owned[position // page_size], position % page_size

    while arriving or live:
        if arriving and (not live or rng.random() < 0.3):
            for sequence in arriving.pop():
                live[sequence.request.id] = sequence
                scheduler.add(sequence)
        if rng.random() < 0.03:
            scheduler.replace_pool(pool := PagePool(pages, page_size))
            cache.clear()
        step = scheduler.schedule()
        assert step.decode, "a deadlock"
        for prefills in step.prefill_passes:
            assert 0 < sum(len(prefill.token_ids) for prefill in prefills) <= max_prefill_tokens
            assert len(prefills) == 1 or not any(prefill.start for prefill in prefills)
            for prefill in prefills:
                cache |= {slot(prefill.pages, at): token for at, token in enumerate(prefill.token_ids, prefill.start)}
        for source, target in step.copies:
            cache |= {(target, offset): cache.get((source, offset)) for offset in range(page_size)}
        cache |= {slot(s.pages, s.length - 1): s.last_token for s in step.decode}
        for sequence in step.decode:
            assert [cache[slot(sequence.pages, at)] for at in range(sequence.length)] == sequence.tokens.tolist()
            if sequence.record(rng.randrange(1000), 0.0, 0):
                assert scheduler.remove(sequence.request.id) is live.pop(sequence.request.id)
        if live and rng.random() < 0.1:
            aborted = rng.choice(list(live))
            assert scheduler.remove(aborted) is live.pop(aborted)
    assert pool.free == pages - 1


def test_a_group_has_one_prefill_even_when_it_is_admitted_over_several_steps():
    scheduler = Scheduler(Limits(sequences=3, prefill_tokens=100))
    scheduler.replace_pool(PagePool(100, 4))
    for sequence in group(0, list(range(11)), samples=8, max_tokens=1):
        scheduler.add(sequence)
    prefills, decoded = 0, []
    while (step := scheduler.schedule()).decode:
        prefills += sum(map(len, step.prefill_passes))
        decoded.append(len(step.decode))
        assert len({tuple(sequence.pages[:2]) for sequence in step.decode}) == 1
        for sequence in step.decode:
            scheduler.remove(sequence.request.id)
    assert (prefills, decoded) == (1, [3, 3, 2])
