"""The simulated GPU's tensors and memory."""

import weakref
from collections import Counter
from contextlib import contextmanager

import torch
import torch.distributed._tools.fake_collectives  # gives the collectives their meta kernels
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
_BLOCK = 512  # the caching allocator rounds up to this
_MOST_VALUES_KEPT = 8  # so that a count which the ranks agree on comes back as it went in
_RETURN_THEIR_INPUT = {"wait_tensor", "_wrap_tensor_autograd"}  # their meta kernels would make a copy
_NEED_NO_DATA = {aten.set_, aten.resize_, aten.empty_like, aten.zeros_like, aten.new_empty, aten.new_zeros}


class SimulatedGpu(TorchDispatchMode):
    """Inside it, tensors on "cuda" are fake and those on the CPU are real.

    torch's fake tensors reject an operation that mixes the two, as a GPU would.
    """

    def __init__(self, total, outside):
        """Both in bytes. `outside` stands for the CUDA context and NCCL's buffers."""
        super().__init__()
        self.total = total
        self.outside = outside
        self.allocated = 0
        self.peak = 0  # of `allocated`, since it was last reset
        self.highest = 0  # the same, never reset
        self.pinned = 0  # host bytes, rounded up as torch's allocator does
        self.out_of_memory_errors = 0
        self.operations = Counter()
        self.synchronisations = 0  # the times that the host has waited for all the work that it had queued
        self.forbids_syncs = False
        self.captured_reads = None  # while a CUDA graph is captured: the allocations that it uses
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._sizes = {}
        self._addresses = {}  # a new number whenever a storage gets memory
        self._values = {}
        self._allocations = 0

    def reserve(self, size):
        """`size` may be negative."""
        if size > 0 and self.outside + self.allocated + size > self.total:
            self.out_of_memory_errors += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes on the simulated GPU.")
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        self.highest = max(self.highest, self.allocated)

    def track(self, storage, size):
        """Notes that `storage` has `size` bytes from now on."""
        key = storage._cdata
        size = -(-size // _BLOCK) * _BLOCK
        if key not in self._sizes:
            self._sizes[key] = 0
            weakref.finalize(storage, self._forget, key)
        if size != self._sizes[key]:
            self.reserve(size - self._sizes[key])
            self._sizes[key] = size
            self._allocations += 1
            self._addresses[key] = self._allocations

    def pin(self, tensor):
        """A copy that can be uploaded with no wait. torch reuses such small blocks, so `pinned` leaves them out."""
        copy = tensor.clone()
        copy.is_staged = True
        return copy

    def synchronise(self):
        self.synchronisations += 1
        if self.forbids_syncs:
            raise RuntimeError("called a synchronizing CUDA operation")

    def tracks(self, storage):
        return storage._cdata in self._sizes

    def address(self, tensor):
        return self._addresses.get(tensor.untyped_storage()._cdata, 0)

    def are_in_place(self, addresses):
        return addresses <= set(self._addresses.values())

    @contextmanager
    def capturing(self):
        """Yields the set that collects the addresses which the captured work uses, and did not allocate."""
        reads, earlier = set(), set(self._addresses.values())
        self.captured_reads, self.forbids_syncs = reads, True
        try:
            yield reads
        finally:
            self.captured_reads, self.forbids_syncs = None, False
            reads &= earlier

    def use(self, tensors, name):
        """As a kernel's operands."""
        for tensor in tensors:
            assert tensor.is_cuda, f"{name} was given a tensor on {tensor.device}"
            assert not tensor.numel() or tensor.untyped_storage().nbytes(), f"{name} used a tensor that was freed"
            if self.captured_reads is not None:
                self.captured_reads.add(self.address(tensor))
        self.operations[name] += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented
        # DTensor works out its shapes in a fake mode of its own, at full size.
        if func is torch.ops.prim.device.default or torch._guards.active_fake_mode():
            return func(*args, **kwargs)
        target = torch.device(kwargs["device"]).type if kwargs.get("device") else None
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_gpu = [tensor for tensor in tensors if isinstance(tensor, FakeTensor)]
        if is_collective := "c10d" in func.namespace:
            self.use(tensors, str(func))  # NCCL takes no tensor on the CPU
        elif not on_gpu and target != "cuda":
            return self._run_on_cpu(func, args, kwargs)
        elif not func.is_view and func.overloadpacket not in _NEED_NO_DATA:
            self.use(on_gpu, str(func))

        if func.overloadpacket.__name__ in _RETURN_THEIR_INPUT:
            return args[0]
        if func is aten._local_scalar_dense.default:
            self.synchronise()
            return self._read(args[0]).item()
        if func is aten._to_copy.default and target == "cpu":
            if not kwargs.get("non_blocking"):
                self.synchronise()
            return self._read(args[0]).to(kwargs.get("dtype") or args[0].dtype)
        if func is aten.copy_.default and args[0].is_cuda != args[1].is_cuda and not any(args[2:]):
            self.synchronise()
        if func is aten.copy_.default and not args[0].is_cuda:
            return args[0]
        is_upload = func is aten._to_copy.default and not args[0].is_cuda
        if is_upload and not (kwargs.get("non_blocking") and hasattr(args[0], "is_staged")):
            self.synchronise()
        detaches_freed = func is aten.detach.default and not args[0].untyped_storage().nbytes()
        with self._fake_mode:
            result = func(*args, **kwargs)
        if detaches_freed:  # a fake tensor's storage grows to fit a new view, and a real one's does not
            result.untyped_storage().resize_(0)
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.is_cuda:
                self.track(tensor.untyped_storage(), tensor.untyped_storage().nbytes())
        if is_upload and result.numel() <= _MOST_VALUES_KEPT:
            self._values[result.untyped_storage()._cdata] = args[0].detach().clone()
        elif func._schema.is_mutable and not is_collective and on_gpu:
            self._values.pop(on_gpu[0].untyped_storage()._cdata, None)
        return result

    def _run_on_cpu(self, func, args, kwargs):
        if not kwargs.get("pin_memory"):
            return func(*args, **kwargs)
        tensor = func(*args, **kwargs | {"pin_memory": False})  # its pages are never touched, so they cost nothing
        self.pinned += 1 << (tensor.nbytes - 1).bit_length()
        return tensor

    def _read(self, tensor):
        """Ones, unless the tensor is a small one from the host."""
        known = self._values.get(tensor.untyped_storage()._cdata)
        if known is not None and known.shape == tensor.shape:
            return known
        return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)

    def _forget(self, key):
        self.allocated -= self._sizes.pop(key)
        self._addresses.pop(key, None)
        self._values.pop(key, None)
