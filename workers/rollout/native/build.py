"""Puts a native engine together for a model and a device."""

from concurrent.futures import Executor

import torch
from transformers import PreTrainedModel

from rlcore.settings.schema.roles import ModelSettings, RolloutSettings
from workers.memory.device import DeviceMemory
from workers.model.architecture import Architecture, inspect_architecture
from workers.model.compiling import compile_layers
from workers.model.loading import compute_type, convert
from workers.rollout.native.attention.paged_attention import paged_attention
from workers.rollout.native.core import EngineCore
from workers.rollout.native.engine import NativeEngine
from workers.rollout.native.limits import Limits
from workers.rollout.native.runners import PagedRunner, Runner, SequentialRunner
from workers.rollout.native.scheduler import Scheduler
from workers.rollout.native.sizing import CacheSizer
from workers.rollout.stop_strings import StopMatchers

PAGE_SIZE = {"cuda": 64, "cpu": 16}


@torch.no_grad()
def build_native_engine(
    model: PreTrainedModel,
    settings: RolloutSettings,
    longest_sequence: int,
    memory: DeviceMemory,
    device_thread: Executor,
    float32_output_layer: bool = False,
    keeps_weights: bool = True,
    tokenizer_of: ModelSettings | None = None,
) -> tuple[NativeEngine, Architecture]:
    """Builds an engine that owns `model`. It is the only unsharded copy on the device, so it is inspected here.

    Without `keeps_weights`, the engine has no weights until `load_weights`, and frees them again at every `sleep`.
    Stop strings are matched with the tokenizer that `tokenizer_of` names, by default the one in the model's folder.
    """
    device = memory.device
    convert(model.requires_grad_(False).parameters(), device, compute_type(settings.dtype, device))
    architecture = inspect_architecture(model.to(device), longest_sequence, float32_output_layer)
    runner = _build_runner(model, architecture, longest_sequence, settings.enforce_eager)
    limits = Limits(sequences=settings.max_num_seqs, prefill_tokens=settings.max_num_batched_tokens)
    scheduler = Scheduler(limits, caches_prefixes=architecture.packs)
    sizer = CacheSizer(memory, runner.token_bytes, PAGE_SIZE[device.type], longest_sequence, settings.max_num_seqs)
    core = EngineCore(model, architecture.logits, runner, scheduler, sizer)
    if not keeps_weights:
        core.release_weights()
        memory.release()
    stop_matchers = StopMatchers(tokenizer_of or ModelSettings(path=model.name_or_path))
    return NativeEngine(core, sizer, device_thread, keeps_weights, stop_matchers), architecture


def _build_runner(model: PreTrainedModel, architecture: Architecture, longest_sequence: int, eager: bool) -> Runner:
    if not architecture.packs:
        # With no prefix cache, the pages only count tokens.
        return SequentialRunner(model, architecture.cache_width * model.dtype.itemsize)
    page_size = PAGE_SIZE[model.device.type]
    if model.device.type == "cpu":
        return PagedRunner(model, architecture.cache_shapes, page_size, paged_attention)

    from workers.rollout.native.attention import kernels  # only CUDA builds of torch have Triton

    if not eager:
        compile_layers(model)
        if model.config._experts_implementation == "auto":
            # "auto" goes by the row count, so one trial could not tell whether every size can be captured.
            model.set_experts_implementation("grouped_mm")
    pages_per_row = None if eager else -(-longest_sequence // page_size)
    return PagedRunner(model, architecture.cache_shapes, page_size, kernels.paged_attention, pages_per_row)
