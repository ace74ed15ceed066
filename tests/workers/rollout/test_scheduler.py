import itertools
import random

import numpy as np
import pytest

from rlcore.types import Request, SamplingParams
from workers.rollout.native.limits import Limits
from workers.rollout.native.pages import SCRATCH_PAGE, PagePool
from workers.rollout.native.scheduler import Scheduler
from workers.rollout.native.sequence import Sequence


def group(first_id, prompt, samples, max_tokens=4):
    return [Sequence(Request(first_id + i, prompt, SamplingParams(max_tokens), 0)) for i in range(samples)]


class Player:
    """Runs a scheduler's steps on a cache whose slots hold the history of a token, and the weights that made it."""

    def __init__(self, pages, page_size, limits, soft_limit=None):
        self.scheduler = Scheduler(limits)
        self.sizes = (pages, page_size, soft_limit)
        self.version = 0
        self.prefilled = 0
        self.started_under = {}
        self.sleep()

    def sleep(self):
        self.pool = PagePool(*self.sizes)
        self.scheduler.replace_pool(self.pool)
        self.cache = {}

    def sync(self):
        self.scheduler.drop_prefixes()
        self.version += 1

    def slots(self, sequence):
        size = self.pool.page_size
        assert SCRATCH_PAGE not in sequence.pages
        return [sequence.pages[at // size] * size + at % size for at in range(sequence.length)]

    def compute(self, slots, token):
        """A key is as old as the oldest key that it was computed from."""
        earlier = [self.cache[slot] for slot in slots[:-1]]
        history = tuple(tokens[-1] for tokens, _ in earlier)
        assert [tokens for tokens, _ in earlier] == [history[: at + 1] for at in range(len(history))]
        self.cache[slots[-1]] = ((*history, token), min([self.version, *(version for _, version in earlier)]))

    def step(self, next_token):
        """Returns the sequences that finished."""
        had_pages = {sequence: sequence.pages for sequence in self.started_under}
        step = self.scheduler.schedule()
        assert step.decode, "a deadlock"
        for prefills in step.prefill_passes:
            assert 0 < sum(len(prefill.token_ids) for prefill in prefills) <= self.scheduler.limits.prefill_tokens
            for prefill in prefills:
                for end, token in enumerate(prefill.token_ids.tolist(), prefill.start + 1):
                    self.compute(prefill.slots[:end].tolist(), token)
                    self.prefilled += 1
        self.cache |= {target: self.cache[source] for source, target in step.copied_slots().T.tolist()}
        for sequence in step.decode:
            self.compute(self.slots(sequence), sequence.last_token)
        finished = []
        for sequence in step.decode:
            if had_pages.get(sequence) is not sequence.pages:
                self.started_under[sequence] = self.version
            tokens = tuple(sequence.tokens.tolist())
            held = [self.cache[slot] for slot in self.slots(sequence)]
            assert [history for history, _ in held] == [tokens[: at + 1] for at in range(len(tokens))]
            assert {version for _, version in held} == {self.started_under[sequence]}
            assert max(sequence.pages) < step.pages_needed <= self.sizes[0]
            if sequence.record(next_token(), 0.0, None, self.version):
                finished.append(self.scheduler.remove(sequence.request.id))
        return finished

    def run(self, *prompts, max_tokens=1):
        """Returns how many tokens it prefilled."""
        before = self.prefilled
        for number, prompt in enumerate(prompts):
            self.scheduler.add(*group(number, prompt, 1, max_tokens))
        left = len(prompts)
        while left:
            left -= len(self.step(lambda: 0))
        return self.prefilled - before


@pytest.mark.parametrize("seed", range(150))
def test_every_sequence_finishes_and_reads_its_own_tokens_under_the_weights_that_it_started_with(seed):
    """Arrivals, further turns, aborts, sleeps and weight syncs come at random."""
    rng = random.Random(seed)
    page_size = rng.choice([1, 2, 4, 8])
    pages = -(-20 // page_size) + 2 + rng.randint(0, 12)
    player = Player(pages, page_size, Limits(rng.randint(1, 8), rng.randint(1, 20)), rng.choice([None, 0]))
    words = rng.choice([2, 3, 1000])
    prompts = [rng.choices(range(words), k=rng.randint(1, 10)) for _ in range(8)]
    ids = itertools.count(step=10)
    live = {}
    while prompts or live:
        while prompts and (not live or rng.random() < 0.4):
            prompt = prompts.pop()
            for sequence in group(next(ids), prompt, rng.randint(1, 4), rng.randint(1, min(20 - len(prompt), 10))):
                live[sequence.request.id] = sequence
                player.scheduler.add(sequence)
        if rng.random() < 0.03:
            player.sleep()
        if rng.random() < 0.1:
            player.sync()
        ended = player.step(lambda: rng.randrange(words))
        for sequence in ended:
            assert live.pop(sequence.request.id) is sequence
        if live and rng.random() < 0.1:
            aborted = rng.choice(list(live))
            ended.append(live.pop(aborted))
            assert player.scheduler.remove(aborted) is ended[-1]
        prompts += [[*s.tokens.tolist(), rng.randrange(words)] for s in ended if s.length < 18 and rng.random() < 0.4]
    assert player.pool.free == pages - 1


@pytest.mark.parametrize("page_size", [1, 4, 64])
@pytest.mark.parametrize("seed", range(5))
def test_with_room_no_prefix_is_prefilled_twice(seed, page_size):
    rng = random.Random(seed)
    prompts = [rng.choices([1, 257, 2**16 + 1], k=rng.randint(1, 12)) for _ in range(30)]
    prefixes = {tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt))}
    assert Player(1000, page_size, Limits(30, 1000)).run(*prompts) == len(prefixes)


def test_the_least_recently_used_prefix_is_evicted_from_its_end_and_nothing_is_preempted():
    player = Player(pages=7, page_size=4, limits=Limits(4, 100))
    first, second, third = ([token] * 8 for token in (1, 2, 3))
    assert [player.run(prompt) for prompt in (first, second, first)] == [7, 7, 0]
    assert player.run(third, max_tokens=4) == 7  # three pages, of which two were empty
    assert [player.pool.find(np.array(prompt)).length for prompt in (first, second, third)] == [8, 4, 8]
    assert player.run([4] * 8, [5] * 8, max_tokens=5) == 14  # all six pages
    assert player.scheduler.preemptions == 0


def test_a_full_prefix_cache_makes_no_request_wait():
    player = Player(pages=9, page_size=4, limits=Limits(8, 100))
    prompts = [[token] * 3 for token in range(1, 9)]
    player.run(*prompts)
    for number, prompt in enumerate(prompts[:4]):
        player.scheduler.add(*group(number, prompt, 1, max_tokens=1))
    assert len(player.step(lambda: 0)) == 4  # as many as an empty cache admits, with a spare page for each


def test_a_preempted_sequence_prefills_only_what_was_evicted():
    player = Player(pages=8, page_size=4, limits=Limits(4, 100))
    assert player.run([1] * 4, [2] * 4, max_tokens=13) == 3 + 3 + 0  # the second's three full pages stay
    assert player.scheduler.preemptions > 0


@pytest.mark.parametrize(("soft_limit", "pages_used"), [(None, 200), (20, 20), (0, 6)])
def test_finished_sequences_enlarge_the_cache_only_to_its_soft_limit_or_twice_its_use(soft_limit, pages_used):
    player = Player(200, 4, Limits(1, 100), soft_limit)
    player.run(*([token] * 8 for token in range(150)))
    assert player.pool.high_water_mark == pages_used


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
