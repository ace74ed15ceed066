"""Samples that are generated ahead of the step that trains on them: pipelined runs, and partial rollouts."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from rlcore.algorithms.selection import ties
from rlcore.batching.batch import Batch
from rlcore.pipeline.schedule import Schedule
from rlcore.settings.schema import Settings
from rlcore.types import Metrics
from trainer.rollout.balance import Balance
from trainer.rollout.collector import Collector, Group, RolloutSpec
from trainer.rollout.engines import Engines
from trainer.rollout.experience import Samples
from trainer.rollout.group_filter import Tally
from trainer.rollout.prompt_source import PromptSource
from trainer.rollout.staleness import StalenessTracker
from trainer.update.agreement import PROBE_PROMPTS, draw_probe

# The trainer may have to wait for a probe, so after the first few only some steps have one.
_FIRST_PROBES, _STEPS_BETWEEN_PROBES = 3, 20


class StreamingExperience:
    """An `Experience` that keeps the engines as busy as the schedule allows.

    The schedule and the prompts are touched on the collector's thread alone.
    """

    def __init__(
        self,
        engines: Engines,
        collector: Collector,
        prompts: PromptSource,
        draw: RolloutSpec,
        settings: Settings,
        warn: Callable[[str], None],
        steps_done: int,
        total_steps: int,
        balance: Balance | None,
    ) -> None:
        self._engines, self._collector, self._prompts, self._draw = engines, collector, prompts, draw
        self._settings, self._warn, self._balance = settings, warn, balance
        self._schedule = Schedule[Group](settings.pipeline, settings.data.train_batch_size, steps_done, total_steps)
        self._first_step, self._step, self._total_steps = steps_done, steps_done + 1, total_steps
        self._tally, self._log, self._place = Tally(settings, warn), StalenessTracker(warn), prompts.place()
        self._probe: asyncio.Future[Batch] | None = None
        self._last_probe = self._probes = 0
        self._changed, self._failure = asyncio.Event(), list[BaseException]()

    def take(self) -> Samples:
        if self._balance:
            self._balance.begin_step()
        groups, metrics, probe = self._collector.run(self._take())
        self._engines.sleep()
        if self._balance:
            dropped = metrics["pipeline/dropped_samples"]
            self._balance.begin_training(
                dropped / (dropped + self._settings.data.train_batch_size * self._draw.samples)
            )
        graded = list(chain(*groups))
        return Samples.of(self._collector.finish(graded) if graded else [], self._settings, metrics, probe)

    def publish_weights(self, step: int) -> Metrics:
        metrics = self._engines.publish_weights(step)
        if self._engines.version == step:
            self._collector.tell(self._announce(step))
        return metrics | (self._balance.end_step() if self._balance and step > self._first_step else {})

    def place(self) -> dict[str, Any]:
        return self._place

    async def _announce(self, version: int) -> None:
        self._schedule.version = version
        if self._settings.lags:
            is_due = self._probes < _FIRST_PROBES or version >= self._last_probe + _STEPS_BETWEEN_PROBES
        else:
            is_due = not self._settings.actor_rollout_ref.rollout.exact_logprobs
        if is_due and version < self._total_steps:
            probe = draw_probe(self._collector, self._prompts.peek(PROBE_PROMPTS), self._draw.sampling)
            self._probe, self._last_probe, self._probes = asyncio.ensure_future(probe), version, self._probes + 1
            await asyncio.sleep(0)  # so that it is ahead of the new prompts
        self._admit()

    async def _take(self) -> tuple[list[Group], Metrics, Batch | None]:
        depth = self._schedule.queued
        probe, self._probe = await self._probe if self._probe else None, None
        while not self._failure and (groups := self._schedule.take()) is None:
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise self._failure[0]
        assert groups is not None
        groups = [group for group in groups if group]
        self._count_dropped()
        metrics = self._log.measure(self._step, groups)
        metrics |= {"pipeline/queue_depth": depth, "training/epoch": self._prompts.epoch}
        if self._settings.algorithm.filter_groups.enable:
            metrics |= self._count_filtered(groups)
        self._step, self._place = self._step + 1, self._prompts.place(self._schedule.pending)
        self._admit()
        return groups, metrics, probe

    def _admit(self) -> None:
        # No more than a batch at once, since the batch manager grades together what starts together.
        while count := min(self._schedule.room(), self._settings.data.train_batch_size):
            for position, group in self._collector.start(self._prompts.peek(count), self._draw).items():
                self._schedule.start(position)
                group.add_done_callback(partial(self._on_graded, position))
            self._prompts.advance(count)

    def _on_graded(self, position: int, result: asyncio.Future[Group]) -> None:
        try:
            self._accept(position, result.result())
            self._count_dropped()
            self._admit()
        except (Exception, asyncio.CancelledError) as error:
            self._failure.append(error)
        self._changed.set()

    def _accept(self, position: int, group: Group) -> None:
        tally, oldest = self._tally, min(t.completion.weight_versions[0] for t in group)
        if not (self._settings.algorithm.filter_groups.enable and ties(group, self._settings)):
            self._schedule.finish(position, group, oldest)
            return
        tally.add(group, teaches=False)
        if not self._schedule.queued:
            tally.require_hope()
        if tally.most and tally.drawn > tally.most - tally.wanted and self._schedule.queued < tally.wanted:
            self._schedule.finish(position, [], oldest)  # its place in the step stays empty
        else:
            self._schedule.forget(position)

    def _count_dropped(self) -> None:
        while self._schedule.dropped:
            self._log.drop(self._schedule.dropped.popleft())

    def _count_filtered(self, groups: list[Group]) -> Metrics:
        tally, self._tally = self._tally, Tally(self._settings, self._warn)
        for group in groups:
            tally.add(group, teaches=True)
        return tally.report() if tally.drawn else {}
