"""A request in progress."""

import random

import numpy as np

from rlcore.batching.kept_sets import KeptSets
from rlcore.types import Completion, FinishReason, Request
from workers.rollout.stop_strings import StopMatcher


class Sequence:
    """A request and its tokens so far. The cache holds all but the last token, which the next step feeds in."""

    def __init__(self, request: Request, stop_matcher: StopMatcher | None = None) -> None:
        self.request = request
        self.sampling = request.sampling
        self._stop_matcher = stop_matcher
        self.length = len(request.prompt_ids)
        self.pages: list[int] = []
        self.cached_tokens: int | None = None  # of the prompt, when the sequence first started
        self._tokens = np.empty(self.length + self.sampling.max_tokens, np.int64)
        self._tokens[: self.length] = request.prompt_ids
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._kept_ids: list[np.ndarray] = []
        # The n-th token takes the n-th number of this stream, whatever else is in the batch.
        self._random = random.Random(request.seed)
        self.uniform = self._random.random()

    @property
    def tokens(self) -> np.ndarray:
        return self._tokens[: self.length]

    @property
    def last_token(self) -> int:
        return int(self._tokens[self.length - 1])

    def record(self, token: int, logprob: float, kept_ids: np.ndarray, weight_version: int) -> FinishReason | None:
        if self.sampling.records_kept_sets:
            self._kept_ids.append(kept_ids)
        self._tokens[self.length] = token
        self.length += 1
        self._logprobs.append(logprob)
        self._versions.append(weight_version)
        self.uniform = self._random.random()
        if token in self.sampling.stop_ids or (self._stop_matcher and self._stop_matcher.read([token])):
            return "stop"
        return "length" if self.length == len(self._tokens) else None

    def completion(self, reason: FinishReason) -> Completion:
        response = self.tokens[len(self.request.prompt_ids) :].tolist()
        kept_sets = None
        if self.sampling.records_kept_sets:
            sizes = np.array(list(map(len, self._kept_ids)), np.int16)
            kept_sets = KeptSets(sizes, np.concatenate([np.zeros(0, np.int32), *self._kept_ids]))
        return Completion(
            self.request.id, response, self._logprobs, self._versions, reason, self.cached_tokens or 0, kept_sets
        )
