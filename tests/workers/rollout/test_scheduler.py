import itertools
import random

import numpy as np
import pytest

from rlcore.types import Request, SamplingParams
from workers.rollout.native.limits import Limits
from workers.rollout.native.scheduling.drafts import Drafter
from workers.rollout.native.scheduling.pages import SCRATCH_PAGE, PagePool
from workers.rollout.native.scheduling.scheduler import Scheduler
from workers.rollout.native.scheduling.sequence import Sequence
from workers.rollout.native.scheduling.states import FEWEST_STATES, RESERVED_STATES, ZERO_STATE, StatePool
from workers.rollout.native.scheduling.step import SampledTokens


def group(first_id, prompt, samples, max_tokens=4, **sampling):
    return [
        Sequence(Request(first_id + i, prompt, SamplingParams(max_tokens, **sampling), first_id + i))
        for i in range(samples)
    ]


class Player:
    """Runs a scheduler's steps on a cache whose slots hold the history of a token, and the weights that made it.

    Like a device, it knows a row's tokens and pages only from what the steps tell it. With `states`, it is a
    hybrid model, whose recurrent states are histories too.
    """

    def __init__(self, pages, page_size, limits, soft_limit=None, drafter=None, runs_ahead=False, states=0):
        self.scheduler = Scheduler(limits, drafter=drafter)
        self.state_slots = states
        self.slot_of_row = {}
        self.sizes = (pages, page_size, soft_limit)
        self.runs_ahead = runs_ahead
        self.version = 0
        self.prefilled = 0
        self.started_under = {}  # by admission
        self.tokens = {}  # by row
        self.table = {}  # by row and column
        self.launched = None
        self.sleep()

    def sleep(self):
        self.pool = PagePool(*self.sizes)
        self.state_pool = StatePool(self.state_slots, self.sizes[2]) if self.state_slots else None
        self.scheduler.replace_pool(self.pool, self.state_pool)
        self.cache = {}
        self.states = {ZERO_STATE: ((), float("inf"))}

    def sync(self):
        self.scheduler.drop_prefixes()
        self.version += 1

    def slots(self, row, length):
        size = self.pool.page_size
        pages = [self.table[row, at // size] for at in range(length)]
        assert SCRATCH_PAGE not in pages
        return [page * size + at % size for at, page in enumerate(pages)]

    def compute(self, slots, token):
        """A key is as old as the oldest key that it was computed from."""
        earlier = [self.cache[slot] for slot in slots[:-1]]
        history = tuple(tokens[-1] for tokens, _ in earlier)
        assert [tokens for tokens, _ in earlier] == [history[: at + 1] for at in range(len(history))]
        self.cache[slots[-1]] = ((*history, token), min([self.version, *(version for _, version in earlier)]))

    def recur(self, source, target, slots, tokens):
        """Feeds in `tokens`. The state must then be as the last of the keys in `slots` is."""
        history, version = self.states[source]
        self.states[target] = ((*history, *tokens), min(version, self.version))
        assert self.states[target] == self.cache[slots[-1]]
        assert RESERVED_STATES <= target < self.state_pool.high_water_mark <= self.state_slots

    def step(self, next_token):
        """`next_token` takes a random number. Returns the completions."""
        finished = []
        if self.launched and (self.launched[0].is_drafting or self.scheduler.would_draft):
            finished += self.record()
        step = self.scheduler.schedule()
        assert step or self.launched or finished, "a deadlock"
        launched = step and (step, self.launch(step, next_token), self.version)
        finished += self.record()
        self.launched = launched
        return finished if self.runs_ahead else finished + self.record()

    def record(self):
        launched, self.launched = self.launched, None
        return self.scheduler.record(*launched) if launched else []

    def launch(self, step, next_token):
        for prefills in step.admission.prefill_passes:
            assert 0 < sum(len(prefill.token_ids) for prefill in prefills) <= self.scheduler.limits.prefill_tokens
            for prefill in prefills:
                for end, token in enumerate(prefill.token_ids.tolist(), prefill.start + 1):
                    self.compute(prefill.slots[:end].tolist(), token)
                    self.prefilled += 1
                if self.state_slots:
                    self.recur(*prefill.states, prefill.slots.tolist(), prefill.token_ids.tolist())
        self.states |= {target: self.states[source] for source, target in step.admission.state_copies}
        self.cache |= {target: self.cache[source] for source, target in step.admission.copied_slots().T.tolist()}

        decode = step.decode
        assert len(decode.rows) <= self.scheduler.limits.sequences
        self.tokens |= {row: sequence.tokens.tolist() for row, sequence in decode.new_rows.items()}
        self.table |= {(row, column): page for row, column, page in decode.new_pages.T.tolist()}
        self.slot_of_row |= {row: sequence.state for row, sequence in decode.new_rows.items()}
        fed = []
        for row, offset, draft_token in zip(decode.rows, decode.offsets, decode.draft_tokens.tolist(), strict=True):
            fed.append((*fed[-1], draft_token) if offset else tuple(self.tokens[row]))
            self.compute(self.slots(row, len(fed[-1])), fed[-1][-1])
            if self.state_slots:
                self.recur(self.slot_of_row[row], self.slot_of_row[row], self.slots(row, len(fed[-1])), fed[-1][-1:])
        assert max(map(len, fed)) == decode.longest
        sampled = [next_token(uniform) for uniform in decode.uniforms]
        for row, admission, tokens, token in zip(decode.rows, decode.admissions, fed, sampled, strict=True):
            slots = self.slots(row, len(tokens))
            held = [self.cache[slot] for slot in slots]
            assert [history for history, _ in held] == [tokens[: at + 1] for at in range(len(tokens))]
            assert {version for _, version in held} == {self.started_under.setdefault(admission, self.version)}
            assert max(slots) // self.pool.page_size < step.pages_needed <= self.sizes[0]
            self.tokens[row] = [*tokens, token]
        return SampledTokens(np.array(sampled), np.zeros(len(sampled)))

    def run(self, *prompts, max_tokens=1):
        """Returns how many tokens it prefilled."""
        before = self.prefilled
        for number, prompt in enumerate(prompts):
            self.scheduler.add(*group(number, prompt, 1, max_tokens))
        left = len(prompts)
        while left:
            left -= len(self.step(lambda _: 0))
        return self.prefilled - before


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_every_sequence_finishes_and_reads_its_own_tokens_under_the_weights_that_it_started_with(
    seed, is_hybrid, monkeypatch
):
    """Arrivals, further turns, aborts, sleeps and weight syncs come at random, with or without drafts."""
    monkeypatch.setattr("workers.rollout.native.scheduling.running._BUFFERED_TOKENS", 3)
    rng = random.Random(seed)
    page_size = rng.choice([1, 2, 4, 8])
    pages = -(-20 // page_size) + 2 + rng.randint(0, 12)
    limits = Limits(rng.randint(1, 8), rng.randint(1, 20))
    drafter = rng.choice([None, Drafter(), Drafter(spare_reads=30)])
    states = FEWEST_STATES + rng.choice([0, 1, 2, 6, 30]) if is_hybrid else 0
    drafter = None if is_hybrid else drafter
    player = Player(pages, page_size, limits, rng.choice([None, 0]), drafter, rng.random() < 0.7, states)
    words = rng.choice([2, 3, 1000])
    prompts = [rng.choices(range(words), k=rng.randint(1, 10)) for _ in range(8)]
    ids = itertools.count(step=10)
    live = {}
    while prompts or live:
        while prompts and (not live or rng.random() < 0.4):
            prompt = prompts.pop()
            max_tokens = rng.randint(1, min(20 - len(prompt), 10))
            expected = tuple(rng.choices(range(1, 12), k=rng.choice([0, 1, 5])))
            sampling = {"stop_ids": frozenset([2]), "expected_lengths": expected}
            for sequence in group(next(ids), prompt, rng.randint(1, 4), max_tokens, **sampling):
                live[sequence.request.id] = sequence
                player.scheduler.add(sequence)
        if rng.random() < 0.03:
            player.sleep()
        if rng.random() < 0.1:
            player.sync()
        ended = []
        for completion in player.step(lambda uniform: int(uniform * words)):
            ended.append(live.pop(completion.request_id))
            own = random.Random(ended[-1].request.seed)
            whole = [int(own.random() * words) for _ in range(ended[-1].sampling.max_tokens)]
            assert completion.token_ids == whole[: [*whole, 2].index(2) + 1]
        if live and rng.random() < 0.1:
            aborted = rng.choice(list(live))
            ended.append(live.pop(aborted))
            assert player.scheduler.remove(aborted) is ended[-1]
        prompts += [[*s.tokens.tolist(), rng.randrange(words)] for s in ended if s.length < 18 and rng.random() < 0.4]
    assert player.pool.free == pages - 1
    assert not is_hybrid or player.state_pool.free == states - RESERVED_STATES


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
    assert len(player.step(lambda _: 0)) == 4  # as many as an empty cache admits, with a spare page for each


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
    while step := scheduler.schedule():
        sequences = step.decode.new_rows.values()
        prefills += sum(map(len, step.admission.prefill_passes))
        decoded.append(len(sequences))
        assert len({tuple(sequence.pages[:2]) for sequence in sequences}) == 1
        for sequence in sequences:
            scheduler.remove(sequence.request.id)
    assert (prefills, decoded) == (1, [3, 3, 2])
