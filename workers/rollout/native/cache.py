"""The paged key-value cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from workers.model.architecture import CacheShape


class LayerCache:
    """One layer's keys and values. Slot `page * page_size + offset` holds one token."""

    keys: Tensor  # [slots, kv heads, key dim]
    values: Tensor  # [slots, kv heads, value dim]

    def __init__(self, shape: CacheShape, page_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        self.page_size = page_size
        self._dtype = dtype
        # Kernels read the two addresses from here, so the cache can move without a new CUDA graph.
        self.addresses = torch.zeros(2, dtype=torch.int64, device=device)
        self.allocate(0)

    def allocate(self, pages: int) -> None:
        """Replaces the cache with `pages` uninitialised pages. With 0 pages, frees the memory."""
        self.keys = torch.empty(0, dtype=self._dtype, device=self.addresses.device)
        self.values = torch.empty(0, dtype=self._dtype, device=self.addresses.device)
        self.grow(pages)

    def grow(self, pages: int) -> None:
        """Enlarges the cache to `pages` pages, and keeps its contents."""
        self.keys.resize_(pages * self.page_size, self.shape.kv_heads, self.shape.key_dim)
        self.values.resize_(pages * self.page_size, self.shape.kv_heads, self.shape.value_dim)
        self.addresses.copy_(torch.tensor([self.keys.data_ptr(), self.values.data_ptr()]))

    def store(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Writes `keys` and `values`, each [tokens, kv heads, dim], to `slots` [tokens]."""
        self.keys[slots] = keys.to(self._dtype)
        self.values[slots] = values.to(self._dtype)

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Copies out the keys and the values at `slots` [tokens], each [tokens, kv heads, dim]."""
        return self.keys.index_select(0, slots), self.values.index_select(0, slots)


CopySlots = Callable[[list[LayerCache], Tensor, Tensor], None]


def copy_slots(caches: list[LayerCache], sources: Tensor, targets: Tensor) -> None:
    """In every layer, copies the token in each slot of `sources` [tokens] to the slot in `targets` [tokens].

    No slot may be among both.
    """
    for cache in caches:
        for tensor in (cache.keys, cache.values):
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))
