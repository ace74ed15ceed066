"""The paged cache's kernels in Triton. Their references are in `paged_attention.py` and `cache.py`."""

# Triton takes a kernel's annotations for its own, and no Python type describes a block of pointers.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.memory.transfers import upload
from workers.model.attention import AttentionCall
from workers.rollout.native.attention.paged_attention import PagedRows
from workers.rollout.native.cache import LayerCache

_PROGRAMS_TO_FILL_A_GPU = 256
_MOST_SPLITS = 16


@triton.jit
def _pointer(address, LIKE):
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(LIKE.dtype.element_ty)), 16)


@triton.jit
def _store(NEW, address, table, lengths, table_stride, DIM: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr):
    """Writes a row's new keys or values, `DIM` numbers over all heads, into its last slot."""
    row = tl.program_id(0)
    position = tl.load(lengths + row) - 1
    slot = tl.load(table + row * table_stride + position // PAGE) * PAGE + position % PAGE
    d = tl.arange(0, BLOCK)
    tl.store(_pointer(address, NEW) + slot * DIM + d, tl.load(NEW + row * DIM + d, mask=d < DIM), mask=d < DIM)


@triton.jit
def _attend(
    Q, SINKS, OUT, LSE, addresses, table, lengths, table_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, TILE: tl.constexpr, SPLITS: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HAS_SINKS: tl.constexpr,
):  # fmt: skip
    """One kv head's group of queries, over one split of a row's tokens, with an online softmax."""
    head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    keys, values = _pointer(addresses, Q), _pointer(addresses + 1, Q)
    g, t = tl.arange(0, GROUP_BLOCK), tl.arange(0, TILE)
    dk, dv = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    q_head, in_group = (row * KV_HEADS + head) * GROUP + g, g < GROUP
    q = tl.load(Q + q_head[:, None] * KEY_DIM + dk, mask=in_group[:, None] & (dk < KEY_DIM), other=0.0)

    length = tl.load(lengths + row).to(tl.int32)
    first = tl.maximum(length - WINDOW, 0) if WINDOW > 0 else length * 0
    end_tile = tl.cdiv(length, TILE)
    share = tl.cdiv(end_tile - first // TILE, SPLITS)
    start_tile = first // TILE + split * share

    peak = tl.full([GROUP_BLOCK], -1e30, tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    weighted = tl.zeros([GROUP_BLOCK, VALUE_BLOCK], tl.float32)
    if HAS_SINKS:
        peak = tl.where(split == 0, tl.load(SINKS + head * GROUP + g, mask=in_group, other=0.0).to(tl.float32), peak)
        total = tl.where(split == 0, 1.0, total)
    for tile in range(start_tile, tl.minimum(end_tile, start_tile + share)):
        position = tile * TILE + t
        live = (position < length) & (position >= first)
        page = tl.load(table + row * table_stride + tile * TILE // PAGE)
        place = ((page * PAGE + tile * TILE % PAGE + t) * KV_HEADS + head)[:, None]
        k = tl.load(keys + place * KEY_DIM + dk, mask=live[:, None] & (dk < KEY_DIM), other=0.0)
        score = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            score = SOFTCAP * (2 * tl.sigmoid(score * (2 / SOFTCAP)) - 1)
        score = tl.where(live[None, :], score, -1e30)
        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight, decay = tl.exp(score - new_peak[:, None]), tl.exp(peak - new_peak)
        v = tl.load(values + place * VALUE_DIM + dv, mask=live[:, None] & (dv < VALUE_DIM), other=0.0)
        weighted = weighted * decay[:, None] + tl.dot(weight.to(v.dtype), v, input_precision="ieee")
        total = total * decay + tl.sum(weight, 1)
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # a split may have no tiles
    part = q_head * SPLITS + split
    result = weighted / total[:, None]
    tl.store(OUT + part[:, None] * VALUE_DIM + dv, result, mask=in_group[:, None] & (dv < VALUE_DIM))
    if SPLITS > 1:
        tl.store(LSE + part, peak + tl.log(total), mask=in_group)


@triton.jit
def _merge(PARTS, LSE, OUT, DIM: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr):
    """Weighs one head's splits by their shares of the softmax."""
    head, s, d = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, BLOCK)
    lse = tl.load(LSE + head * SPLITS + s)
    weight = tl.exp(lse - tl.max(lse, 0))
    parts = tl.load(PARTS + (head * SPLITS + s[:, None]) * DIM + d[None, :], mask=d[None, :] < DIM, other=0.0)
    tl.store(OUT + head * DIM + d, tl.sum(parts * weight[:, None], 0) / tl.sum(weight, 0), mask=d < DIM)


@triton.jit
def _copy(LIKE, addresses, widths, sources, targets, BLOCK: tl.constexpr):
    """Copies one token within one layer's keys or values."""
    token, tensor = tl.program_id(0), tl.program_id(1)
    cache, width = _pointer(addresses + tensor, LIKE), tl.load(widths + tensor)
    d = tl.arange(0, BLOCK)
    values = tl.load(cache + tl.load(sources + token) * width + d, mask=d < width)
    tl.store(cache + tl.load(targets + token) * width + d, values, mask=d < width)


def _block(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)  # tl.dot takes nothing smaller


def paged_attention(call: AttentionCall, cache: LayerCache, paged: PagedRows) -> Tensor:
    """Stores each row's new token and attends to the row, with no host synchronisation. `paged` is in int64."""
    query, key, value = (t.to(cache.keys.dtype).contiguous() for t in (call.query, call.key, call.value))
    rows, heads, key_dim = query.shape
    kv_heads, value_dim = value.shape[1:]
    rule = call.rule
    paging = (paged.table, paged.lengths, paged.table.stride(0))
    for index, new in enumerate((key, value)):
        dim = new[0].numel()
        _store[(rows,)](new, cache.addresses[index:], *paging, DIM=dim, BLOCK=_block(dim), PAGE=cache.page_size)

    splits = min(triton.next_power_of_2(triton.cdiv(_PROGRAMS_TO_FILL_A_GPU, rows * kv_heads)), _MOST_SPLITS)
    # 16 KiB of keys a tile, so that the pipeline's stages fit in any GPU's shared memory.
    tile = max(2**14 // (_block(max(key_dim, value_dim)) * query.element_size()), 16)
    output = query.new_empty(rows, heads, value_dim)
    parts = query.new_empty(rows, heads, splits, value_dim, dtype=torch.float32) if splits > 1 else output
    lse = query.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend[(kv_heads, rows, splits)](
        query, query if rule.sinks is None else rule.sinks, parts, lse, cache.addresses, *paging, float(rule.scale),
        KV_HEADS=kv_heads, GROUP=heads // kv_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim,
        GROUP_BLOCK=_block(heads // kv_heads), KEY_BLOCK=_block(key_dim), VALUE_BLOCK=_block(value_dim),
        PAGE=cache.page_size, TILE=min(tile, cache.page_size), SPLITS=splits,
        WINDOW=rule.window or 0, SOFTCAP=float(rule.softcap or 0), HAS_SINKS=rule.sinks is not None,
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](parts, lse, output, DIM=value_dim, BLOCK=_block(value_dim), SPLITS=splits)
    return output


def copy_slots(caches: list[LayerCache], sources: Tensor, targets: Tensor) -> None:
    """Copies from the slots `sources` [tokens] to `targets` [tokens] in all layers with one launch. Both are int64."""
    tensors = [tensor for cache in caches for tensor in (cache.keys, cache.values)]
    widths = [tensor.stride(0) for tensor in tensors]
    layout = upload(torch.tensor([[tensor.data_ptr() for tensor in tensors], widths]), sources.device)
    _copy[(len(sources), len(tensors))](tensors[0], *layout.unbind(), sources, targets, BLOCK=_block(max(widths)))
