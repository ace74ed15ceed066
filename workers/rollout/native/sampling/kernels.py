"""The sampler in Triton, which sorts nothing. `plain.py` is its reference.

One pass over the logits finds the largest logit and the total weight of each tile of neighbouring tokens. A draw then
picks a tile, and a token in it. For top-k and top-p, the tiles give a lower bound on the last kept logit. A second pass
lists the few tokens above that bound, a bisection among them finds the threshold, and a third pass weighs the tiles
again.
"""

# Triton takes a kernel's annotations for its own, and no Python type describes a block of pointers.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlcore.types import MOST_KEPT_IDS
from workers.rollout.native.sampling.interface import Sampled, SamplerInputs

_TILE = 128
_TILES_A_PROGRAM = 32
_BLOCK = 1024  # tokens that a row's program reads at once


@triton.jit
def _temperature(TEMPERATURE, row):
    value = tl.load(TEMPERATURE + row)
    return tl.where(value == 0, 1.0, value)


@triton.jit
def _weigh(logits, peak, temperature):
    """The probabilities of `logits`, divided by that of `peak`."""
    return tl.where(logits > float("-inf"), tl.exp((logits - peak) / temperature), 0.0)


@triton.jit
def _tile_statistics(
    LOGITS, TEMPERATURE, THRESHOLDS, PEAKS, SUMS, stride, vocabulary, tiles,
    TILE: tl.constexpr, TILES: tl.constexpr, TRUNCATED: tl.constexpr,
):  # fmt: skip
    """Stores each tile's largest logit, and the sum of its weights relative to that."""
    row = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1) * TILES + tl.arange(0, TILES)
    token = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    logits = tl.load(LOGITS + row * stride + token, mask=token < vocabulary, other=float("-inf"))
    if TRUNCATED:
        logits = tl.where(logits >= tl.load(THRESHOLDS + row), logits, float("-inf"))
    peaks = tl.max(logits, 1)
    sums = tl.sum(_weigh(logits, peaks[:, None], _temperature(TEMPERATURE, row)), 1)
    tl.store(PEAKS + row * tiles + tile, peaks, mask=tile < tiles)
    tl.store(SUMS + row * tiles + tile, sums, mask=tile < tiles)


@triton.jit
def _load_tiles(PEAKS, SUMS, row, tiles, temperature, TILES: tl.constexpr):
    """Returns a row's tile peaks, its largest logit, and the tiles' weights relative to that."""
    tile = tl.arange(0, TILES)
    peaks = tl.load(PEAKS + row * tiles + tile, mask=tile < tiles, other=float("-inf"))
    sums = tl.load(SUMS + row * tiles + tile, mask=tile < tiles, other=0.0)
    peak = tl.max(peaks, 0)
    return peaks, peak, sums * _weigh(peaks, peak, temperature)


@triton.jit
def _to_rank(value):
    """Numbers the float32 values in their order, so that a bisection over them ends after 32 rounds."""
    bits = value.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _from_rank(rank):
    bits = rank.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _measure(logits, candidates, count, threshold, peak, temperature, BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr):
    """The total weight, or else the number, of the candidates that are at or above `threshold`."""
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        place = start + tl.arange(0, BLOCK)
        is_listed = place < count
        values = tl.load(logits + tl.load(candidates + place, mask=is_listed, other=0))
        if BY_WEIGHT:
            totals += tl.where(is_listed & (values >= threshold), _weigh(values, peak, temperature), 0.0)
        else:
            totals += tl.where(is_listed & (values >= threshold), 1.0, 0.0)
    return tl.sum(totals, 0)


@triton.jit
def _bisect(logits, candidates, count, bound, peak, temperature, target, BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr):
    """The highest threshold from `bound` up to `peak` whose `_measure` reaches `target`."""
    low, high = _to_rank(bound), _to_rank(peak)
    while low < high:
        middle = (low + high + 1) >> 1
        reaches = _measure(logits, candidates, count, _from_rank(middle), peak, temperature, BY_WEIGHT, BLOCK) >= target
        low, high = tl.where(reaches, middle, low), tl.where(reaches, high, middle - 1)
    return _from_rank(low)


@triton.jit
def _kth_largest(values, k):
    low, high = _to_rank(tl.min(values, 0)), _to_rank(tl.max(values, 0))
    while low < high:
        middle = (low + high + 1) >> 1
        reaches = tl.sum((values >= _from_rank(middle)).to(tl.int32), 0) >= k
        low, high = tl.where(reaches, middle, low), tl.where(reaches, high, middle - 1)
    return _from_rank(low)


@triton.jit
def _append(target, count, room, tokens, is_chosen):
    """Adds the chosen `tokens` to a list of `count`, as far as it has `room`. Returns the new count."""
    chosen = is_chosen.to(tl.int32)
    place = count + tl.cumsum(chosen, 0) - 1
    tl.store(target + place, tokens, mask=is_chosen & (place < room))
    return count + tl.sum(chosen, 0)


@triton.jit
def _truncate(
    LOGITS, TEMPERATURE, TOP_K, TOP_P, REPLAYS, PEAKS, SUMS, CANDIDATES, THRESHOLDS, SIZES, KEPT,
    stride, vocabulary, tiles, TILES: tl.constexpr, BLOCK: tl.constexpr, MOST_KEPT: tl.constexpr,
):  # fmt: skip
    """Stores a row's lowest kept logit, and its kept set."""
    row = tl.program_id(0).to(tl.int64)
    logits, candidates = LOGITS + row * stride, CANDIDATES + row * vocabulary
    temperature, top_k, top_p = _temperature(TEMPERATURE, row), tl.load(TOP_K + row), tl.load(TOP_P + row)
    peaks, peak, weights = _load_tiles(PEAKS, SUMS, row, tiles, temperature, TILES)
    total = tl.sum(weights, 0)
    threshold = tl.full([], float("-inf"), tl.float32)
    size = tl.zeros([], tl.int32)
    if (top_k > 0) | (top_p < 1):
        if top_k <= 0:
            # All tokens below this bound together have less than 1 - top_p of the probability.
            threshold = peak + temperature * tl.log((1 - top_p) * total / vocabulary)
        elif top_k <= tiles:
            threshold = _kth_largest(peaks, top_k)  # k tiles have a token at or above it

        count = tl.zeros([], tl.int32)
        for start in range(0, vocabulary, BLOCK):
            token = start + tl.arange(0, BLOCK)
            is_token = token < vocabulary
            is_candidate = is_token & (tl.load(logits + token, mask=is_token, other=0.0) >= threshold)
            count = _append(candidates, count, vocabulary, token, is_candidate)
        tl.debug_barrier()  # each thread goes on to read what others have listed

        if top_k > 0:
            threshold = _bisect(
                logits, candidates, count, threshold, peak, temperature, top_k.to(tl.float32), False, BLOCK
            )
            total = _measure(logits, candidates, count, threshold, peak, temperature, True, BLOCK)
        if top_p < 1:
            threshold = _bisect(logits, candidates, count, threshold, peak, temperature, top_p * total, True, BLOCK)

        if tl.load(REPLAYS + row):
            for start in range(0, count, BLOCK):
                place = start + tl.arange(0, BLOCK)
                token = tl.load(candidates + place, mask=place < count, other=0)
                is_kept = (place < count) & (tl.load(logits + token) >= threshold)
                size = _append(KEPT + row * MOST_KEPT, size, MOST_KEPT, token, is_kept)
    tl.store(THRESHOLDS + row, threshold)
    tl.store(SIZES + row, tl.where(size <= MOST_KEPT, size, 0))


@triton.jit
def _find(weights, fraction, COUNT: tl.constexpr):
    """Which of `weights` holds the point at `fraction` of their sum, and how far into it. No weight of 0 is chosen."""
    index = tl.arange(0, COUNT)
    weights = weights.to(tl.float64)
    ends = tl.cumsum(weights, 0)
    point = fraction * tl.max(ends, 0)
    last = tl.max(tl.where(weights > 0, index, 0), 0)
    found = tl.min(tl.where((ends > point) & (weights > 0), index, last), 0)
    return found, 1 - tl.sum(tl.where(index == found, (ends - point) / weights, 0.0), 0)


@triton.jit
def _draw(
    LOGITS, TEMPERATURE, THRESHOLDS, UNIFORM, PEAKS, SUMS, TOKENS, LOGPROBS, stride, vocabulary, tiles,
    TILE: tl.constexpr, TILES: tl.constexpr, TRUNCATED: tl.constexpr,
):  # fmt: skip
    """Stores a row's token, and its log-prob among the kept tokens."""
    row = tl.program_id(0).to(tl.int64)
    temperature = _temperature(TEMPERATURE, row)
    is_greedy = tl.load(TEMPERATURE + row) == 0
    peaks, peak, weights = _load_tiles(PEAKS, SUMS, row, tiles, temperature, TILES)
    # A greedy row takes the first of the likeliest tokens.
    uniform = tl.where(is_greedy, 0.0, tl.load(UNIFORM + row))
    threshold = tl.where(is_greedy, peak, tl.load(THRESHOLDS + row) if TRUNCATED else float("-inf"))
    tile, fraction = _find(tl.where(peaks >= threshold, weights, 0.0), uniform, TILES)

    token = tile * TILE + tl.arange(0, TILE)
    logits = tl.load(LOGITS + row * stride + token, mask=token < vocabulary, other=float("-inf"))
    tile_weights = tl.where(logits >= threshold, _weigh(logits, peak, temperature), 0.0)
    offset, _ = _find(tile_weights, tl.where(is_greedy, 0.0, fraction), TILE)

    chosen = tile * TILE + offset
    tl.store(TOKENS + row, chosen)
    logprob = (tl.load(LOGITS + row * stride + chosen) - peak) / temperature - tl.log(tl.sum(weights, 0))
    tl.store(LOGPROBS + row, logprob)


def sample(logits: Tensor, inputs: SamplerInputs) -> Sampled:
    """A `Sampler`. `logits` is [rows, vocabulary]."""
    logits = logits.contiguous()
    rows, vocabulary = logits.shape
    tiles = triton.cdiv(vocabulary, _TILE)
    shape = (logits.stride(0), vocabulary, tiles)
    all_tiles = triton.next_power_of_2(tiles)
    temperature = inputs.temperature.contiguous()
    thresholds = logits.new_empty(rows)

    def tile_statistics(truncated: bool) -> tuple[Tensor, Tensor]:
        peaks = logits.new_empty(rows, tiles)
        sums = logits.new_empty(rows, tiles)
        _tile_statistics[(rows, triton.cdiv(tiles, _TILES_A_PROGRAM))](
            logits, temperature, thresholds, peaks, sums, *shape,
            TILE=_TILE, TILES=_TILES_A_PROGRAM, TRUNCATED=truncated,
        )  # fmt: skip
        return peaks, sums

    unmodified = tile_statistics(truncated=False)
    penalised = unmodified
    if inputs.seen is not None:
        seen = logits.gather(1, inputs.seen)
        penalty = inputs.penalty[:, None]
        logits.scatter_(1, inputs.seen, torch.where(seen < 0, seen * penalty, seen / penalty))
        penalised = tile_statistics(truncated=False)

    sizes = torch.zeros(rows, dtype=torch.int32, device=logits.device)
    kept_ids = None
    kept = penalised
    if inputs.truncates:
        kept_ids = sizes.new_empty(rows, MOST_KEPT_IDS)
        candidates = sizes.new_empty(rows, vocabulary)
        options = [column.contiguous() for column in (inputs.top_k, inputs.top_p, inputs.replays)]
        _truncate[(rows,)](
            logits, temperature, *options, *penalised, candidates, thresholds, sizes, kept_ids, *shape,
            TILES=all_tiles, BLOCK=_BLOCK, MOST_KEPT=MOST_KEPT_IDS,
        )  # fmt: skip
        kept = tile_statistics(truncated=True)

    tokens = torch.empty(rows, dtype=torch.int64, device=logits.device)
    logprobs = logits.new_empty(rows)
    _draw[(rows,)](
        logits, temperature, thresholds, inputs.uniform.contiguous(), *kept, tokens, logprobs, *shape,
        TILE=_TILE, TILES=all_tiles, TRUNCATED=inputs.truncates,
    )  # fmt: skip

    if inputs.truncates:
        logprobs = torch.where(sizes > 0, logprobs, _logprobs(logits, tokens, temperature, *penalised))
    if inputs.seen is not None:
        logits.scatter_(1, inputs.seen, seen)
        logprobs = torch.where(inputs.replays, logprobs, _logprobs(logits, tokens, temperature, *unmodified))
    return Sampled(tokens, logprobs, sizes, kept_ids)


def _logprobs(logits: Tensor, tokens: Tensor, temperature: Tensor, peaks: Tensor, sums: Tensor) -> Tensor:
    """The log-probs of `tokens` [rows] over all tiles. `temperature` is [rows], and `peaks` and `sums` are
    [rows, tiles].
    """
    temperature = torch.where(temperature == 0, 1.0, temperature)[:, None]
    return -((peaks - logits.gather(1, tokens[:, None])) / temperature + sums.log()).logsumexp(1)
