"""Inverse transform sampling in plain torch: the penalty, the temperature, top-k and then top-p, as in transformers.

Tokens that tie with the last one that top-k or top-p keeps are kept too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore.types import MOST_KEPT_IDS
from workers.rollout.native.sampling.interface import Sampled, SamplerInputs

_BLOCK = 128


def sample(logits: Tensor, inputs: SamplerInputs) -> Sampled:
    """A `Sampler`. `logits` is [rows, vocabulary]."""
    is_greedy = inputs.temperature[:, None] == 0
    scores = logits.div_(torch.where(is_greedy, 1.0, inputs.temperature[:, None]))
    logprobs = _log_softmax(scores)
    penalised_logprobs = logprobs
    if inputs.seen is not None:
        seen = scores.gather(1, inputs.seen)
        penalty = inputs.penalty[:, None]
        scores.scatter_(1, inputs.seen, torch.where(seen < 0, seen * penalty, seen / penalty))
        penalised_logprobs = _log_softmax(scores)
    weights = penalised_logprobs.exp()

    sizes = torch.zeros_like(inputs.top_k)
    kept_ids = None
    if inputs.truncates:
        is_kept, kept_ids = _truncate(scores, weights, inputs)
        weights *= is_kept
        counts = is_kept.sum(1, dtype=torch.int32)
        records = inputs.replays & ((inputs.top_p < 1) | (inputs.top_k > 0))
        sizes = torch.where(records & (counts <= MOST_KEPT_IDS), counts, 0)

    tokens = torch.where(is_greedy, scores.argmax(1, keepdim=True), _inverse_cdf(weights, inputs.uniform[:, None]))
    replayed = penalised_logprobs.gather(1, tokens)[:, 0]
    if inputs.truncates:
        replayed = replayed - torch.where(sizes > 0, weights.sum(1).log(), 0)
    return Sampled(
        tokens[:, 0], torch.where(inputs.replays, replayed, logprobs.gather(1, tokens)[:, 0]), sizes, kept_ids
    )


def _log_softmax(scores: Tensor) -> Tensor:
    """Of `scores` [rows, vocabulary]. On a CPU, torch's own can be off by nearly 1e-4 over a large vocabulary."""
    return scores - scores.logsumexp(1, keepdim=True)


def _truncate(scores: Tensor, probabilities: Tensor, inputs: SamplerInputs) -> tuple[Tensor, Tensor]:
    """Keeps the top k, and then the top p of what is left. `scores` and `probabilities` are [rows, vocabulary].

    Returns which tokens are kept [rows, vocabulary], and the likeliest ids [rows, MOST_KEPT_IDS].
    """
    vocabulary = scores.shape[1]
    top_p = inputs.top_p[:, None]
    top_k = torch.where(inputs.top_k > 0, inputs.top_k, vocabulary).clamp(max=vocabulary).long()[:, None]
    ranked, order = scores.sort(1, descending=True)
    mass = probabilities.gather(1, order).masked_fill_(ranked < ranked.gather(1, top_k - 1), 0).cumsum_(1)
    reaches_p = torch.searchsorted(mass, top_p * mass[:, -1:])
    last = torch.where(top_p < 1, reaches_p.minimum(top_k - 1), top_k - 1)
    likeliest = F.pad(order[:, :MOST_KEPT_IDS].int(), (0, max(MOST_KEPT_IDS - vocabulary, 0)))
    return scores >= ranked.gather(1, last), likeliest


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
