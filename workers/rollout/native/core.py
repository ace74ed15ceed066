"""The native engine's device side. A step is schedule, run, record."""

from collections.abc import Iterable

import torch
from transformers import PreTrainedModel

from rlcore.types import Completion, Request
from workers.cluster import heartbeat
from workers.model.head import LogitTransform
from workers.rollout.native.blocked import BlockedWeights
from workers.rollout.native.pages import PagePool
from workers.rollout.native.runners import Runner
from workers.rollout.native.sampler import Sampler
from workers.rollout.native.scheduler import Scheduler
from workers.rollout.native.sequence import Sequence
from workers.rollout.native.weights import EngineWeights
from workers.weights import Bucket

# Bounds the logits, and the sampler's copies of them, that exist at once.
_ROWS_SAMPLED_AT_ONCE = 256


class EngineCore:
    """Not thread-safe: every call comes from the device's thread."""

    def __init__(self, model: PreTrainedModel, transform: LogitTransform, runner: Runner, scheduler: Scheduler) -> None:
        self.model, self.runner, self.scheduler = model, runner, scheduler
        self._transform, self._device = transform, model.device
        self.blocked, self._weight_version = BlockedWeights(model), 0
        self.weights = EngineWeights(model)

    def add(self, request: Request) -> None:
        self.scheduler.add(Sequence(request))

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Gives every running sequence one token. Returns those that finished."""
        heartbeat.beat()
        self.weights.check_loaded()
        step = self.scheduler.schedule()
        if not step.decode:
            return []
        sequences, size = step.decode, _ROWS_SAMPLED_AT_ONCE
        samplers = [Sampler(sequences[at : at + size], self._device) for at in range(0, len(sequences), size)]
        draws = [
            sample(self._logits(hidden))
            for sample, hidden in zip(samplers, self.runner.run(step).split(size), strict=True)
        ]
        tokens, logprobs = (torch.cat(parts).tolist() for parts in zip(*draws, strict=True))

        finished = []
        for sequence, token, logprob in zip(sequences, tokens, logprobs, strict=True):
            if reason := sequence.record(token, logprob, self._weight_version):
                self.scheduler.remove(sequence.request.id)
                finished.append(sequence.completion(reason))
        return finished

    def abort(self, request_id: int) -> list[Completion]:
        sequence = self.scheduler.remove(request_id)
        return [sequence.completion("abort")] if sequence else []

    def resize_cache(self, pages: int, page_size: int) -> None:
        self.scheduler.replace_pool(PagePool(pages, page_size))
        self.runner.allocate(pages)

    def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        self.scheduler.drop_shared_prefill()
        self.blocked.drop()
        self.weights.load(buckets)
        self._weight_version = version

    def release_weights(self) -> None:
        """Frees the parameters, and the CUDA graphs that hold their addresses."""
        self.runner.drop_graphs()
        self.weights.release()

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """From `hidden` [rows, hidden] to [rows, vocabulary]."""
        return self._transform(self._transform.project(self.model.get_output_embeddings(), hidden))
