"""Stands in for what the CPU build of torch lacks: `torch.cuda`, CUDA graphs, NCCL, the compiler and Triton."""

import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.simulated_gpu.device import SimulatedGpu
from workers.rollout.native.attention import kernels
from workers.rollout.native.sampling import kernels as sampling_kernels

_H100 = SimpleNamespace(major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120)


def install(total, outside, workers):
    """Makes this process rank 0 of `workers`, for good. Use the returned GPU as a context manager."""
    gpu = SimulatedGpu(total, outside)
    _replace_cuda(gpu)
    _track_storages(gpu)
    torch.nn.functional.scaled_dot_product_attention = _fused_attention
    torch.compile = lambda function, **_: function
    for name in ("_store", "_attend", "_merge", "_copy"):
        setattr(kernels, name, _Kernel(gpu, f"triton.{name}"))
    for name in ("_tile_statistics", "_truncate", "_draw"):
        setattr(sampling_kernels, name, _Kernel(gpu, f"triton.{name}"))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=workers)
    new_group = dist.new_group
    dist.new_group = lambda *arguments, **options: new_group(*arguments, **options | {"backend": "fake"})
    return gpu


def _fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """Picks the kernel that a CUDA build would with cuDNN off. A CPU build would make every score explicitly."""
    if query.is_cuda and attn_mask is None and query.dtype == torch.bfloat16:
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
    if query.is_cuda and not enable_gqa:
        bias = None
        if attn_mask is not None:
            bias = query.new_zeros(attn_mask.shape).expand(*query.shape[:3], key.shape[2])
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, 0.0, is_causal)[0]
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return torch._C._nn.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)


class _Idle:
    """A stream or an event. The simulation does everything at once, so it has nothing to wait for."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _):
        return _Idle


class _Event(_Idle):
    """Waiting for it leaves the GPU idle, unless a graph has been launched since it was recorded."""

    gpu = None
    _replays = 0

    def record(self, *_):
        self._replays = self.gpu.operations["graph replay"]

    def synchronize(self):
        if self.gpu.operations["graph replay"] == self._replays:
            self.gpu.synchronise()


class _Kernel:
    def __init__(self, gpu, name):
        self._gpu, self._name = gpu, name

    def __getitem__(self, _grid):
        return lambda *arguments, **_: self._gpu.use([a for a in arguments if isinstance(a, torch.Tensor)], self._name)


class _GraphPool:
    """Holds as much as the largest capture needed, until its last graph is gone."""

    def __init__(self, gpu):
        self.held = held = [0]
        weakref.finalize(self, lambda: gpu.reserve(-held[0]))


class _Graph:
    def pool(self):
        return self.memory

    def replay(self):
        assert self.gpu.are_in_place(self.reads), "a CUDA graph was replayed after its tensors had moved"
        self.gpu.operations["graph replay"] += 1


def _replace_cuda(gpu):
    @contextmanager
    def capture(graph, pool=None, **_):
        graph.gpu, graph.memory = gpu, pool or _GraphPool(gpu)
        held, peak = graph.memory.held, gpu.peak
        gpu.reserve(-held[0])  # the capture may use it
        gpu.peak = gpu.allocated
        with gpu.capturing() as graph.reads:
            yield
        held[0] = max(held[0], gpu.peak - gpu.allocated)
        gpu.peak = max(gpu.peak, peak)
        gpu.reserve(held[0])
        gpu.operations["graph capture"] += 1

    def reset_peak(*_):
        gpu.peak = gpu.allocated

    def set_sync_debug_mode(mode):
        gpu.forbids_syncs = mode == "error"

    _Event.gpu = gpu
    torch.Tensor.pin_memory = lambda tensor: gpu.pin(tensor)
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(list, device="cuda") is then a copy that the GPU sees
    replacements = {
        **dict.fromkeys(["Stream", "current_stream", "set_device"], _Idle),
        **dict.fromkeys(["_lazy_init", "empty_cache", "ipc_collect", "manual_seed_all"], _Idle),
        **dict.fromkeys(["stream", "device"], lambda _: nullcontext()),
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda *_: gpu.allocated),
        **dict.fromkeys(["is_initialized", "is_bf16_supported"], lambda **_: True),
        "Event": _Event,
        "synchronize": lambda *_: gpu.synchronise(),
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: _H100,
        "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": _Idle,
        "mem_get_info": lambda *_: (gpu.total - gpu.outside - gpu.allocated, gpu.total),
        "max_memory_allocated": lambda *_: gpu.peak,
        "reset_peak_memory_stats": reset_peak,
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": _Graph,
        "graph": capture,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)


def _track_storages(gpu):
    """These change or read a tensor's memory without going through the dispatcher."""
    resize, data = torch.UntypedStorage.resize_, torch._C.TensorBase.data

    def resize_and_track(storage, size):
        if gpu.tracks(storage):
            gpu.track(storage, size)  # first, since it may run out of memory
        return resize(storage, size)

    def set_data(tensor, new):
        if isinstance(tensor, FakeTensor) or not isinstance(new, FakeTensor):
            data.__set__(tensor, new)
            return
        # A real tensor cannot take a fake one's data, so the two objects swap their contents.
        new = torch.nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else new.detach()
        tensor.__class__, new.__class__ = new.__class__, tensor.__class__
        tensor.__dict__, new.__dict__ = new.__dict__, tensor.__dict__
        torch._C._swap_tensor_impl(tensor, new)

    torch.UntypedStorage.resize_ = resize_and_track
    torch.Tensor.data = property(data.__get__, set_data)
    FakeTensor.data_ptr = lambda tensor: gpu.address(tensor)
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
