"""Launches decode passes: the model, the output layer and the sampler, with no wait for the device."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workers.memory.transfers import Download, upload
from workers.model.head import LogitTransform
from workers.rollout.native.decoding.graphs import GraphedDecode
from workers.rollout.native.decoding.state import DeviceState, PassKind, pack_tokens
from workers.rollout.native.limits import Limits, Work
from workers.rollout.native.runners import Runner
from workers.rollout.native.sampling.interface import Sampled, sampler_for
from workers.rollout.native.scheduling.states import SCRATCH_STATE
from workers.rollout.native.scheduling.step import DecodePass
from workers.rollout.native.sizing import CacheSizer


class Decoder:
    """A pass reads its sequences' last tokens from the device's state, and leaves the next ones there."""

    def __init__(
        self,
        model: PreTrainedModel,
        transform: LogitTransform,
        runner: Runner,
        sizer: CacheSizer,
        limits: Limits,
        work: Work,
    ) -> None:
        """It keeps `work` up to date, so that running out of memory can be put down to decoding or to sampling."""
        self._output_layer = model.get_output_embeddings()
        self._transform = transform
        self._runner = runner
        self._limits = limits
        self._work = work
        self._device = model.device
        self._longest_sequence = sizer.longest_sequence
        self._state = DeviceState(limits.sequences, sizer.longest_sequence, sizer.page_size, model.device)
        self._sample = sampler_for(model.device)
        self._graphs: GraphedDecode | None = None
        self._sequences = 0  # in the pass that is being launched

    def use_graphs(self) -> bool:
        """Decodes under CUDA graphs from now on, if the model allows it. Call it while there is no cache."""
        graphs = GraphedDecode(self._run, self._device)
        states = self._runner.states
        self._runner.allocate(1)
        if states:
            states.allocate(SCRATCH_STATE + 1)
        if graphs.can_capture(PassKind(self._longest_sequence, truncates=False, penalises=False)):
            self._graphs = graphs
        self._runner.allocate(0)
        if states:
            states.allocate(0)
        return self._graphs is not None

    def release(self) -> None:
        """Frees the CUDA graphs and the larger part of the state, which come back as needed. Nothing may be running."""
        if self._graphs:
            self._graphs.drop()
        self._state.free_history()

    def launch(self, decode: DecodePass) -> Download:
        """Queues a pass. The download has the fields of `SampledTokens`."""
        self._sequences = decode.sequences
        self._state.update(decode)
        packed = pack_tokens(decode)
        kind = PassKind(decode.longest, decode.truncates, decode.penalises)
        if self._graphs:
            sampled = self._graphs(packed, replace(kind, longest=self._longest_sequence))
        else:
            sampled = self._run(upload(packed, self._device), kind)
        results = [sampled.tokens, sampled.logprobs]
        if decode.records_kept_sets and sampled.kept_ids is not None:
            results += [sampled.kept_sizes, sampled.kept_ids]
        return Download([result[: len(decode.rows)] for result in results])

    def _run(self, packed: Tensor, kind: PassKind) -> Sampled:
        """A `Decode`."""
        self._work.begin("decoding", self._sequences)
        inputs = self._state.read(packed, kind)
        hidden = self._runner.decode(inputs)

        rows = min(len(hidden), self._limits.sampled_rows)
        self._work.begin("sampling", rows)
        parts = [slice(start, start + rows) for start in range(0, len(hidden), rows)]
        sampled = _join(
            [self._sample(self._logits(hidden[part]), self._state.sampler_inputs(inputs, part, kind)) for part in parts]
        )
        self._state.advance(inputs, sampled.tokens)
        return sampled

    def _logits(self, hidden: Tensor) -> Tensor:
        """From `hidden` [rows, hidden] to [rows, vocabulary]."""
        return self._transform(self._transform.project(self._output_layer, hidden))


def _join(parts: list[Sampled]) -> Sampled:
    if len(parts) == 1:
        return parts[0]
    kept_ids = [part.kept_ids for part in parts if part.kept_ids is not None]
    return Sampled(
        tokens=torch.cat([part.tokens for part in parts]),
        logprobs=torch.cat([part.logprobs for part in parts]),
        kept_sizes=torch.cat([part.kept_sizes for part in parts]),
        kept_ids=torch.cat(kept_ids) if kept_ids else None,
    )
