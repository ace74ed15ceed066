"""Makes a worker's training pass run out of memory at a chosen allocation, and records the worker's collectives."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class FailingAllocator(TorchDispatchMode):
    """Watches torch's dispatcher, so it sees FSDP's own allocations and collectives without the product's help.

    Allocations are numbered from 0, over the real passes alone. The one numbered `failing` raises.
    """

    def __init__(self, failing):
        super().__init__()
        self.failing = failing
        self.allocations = 0
        self.collectives = []  # each is its name, its group's size, and the elements and dtype of each tensor
        self.allocations_before = []  # the number of allocations before each collective
        self.in_real_pass = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            leaves = tree_leaves(args)
            group = dist.ProcessGroup.unbox(next(leaf for leaf in leaves if isinstance(leaf, torch.ScriptObject)))
            tensors = [(leaf.numel(), leaf.dtype) for leaf in leaves if isinstance(leaf, torch.Tensor)]
            self.collectives.append((operator.name(), group.size(), tensors))
            self.allocations_before.append(self.allocations)
        elif any(result.alias_info is None and "Tensor" in str(result.type) for result in operator._schema.returns):
            self.allocate()
        return operator(*args, **kwargs or {})

    def allocate(self):
        if self.in_real_pass:
            self.allocations += 1
            if self.allocations - 1 == self.failing:
                raise torch.OutOfMemoryError("CUDA out of memory")

    @contextmanager
    def watching(self, model):
        """`model` is a `ShardedModel`."""
        real_pass, resize = model._pass, torch.UntypedStorage.resize_

        def watched_pass(*arguments):
            self.in_real_pass = True
            try:
                return real_pass(*arguments)
            finally:
                self.in_real_pass = False

        def watched_resize(storage, size):  # FSDP allocates gathered weights this way, outside the dispatcher
            if size:
                self.allocate()
            return resize(storage, size)

        with (
            mock.patch.object(model, "_pass", watched_pass),
            mock.patch.object(torch.UntypedStorage, "resize_", watched_resize),
            self,
        ):
            yield self
