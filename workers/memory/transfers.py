"""Copies between the host and a device that do not wait for the work which the device has queued."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Queues a copy of the host's `values` on `device`. On a CPU the result shares their memory."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type != "cuda":
        return tensor
    # torch does not reuse a pinned block until the copies that read it have run.
    return tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """Queues copies of tensors to the host. Work that is queued afterwards may overwrite the tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # from a GPU, into pinned memory
        self._copied = None
        if tensors[0].is_cuda:
            self._copied = torch.cuda.Event()
            self._copied.record()

    def wait(self) -> list[np.ndarray]:
        """Waits for these copies, and for nothing that was queued after them."""
        if self._copied is not None:
            self._copied.synchronize()
        return [copy.numpy() for copy in self._copies]
