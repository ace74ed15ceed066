"""Replays a decode pass as one CUDA graph."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from workers.memory.transfers import upload
from workers.rollout.native.decoding.state import PassKind
from workers.rollout.native.sampling.interface import Sampled

# From a pass's packed tokens [4, tokens] to what is sampled after each. Padding changes no sequence's state.
Decode = Callable[[Tensor, PassKind], Sampled]


def padded_rows(rows: int) -> int:
    """Rounds up to one of four sizes between powers of two: few graphs, and under a quarter of padding."""
    step = max(2 ** ((rows - 1).bit_length() - 3), 8)
    return -(-rows // step) * step


def pad_tokens(packed: np.ndarray) -> np.ndarray:
    """Pads `packed` [4, tokens] to a graph's size, with tokens of the scratch row."""
    padded = np.zeros((len(packed), padded_rows(packed.shape[1])), np.int64)
    padded[:, : packed.shape[1]] = packed
    return padded


class GraphedDecode:
    """Runs a `Decode`, and captures a graph for each padded size and kind of pass when it first meets it.

    The graphs share their memory, so a result is valid only until the next call's work runs.
    """

    def __init__(self, decode: Decode, device: torch.device) -> None:
        self._decode = decode
        self._device = device
        self._graphs: dict[tuple[int, PassKind], tuple[torch.cuda.CUDAGraph, Tensor, Sampled]] = {}

    def drop(self) -> None:
        """Frees every graph and their memory pool. Later calls capture again."""
        self._graphs.clear()

    def can_capture(self, kind: PassKind) -> bool:
        """False if the model reads a tensor on the host, as some routers and rotary scalings do."""
        padding = self._padding(padded_rows(1))
        self._decode(padding, kind)  # compiling synchronises too
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._decode(padding, kind)
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return True

    def __call__(self, packed: np.ndarray, kind: PassKind) -> Sampled:
        """The result has the padding's rows too."""
        padded = pad_tokens(packed)
        key = (padded.shape[1], kind)
        if key not in self._graphs:
            self._graphs[key] = self._capture(*key)
        graph, inputs, sampled = self._graphs[key]
        inputs.copy_(upload(padded, self._device))
        graph.replay()
        return sampled

    def _padding(self, tokens: int) -> Tensor:
        return torch.zeros(4, tokens, dtype=torch.int64, device=self._device)

    def _capture(self, tokens: int, kind: PassKind) -> tuple[torch.cuda.CUDAGraph, Tensor, Sampled]:
        inputs = self._padding(tokens)
        self._decode(inputs, kind)  # compiles what this size needs
        # A pool dies with its last graph, and torch fails an assertion if its handle is used again. So a graph takes
        # the pool of one that is alive, and the first graph makes a new pool.
        pool = next((other.pool() for other, _, _ in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes CUDA calls of its own, which would end a global capture.
        capture = torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local")
        # If ending the capture runs out of memory, torch stays on its capture stream. The outer context switches back.
        with torch.cuda.stream(torch.cuda.current_stream()), capture:
            sampled = self._decode(inputs, kind)
        return graph, inputs, sampled
