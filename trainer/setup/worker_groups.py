"""Starts a run's workers: one group that does everything, or a trainer and a fleet of engines."""

import logging
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rlcore.pipeline.split import choose_split, possible_splits
from rlcore.settings.schema import Settings
from trainer.observability.console import Log
from trainer.plan.describe import plan_rows
from trainer.restarts import NEW_NODE_SECONDS, Restarts
from trainer.rollout.balance import Balance
from trainer.rollout.disaggregated import DisaggregatedEngines
from trainer.rollout.engines import ColocatedEngines, Engines
from trainer.rollout.replica import Replica
from trainer.setup.preflight import local_models
from workers.cluster.connection import cluster_address
from workers.cluster.devices import Devices
from workers.cluster.group import WorkerGroup
from workers.cluster.pool import ResourcePool
from workers.cluster.visibility import check_nodes
from workers.roles.hosted import Roles
from workers.roles.hybrid import HybridWorker
from workers.roles.pipelined import ReceivingWorker, SendingWorker
from workers.roles.worker import Worker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerGroups:
    workers: WorkerGroup  # those that train, if any do
    engines: Engines
    balance: Balance | None = None
    replicas: Sequence[Replica] = ()

    def by_name(self) -> dict[str, WorkerGroup]:
        """Those that are at work, by what their workers are called."""
        engines = {f"engine {number} worker": r.workers for number, r in enumerate(self.replicas) if r.serves}
        return {"worker": self.workers, **engines}


@dataclass(frozen=True)
class WorkerGroupStarter:
    settings: Settings
    roles: Roles
    devices: Devices
    run_folder: Path
    restarts: Restarts
    log: Log

    @contextmanager
    def shared(self, worker: type = HybridWorker, *arguments: object) -> Iterator[WorkerGroups]:
        self._announce()
        with self._start(self._reserve(self.devices), worker, self.roles, *arguments) as group:
            self._tell(group.call(Worker.describe))
            yield WorkerGroups(group, ColocatedEngines(group))

    @contextmanager
    def pipelined(self, validation_steps: Container[int]) -> Iterator[WorkerGroups]:
        self._announce()
        whole, interval = self.devices, self.settings.weight_update_interval
        split = choose_split(self.settings, whole.nodes, whole.per_node)
        trainers = whole.part(split.trainer_nodes, split.trainers_per_node, first=0)
        with ExitStack() as stack:
            pool, replicas = self._reserve(trainers), []  # first, since the engines fit into whatever it leaves
            for first in range(split.training, whole.workers, split.span):
                replicas.append(Replica(partial(self._start_engine, whole.part(1, split.span, first))))
                stack.callback(replicas[-1].close)
            group = stack.enter_context(self._start(pool, SendingWorker, self.roles))
            for replica in replicas:
                replica.wait()
            rows = group.call(Worker.describe)
            own = [row for row in replicas[0].workers.call(Worker.describe) if row not in rows]
            self._tell([*rows, *((label.replace("Memory", "Engines"), text) for label, text in own)])
            engines = DisaggregatedEngines(group, replicas, interval, validation_steps, self.restarts)
            splits = list(possible_splits(self.settings, whole.nodes, whole.per_node))
            balance = Balance(engines.busy_seconds, split.generating, splits, whole.workers)
            yield WorkerGroups(group, engines, balance, replicas)

    def _start_engine(self, devices: Devices) -> WorkerGroup:
        group = self._start(self._reserve(devices), ReceivingWorker, replace(self.roles, reward_model=None))
        for process in group.call(ReceivingWorker.process_id):
            self.log.write(f"Process {process} is a worker of an engine.\n")
        return group

    def _reserve(self, devices: Devices) -> ResourcePool:
        wait = self.settings.trainer.ray_wait_register_center_timeout
        pool = ResourcePool(devices, max(wait, NEW_NODE_SECONDS) if self.restarts.used else wait)
        try:
            if cluster_address():
                check_nodes(pool, self.run_folder, local_models(self.roles))
        except BaseException:
            pool.release()
            raise
        return pool

    def _start(self, pool: ResourcePool, worker: type, *arguments: object) -> WorkerGroup:
        timeout = self.settings.actor_rollout_ref.nccl_timeout
        return WorkerGroup(pool, worker, *arguments, timeout_seconds=timeout, report=logger.warning)

    def _announce(self) -> None:
        logger.info("\nStarting the workers and loading the model. A model from the hub is downloaded once.")

    def _tell(self, rows: list[tuple[str, str]]) -> None:
        logger.info("\n".join(["Plan, on the devices", *plan_rows(rows), ""]))
