"""The rollout buffer, from which the training loop takes each step's episodes."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self

from rlcore.algorithms.selection import RewardShaping
from rlcore.batching.batch import Batch
from rlcore.coded_warning import CodedWarning
from rlcore.data.pass_rates import PassRates
from rlcore.pipeline.curriculum import Curriculum
from rlcore.pipeline.deadline_schedule import DeadlineSchedule
from rlcore.pipeline.in_order_schedule import InOrderSchedule
from rlcore.pipeline.schedule import Schedule
from rlcore.settings.schema import Settings
from rlcore.settings.schema.algorithm import RedrawSettings
from rlcore.settings.schema.pipeline import PipelineSettings
from rlcore.types import Episode, Group, Metrics, Task
from trainer.rollout.balance import Balance
from trainer.rollout.collector import Collector
from trainer.rollout.engines import Engines
from trainer.rollout.group_filter import GroupFilter
from trainer.rollout.probe import PROBE_TASKS, ProbeSchedule, sample_probe
from trainer.rollout.spec import RolloutSpec
from trainer.rollout.staleness import StalenessTracker
from trainer.rollout.step_episodes import StepEpisodes
from trainer.rollout.task_source import TaskSource

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BufferSettings:
    batch_size: int  # groups in a step
    streams: bool  # groups may start ahead of their step
    lags: bool  # and may then be sampled by older weights than that step's
    pipeline: PipelineSettings
    redraw: RedrawSettings
    exact_logprobs: bool  # the engine's log-probs can be compared with the trainer's
    curriculum: bool
    needs_rewards: bool = True  # the loss depends on them

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            batch_size=settings.data.train_batch_size,
            streams=settings.streams,
            lags=settings.lags,
            pipeline=settings.pipeline,
            redraw=settings.algorithm.redraw,
            exact_logprobs=settings.actor_rollout_ref.rollout.exact_logprobs,
            curriculum=settings.algorithm.curriculum,
            needs_rewards=settings.uses_advantages,
        )


class RolloutBuffer:
    """Starts groups of episodes as its schedule allows, and keeps the finished ones until a step takes them.

    Synchronous training is this buffer at a staleness of 0. The public methods are for the main thread. The
    schedule, the filter and the tasks are touched on the collector's event loop alone.
    """

    def __init__(
        self,
        engines: Engines,
        collector: Collector,
        tasks: TaskSource[Task],
        pass_rates: PassRates,
        spec: RolloutSpec,
        group_filter: GroupFilter,
        shaping: RewardShaping,
        settings: BufferSettings,
        steps_done: int,
        total_steps: int,
        balance: Balance | None,
    ) -> None:
        self._engines = engines
        self._collector = collector
        self._tasks = tasks
        self.pass_rates = pass_rates  # as of the last `take`
        self._curriculum: Curriculum | None = None
        self._discarded: list[Group] = []  # rejected or dropped since the last step
        self._spec = spec
        self._settings = settings
        self._first_step = steps_done
        self._steps_done = steps_done
        self._total_steps = total_steps
        self._balance = balance
        self._filter = group_filter
        self._shaping = shaping
        self._schedule = _choose_schedule(settings, self._filter, steps_done, total_steps)
        self._staleness = StalenessTracker()
        self._probes = ProbeSchedule(settings.lags, settings.exact_logprobs)
        self._probe: asyncio.Future[Batch] | None = None
        self._generating: dict[int, asyncio.Future[Group]] = {}  # by the task's position
        self._started: list[int] = []  # the positions that have started since the last step, for a redraw
        self._attempt = 0  # of the coming step; above 0 after a redraw
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self._place = tasks.place() | {"pass_rates": pass_rates.stored}
        self._out_of_memory_errors = 0

    def publish_weights(self, step: int) -> Metrics:
        """Offers the engines the weights after `step`. Where the run generates ahead, new groups start at once."""
        status = self._engines.publish_weights(step)
        metrics = status.metrics | self._report_out_of_memory(status.out_of_memory_errors)
        if self._settings.streams and self._engines.version == step:
            self._collector.run_without_engines(self._use_weights(step))
        if self._balance and step > self._first_step:
            metrics |= self._balance.end_step()
        return metrics

    def take(self) -> StepEpisodes:
        """Waits for the next step's episodes. Afterwards the trainer has its devices, until `publish_weights`."""
        if self._balance:
            self._balance.begin_step()
        groups, metrics, probe = self._collector.run(self._take())
        if self._balance:
            dropped = metrics["pipeline/dropped_samples"]
            trained = self._settings.batch_size * self._spec.samples
            self._balance.begin_training(dropped_share=dropped / (dropped + trained))
        episodes = self._finish(groups)

        redraw = self._settings.redraw
        while self._attempt + 1 < redraw.attempts and not _has_good_episode(episodes, redraw.good_accuracy):
            self._attempt += 1
            groups, metrics = self._collector.run(self._redraw())
            episodes = self._finish(groups)
        if redraw.attempts > 1:
            metrics["training/redraws"] = self._attempt

        if self._spec.lengths:
            self._spec.lengths.record(episodes)
        self._attempt = 0
        self._steps_done += 1
        self._engines.sleep()
        return StepEpisodes.of(episodes, self._shaping, metrics, probe, self._settings.needs_rewards)

    def place(self) -> dict[str, Any]:
        """The place in the data, the pass rates and the lengths as of the last `take`, as fields of `Progress`."""
        return self._place | (self._spec.lengths.state() if self._spec.lengths else {})

    def _report_out_of_memory(self, errors: int) -> Metrics:
        """Warns if an engine has run out of memory since the last report. `errors` counts from the engines' start."""
        if errors > self._out_of_memory_errors:
            self._out_of_memory_errors = errors
            logger.warning(
                CodedWarning(
                    "generation_out_of_memory",
                    "generation ran out of memory, and goes on with a smaller batch or cache. No sample is lost or "
                    "changed. log.txt has the new limits.",
                )
            )
        return {"perf/generation_out_of_memory": errors} if errors else {}

    def _finish(self, groups: list[Group]) -> list[Episode]:
        return self._collector.finish(list(chain(*groups))) if groups else []

    async def _use_weights(self, version: int) -> None:
        self._schedule.publish(version)
        if self._settings.curriculum:  # it stays fixed within a step, so the order of finishing changes no draw
            self._curriculum = Curriculum(self.pass_rates)
            self._tasks.skip_where(self._curriculum.skips)
        if version < self._total_steps and self._probes.claim(version):
            probe = sample_probe(
                self._collector, self._tasks.peek(PROBE_TASKS), self._spec.sampling, self._settings.exact_logprobs
            )
            self._probe = asyncio.create_task(probe)
            await asyncio.sleep(0)  # so that it reaches the engines before the new groups
        self._start_groups()

    async def _take(self) -> tuple[list[Group], Metrics, Batch | None]:
        self._started.clear()
        queue_depth = self._schedule.queued
        if not self._settings.streams:  # validation and saving have had the devices until now
            await self._use_weights(self._steps_done)
        probe = await self._probe if self._probe else None
        self._probe = None
        groups, metrics = await self._wait_for_step()
        if self._settings.streams:
            metrics |= self._staleness.measure(self._steps_done + 1, groups)
            metrics["pipeline/queue_depth"] = queue_depth
        return groups, metrics, probe

    async def _redraw(self) -> tuple[list[Group], Metrics]:
        """Makes the step's groups again, from the same tasks and with other seeds."""
        self._tasks.give_back(self._started)
        self._started.clear()
        self._schedule.publish(self._steps_done)
        self._start_groups()
        return await self._wait_for_step()

    async def _wait_for_step(self) -> tuple[list[Group], Metrics]:
        while True:
            if self._failure:
                raise self._failure
            if taken := self._schedule.take():
                break
            self._changed.clear()
            await self._changed.wait()
        groups, unused = taken
        await self._give_back(unused)
        self._count_discarded()
        metrics = self._filter.end_step(groups) | {"training/epoch": self._tasks.epoch}
        metrics |= self._count_passes(groups)
        self._place = self._tasks.place(self._schedule.pending) | {"pass_rates": self.pass_rates.stored}
        self._start_groups()
        return groups, metrics

    def _count_passes(self, kept: list[Group]) -> Metrics:
        """Adds all groups that the step sampled to the pass rates, whether or not it trains on them."""
        in_order = sorted([*kept, *self._discarded], key=lambda group: group[0].group)
        self._discarded = []
        sampled = [(self._tasks.row_at(group[0].group), group) for group in in_order]
        self.pass_rates = self.pass_rates.after(sampled)
        return self._curriculum.metrics(sampled) if self._curriculum else {}

    async def _give_back(self, positions: list[int]) -> None:
        """Ends groups that the step did not need, so that a later step samples their tasks again."""
        self._tasks.give_back(positions)
        unfinished = [self._generating.pop(position) for position in positions if position in self._generating]
        for group in unfinished:
            group.cancel()
        if unfinished:
            await self._collector.abort_all()

    def _start_groups(self) -> None:
        spec = replace(self._spec, purpose=f"redraw {self._attempt}") if self._attempt else self._spec
        # No more than one round starts at once, since the `batch` reward manager grades together what starts together.
        while count := min(self._schedule.room(), self._filter.at_once):
            for position, group in self._collector.start(self._tasks.take(count), spec).items():
                self._schedule.start(position)
                self._generating[position] = group
                self._started.append(position)
                group.add_done_callback(partial(self._on_graded, position))

    def _on_graded(self, position: int, result: asyncio.Future[Group]) -> None:
        if self._generating.get(position) is result:  # or it has been given back
            del self._generating[position]
            self._guarded(lambda: self._queue(position, result.result()))
            # Groups that end together are replaced together.
            asyncio.get_running_loop().call_soon(self._guarded, self._start_groups)

    def _guarded(self, callback: Callable[[], None]) -> None:
        """Calls `callback` on the event loop. The step that waits gets its error."""
        try:
            if not self._failure:
                callback()
        except (Exception, asyncio.CancelledError) as error:
            self._failure = error
        self._changed.set()

    def _queue(self, position: int, group: Group) -> None:
        versions = [row.weight_versions[0] for episode in group if episode.sampled_ids for row in episode.rows]
        oldest_version = min(versions, default=self._engines.version)
        if self._filter.rejects(group):
            self._schedule.reject(position, group, oldest_version)
        else:
            self._schedule.finish(position, group, oldest_version)
        self._count_discarded()

    def _count_discarded(self) -> None:
        schedule = self._schedule
        self._discarded += [*schedule.rejected, *schedule.dropped]
        while schedule.rejected:
            self._filter.count_rejected(schedule.rejected.popleft(), has_useful_group=schedule.queued > 0)
        while schedule.dropped:
            self._staleness.drop(schedule.dropped.popleft())


def _choose_schedule(
    settings: BufferSettings, group_filter: GroupFilter, steps_done: int, total_steps: int
) -> Schedule[Group]:
    batch_size = settings.batch_size
    if settings.lags:
        return DeadlineSchedule(settings.pipeline, batch_size, steps_done, total_steps, group_filter.most_sampled)
    return InOrderSchedule(
        batch_size=batch_size,
        at_once=group_filter.at_once,
        most_sampled=group_filter.most_sampled,
        most_generating=settings.pipeline.max_generating if settings.streams else None,
        total_steps=total_steps,
    )


def _has_good_episode(episodes: list[Episode], good_accuracy: float) -> bool:
    return any(episode.grade.accuracy >= good_accuracy for episode in episodes if not episode.greedy)
