"""What a way of training, such as reinforcement learning, gives the loop.

The loop, the checkpoints, the trackers and the report know nothing else about it. `Samples` is whatever the method's
source hands to its learner.
"""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from rlcore.checkpoint import Identity, Progress
from rlcore.data.tokenize import ChatTokenizer
from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from rlcore.types import Metrics
from trainer.evaluation.best_model import Validation
from trainer.health.monitor import Monitor
from trainer.observability.recorder import Recorder
from trainer.observability.stopwatch import Stopwatch
from trainer.setup.worker_groups import WorkerGroups, WorkerGroupStarter
from workers.cluster.devices import Devices
from workers.roles.hosted import Roles

Samples = TypeVar("Samples")
Produced = TypeVar("Produced", covariant=True)
Consumed = TypeVar("Consumed", contravariant=True)


class BatchSource(Protocol[Produced]):
    """Supplies each step's samples. For example, the rollout buffer."""

    def take(self) -> Produced:
        """Waits for the next step's samples. An interrupt may end this at any moment."""

    def publish_weights(self, step: int) -> Metrics:
        """Says that the actor now has the weights after `step`. It is also called before the first `take`."""

    def place(self) -> dict[str, Any]:
        """The position in the data as of the last `take`, as fields of `Progress`."""


class Learner(Protocol[Consumed]):
    """Turns a step's samples into a `Batch`, and has an `Updater` minimise an `Objective` on it for each model."""

    @property
    def optimizer_steps(self) -> int:
        """The number of optimizer steps that have started, over all models."""

    def learn(self, step: int, samples: Consumed) -> Metrics: ...

    def state(self) -> dict[str, Any]:
        """What a checkpoint must keep of the learner, as fields of `Progress`."""


class SampleObserver(Protocol[Consumed]):
    """Measures and records a step's samples."""

    def before_update(self, samples: Consumed) -> Metrics: ...

    def record(self, step: int, samples: Consumed) -> None: ...

    def speed(self, samples: Consumed, metrics: Metrics) -> Metrics:
        """Returns the throughput metrics. `metrics` has the step's timings."""


@dataclass(frozen=True)
class StepParts(Generic[Samples]):
    source: BatchSource[Samples]
    learner: Learner[Samples]
    observer: SampleObserver[Samples]
    validate: Callable[[int], Validation]  # takes the step


@dataclass(frozen=True)
class RunServices:
    """What a run has once its folder is open."""

    starter: WorkerGroupStarter
    recorder: Recorder
    monitor: Monitor


class TrainingMethod(Protocol[Samples]):
    """Has checked its inputs. It starts the workers and builds the loop's parts, and does so again after a restart."""

    settings: Settings
    roles: Roles
    chat_tokenizer: ChatTokenizer
    total_steps: int
    identity: Identity  # without the models' fingerprints

    def plan(self, launch: Launch, devices: Devices) -> str:
        """Returns the plan as text. Raises if the run cannot use `devices`."""

    def start_workers(
        self, starter: WorkerGroupStarter, validation_steps: Container[int]
    ) -> AbstractContextManager[WorkerGroups]: ...

    def open_parts(
        self, services: RunServices, groups: WorkerGroups, start: Progress, timed: Stopwatch
    ) -> AbstractContextManager[StepParts[Samples]]:
        """Builds the parts that go on from `start`. The workers have loaded its checkpoint."""
