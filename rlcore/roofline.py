"""The roofline of each phase of a step: the larger of its compute time and its memory traffic time.

A group's prompt is computed once, and so is the prefix that all prompts share. Nothing is recomputed. Only matmuls
count as FLOPs. Only the weights, the KV cache and the optimizer's state count as memory traffic.
"""

from dataclasses import dataclass

import numpy as np

_ADAM_BYTES = 28  # a float32 weight and two moments, read and written, and the gradient read


@dataclass(frozen=True)
class Rates:
    """The measured speed of one device."""

    flops: float  # per second
    bandwidth: float  # bytes per second

    def seconds(self, flops: np.ndarray | float, traffic: np.ndarray | float) -> float:
        """Returns the roofline time for `flops` and `traffic` in bytes. Arrays [passes] give the sum over passes."""
        return float(np.maximum(flops / self.flops, traffic / self.bandwidth).sum())


@dataclass(frozen=True)
class ModelCost:
    """The sizes of a model that determine its FLOPs and memory traffic."""

    body: int  # parameters in the matmuls before the output layer
    head: int  # parameters of the output layer
    attention: int  # FLOPs for one query and one key, over all layers
    cache: int  # KV cache elements per token
    parameters: int  # all parameters
    trained: int  # trainable parameters
    width: int  # bytes per element in the compute dtype


@dataclass(frozen=True)
class Work:
    """The sizes of a set of responses and their prompts. Each array is [responses]."""

    groups: np.ndarray  # numbered from 0
    prompt_lengths: np.ndarray
    lengths: np.ndarray
    shared_prefix_tokens: int = 0  # tokens in the prefix that all prompts share

    @property
    def prompts(self) -> np.ndarray:
        """The length of each group's prompt: [groups]."""
        return self.prompt_lengths[np.unique(self.groups, return_index=True)[1]]


def forward_flops(work: Work, model: ModelCost) -> float:
    """Returns the FLOPs of one forward pass over the prompts and responses."""
    lengths = work.lengths.astype(float)
    query_key_pairs = (lengths * (work.prompt_lengths + (lengths - 1) / 2)).sum()
    return (
        _prefill_flops(work, model) + 2 * (model.body + model.head) * lengths.sum() + model.attention * query_key_pairs
    )


def update_flops(work: Work, model: ModelCost, backward_share: float) -> float:
    """Returns the FLOPs of one training pass, in which `backward_share` of the work also has a backward pass.

    The backward pass costs one forward pass for the activations' gradients, and up to one more for the trained weights.
    """
    return forward_flops(work, model) * (1 + backward_share * (1 + min(model.trained / model.parameters, 1)))


def scoring_roofline(work: Work, model: ModelCost, rates: Rates, devices: int) -> float:
    """Returns the roofline of a forward-only pass, in seconds."""
    return rates.seconds(forward_flops(work, model) / devices, _weight_bytes(model))


def update_roofline(flops: float, updates: int, model: ModelCost, rates: Rates, devices: int) -> float:
    """Returns the roofline of `updates` optimizer updates with `flops` in total, in seconds."""
    return rates.seconds(flops / devices, updates * (2 * _weight_bytes(model) + _ADAM_BYTES * model.trained / devices))


def sync_roofline(model: ModelCost, rates: Rates, devices: int) -> float:
    """Returns the roofline of copying the float32 shards into an engine's weights, in seconds."""
    return rates.seconds(0, model.parameters * (4 / devices + model.width))


def generation_roofline(work: Work, model: ModelCost, rates: Rates, devices: int, span: int) -> float:
    """Returns the roofline of generating all responses at once, in seconds. One engine uses `span` devices."""

    def sum_unfinished(lengths: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """For each decode step, the sum of `weights` [n] over the `lengths` [n] that reach it: [steps]."""
        return np.bincount(lengths, weights, minlength=work.lengths.max() + 1)[::-1].cumsum()[::-1][1:]

    longest = np.zeros(len(work.prompts), int)
    np.maximum.at(longest, work.groups, work.lengths)
    rows = sum_unfinished(work.lengths)
    weight_bytes = _weight_bytes(model) / span
    response_keys = rows * np.arange(1, len(rows) + 1)
    prompt_keys = sum_unfinished(work.lengths, work.prompt_lengths - 1)
    flops = 2.0 * (model.body + model.head) * rows + model.attention * (response_keys + prompt_keys)
    # A group reads its prompt's cache once per decode step, until its longest response ends.
    cache_bytes = model.cache * model.width * (response_keys + sum_unfinished(longest, work.prompts - 1))
    prefill = rates.seconds(_prefill_flops(work, model) / devices, weight_bytes)
    return prefill + rates.seconds(flops / devices, weight_bytes + cache_bytes / devices)


def _prefill_flops(work: Work, model: ModelCost) -> float:
    """Returns the FLOPs of prefill. A prompt's last token is left out, since the first decode step computes it."""

    def flops(prefilled: np.ndarray) -> float:
        return float((2 * model.body * prefilled + model.attention * prefilled * (prefilled + 1) / 2).sum())

    prefilled = work.prompts - 1.0
    repeated = np.sort(np.minimum(prefilled, work.shared_prefix_tokens))[:-1]
    return flops(prefilled) - flops(repeated)


def _weight_bytes(model: ModelCost) -> int:
    return (model.body + model.head) * model.width
