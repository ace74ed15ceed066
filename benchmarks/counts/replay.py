"""Runs the real scheduler on answers that are known beforehand, with no model."""

import math
import random
from dataclasses import dataclass

import numpy as np

from rlcore.batching.kept_sets import KeptSets
from rlcore.checkpoint import Progress
from rlcore.pipeline.length_history import LengthHistory
from rlcore.types import Episode, Request, SamplingParams, Task, TrainingRow
from workers.rollout.native.limits import Limits
from workers.rollout.native.scheduling.drafts import Drafter
from workers.rollout.native.scheduling.pages import PagePool
from workers.rollout.native.scheduling.scheduler import Scheduler
from workers.rollout.native.scheduling.sequence import Sequence
from workers.rollout.native.scheduling.step import SampledTokens, Step

# The recipe qwen3_gsm8k_grpo on an 80 GB GPU, which leaves 48.3 GiB for a cache of 112 KiB a token.
_PAGE_SIZE = 64
_PAGES = 7065
_PROMPTS = 1024
_PROMPT_TOKENS = 100
_SAMPLES = 3
LONGEST_ANSWER = 1024
SPARE_READS = 30_000  # Qwen3-1.7B's weights are as large as this many tokens of its cache

_STOP = 2**20  # beyond any vocabulary


@dataclass(frozen=True)
class Answer:
    prompt_ids: list[int]
    token_ids: list[int]
    expected_lengths: tuple[int, ...] = ()


@dataclass
class Counts:
    steps: int = 0
    steps_with_prefill: int = 0
    prefilled_tokens: int = 0
    preemptions: int = 0


def replay(answers: list[Answer], drafter: Drafter | None = None, max_tokens: int | None = None) -> Counts:
    """Runs one step ahead, as on a GPU. The scheduler learns of an answer's end only from its last token."""
    max_tokens = max_tokens or max(len(answer.token_ids) for answer in answers) + LONGEST_ANSWER
    scheduler = Scheduler(Limits(sequences=1024, prefill_tokens=8192), drafter=drafter)
    scheduler.replace_pool(PagePool(_PAGES, _PAGE_SIZE))
    for number, answer in enumerate(answers):
        scheduler.add(_sequence(number, answer, max_tokens))
    device = _Device(answers, scheduler.limits.sequences)
    counts = Counts()
    launched: tuple[Step, SampledTokens] | None = None
    unfinished = len(answers)
    while unfinished:
        if launched and (launched[0].is_drafting or scheduler.would_draft):
            unfinished -= len(scheduler.record(*launched, weight_version=0))
            launched = None
        step = scheduler.schedule()
        if step:
            counts.steps += 1
            counts.steps_with_prefill += bool(step.admission.prefill_passes)
            counts.prefilled_tokens += step.admission.prefill_tokens
        queued = (step, device.run(step)) if step else None
        if launched:
            unfinished -= len(scheduler.record(*launched, weight_version=0))
        launched = queued
    counts.preemptions = scheduler.preemptions
    return counts


def passes_for_longest(group: list[Answer], drafter: Drafter) -> tuple[int, int]:
    """Replays a group's longest answer with the others finished. Returns its passes and its tokens."""
    *others, longest = sorted(group, key=lambda answer: len(answer.token_ids))
    unfinished = _sequence(0, longest, max_tokens=1)
    drafter.add(unfinished)  # so that the drafter keeps the group
    for answer in others:
        tokens = np.array(answer.token_ids)
        finished = _sequence(0, answer, len(tokens))
        finished.extend(tokens, np.zeros(0), np.zeros(0), KeptSets.unrecorded(0))
        drafter.add(finished)
        drafter.remove(finished)
    return replay([longest], drafter).steps, len(longest.token_ids)


def recipe_steps(median: int | None, steps: int) -> list[tuple[Counts, int]]:
    """The counts of a run's first rollouts, each with its prompts' tokens.

    The lengths are log-normal around `median`, or all the longest without one. They do not depend on the prompt.
    """
    rng = random.Random(0)
    history = LengthHistory(Progress())
    results = []
    for step in range(steps):
        answers: list[Answer] = []
        episodes = []
        for index in range(step * _PROMPTS, (step + 1) * _PROMPTS):
            task = Task([index] * _PROMPT_TOKENS, "", None, {}, index=index)
            for _ in range(_SAMPLES):
                length = int(rng.lognormvariate(math.log(median), 0.7)) if median else LONGEST_ANSWER
                tokens = [len(answers)] * min(max(length, 1), LONGEST_ANSWER)
                answers.append(Answer(task.prompt_ids, tokens, history.expected(task)))
                row = TrainingRow(task.prompt_ids, tokens, [True] * len(tokens), [], [])
                episodes.append(Episode(index, task, [row], "stop"))
        results.append((replay(answers, max_tokens=LONGEST_ANSWER), _PROMPTS * _PROMPT_TOKENS))
        history.record(episodes)
    return results


def _sequence(number: int, answer: Answer, max_tokens: int) -> Sequence:
    sampling = SamplingParams(max_tokens, stop_ids=frozenset([_STOP]), expected_lengths=answer.expected_lengths)
    return Sequence(Request(number, answer.prompt_ids, sampling, seed=0))


class _Device:
    """Samples each answer's tokens in turn, with a stop token in place of its last."""

    def __init__(self, answers: list[Answer], max_sequences: int) -> None:
        self._tokens = np.concatenate([answer.token_ids for answer in answers])
        self._starts = np.cumsum([0, *(len(answer.token_ids) for answer in answers)])
        self._tokens[self._starts[1:] - 1] = _STOP
        self._next = np.zeros(max_sequences + 1, np.int64)  # by row, where in `_tokens` it goes on

    def run(self, step: Step) -> SampledTokens:
        decode = step.decode
        for row, sequence in decode.new_rows.items():
            self._next[row] = self._starts[sequence.request.id] + sequence.length - sequence.prompt_length
        tokens = self._tokens.take(self._next[decode.rows] + decode.offsets, mode="clip")
        self._next[decode.rows] += 1
        return SampledTokens(tokens, np.zeros(len(tokens)))
