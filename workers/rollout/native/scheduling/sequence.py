"""A request in progress."""

import random

import numpy as np

from rlcore.batching.content import content_ids
from rlcore.batching.kept_sets import KeptSets
from rlcore.types import Completion, FinishReason, Request
from workers.rollout.stop_strings import StopMatcher


class Sequence:
    """A request and its tokens so far. The cache holds all but the last token, which the next step feeds in.

    While it runs, its newest tokens are in the `RunningBatch`, whose `flush` moves them here.
    """

    def __init__(self, request: Request, stop_matcher: StopMatcher | None = None) -> None:
        self.request = request
        self.sampling = request.sampling
        self.stop_matcher = stop_matcher
        self.prompt_length = len(request.prompt_ids)
        self.length = self.prompt_length
        self.max_length = self.prompt_length + self.sampling.max_tokens
        self.pages: list[int] = []
        self.state = 0  # while it runs, the slot of a hybrid model's recurrent state
        self.position_offset: int | None = None  # after its images, the rotary position less the index, once known
        self.cached_tokens: int | None = None  # of the prompt, when the sequence first started
        self._tokens = np.empty(self.max_length, np.int64)
        self._tokens[: self.length] = request.prompt_ids
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._kept_sets: list[KeptSets] = []
        # The n-th token takes the n-th number of this stream, whatever else is in the batch.
        self._random = random.Random(request.seed)
        self._uniforms: list[float] = []  # those that have been drawn for the coming tokens

    @property
    def tokens(self) -> np.ndarray:
        return self._tokens[: self.length]

    @property
    def content_ids(self) -> np.ndarray:
        """What the prefix cache compares: the tokens, with each image's content in place of its own."""
        return content_ids(self.tokens, self.request.images) if self.request.images else self.tokens

    def uniforms(self, count: int) -> list[float]:
        """The random numbers of the next `count` tokens, or of as many as the response may still have."""
        count = min(count, self.max_length - self.length)
        draw = self._random.random
        self._uniforms += [draw() for _ in range(count - len(self._uniforms))]
        return self._uniforms[:count]

    def extend(self, tokens: np.ndarray, logprobs: np.ndarray, versions: np.ndarray, kept_sets: KeptSets) -> None:
        """Appends tokens that were sampled with the next `uniforms`. The arrays are [tokens]."""
        self._tokens[self.length : self.length + len(tokens)] = tokens
        self.length += len(tokens)
        self._logprobs += logprobs.tolist()
        self._versions += versions.tolist()
        if self.sampling.records_kept_sets:
            self._kept_sets.append(kept_sets)
        del self._uniforms[: len(tokens)]

    def completion(self, reason: FinishReason) -> Completion:
        return Completion(
            request_id=self.request.id,
            token_ids=self.tokens[self.prompt_length :].tolist(),
            logprobs=self._logprobs,
            weight_versions=self._versions,
            finish_reason=reason,
            cached_tokens=self.cached_tokens or 0,
            kept_sets=KeptSets.join(self._kept_sets) if self.sampling.records_kept_sets else None,
        )
