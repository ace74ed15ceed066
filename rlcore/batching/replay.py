"""Which tokens the engine kept and which it penalised at each position, as masks over the vocabulary."""

from bisect import bisect_left, bisect_right

import numpy as np
import torch
from torch import Tensor

from rlcore.batching.batch import PENALTY_STARTS, Batch, offsets_of, spans


class ReplayMasks:
    """Holds a micro-batch's record on the device, and expands it for a few response tokens at a time.

    Making a mask does not wait for the device.
    """

    def __init__(self, batch: Batch, device: torch.device, tokens: Tensor | None = None) -> None:
        """With `tokens` [n], it holds only those response tokens, in order. Those of one row must be neighbours."""
        self.penalty = batch.repetition_penalty
        self._device = device
        self._kept_sizes = None
        if batch.kept_sets is not None:
            kept_sets = batch.kept_sets if tokens is None else batch.kept_sets.runs(_runs_of(tokens))
            self._kept_offsets = np.concatenate([[0], kept_sets.sizes.cumsum(dtype=np.int64)])
            self._kept_sizes = torch.tensor(kept_sets.sizes).long().to(device)
            self._kept_ids = torch.tensor(kept_sets.ids).to(device)
        if self.penalty != 1:
            # These are indices into the batch's token ids, with one entry for each response token.
            lengths = batch.response_lengths
            self._own_index = spans(batch.offsets[:-1] + batch.prompt_lengths, lengths).numpy()
            first_penalised = batch.offsets[:-1].repeat_interleave(lengths) + batch.columns.get(PENALTY_STARTS, 0)
            if tokens is not None:
                self._own_index = self._own_index[tokens.numpy()]
                first_penalised = first_penalised[tokens]
            starts, run_lengths = first_penalised.unique_consecutive(return_counts=True)
            self._run_starts = starts.tolist()
            self._run_offsets = offsets_of(run_lengths).tolist()
            self._token_ids = batch.token_ids.to(device)

    def kept(self, start: int, end: int, labels: Tensor, vocabulary: int) -> Tensor | None:
        """Marks the tokens that could be sampled at the response tokens from `start` up to `end`: [tokens, vocabulary].

        `labels` [tokens, 1] were sampled there, so they are always marked. Returns None if nothing was truncated.
        """
        if self._kept_sizes is None:
            return None
        sizes = self._kept_sizes[start:end]
        ids = self._kept_ids[int(self._kept_offsets[start]) : int(self._kept_offsets[end])]
        rows = torch.repeat_interleave(sizes, output_size=len(ids))
        mask = (sizes == 0)[:, None].repeat(1, vocabulary)
        mask.view(-1).scatter_(0, rows * vocabulary + ids, True)
        return mask.scatter_(1, labels, True)

    def penalised(self, start: int, end: int, vocabulary: int) -> Tensor | None:
        """Marks the earlier tokens that were penalised at each of those response tokens: [tokens, vocabulary]."""
        if self.penalty == 1:
            return None
        mask = torch.empty(end - start, vocabulary, dtype=torch.bool, device=self._device)
        offsets = self._run_offsets
        # A run is the neighbouring tokens of one row whose penalty begins at the same token.
        for run in range(bisect_right(offsets, start) - 1, bisect_left(offsets, end)):
            first = max(offsets[run], start)
            count = min(offsets[run + 1], end) - first
            context = self._token_ids[self._run_starts[run] : int(self._own_index[first]) + count]
            positions = torch.arange(len(context), device=self._device)
            first_seen = positions.new_full((vocabulary,), len(context)).scatter_reduce_(0, context, positions, "amin")
            torch.lt(first_seen, positions[-count:, None], out=mask[first - start : first - start + count])
        return mask


def _runs_of(indices: Tensor) -> list[tuple[int, int]]:
    """The start and the end of each run of consecutive numbers in `indices` [n]."""
    runs = indices.tensor_split((indices.diff() != 1).nonzero()[:, 0] + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]
