"""Puts a native engine together for a model and a device."""

from concurrent.futures import Executor

import torch
from transformers import PreTrainedModel

from rlcore.errors import UserError
from rlcore.settings.schema.roles import ModelSettings
from rlcore.settings.schema.rollout import RolloutSettings
from workers.memory.device import DeviceMemory
from workers.model.architecture import Architecture, inspect_architecture
from workers.model.compiling import compile_layers
from workers.model.images.encoder import ImageEncoder
from workers.model.loading import compute_type, convert
from workers.rollout.native.attention.paged_attention import paged_attention
from workers.rollout.native.core import EngineCore
from workers.rollout.native.engine import NativeEngine
from workers.rollout.native.images import EngineImages
from workers.rollout.native.limits import PAGE_SIZE, Limits
from workers.rollout.native.recurrent import RecurrentStates
from workers.rollout.native.runners import PagedRunner, Runner, SequentialRunner
from workers.rollout.native.scheduling.drafts import Drafter
from workers.rollout.native.scheduling.scheduler import Scheduler
from workers.rollout.native.sizing import CacheSizer
from workers.rollout.stop_strings import StopMatchers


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
    image_encoder: ImageEncoder | None = None,
) -> tuple[NativeEngine, Architecture]:
    """Builds an engine that owns `model`. It is the only unsharded copy on the device, so it is inspected here.

    Without `keeps_weights`, the engine has no weights until `load_weights`, and frees them again at every `sleep`.
    Stop strings are matched with the tokenizer that `tokenizer_of` names, by default the one in the model's folder.
    `image_encoder` is that of `model`, in a run with images.
    """
    device = memory.device
    convert(model.requires_grad_(False).parameters(), device, compute_type(settings.dtype, device))
    architecture = inspect_architecture(model.to(device), longest_sequence, float32_output_layer)
    uses_graphs = device.type == "cuda" and architecture.packs and not settings.enforce_eager
    images = EngineImages(image_encoder, settings.max_num_seqs, device) if image_encoder else None
    runner = _build_runner(model, architecture, settings.max_num_seqs, images, compiles=uses_graphs)
    limits = Limits(sequences=settings.max_num_seqs, prefill_tokens=settings.max_num_batched_tokens)
    drafter = _build_drafter(settings.speculative_drafts, model, runner)
    scheduler = Scheduler(limits, caches_prefixes=architecture.packs, drafter=drafter)
    sizer = CacheSizer(
        memory,
        runner.token_bytes,
        PAGE_SIZE[device.type],
        longest_sequence,
        settings.max_num_seqs,
        architecture.state_bytes,
    )
    core = EngineCore(model, architecture.logits, runner, scheduler, sizer)
    stop_matchers = StopMatchers(tokenizer_of or ModelSettings(path=model.name_or_path))
    engine = NativeEngine(core, sizer, device_thread, keeps_weights, stop_matchers)
    if uses_graphs and not core.decoder.use_graphs():
        engine.notes.append("The model waits for the GPU inside a step, so it decodes without CUDA graphs.")
    if settings.speculative_drafts and not drafter:
        engine.notes.append("rollout.speculative_drafts has no effect: this model cannot take back a wrong draft.")
    if not keeps_weights:
        core.release_weights()
        memory.release()
    return engine, architecture


def _build_drafter(is_wanted: bool | None, model: PreTrainedModel, runner: Runner) -> Drafter | None:
    """Automatically, only a GPU drafts. On a CPU a pass takes longer for each further token."""
    if not runner.verifies_drafts or is_wanted is False:
        return None
    if is_wanted:
        return Drafter()
    if model.device.type != "cuda":
        return None
    # Drafts may read as many bytes from the cache as a pass reads of the weights.
    return Drafter(spare_reads=sum(parameter.nbytes for parameter in model.parameters()) // runner.token_bytes)


def _build_runner(
    model: PreTrainedModel, architecture: Architecture, max_sequences: int, images: EngineImages | None, compiles: bool
) -> Runner:
    if not architecture.packs:
        if images:
            raise UserError(
                f"The native engine takes images only for a model that it can page. {' '.join(architecture.notes)}\n"
                "Set actor_rollout_ref.rollout.name=vllm."
            )
        # With no prefix cache, the pages only count tokens.
        return SequentialRunner(model, architecture.cache_width * model.dtype.itemsize)
    page_size = PAGE_SIZE[model.device.type]
    states = None
    if architecture.state_shapes:
        states = RecurrentStates(architecture.state_shapes, max_sequences, model.device)
    if model.device.type == "cpu":
        return PagedRunner(model, architecture.cache_shapes, page_size, paged_attention, states=states, images=images)

    from workers.rollout.native.attention import kernels  # only CUDA builds of torch have Triton

    if compiles:
        compile_layers(model)
        if model.config._experts_implementation == "auto":
            # "auto" goes by the row count, so one trial could not tell whether every size can be captured.
            model.set_experts_implementation("grouped_mm")
    return PagedRunner(
        model,
        architecture.cache_shapes,
        page_size,
        kernels.paged_attention,
        kernels.copy_slots,
        pads_prefills=compiles,
        states=states,
        images=images,
    )
