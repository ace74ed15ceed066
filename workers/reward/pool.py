"""Grades responses in a pool of processes, each grade under a deadline."""

import asyncio
import multiprocessing
import os
import threading
import time
from collections.abc import AsyncIterable, Callable, Collection, Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import lru_cache
from multiprocessing.connection import Connection
from operator import itemgetter
from typing import Any, Self

from pebble import ProcessExpired, ProcessPool

from rlcore.errors import UserError
from rlcore.rewards.built_in import score_of_failure
from rlcore.rewards.graders import GRADERS, grader_name, slow_modules
from rlcore.rewards.grades import failed
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Response
from workers.reward import process as reward_process

LOAD_SECONDS = 600
_QUEUED_A_PROCESS = 4


class RewardPool:
    """A process that misses the deadline or dies is replaced, and only its own grade fails."""

    def __init__(
        self,
        custom: CustomRewardSettings,
        settings: RewardSettings,
        graders: Collection[str],
        log: Callable[[str], Any],
        plugins: Sequence[str] = (),
        columns: Collection[str] = (),
        say: Callable[[str], Any] = print,
    ) -> None:
        """`graders` names the built-in rewards in use. `log` gets what the reward prints, and its tracebacks."""
        self._settings, self._path = settings, custom.path
        self.all_at_once = custom.path is not None and settings.reward_manager.name == "batch"
        spawn: Any = multiprocessing.get_context("spawn")  # a fork would copy Ray's threads in mid-flight
        printed, self._output = spawn.Pipe(duplex=False)
        self._relay = threading.Thread(target=_relay, args=(printed, log), daemon=True)
        self._relay.start()
        self._processes = processes = settings.num_workers or min(os.cpu_count() or 1, 8)
        # Few grades wait in the pool itself, where they cannot be called off. A semaphore serves one event loop.
        self._slots = lru_cache(maxsize=1)(lambda _: asyncio.Semaphore(_QUEUED_A_PROCESS * processes))
        self._pool = ProcessPool(
            processes,
            initializer=reward_process.start,
            initargs=[custom, settings, list(plugins), slow_modules(graders), self._output],
            context=spawn,
        )

    def check(self) -> None:
        """Starts the processes, and raises the reason why the reward file does not load, if there is one."""
        loaded, fault, deadline = set[int](), None, time.monotonic() + LOAD_SECONDS
        try:
            while not fault and len(loaded) < self._processes:  # one that failed alone would fail its share of grades
                asked = [self._pool.schedule(reward_process.load_fault) for _ in range(self._processes)]
                answers = dict(answer.result(deadline - time.monotonic()) for answer in asked)
                loaded, fault = loaded | answers.keys(), next(filter(None, answers.values()), None)
        except BrokenProcessPool:
            fault = f"Loading the reward file {self._path} ended its process. Try it alone with python."
        except TimeoutError:
            fault = f"The reward file {self._path} was still loading after {LOAD_SECONDS} s."
        if fault:
            raise UserError(fault)

    async def grade(self, arrivals: AsyncIterable[tuple[int, Response]]) -> dict[int, Grade]:
        """Grades each numbered response as it arrives. The `batch` manager gets them all at the end, in order."""
        if self.all_at_once:
            responses = dict(sorted([arrival async for arrival in arrivals], key=itemgetter(0)))
            return dict(zip(responses, await self._grade([*responses.values()]), strict=True))
        grading = {}
        try:
            async for number, response in arrivals:
                grading[number] = asyncio.ensure_future(self._grade([response]))
            return {number: (await task)[0] for number, task in grading.items()}
        finally:
            for task in grading.values():
                task.cancel()

    async def _grade(self, responses: list[Response]) -> list[Grade]:
        deadline = self._settings.timeout_seconds
        try:
            async with self._slots(asyncio.get_running_loop()):
                task = self._pool.schedule(reward_process.grade, [responses], timeout=deadline * len(responses))
                return list(await asyncio.shield(asyncio.wrap_future(task)))  # to cancel it, pebble ends its process
        except TimeoutError:
            grades = [failed(f"it ran past reward.timeout_seconds={deadline:g}")] * len(responses)
        except ProcessExpired as error:
            grades = [failed(f"its process ended with status {error.exitcode}")] * len(responses)
        if self._path is None and grader_name(responses[0].data_source, self._settings) in GRADERS:
            return [replace(grades[0], score=score_of_failure(self._settings, responses[0].cut_off))]
        return grades

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.stop()
        self._pool.join()
        self._output.close()
        self._relay.join(timeout=2)  # a process that left its group may still hold the pipe


def _relay(printed: Connection, log: Callable[[str], Any]) -> None:
    with printed, open(printed.fileno(), encoding="utf-8", errors="replace", closefd=False) as lines:
        for line in lines:
            log(line)
