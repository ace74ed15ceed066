"""A worker, and the four ways in which its parts are put together."""

import os
from dataclasses import dataclass

from workers.cluster.dispatch import dispatch
from workers.cluster.host import WorkerContext
from workers.cluster.parallel import ParallelDims
from workers.memory.planning.wording import plan_rows
from workers.model.architecture import inspect_architecture
from workers.model.lora import open_merged
from workers.roles.generator import Generator
from workers.roles.hosted import Roles
from workers.roles.models import Models
from workers.roles.planned_device import PlannedDevice
from workers.roles.trainer import Trainer, measure_training_rates
from workers.roles.weight_sender import WeightSender
from workers.roles.weight_sources import ActorWeights, ReceivedWeights, StoredWeights, TrainedWeights
from workers.rollout.build import build_engine


@dataclass(frozen=True)
class Worker:
    """One process on one device. The driver calls its parts directly, as in `group.call(Trainer.step, ...)`."""

    device: PlannedDevice
    models: Models
    trainer: Trainer | None = None
    generator: Generator | None = None
    sender: WeightSender | None = None

    @property
    def parts(self) -> list[object]:
        weights = self.generator.weights if self.generator else None
        return [part for part in (self.models, self.trainer, self.generator, weights, self.sender) if part]

    @property
    def parallel(self) -> ParallelDims:
        return self.device.parallel

    @dispatch(join=list)
    async def process_id(self) -> int:
        return os.getpid()

    @dispatch()
    def describe(self) -> list[tuple[str, str]]:
        """Returns the decisions that were made on the device, as (label, text) rows for the printed plan."""
        rows = self.trainer.describe() if self.trainer else []
        notes = list(self.models.architecture.notes)
        if self.generator:
            rows += self.generator.weights.describe(self.generator.engine.dtype)
            notes += self.generator.engine.notes
        return [*rows, *plan_rows(self.device.plan, self.device.needs), *(("Note", note) for note in notes)]


def hybrid_worker(context: WorkerContext, roles: Roles) -> Worker:
    """The hybrid engine: generation and training take turns with one device's memory. A step calls, in this order:

    `start_generating`, `generate`, `sleep`, the scoring passes, and `backward` and `step` for each mini-batch.
    """
    device = PlannedDevice(context, roles, trains=True, generates=True)
    engine, architecture = build_engine(device)
    rates = measure_training_rates(device)
    models = Models(device, architecture)
    trainer = Trainer(device, models, rates)
    return Worker(device, models, trainer, Generator(device, engine, ActorWeights(models), models))


def training_worker(context: WorkerContext, roles: Roles) -> Worker:
    """Trains, and has no engine. It can send its weights to engines on other devices."""
    device = PlannedDevice(context, roles, trains=True, generates=False)
    model = roles.policy.model
    # Without an engine no device holds the full model, so it is inspected on the CPU.
    # Only a model that has its tower masks the placeholders. SFT samples nothing, and its loss is transformers' own.
    masks = bool(roles.images) and roles.samples
    architecture = inspect_architecture(open_merged(model, masks), roles.longest_sequence, model.fp32_output_layer)
    rates = measure_training_rates(device)
    models = Models(device, architecture)
    return Worker(device, models, Trainer(device, models, rates), sender=WeightSender(device, models.sharded["actor"]))


def engine_worker(context: WorkerContext, roles: Roles) -> Worker:
    """Generates with the weights that training workers send. They are loaded between two decode steps."""
    device = PlannedDevice(context, roles, trains=False, generates=True)
    engine, architecture = build_engine(device)
    models = Models(device, architecture)
    weights = ReceivedWeights(context, roles.policy.nccl_timeout)
    return Worker(device, models, generator=Generator(device, engine, weights, models))


def inference_worker(context: WorkerContext, roles: Roles, trained: TrainedWeights | None = None) -> Worker:
    """Generates with weights from the disk: those of `trained`, or else of the configured model."""
    reads_checkpoint = bool(trained and trained.checkpoint)
    device = PlannedDevice(context, roles, trains=False, generates=True, reads_checkpoint=reads_checkpoint)
    engine, architecture = build_engine(device)
    models = Models(device, architecture)
    weights = StoredWeights(roles.policy.model, trained, with_vision=bool(roles.images))
    return Worker(device, models, generator=Generator(device, engine, weights, models))
