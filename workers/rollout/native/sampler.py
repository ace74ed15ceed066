"""Samples each sequence's next token by inverse transform sampling, from the sequence's own random number."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workers.rollout.native.sequence import Sequence

_BLOCK = 128


class Sampler:
    """Samples one token for each sequence. Build it before the model runs, so its copies to the GPU do not wait."""

    def __init__(self, sequences: list[Sequence], device: torch.device) -> None:
        settings = [sequence.sampling for sequence in sequences]
        rows = [
            (sequence.uniform, s.temperature, s.top_p, s.top_k, s.repetition_penalty)
            for sequence, s in zip(sequences, settings, strict=True)
        ]
        columns = torch.from_numpy(np.array(rows)).to(device).split(1, dim=1)  # each [rows, 1], float64
        self._uniform, temperature, self._top_p, self._top_k, self._penalty = columns
        self._greedy = temperature == 0 if any(s.temperature == 0 for s in settings) else None
        self._temperature = torch.where(temperature == 0, 1.0, temperature).float()
        self._truncates = any(s.top_p < 1 or s.top_k > 0 for s in settings)
        self._seen = None
        if any(s.repetition_penalty != 1 for s in settings):
            owners = np.repeat(np.arange(len(sequences)), [sequence.length for sequence in sequences])
            tokens = np.concatenate([sequence.tokens for sequence in sequences])
            self._seen = torch.from_numpy(np.stack([owners, tokens])).to(device)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From `logits` [rows, vocabulary] in float32 to tokens and their log-probs, each [rows]."""
        scaled = logits / self._temperature
        logprobs = scaled.log_softmax(1)
        scores = logprobs
        if self._seen is not None:
            rows, tokens = self._seen
            seen = scaled[rows, tokens]
            penalty = self._penalty[rows, 0].float()
            scaled[rows, tokens] = torch.where(seen < 0, seen * penalty, seen / penalty)
            scores = scaled.log_softmax(1)
        likeliest = None if self._greedy is None else scaled.argmax(1, keepdim=True)
        weights = scores.exp()
        del scaled, scores  # Each is as large as the logits, and the sort for top-k and top-p needs the room.
        if self._truncates:
            weights = self._truncate(weights)
        chosen = _inverse_cdf(weights, self._uniform)
        if self._greedy is not None and likeliest is not None:
            chosen = torch.where(self._greedy, likeliest, chosen)
        return chosen[:, 0], logprobs.gather(1, chosen)[:, 0]

    def _truncate(self, probs: Tensor) -> Tensor:
        """Zeroes `probs` [rows, vocabulary] outside the top k, then outside the top p of what is left."""
        vocabulary = probs.shape[1]
        ranked = probs.sort(1, descending=True).values
        top_k = torch.where(self._top_k > 0, self._top_k, vocabulary).clamp(max=vocabulary).long()
        mass = ranked.masked_fill(ranked < ranked.gather(1, top_k - 1), 0).cumsum(1)
        reaches_p = torch.searchsorted(mass, (self._top_p * mass[:, -1:]).float())
        last = torch.where(self._top_p < 1, reaches_p.minimum(top_k - 1), top_k - 1)
        return probs.masked_fill_(probs < ranked.gather(1, last), 0)


def _inverse_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    """The token [rows, 1] at which the running sum of `weights` [rows, vocabulary] passes `uniform` [rows, 1].

    It finds a block and then a token in it, so that the running sums are short and can be in float64.
    """
    rows, vocabulary = weights.shape
    if vocabulary % _BLOCK:
        weights = F.pad(weights, (0, -vocabulary % _BLOCK))
    blocks = weights.view(rows, -1, _BLOCK)
    block, fraction_in_block = _find(blocks.sum(2), uniform)
    block_weights = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    offset, _ = _find(block_weights, fraction_in_block)
    return (block * _BLOCK + offset).clamp(max=vocabulary - 1)


def _find(weights: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Which of `weights` [rows, n] holds the point at `fraction` [rows, 1] of their sum, and how far into it."""
    weights = weights.double()
    ends = weights.cumsum(1)
    point = fraction.clamp(0, 1 - 1e-12) * ends[:, -1:]
    index = torch.searchsorted(ends, point, right=True).clamp(max=weights.shape[1] - 1)
    return index, 1 - (ends.gather(1, index) - point) / weights.gather(1, index)
