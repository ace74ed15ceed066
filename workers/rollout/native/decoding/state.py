"""What the device knows of each running sequence. It is updated in place, so a pass needs no result on the host."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlcore.types import SamplingParams
from workers.memory.transfers import upload
from workers.rollout.native.sampling.interface import SamplerInputs
from workers.rollout.native.scheduling.pages import SCRATCH_PAGE
from workers.rollout.native.scheduling.running import SCRATCH_ROW
from workers.rollout.native.scheduling.sequence import Sequence
from workers.rollout.native.scheduling.step import DecodePass

_LARGEST_TOP_K = 2**24  # larger than any vocabulary, and exact in float32


@dataclass(frozen=True)
class PassKind:
    """What decides which kernels a pass runs, beside its number of tokens."""

    longest: int  # no token has more than this many keys
    truncates: bool
    penalises: bool


@dataclass(frozen=True)
class DecodeInputs:
    """The tokens that a pass feeds in, on the device."""

    rows: Tensor  # [tokens], the row of each one's sequence
    token_ids: Tensor  # [tokens]
    lengths: Tensor  # [tokens], of the sequence up to and including this token
    table: Tensor  # [tokens, pages]
    uniforms: Tensor  # [tokens], float64


def pack_tokens(decode: DecodePass) -> np.ndarray:
    """All that the device needs of a pass's tokens, as one array [4, tokens]. A column of zeros is padding."""
    return np.stack([decode.rows, decode.offsets, decode.draft_tokens, decode.uniforms.view(np.int64)])


class DeviceState:
    """A page table, a length, a last token and sampling parameters for each row. CUDA graphs hold their addresses."""

    def __init__(self, max_sequences: int, longest_sequence: int, page_size: int, device: torch.device) -> None:
        rows = max_sequences + 1
        self._longest_sequence = longest_sequence
        self._page_size = page_size
        self._device = device
        self._table = torch.full((rows, -(-longest_sequence // page_size)), SCRATCH_PAGE, device=device)
        self._lengths = torch.ones(rows, dtype=torch.int64, device=device)
        self._last_tokens = torch.zeros(rows, dtype=torch.int64, device=device)
        self._parameters = upload(_parameters([SamplingParams(1)]), device).repeat(1, rows)
        self._history: Tensor | None = None  # [rows, longest sequence], the tokens of the rows that have a penalty

    def free_history(self) -> None:
        """Call it only while no sequence runs, and no CUDA graph exists."""
        self._history = None

    def update(self, decode: DecodePass) -> None:
        """Applies what has changed on the host since the last pass."""
        if decode.new_pages.size:
            rows, columns, pages = upload(decode.new_pages, self._device).unbind()
            self._table.index_put_((rows, columns), pages)
        if decode.new_rows:
            self._write_rows(decode.new_rows)

    def read(self, packed: Tensor, kind: PassKind) -> DecodeInputs:
        """Looks up the tokens that `packed` [4, tokens] stands for, and adds them to the history."""
        rows, offsets, draft_tokens, uniforms = packed.unbind()
        inputs = DecodeInputs(
            rows=rows,
            token_ids=torch.where(offsets > 0, draft_tokens, self._last_tokens.index_select(0, rows)),
            lengths=self._lengths.index_select(0, rows) + offsets,
            table=self._table[:, : -(-kind.longest // self._page_size)].index_select(0, rows),
            uniforms=uniforms.view(torch.float64),
        )
        if kind.penalises:
            places = rows * self._longest_sequence + inputs.lengths - 1
            self._ensure_history().view(-1).scatter_(0, places, inputs.token_ids.int())
        return inputs

    def sampler_inputs(self, inputs: DecodeInputs, part: slice, kind: PassKind) -> SamplerInputs:
        """For the tokens of `inputs` that are in `part`."""
        rows = inputs.rows[part]
        temperature, top_p, top_k, penalty, replays = self._parameters.index_select(1, rows).unbind()
        seen = None
        if kind.penalises:
            positions = torch.arange(kind.longest, device=self._device).minimum(inputs.lengths[part, None] - 1)
            seen = self._ensure_history()[:, : kind.longest].index_select(0, rows).gather(1, positions).long()
        return SamplerInputs(
            uniform=inputs.uniforms[part],
            temperature=temperature,
            top_p=top_p,
            top_k=top_k.int(),
            penalty=penalty,
            replays=replays.bool(),
            seen=seen,
            truncates=kind.truncates,
        )

    def advance(self, inputs: DecodeInputs, sampled_tokens: Tensor) -> None:
        """Appends `sampled_tokens` [tokens]. A row that had a draft is undefined until `update` writes it again."""
        self._last_tokens.scatter_(0, inputs.rows, sampled_tokens)
        self._lengths.scatter_(0, inputs.rows, inputs.lengths + (inputs.rows != SCRATCH_ROW))

    def _write_rows(self, sequences: dict[int, Sequence]) -> None:
        columns = [list(sequences), [s.length for s in sequences.values()], [s.tokens[-1] for s in sequences.values()]]
        rows, lengths, last_tokens = upload(np.array(columns, np.int64), self._device).unbind()
        self._lengths.scatter_(0, rows, lengths)
        self._last_tokens.scatter_(0, rows, last_tokens)
        parameters = _parameters([sequence.sampling for sequence in sequences.values()])
        self._parameters.index_copy_(1, rows, upload(parameters, self._device))
        for row, sequence in sequences.items():
            if sequence.sampling.repetition_penalty != 1:
                tokens = upload(sequence.tokens.astype(np.int32), self._device)
                self._ensure_history()[row, : len(tokens)].copy_(tokens)

    def _ensure_history(self) -> Tensor:
        """`update` makes it for the first row that has a penalty, which is before any graph can need it."""
        if self._history is None:
            shape = (len(self._lengths), self._longest_sequence)
            self._history = torch.zeros(shape, dtype=torch.int32, device=self._device)
        return self._history


def _parameters(samplings: list[SamplingParams]) -> np.ndarray:
    """The temperature, top-p, top-k, penalty and replay flag of each: [5, sequences]."""
    rows = [
        (s.temperature, s.top_p, min(max(s.top_k, 0), _LARGEST_TOP_K), s.repetition_penalty, s.replay)
        for s in samplings
    ]
    return np.ascontiguousarray(np.array(rows, np.float32).T)
