"""The native engine's device side. A step is schedule, run, record."""

import logging
import traceback
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import torch
from transformers import PreTrainedModel

from rlcore.errors import UserError, first_line
from rlcore.types import Completion
from workers.cluster import heartbeat
from workers.cluster.causes import is_out_of_memory
from workers.model.head import LogitTransform
from workers.rollout.native.limits import Stage
from workers.rollout.native.pages import PagePool
from workers.rollout.native.runners import Runner
from workers.rollout.native.sampling.interface import SamplerInputs, sampler_for
from workers.rollout.native.scheduler import Scheduler
from workers.rollout.native.sequence import Sequence
from workers.rollout.native.sizing import CacheSizer
from workers.rollout.native.weights import EngineWeights
from workers.weight_sync.buckets import Bucket

_Result = TypeVar("_Result")
_SampledToken = tuple[Sequence, int, float, np.ndarray]  # a sequence, its next token, its log-prob and its kept set


class EngineCore:
    """Generates tokens for a batch of requests. Not thread-safe: every call comes from the device's thread."""

    def __init__(
        self, model: PreTrainedModel, transform: LogitTransform, runner: Runner, scheduler: Scheduler, sizer: CacheSizer
    ) -> None:
        self.model = model
        self.runner = runner
        self.scheduler = scheduler
        self.limits = scheduler.limits
        self.weights = EngineWeights(model)
        self.out_of_memory_errors = 0
        self.prefilled_tokens = 0  # so far. A prompt's last token is not among them, since decoding feeds it in
        self._transform = transform
        self._sizer = sizer
        self._device = model.device
        self._sample = sampler_for(model.device)
        self._weight_version = 0
        self._has_had_training_request = False  # since the last weight sync
        self._planned_pages = 0
        self._has_cache = False
        self._stage: tuple[Stage, int] = ("cache allocation", 0)  # the work in progress, and its tokens or rows

    def add(self, sequence: Sequence) -> None:
        if sequence.sampling.for_training and not self._has_had_training_request:
            # A resumed run lacks what a validation has cached since the sync, and cached keys differ by rounding.
            self.scheduler.drop_prefixes()
            self._has_had_training_request = True
        self.scheduler.add(sequence)

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Gives every running sequence one token. Returns those that finished. An error drops every request."""
        try:
            self.weights.check_loaded()
            sampled = self._shrink_until_it_fits(self._run_step)
        except Exception:
            self.scheduler.clear()
            raise

        finished = []
        for sequence, token, logprob, kept_ids in sampled:
            if reason := sequence.record(token, logprob, kept_ids, self._weight_version):
                self.scheduler.remove(sequence.request.id)
                finished.append(sequence.completion(reason))
        return finished

    def abort(self, request_id: int) -> list[Completion]:
        sequence = self.scheduler.remove(request_id)
        return [sequence.completion("abort")] if sequence else []

    def allocate_cache(self, pages: int) -> None:
        """Replaces the cache with an empty one of `pages`, or of fewer if memory has ever run out."""
        self.free_cache()
        self._planned_pages = pages
        self._shrink_until_it_fits(self._ensure_cache)

    def free_cache(self) -> None:
        """Frees the KV cache and its prefixes. Every running sequence goes back to the queue, to be prefilled again."""
        self.scheduler.replace_pool(PagePool(0, self._sizer.page_size))
        self.runner.allocate(0)
        self._has_cache = False

    def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """Running sequences go on with the keys that they have, but no other sequence gets any of the old ones."""
        self.scheduler.drop_prefixes()
        self._has_had_training_request = False
        self.weights.load(buckets)
        self._weight_version = version

    def release_weights(self) -> None:
        """Frees the parameters, and the CUDA graphs that hold their addresses."""
        self.runner.drop_graphs()
        self.weights.release()

    def _ensure_cache(self) -> None:
        if self._has_cache:
            return
        self._stage = ("cache allocation", 0)
        pages = min(self._planned_pages, self.limits.cache_pages or self._planned_pages)
        self.runner.allocate(pages)
        self.scheduler.replace_pool(PagePool(pages, self._sizer.page_size, self._sizer.soft_limit))
        self._has_cache = True

    def _run_step(self) -> list[_SampledToken]:
        """Samples the next tokens without changing any sequence's tokens or random state, so it can be retried."""
        heartbeat.beat()
        self._ensure_cache()
        self._stage = ("cache allocation", 0)
        step = self.scheduler.schedule()
        sequences = step.decode
        if not sequences:
            return []
        self.runner.reserve(step.pages_needed)

        rows = min(len(sequences), self.limits.sampled_rows)
        self._stage = ("sampling", rows)
        inputs = [self._sampler_inputs(sequences[start : start + rows]) for start in range(0, len(sequences), rows)]

        for prefills in step.prefill_passes:
            heartbeat.beat()  # A long prompt may take many passes.
            self._stage = ("prefill", sum(len(prefill.token_ids) for prefill in prefills))
            self.runner.prefill(prefills, keys_at_once=self.limits.prefill_tokens)
        self.prefilled_tokens += step.prefill_tokens

        self._stage = ("decoding", len(sequences))
        hidden = self.runner.decode(sequences, step.copied_slots())

        self._stage = ("sampling", rows)
        sampled = [self._sample(self._logits(part), own) for own, part in zip(inputs, hidden.split(rows), strict=True)]
        tokens = torch.cat([part.tokens for part in sampled]).tolist()
        logprobs = torch.cat([part.logprobs for part in sampled]).tolist()
        kept = []
        for part in sampled:
            sizes = part.kept_sizes.tolist()
            ids = np.zeros((len(sizes), 0), np.int32) if part.kept_ids is None else part.kept_ids.cpu().numpy()
            kept += [row[:size].copy() for row, size in zip(ids, sizes, strict=True)]
        return list(zip(sequences, tokens, logprobs, kept, strict=True))

    def _sampler_inputs(self, sequences: list[Sequence]) -> SamplerInputs:
        settings = [sequence.sampling for sequence in sequences]
        seen = None
        if any(s.repetition_penalty != 1 for s in settings):
            longest = max(sequence.length for sequence in sequences)
            seen = torch.from_numpy(np.stack([np.resize(s.tokens, longest) for s in sequences])).to(self._device)
        return SamplerInputs(
            uniform=torch.tensor([s.uniform for s in sequences], dtype=torch.float64, device=self._device),
            temperature=torch.tensor([s.temperature for s in settings], dtype=torch.float32, device=self._device),
            top_p=torch.tensor([s.top_p for s in settings], dtype=torch.float32, device=self._device),
            top_k=torch.tensor([min(s.top_k, 2**30) for s in settings], dtype=torch.int32, device=self._device),
            penalty=torch.tensor([s.repetition_penalty for s in settings], dtype=torch.float32, device=self._device),
            replays=torch.tensor([s.replay for s in settings], device=self._device),
            seen=seen,
            truncates=any(s.truncates for s in settings),
        )

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """From `hidden` [rows, hidden] to [rows, vocabulary]."""
        return self._transform(self._transform.project(self.model.get_output_embeddings(), hidden))

    def _shrink_until_it_fits(self, work: Callable[[], _Result]) -> _Result:
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # Their variables hold the failed work's tensors.
                self._shrink(error)

    def _shrink(self, error: Exception) -> None:
        """Lowers one limit, and throws away all that the failed work may have left half written."""
        self.out_of_memory_errors += 1
        stage, size = self._stage
        change = self.limits.shrink(
            stage,
            size,
            sequences=self.scheduler.running,
            cache_pages=self.runner.allocated_pages,
            fewest_pages=self._sizer.fewest_pages,
        )
        self.free_cache()
        self.runner.drop_graphs()  # Their memory pool is as large as the largest batch so far needed.
        self._sizer.memory.release()
        if change is None:
            raise UserError(
                f"Generation ran out of memory in {stage}, even for a single sequence: {first_line(error)[:300]}\n"
                "Lower data.max_prompt_length or data.max_response_length, turn on param_offload and "
                "optimizer_offload, or stop other processes that use the device."
            ) from error
        logging.getLogger(__name__).warning(
            "Generation ran out of memory in %s. It continues with %s. No request is lost.", stage, change
        )
