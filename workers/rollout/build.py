"""Builds the engine that the settings name."""

from transformers import PreTrainedModel

from workers.cluster.host import WorkerContext
from workers.memory.device import DeviceMemory
from workers.model.architecture import Architecture, inspect_architecture
from workers.roles.hosted import Roles
from workers.rollout.external.engine import ExternalEngine
from workers.rollout.external.environment import keep_memory_shareable
from workers.rollout.external.tensor_parallel import TensorParallelGroup
from workers.rollout.interface import RolloutEngine
from workers.rollout.native.build import build_native_engine


def build_engine(
    model: PreTrainedModel, roles: Roles, context: WorkerContext, memory: DeviceMemory, keeps_weights: bool
) -> tuple[RolloutEngine, Architecture]:
    """Builds an engine that owns `model`. Every rank calls this. `keeps_weights` applies only to the native engine."""
    settings = roles.policy
    longest = roles.longest_sequence
    thread = context.device_thread
    float32_layer = settings.model.fp32_output_layer
    if settings.rollout.name == "native":
        return build_native_engine(model, settings.rollout, longest, memory, thread, float32_layer, keeps_weights)
    notes = keep_memory_shareable(context.device)
    tp_group = TensorParallelGroup.form(context, settings.rollout.engine_devices(context.devices.per_node))
    architecture = inspect_architecture(model, longest, float32_layer)  # on the CPU, since no GPU has a full copy
    engine = ExternalEngine(model, architecture, settings, longest, memory, thread, tp_group)
    engine.notes += notes
    return engine, architecture
