"""A hybrid model's recurrent states on the device, and its recurrent layers in a prefill and in a decode pass."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workers.memory.transfers import upload
from workers.model.architecture import StateShape
from workers.model.recurrent.layers import Recur, RecurrentCall, chunked_length
from workers.rollout.native.limits import STATE_BYTES_AT_ONCE
from workers.rollout.native.scheduling.states import RESERVED_STATES, SCRATCH_STATE
from workers.rollout.native.scheduling.step import Prefill, Step


class LayerStates:
    """One recurrent layer's states. A slot holds one sequence's."""

    def __init__(self, shapes: tuple[StateShape, ...], device: torch.device) -> None:
        self._shapes = shapes
        self._device = device
        self.allocate(0)

    def allocate(self, slots: int) -> None:
        """Replaces the states with `slots` uninitialised ones. With 0, frees the memory."""
        self.tensors = {
            shape.name: torch.empty(0, *shape.size, dtype=shape.dtype, device=self._device) for shape in self._shapes
        }
        self.grow(slots)

    def grow(self, slots: int) -> None:
        """Enlarges the states to `slots`, and keeps their contents."""
        for tensor in self.tensors.values():
            tensor.resize_(slots, *tensor.shape[1:])[:RESERVED_STATES].zero_()

    def advance(self, call: RecurrentCall, stack: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        """Runs `stack` [rows, length, hidden] from the slots `sources` [rows], and writes the slots `targets` [rows].

        Returns the layer's output: [rows * length, hidden].
        """
        output, states = call.run(stack, {name: each.index_select(0, sources) for name, each in self.tensors.items()})
        for name, tensor in self.tensors.items():
            tensor.index_copy_(0, targets, states[name].to(tensor.dtype))
        return output.flatten(0, 1)


@dataclass(frozen=True)
class _Stack:
    """Equally many consecutive tokens of several prefills. There is no padding, since it would enter their states."""

    tokens: np.ndarray  # [rows, length], indices in the pass
    slots: np.ndarray  # [2, rows], of the states before the tokens and after them


class RecurrentStates:
    """Every recurrent layer's states, and which slot each row of the running batch has."""

    def __init__(self, shapes: tuple[tuple[StateShape, ...], ...], max_sequences: int, device: torch.device) -> None:
        self.layers = [LayerStates(layer, device) for layer in shapes]
        self._device = device
        self._slot_of_row = torch.full((max_sequences + 1,), SCRATCH_STATE, device=device)
        largest_layer = max(sum(shape.nbytes for shape in layer) for layer in shapes)
        self._rows_at_once = max(STATE_BYTES_AT_ONCE // largest_layer, 1)
        self._limit = 0
        self._allocated = 0

    def allocate(self, slots: int) -> None:
        """Makes empty states at new addresses. With 0 slots, frees them. On a CPU they grow on demand."""
        self._limit = slots
        self._allocated = min(RESERVED_STATES, slots) if self._device.type == "cpu" else slots
        for layer in self.layers:
            layer.allocate(self._allocated)

    def reserve(self, slots: int) -> None:
        if slots > self._allocated:
            self._allocated = min(slots * 3 // 2, self._limit)
            for layer in self.layers:
                layer.grow(self._allocated)

    def for_prefill(self, prefills: list[Prefill], tokens_at_once: int) -> Recur:
        """For one pass. With the padding that the layer adds, a stack has at most `tokens_at_once`, or a single row."""
        stacks: list[tuple[Tensor, Tensor, Tensor]] = []
        for stack in _stacks(prefills):
            rows = min(max(tokens_at_once // chunked_length(stack.tokens.shape[1]), 1), self._rows_at_once)
            tokens = upload(stack.tokens, self._device)
            sources, targets = upload(stack.slots, self._device).unbind()
            stacks += zip(tokens.split(rows), sources.split(rows), targets.split(rows), strict=True)
        layers = iter(self.layers)

        def recur(call: RecurrentCall) -> Tensor:
            layer = next(layers)
            output = torch.zeros_like(call.hidden)  # The pass's padding is in no stack.
            for tokens, sources, targets in stacks:
                stack = call.hidden.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
                output.index_copy_(0, tokens.flatten(), layer.advance(call, stack, sources, targets))
            return output

        return recur

    def prepare(self, step: Step) -> None:
        """Gives the sequences that start at a snapshot their copy of it, and notes the new rows' slots."""
        if step.admission.state_copies:
            copies = upload(np.array(step.admission.state_copies, np.int64), self._device)
            for part in copies.split(self._rows_at_once):
                sources, targets = part.unbind(1)
                for layer in self.layers:
                    for tensor in layer.tensors.values():
                        tensor.index_copy_(0, targets, tensor.index_select(0, sources))
        if step.decode.new_rows:
            pairs = [(row, sequence.state) for row, sequence in step.decode.new_rows.items()]
            rows, slots = upload(np.array(pairs, np.int64), self._device).unbind(1)
            self._slot_of_row.scatter_(0, rows, slots)

    def for_decode(self, rows: Tensor) -> Recur:
        """For a pass with one token for each of `rows` [rows]. It reads nothing on the host, so a graph can hold it."""
        parts = self._slot_of_row.index_select(0, rows).split(self._rows_at_once)
        layers = iter(self.layers)

        def recur(call: RecurrentCall) -> Tensor:
            layer = next(layers)
            stacks = call.hidden[:, None].split(self._rows_at_once)
            return torch.cat([layer.advance(call, stack, s, s) for stack, s in zip(stacks, parts, strict=True)])

        return recur


def _stacks(prefills: list[Prefill]) -> Iterator[_Stack]:
    """In the order in which they must run: a prefill comes after any that writes the state which it starts from."""
    depths: dict[int, int] = {}  # by the slot that a prefill writes
    levels = defaultdict(list)
    start = 0
    for prefill in prefills:
        assert prefill.states
        source, target = prefill.states
        depths[target] = depths.get(source, 0) + 1
        levels[depths[target]].append((start, len(prefill.token_ids), source, target))
        start += len(prefill.token_ids)
    for depth in sorted(levels):
        yield from _independent_stacks(*np.array(levels[depth], np.int64).T)


def _independent_stacks(
    starts: np.ndarray, lengths: np.ndarray, sources: np.ndarray, targets: np.ndarray
) -> Iterator[_Stack]:
    """One stack for each length, or for each power of two that the lengths are sums of, whichever makes fewer.

    The arrays are [prefills].
    """
    distinct = np.unique(lengths).tolist()
    powers = [1 << bit for bit in reversed(range(distinct[-1].bit_length())) if (lengths >> bit & 1).any()]
    by_powers = len(powers) < len(distinct)
    for length in powers if by_powers else distinct:
        rows = (lengths & length) > 0 if by_powers else lengths == length
        yield _Stack(starts[rows, None] + np.arange(length), np.stack([sources[rows], targets[rows]]))
        starts = starts + rows * length
        sources = np.where(rows, targets, sources)
