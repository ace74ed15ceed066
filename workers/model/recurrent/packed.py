"""Recurrent layers over a packed row, for training."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlcore.batching.packing import Segments
from workers.memory.transfers import upload
from workers.model.recurrent.layers import CHUNK, RecurrentCall, States, chunked_length

# The token budget does not count the stacks' padding. Up to this multiple of the row's tokens, their activations are
# kept for the backward pass. Beyond it they are recomputed, one stack at a time.
MOST_STACKED_KEPT = 1.5
_SMALLEST_BUDGET = 512  # tokens. A shorter row counts as this long, so that short sequences still share a stack
_SHORTEST_IN_STACK = 0.75  # of the longest


@dataclass(frozen=True)
class _Piece:
    """Consecutive tokens of one sequence."""

    tokens: np.ndarray  # [length], indices in the row
    repeated: int  # so many of the first tokens get their output from another piece
    follows: int | None  # the token whose state it starts from, or None at the start of a sequence


class PackedRecurrence:
    """A `Recur` that computes a shared prefix once, and starts each sequence that shares it from the prefix's state.

    States are taken only at positions that are multiples of `interval`, and a segment reads the shared tokens after
    the last such position again. So responses that begin alike do not divide each other into many short pieces.
    """

    def __init__(self, segments: Segments, device: torch.device, interval: int = CHUNK) -> None:
        tokens = sum(segments.query_lengths)
        budget = max(tokens, _SMALLEST_BUDGET)
        continued, final = _pieces(segments, interval)
        self._stacks = [_Stack(pieces, device, is_continued=True) for pieces in _equal_stacks(continued, budget)]
        self._stacks += [_Stack(pieces, device, is_continued=False) for pieces in _padded_stacks(final, budget)]
        self._recomputes = sum(stack.size for stack in self._stacks) > MOST_STACKED_KEPT * budget
        self._order = upload(np.concatenate([stack.own_tokens for stack in self._stacks]).argsort(), device)

    def __call__(self, call: RecurrentCall) -> Tensor:
        # Selecting in float32 makes the backward pass sum the gradients of a repeated token in float32.
        source = call.hidden.float() if call.hidden.requires_grad else call.hidden
        states_after: dict[int | None, States] = {None: {}}  # by token, each tensor without the rows' dimension
        outputs = []
        for stack in self._stacks:
            arguments = (call, source, [states_after[piece.follows] for piece in stack.pieces])
            if self._recomputes and torch.is_grad_enabled():
                output, states = checkpoint(stack.run, *arguments, use_reentrant=False)
            else:
                output, states = stack.run(*arguments)
            outputs.append(output)
            for name, state in states.items():
                for piece, row in zip(stack.pieces, state.unbind(), strict=True):
                    states_after.setdefault(int(piece.tokens[-1]), {})[name] = row
        return torch.cat(outputs).index_select(0, self._order)


class _Stack:
    """Pieces that run in one call, the longest first. The others are padded on the right, which changes no output."""

    def __init__(self, pieces: list[_Piece], device: torch.device, is_continued: bool) -> None:
        """With `is_continued`, the final states are needed, so the pieces must be equally long."""
        self.pieces = pieces
        self._is_continued = is_continued
        lengths = np.array([len(piece.tokens) for piece in pieces])
        # One token after a state would go to a decoding kernel, which has no backward pass.
        columns = np.arange(lengths[0] if is_continued else max(lengths[0], 2))
        self._shape = (len(pieces), len(columns))
        self.size = len(pieces) * chunked_length(len(columns))
        tokens = np.stack([piece.tokens.take(columns, mode="clip") for piece in pieces])
        is_own = (columns >= np.array([[piece.repeated] for piece in pieces])) & (columns < lengths[:, None])
        self.own_tokens = tokens[is_own]
        self._tokens = upload(tokens.ravel(), device)
        self._own_places = upload(np.flatnonzero(is_own), device)

    def run(self, call: RecurrentCall, source: Tensor, starts: list[States]) -> tuple[Tensor, States]:
        """Takes the row's `source` [tokens, hidden], and each piece's first state.

        Returns the output for `own_tokens` [n, hidden], and the final states if they are needed.
        """
        states = {}
        for name, example in max(starts, key=len).items():
            zeros = torch.zeros_like(example)
            states[name] = torch.stack([start.get(name, zeros) for start in starts])
        hidden = source.index_select(0, self._tokens).to(call.hidden.dtype)
        output, states = call.run(hidden.unflatten(0, self._shape), states)
        return output.flatten(0, 1).index_select(0, self._own_places), states if self._is_continued else {}


def _pieces(segments: Segments, interval: int) -> tuple[list[_Piece], list[_Piece]]:
    """Cuts each segment wherever another starts from its state.

    Returns the pieces whose final state is needed, in the row's order, and the others.
    """
    keys = np.arange(sum(segments.key_lengths)) if segments.keys is None else segments.keys.numpy()
    sequences = np.split(keys, list(accumulate(segments.key_lengths))[:-1])
    shared_lengths = [len(sequence) - own for sequence, own in zip(sequences, segments.query_lengths, strict=True)]
    is_followed = np.zeros(sum(segments.query_lengths), bool)
    for sequence, shared in zip(sequences, shared_lengths, strict=True):
        if shared >= interval:
            is_followed[sequence[shared - shared % interval - 1]] = True

    continued: list[_Piece] = []
    final: list[_Piece] = []
    for sequence, shared in zip(sequences, shared_lengths, strict=True):
        cuts = (shared + 1 + np.flatnonzero(is_followed[sequence[shared:-1]])).tolist()
        for start, end in pairwise([shared - shared % interval, *cuts, len(sequence)]):
            piece = _Piece(sequence[start:end], max(shared - start, 0), int(sequence[start - 1]) if start else None)
            (continued if is_followed[sequence[end - 1]] else final).append(piece)
    return continued, final


def _equal_stacks(pieces: list[_Piece], budget: int) -> Iterator[list[_Piece]]:
    """Stacks pieces of one length, each after the piece that it follows, with at most `budget` tokens in a stack."""
    depths: dict[int | None, int] = {None: 0}  # by a piece's last token
    groups = defaultdict(list)
    for piece in pieces:
        depth = depths[piece.follows] + 1
        depths[int(piece.tokens[-1])] = depth
        groups[depth, len(piece.tokens)].append(piece)
    for key in sorted(groups):
        yield from _padded_stacks(groups[key], budget)


def _padded_stacks(pieces: list[_Piece], budget: int) -> Iterator[list[_Piece]]:
    """Stacks pieces of about one length. With its padding, a stack has at most `budget` tokens, or a single piece."""
    stack: list[_Piece] = []
    for piece in sorted(pieces, key=lambda piece: -len(piece.tokens)):
        if stack:
            longest = chunked_length(len(stack[0].tokens))
            if (len(stack) + 1) * longest > budget or chunked_length(len(piece.tokens)) < _SHORTEST_IN_STACK * longest:
                yield stack
                stack = []
        stack.append(piece)
    if stack:
        yield stack
