"""Real worker groups on the shared Ray cluster, built once and refilled for each test."""

import asyncio
import gc
import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import trainer.run
import trainer.setup.worker_groups
from tests.support.settings import FLOAT32, launch_of
from trainer.observability.console import Console
from trainer.signals import Signals
from workers.cluster.dispatch import dispatch
from workers.cluster.group import WorkerGroup
from workers.cluster.parallel import ParallelDims
from workers.roles.generator import EngineStatus, Generator
from workers.roles.models import Models
from workers.roles.worker import engine_worker, hybrid_worker


class ReusableWorker:
    """Hosts one worker after another, since a new process takes seconds to import torch."""

    def __init__(self, context):
        self.context, self.worker = context, None

    @dispatch()
    def load(self, roles, build_worker=hybrid_worker, *arguments):
        self.worker = build_worker(self.context, roles, *arguments)
        return getattr(self.worker, "parallel", ParallelDims(self.context.devices.workers))

    @dispatch()
    def unload(self):
        """An external engine's server ends with the last reference to it."""
        self.worker = None
        gc.collect()

    @dispatch(join=list)
    def run(self, function, *arguments):
        """Calls `function(worker, *arguments)` on every rank."""
        return function(self.worker, *arguments)

    @property
    def parts(self):
        return [self.worker, *self.worker.parts] if self.worker else []


class ReusableGroup(WorkerGroup):
    """Divides batches as the worker that it loaded last asks, just as a new group would."""

    def call(self, method, *arguments):
        result = super().call(method, *arguments)
        if method is ReusableWorker.load:
            self.parallel = result
        return result


def weights(worker):
    return {name: tensor.cpu().clone() for name, tensor in worker.trainer.actor.gather(torch.float32)}


def gradients(worker):
    parameters = worker.trainer.actor.model.named_parameters()
    return {name: torch.zeros(p.shape) if p.grad is None else p.grad.full_tensor().cpu() for name, p in parameters}


def engine_weights(worker):
    return {name: tensor.cpu().clone() for name, tensor in worker.generator.engine.core.model.state_dict().items()}


def generate(group, requests):
    async def collect():
        return [c async for completions in group.stream(Generator.generate, requests) for c in completions]

    return sorted(asyncio.run(collect()), key=lambda completion: completion.request_id)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def samples(folder, step=1):
    return read_lines(folder / f"rollouts/{step}.jsonl")


class Borrowed:
    """A shared group in the place of a run's own. It notes the calls that it gets, and outlives the run."""

    def __init__(self, group):
        self.group, self.calls, self.stream, self.call_aside = group, [], group.stream, group.call_aside
        self.start_trace, self.stop_trace = group.start_trace, group.stop_trace
        self.devices, self.rendezvous = group.devices, group.rendezvous
        self.is_idle = group.is_idle

    def start(self, pool, build_worker, roles, *arguments, **_):
        self.group.call(ReusableWorker.load, roles, build_worker, *arguments)
        return self

    def call(self, method, *arguments):
        name = "score actor" if method is Models.score_as_old_policy else method.__name__
        self.calls.append(f"score {arguments[1]}" if method is Models.score else name)
        return self.group.call(method, *arguments)

    def close(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def train(group, folder, *overrides, engines=()):
    """The driver's whole `run`, in this process, on shared groups. Returns the methods that it called on `group`."""
    devices, generating = group.devices, sum(engine.devices.workers for engine in engines)
    place = [f"trainer.device={devices.kind}", f"trainer.n_gpus_per_node={devices.workers + generating}"]
    if engines:
        place += ["actor_rollout_ref.hybrid_engine=false", f"pipeline.rollout_gpus={generating}"]
    launch = launch_of(*FLOAT32, *place, f"trainer.default_local_dir={folder}", "reward.num_workers=1", *overrides)
    signals = Signals()
    with borrowing(group, engines) as borrowed:
        trainer.run.run(launch, Console(), signals.handled(), signals)
    return borrowed.calls


@contextmanager
def borrowing(group, engines=()):
    """Inside the block, the workers that a run starts are these shared groups."""
    borrowed, spare = Borrowed(group), [Borrowed(engine) for engine in engines]

    def start(pool, build_worker, *arguments, **_):
        return (spare.pop() if build_worker is engine_worker else borrowed).start(pool, build_worker, *arguments)

    with mock.patch.multiple(trainer.setup.worker_groups, ResourcePool=mock.Mock(), WorkerGroup=start):
        yield borrowed


def stale_engine(monkeypatch, group):
    """Keeps the native engine at the starting weights, so that the sampler and the trainer disagree."""
    call = group.call

    def without_syncs(method, *arguments):
        if method.__name__ == "start_generating" and arguments[0]:
            return call(Generator.wake) or EngineStatus({})
        return call(method, *arguments)

    monkeypatch.setattr(group, "call", without_syncs)
