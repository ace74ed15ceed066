"""Replays a decode step as one CUDA graph."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.rollout.native.pages import SCRATCH_PAGE

# From token ids [rows], lengths [rows] and a page table [rows, pages] to hidden states [rows, hidden].
Decode = Callable[[Tensor, Tensor, Tensor], Tensor]


def padded_rows(rows: int) -> int:
    """Rounds up to one of four sizes between powers of two: few graphs, and under a quarter of padding."""
    step = max(2 ** ((rows - 1).bit_length() - 3), 8)
    return -(-rows // step) * step


def pad_inputs(token_ids: Tensor, lengths: Tensor, table: Tensor, pages: int) -> tuple[Tensor, Tensor, Tensor]:
    """Pads a `Decode`'s inputs to a graph's shape, with rows of one token on the scratch page."""
    extra = padded_rows(len(lengths)) - len(lengths)
    return (
        F.pad(token_ids, (0, extra)),
        F.pad(lengths, (0, extra), value=1),
        F.pad(table, (0, pages - table.shape[1], 0, extra), value=SCRATCH_PAGE),
    )


class GraphedDecode:
    """A `Decode` that captures a graph for each padded size when it first meets it.

    The graphs share their memory, so a result is valid only until the next call.
    """

    def __init__(self, decode: Decode, pages_per_row: int, device: torch.device) -> None:
        self._decode = decode
        self._pages_per_row = pages_per_row
        self._device = device
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def drop(self) -> None:
        """Frees every graph and their memory pool. Later calls capture again."""
        self._graphs.clear()

    def can_capture(self) -> bool:
        """False if the model reads a tensor on the host, as some routers and rotary scalings do."""
        row = torch.tensor([0]), torch.tensor([1]), torch.tensor([[SCRATCH_PAGE]])
        inputs = [tensor.to(self._device) for tensor in pad_inputs(*row, self._pages_per_row)]
        self._decode(*inputs)  # compiling synchronises too
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._decode(*inputs)
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return True

    def __call__(self, token_ids: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
        padded = pad_inputs(token_ids, lengths, table, self._pages_per_row)
        size = len(padded[0])
        if size not in self._graphs:
            self._graphs[size] = self._capture([tensor.to(self._device) for tensor in padded])
        graph, inputs, hidden = self._graphs[size]
        for target, source in zip(inputs, padded, strict=True):
            target.copy_(source)
        graph.replay()
        return hidden[: len(lengths)]

    def _capture(self, inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        self._decode(*inputs)  # compiles what this size needs; running a step twice stores the same values
        # A pool dies with its last graph, and torch fails an assertion if its handle is used again. So a graph takes
        # the pool of one that is alive, and the first graph makes a new pool.
        pool = next((other.pool() for other, _, _ in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes CUDA calls of its own, which would end a global capture.
        capture = torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local")
        # If ending the capture runs out of memory, torch stays on its capture stream. The outer context switches back.
        with torch.cuda.stream(torch.cuda.current_stream()), capture:
            hidden = self._decode(*inputs)
        return graph, inputs, hidden
