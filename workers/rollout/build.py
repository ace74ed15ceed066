"""Builds the engine that the settings name."""

from workers.model.architecture import Architecture, inspect_architecture
from workers.model.images.encoder import ImageEncoder
from workers.model.lora import open_merged
from workers.roles.planned_device import PlannedDevice
from workers.rollout.external.engine import ExternalEngine
from workers.rollout.external.environment import keep_memory_shareable
from workers.rollout.external.tensor_parallel import TensorParallelGroup
from workers.rollout.interface import RolloutEngine
from workers.rollout.native.build import build_native_engine


def build_engine(device: PlannedDevice) -> tuple[RolloutEngine, Architecture]:
    """Builds an engine with its own copy of the policy, and inspects that model. Every rank calls this."""
    roles = device.roles
    context = device.context
    memory = device.memory
    settings = roles.policy
    longest = roles.longest_sequence
    thread = context.device_thread
    float32_layer = settings.model.fp32_output_layer
    model = open_merged(settings.model, with_vision=bool(roles.images))
    if settings.rollout.name == "native":
        keeps_weights = device.plan.layout.keeps_engine_weights or device.plan.layout.keeps_cache
        image_encoder = None
        if device.images:
            tower_changes = roles.trains_vision_tower and not settings.model.uses_lora
            image_encoder = ImageEncoder(model.requires_grad_(False), device.images, weights_change=tower_changes)
        return build_native_engine(
            model,
            settings.rollout,
            longest,
            memory,
            thread,
            float32_layer,
            keeps_weights,
            tokenizer_of=settings.model,
            image_encoder=image_encoder,
        )
    notes = keep_memory_shareable(context.device)
    tp_group = TensorParallelGroup.form(context, settings.rollout.engine_devices(context.devices.per_node))
    architecture = inspect_architecture(model, longest, float32_layer)  # on the CPU, since no GPU has a full copy
    engine = ExternalEngine(model, architecture, settings, longest, memory, thread, tp_group, roles.images)
    engine.notes += notes
    return engine, architecture
