"""A worker's device, with the memory plan that all of the worker's parts follow."""

import math
from dataclasses import replace

from rlcore.errors import UserError
from rlcore.images.processor import ImageProcessor
from rlcore.seeds import derive_seed, seed_globals
from workers.cluster.host import WorkerContext
from workers.cluster.parallel import ParallelDims
from workers.memory.device import DeviceMemory
from workers.memory.peaks import Peaks
from workers.memory.planning.hardware import Hardware
from workers.memory.planning.needs import Needs, Shapes
from workers.memory.planning.planner import plan_memory
from workers.model.images.cache import ImageCache
from workers.roles.hosted import Roles


class PlannedDevice:
    """Plans memory from the models' config files, so a run that cannot fit fails before any weights are loaded."""

    def __init__(
        self, context: WorkerContext, roles: Roles, *, trains: bool, generates: bool, reads_checkpoint: bool = False
    ) -> None:
        self.context = context
        self.roles = roles
        self.memory = DeviceMemory(context.device, context.devices.on_node)
        self.bucket_bytes = roles.policy.rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20

        hardware = Hardware.measure(self.memory, context.devices.per_node)
        if context.devices.others_on_node and not trains:
            # The trainer's plan already counts this engine's host memory. A restarted engine must not count it again.
            hardware = replace(hardware, host=None)
        self.needs = Needs.of(
            roles,
            Shapes.read(roles, trains),
            hardware,
            trains=trains,
            generates=generates,
            validates_checkpoint=reads_checkpoint,
        )
        self.plan = plan_memory(self.needs)
        if self.plan.refusal:
            raise UserError(self.plan.refusal)
        self.parallel = ParallelDims(hardware.workers, math.lcm(*self.plan.sequence_parallel_sizes.values()))
        planned = {name: phase.total for name, phase in self.plan.phases.items()} if hardware.kind == "cuda" else {}
        self.peaks = Peaks(context.device, planned)
        self.images: ImageCache | None = None  # the engine and all models share it
        if roles.images:
            self.images = ImageCache(ImageProcessor(roles.policy.model, roles.images.processor_options))

    def seed(self, weight_version: int) -> None:
        """Seeds the process's global generators, so that a resumed run draws what an uninterrupted one would."""
        seed_globals(derive_seed(self.roles.seed, "worker", weight_version, self.context.rank))
