"""The native engine's device side. A step is schedule, launch, record."""

import logging
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from transformers import PreTrainedModel

from rlcore.errors import UserError, first_line
from rlcore.types import Completion
from workers.cluster import heartbeat
from workers.cluster.causes import is_out_of_memory
from workers.memory.transfers import Download
from workers.model.head import LogitTransform
from workers.rollout.native.decoding.decoder import Decoder
from workers.rollout.native.limits import Work
from workers.rollout.native.runners import Runner
from workers.rollout.native.scheduling.pages import PagePool
from workers.rollout.native.scheduling.scheduler import Scheduler
from workers.rollout.native.scheduling.sequence import Sequence
from workers.rollout.native.scheduling.states import StatePool
from workers.rollout.native.scheduling.step import SampledTokens, Step
from workers.rollout.native.sizing import CacheSizer
from workers.rollout.native.weights import EngineWeights
from workers.weight_sync.buckets import Bucket

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Launched:
    """A step that the device has queued, and whose tokens have not been recorded."""

    step: Step
    sampled: Download
    weight_version: int


class EngineCore:
    """Generates tokens for a batch of requests. Not thread-safe: every call comes from the device's thread.

    On a GPU the host runs ahead: it launches a step before it reads the tokens of the one before, so the GPU always has
    work. All of that work is on one stream, so new weights and a freed cache take effect after the launched step.
    """

    def __init__(
        self, model: PreTrainedModel, transform: LogitTransform, runner: Runner, scheduler: Scheduler, sizer: CacheSizer
    ) -> None:
        self.model = model
        self.runner = runner
        self.scheduler = scheduler
        self.limits = scheduler.limits
        self.weights = EngineWeights(model)
        self.runs_ahead = model.device.type == "cuda"  # A CPU has done a step when its launch returns.
        self.out_of_memory_errors = 0
        self.prefilled_tokens = 0  # so far. A prompt's last token is not among them, since decoding feeds it in
        self.decode_passes = 0
        self._work = Work()
        self.decoder = Decoder(model, transform, runner, sizer, self.limits, self._work)
        self._sizer = sizer
        self._launched: _Launched | None = None
        self._weight_version = 0
        self._has_had_training_request = False  # since the last weight sync
        self._planned_pages = 0
        self._has_cache = False

    def add(self, sequence: Sequence) -> None:
        if sequence.sampling.for_training and not self._has_had_training_request:
            # A resumed run lacks what a validation has cached since the sync, and cached keys differ by rounding.
            self.scheduler.drop_prefixes()
            self._has_had_training_request = True
        self.scheduler.add(sequence)

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Launches a pass over every running sequence. Returns those that finished. An error drops every request."""
        try:
            self.weights.check_loaded()
            finished = []
            if self._launched and (self._launched.step.is_drafting or self.scheduler.would_draft):
                finished += self.finish_step()  # A draft starts from the newest tokens.
            launched = self._shrink_until_it_fits(self._launch)
            finished += self.finish_step()
            self._launched = launched
            if not self.runs_ahead or not self.scheduler.running:
                finished += self.finish_step()
            return finished
        except Exception:
            self._launched = None
            self.scheduler.clear()
            raise

    def finish_step(self) -> list[Completion]:
        """Waits for the launched step, if there is one, and records its tokens. Returns the sequences that finished."""
        launched = self._launched
        if launched is None:
            return []
        self._launched = None
        return self.scheduler.record(launched.step, SampledTokens(*launched.sampled.wait()), launched.weight_version)

    def abort(self, request_id: int) -> list[Completion]:
        """The request ends with the tokens that have been recorded."""
        sequence = self.scheduler.remove(request_id)
        if not self.scheduler.running:
            self._launched = None
        return [sequence.completion("abort")] if sequence else []

    def allocate_cache(self, pages: int) -> None:
        """Replaces the cache with an empty one of `pages`, or of fewer if memory has ever run out."""
        self.free_cache()
        self._planned_pages = pages
        self._shrink_until_it_fits(self._ensure_cache)

    def free_cache(self) -> None:
        """Frees the KV cache and its prefixes. Every running sequence goes back to the queue, to be prefilled again."""
        self._launched = None
        self.scheduler.replace_pool(PagePool(0, self._sizer.page_size))
        self.runner.allocate(0)
        if self.runner.states:
            self.decoder.release()  # The CUDA graphs hold the states' addresses.
            self.runner.states.allocate(0)
        self._has_cache = False

    def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """Running sequences go on with the keys that they have, but no other sequence gets any of the old ones."""
        self.scheduler.drop_prefixes()
        self._has_had_training_request = False
        if self.runner.images:
            self.runner.images.encoder.note_new_weights()
        self.weights.load(buckets)
        self._weight_version = version

    def release_weights(self) -> None:
        """Frees the parameters, and the CUDA graphs that hold their addresses."""
        self.decoder.release()
        self.weights.release()

    def _ensure_cache(self) -> None:
        if self._has_cache:
            return
        self._work.begin("cache allocation")
        pages = min(self._planned_pages, self.limits.cache_pages or self._planned_pages)
        self.runner.allocate(pages)
        states = None
        if self.runner.states:
            states = StatePool(self._sizer.states(pages), self._sizer.soft_state_limit)
            self.runner.states.allocate(states.size)
        self.scheduler.replace_pool(PagePool(pages, self._sizer.page_size, self._sizer.soft_limit), states)
        self._has_cache = True

    def _launch(self) -> _Launched | None:
        """Schedules a step and queues its work. It changes no sequence's tokens, so it can be retried."""
        heartbeat.beat()
        self._ensure_cache()
        self._work.begin("cache allocation")
        step = self.scheduler.schedule()
        if step is None:
            return None
        self.runner.reserve(step.pages_needed)
        if self.runner.states:
            self.runner.states.reserve(step.states_needed)

        for prefills in step.admission.prefill_passes:
            heartbeat.beat()  # A batch of prompts may take many passes.
            self._work.begin("prefill", sum(len(prefill.token_ids) for prefill in prefills))
            self.runner.prefill(prefills, keys_at_once=self.limits.prefill_tokens)
        self.prefilled_tokens += step.admission.prefill_tokens

        self._work.begin("decoding", step.decode.sequences)
        self.runner.prepare(step)
        sampled = self.decoder.launch(step.decode)
        self.decode_passes += 1
        return _Launched(step, sampled, self._weight_version)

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
        stage = self._work.stage
        change = self.limits.shrink(
            stage,
            self._work.size,
            sequences=self.scheduler.running,
            cache_pages=self.runner.allocated_pages,
            fewest_pages=self._sizer.fewest_pages,
        )
        self.free_cache()
        self.decoder.release()  # Their memory pool is as large as the largest batch so far needed.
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
