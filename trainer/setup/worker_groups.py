"""Starts a run's workers: one group that trains and generates, or a training group and separate engines."""

import logging
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rlcore.pipeline.split import choose_split, possible_splits
from rlcore.settings.schema import Settings
from trainer.observability.console import Log
from trainer.plan.describe import plan_rows
from trainer.rollout.balance import Balance
from trainer.rollout.disaggregated import DisaggregatedEngines
from trainer.rollout.engines import ColocatedEngines, Engines
from trainer.rollout.replica import Replica
from trainer.setup.models import local_models
from trainer.setup.restarts import NEW_NODE_SECONDS, Restarts
from workers.cluster.connection import is_on_cluster
from workers.cluster.devices import Devices
from workers.cluster.group import WorkerGroup
from workers.cluster.pool import ResourcePool
from workers.cluster.visibility import check_nodes
from workers.roles.hosted import Roles
from workers.roles.worker import Worker, engine_worker, hybrid_worker, training_worker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerGroups:
    workers: WorkerGroup  # the training workers, or the only group if the run does not train
    engines: Engines | None = None  # supervised fine-tuning has none
    balance: Balance | None = None
    replicas: Sequence[Replica] = ()

    def by_name(self) -> dict[str, WorkerGroup]:
        """Returns the running worker groups, by the name that their workers have in a trace."""
        engines = {
            f"engine {number} worker": replica.workers for number, replica in enumerate(self.replicas) if replica.serves
        }
        return {"worker": self.workers, **engines}


@dataclass(frozen=True)
class WorkerGroupStarter:
    roles: Roles
    devices: Devices
    wait_seconds: float  # for the devices to become free
    run_folder: Path | None  # which every node must see, if there is one
    restarts: Restarts
    log: Log

    @contextmanager
    def shared(self, worker: Callable[..., Worker] = hybrid_worker, *arguments: object) -> Iterator[WorkerGroups]:
        """Starts one worker group whose engines share its GPUs, and stops it when the block ends."""
        self._announce()
        with self._start(self._reserve(self.devices), worker, self.roles, *arguments) as group:
            self._show_plan(group.call(Worker.describe))
            yield WorkerGroups(group, ColocatedEngines(group))

    @contextmanager
    def training_alone(self) -> Iterator[WorkerGroups]:
        """Starts one worker group with no engine, and stops it when the block ends."""
        with self.shared(training_worker) as groups:
            yield WorkerGroups(groups.workers)

    @contextmanager
    def pipelined(self, settings: Settings, validation_steps: Container[int]) -> Iterator[WorkerGroups]:
        """Starts the training workers and the engines on separate GPUs, and stops them when the block ends."""
        self._announce()
        all_devices = self.devices
        interval = settings.weight_update_interval
        split = choose_split(settings, all_devices.nodes, all_devices.per_node)
        trainers = all_devices.part(split.trainer_nodes, split.trainers_per_node, first=0)
        with ExitStack() as stack:
            pool = self._reserve(trainers)  # first, since the engines fit into whatever it leaves
            replicas = []
            for first in range(split.training, all_devices.workers, split.span):
                replicas.append(Replica(partial(self._start_engine, all_devices.part(1, split.span, first))))
                stack.callback(replicas[-1].close)
            group = stack.enter_context(self._start(pool, training_worker, self.roles))
            for replica in replicas:
                replica.wait()
            rows = group.call(Worker.describe)
            engine_rows = [row for row in replicas[0].workers.call(Worker.describe) if row not in rows]
            self._show_plan([*rows, *((label.replace("Memory", "Engines"), text) for label, text in engine_rows)])
            engines = DisaggregatedEngines(group, replicas, interval, validation_steps, self.restarts)
            splits = list(possible_splits(settings, all_devices.nodes, all_devices.per_node))
            balance = Balance(engines.busy_seconds, split.generating, splits, all_devices.workers)
            yield WorkerGroups(group, engines, balance, replicas)

    def _start_engine(self, devices: Devices) -> WorkerGroup:
        group = self._start(self._reserve(devices), engine_worker, replace(self.roles, reward_model=None))
        for process in group.call(Worker.process_id):
            self.log.write(f"Process {process} is a worker of an engine.\n")
        return group

    def _reserve(self, devices: Devices) -> ResourcePool:
        wait = self.wait_seconds
        pool = ResourcePool(devices, max(wait, NEW_NODE_SECONDS) if self.restarts.used else wait)
        try:
            if is_on_cluster():
                check_nodes(pool, self.run_folder, local_models(self.roles))
        except BaseException:
            pool.release()
            raise
        return pool

    def _start(self, pool: ResourcePool, worker: Callable[..., Worker], *arguments: object) -> WorkerGroup:
        timeout = self.roles.policy.nccl_timeout
        return WorkerGroup(pool, worker, *arguments, timeout_seconds=timeout)

    def _announce(self) -> None:
        logger.info("\nStarting the workers and loading the model. A model from the hub is downloaded on first use.")

    def _show_plan(self, rows: list[tuple[str, str]]) -> None:
        logger.info("\n".join(["Plan, continued on the workers", *plan_rows(rows), ""]))
