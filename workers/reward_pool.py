"""Grades responses in a pool of processes, each grade under a deadline."""

import asyncio
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Any, Self

from pebble import ProcessExpired, ProcessPool

from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.rewards.grades import failed
from rlcore.settings.schema import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Prompt
from workers import reward_process

LOAD_SECONDS = 600


class RewardPool:
    """A process that misses the deadline or dies is replaced, and only its own grade fails."""

    def __init__(self, custom: CustomRewardSettings, settings: RewardSettings, log: Callable[[str], Any]) -> None:
        """`log` gets what the reward function prints, and its tracebacks."""
        self._deadline = settings.timeout_seconds
        self._path = None if custom.path is None else absolute(custom.path)
        spawn: Any = multiprocessing.get_context("spawn")  # a fork would copy Ray's threads in mid-flight
        printed, self._output = spawn.Pipe(duplex=False)
        self._relay = threading.Thread(target=_relay, args=(printed, log), daemon=True)
        self._relay.start()
        self._pool = ProcessPool(
            settings.num_workers or min(os.cpu_count() or 1, 8),
            initializer=reward_process.start,
            initargs=[self._path, custom.name, settings.memory_limit_mb, self._output],
            context=spawn,
        )

    def check(self) -> None:
        """Starts the processes, and raises the reason why the reward file does not load, if there is one."""
        try:
            fault = self._pool.schedule(reward_process.load_fault).result(LOAD_SECONDS)
        except BrokenProcessPool:
            fault = f"Loading the reward file {self._path} ended its process. Try it alone with python."
        except TimeoutError:
            fault = f"The reward file {self._path} was still loading after {LOAD_SECONDS} s."
        if fault:
            raise UserError(fault)

    async def grade(self, prompt: Prompt, response: str) -> Grade:
        arguments = {
            "data_source": prompt.data_source,
            "solution_str": response,
            "ground_truth": prompt.ground_truth,
            "extra_info": prompt.extra_info,
        }
        task = self._pool.schedule(reward_process.grade, [arguments], timeout=self._deadline)
        try:
            return await asyncio.wrap_future(task)
        except TimeoutError:
            return failed(f"it ran past reward.timeout_seconds={self._deadline:g}")
        except ProcessExpired as error:
            return failed(f"its process ended with status {error.exitcode}")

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
