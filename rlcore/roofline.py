"""The least time that a device could take for each phase of a step: the larger of its arithmetic and its traffic.

A group's prompt is computed once, and so is what all prompts open with. Nothing is recomputed. Only matrix products
count as arithmetic, and only weights, the cache and the optimizer's state as traffic.
"""

from dataclasses import dataclass

import numpy as np

_ADAM_BYTES = 28  # a float32 weight and two moments, read and written, and the gradient read


@dataclass(frozen=True)
class Rates:
    """One device's, as measured."""

    flops: float  # a second
    bandwidth: float  # bytes a second

    def seconds(self, flops: np.ndarray | float, traffic: np.ndarray | float) -> float:
        """For arrays [passes], of each pass in turn."""
        return float(np.maximum(flops / self.flops, traffic / self.bandwidth).sum())


@dataclass(frozen=True)
class ModelCost:
    body: int  # parameters that a token is multiplied by, before the output layer
    head: int  # those of the output layer
    attention: int  # arithmetic for one query and one key, over all layers
    cache: int  # numbers that a token keeps
    parameters: int
    trained: int
    width: int  # bytes of a number in the compute type


@dataclass(frozen=True)
class Work:
    """Some responses. Each array is [responses]."""

    groups: np.ndarray  # numbered from 0
    prompt_lengths: np.ndarray
    lengths: np.ndarray
    opening: int = 0  # tokens that all the prompts begin with

    @property
    def prompts(self) -> np.ndarray:
        """Each group's prompt's length: [groups]."""
        return self.prompt_lengths[np.unique(self.groups, return_index=True)[1]]


def forward_flops(work: Work, model: ModelCost) -> float:
    lengths = work.lengths.astype(float)
    pairs = (lengths * (work.prompt_lengths + (lengths - 1) / 2)).sum()
    return _prefill_flops(work, model) + 2 * (model.body + model.head) * lengths.sum() + model.attention * pairs


def update_flops(work: Work, model: ModelCost, backward_share: float) -> float:
    """Of one pass over the responses. Frozen weights need no gradient of their own."""
    return forward_flops(work, model) * (1 + backward_share * (1 + min(model.trained / model.parameters, 1)))


def scoring_roofline(work: Work, model: ModelCost, rates: Rates, devices: int) -> float:
    return rates.seconds(forward_flops(work, model) / devices, _weight_bytes(model))


def update_roofline(flops: float, updates: int, model: ModelCost, rates: Rates, devices: int) -> float:
    return rates.seconds(flops / devices, updates * (2 * _weight_bytes(model) + _ADAM_BYTES * model.trained / devices))


def sync_roofline(model: ModelCost, rates: Rates, devices: int) -> float:
    return rates.seconds(0, model.parameters * (4 / devices + model.width))


def generation_roofline(work: Work, model: ModelCost, rates: Rates, devices: int, span: int) -> float:
    """A decode step at a time, with all responses under way at once. An engine has `span` of the devices."""

    def left(lengths: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """For each decode step, the sum of `weights` [n] over the `lengths` [n] that reach it: [steps]."""
        return np.bincount(lengths, weights, minlength=work.lengths.max() + 1)[::-1].cumsum()[::-1][1:]

    longest = np.zeros(len(work.prompts), int)
    np.maximum.at(longest, work.groups, work.lengths)
    rows, weights = left(work.lengths), _weight_bytes(model) / span
    own = rows * np.arange(1, len(rows) + 1)
    flops = 2.0 * (model.body + model.head) * rows + model.attention * (
        own + left(work.lengths, work.prompt_lengths - 1)
    )
    cache = model.cache * model.width * (own + left(longest, work.prompts - 1))
    prefill = rates.seconds(_prefill_flops(work, model) / devices, weights)
    return prefill + rates.seconds(flops / devices, weights + cache / devices)


def _prefill_flops(work: Work, model: ModelCost) -> float:
    """A prompt's last token is fed in with its first response token's step."""

    def flops(fed: np.ndarray) -> float:
        return float((2 * model.body * fed + model.attention * fed * (fed + 1) / 2).sum())

    fed = work.prompts - 1.0
    repeated = np.sort(np.minimum(fed, work.opening))[:-1]
    return flops(fed) - flops(repeated)


def _weight_bytes(model: ModelCost) -> int:
    return (model.body + model.head) * model.width
