"""Grades responses in a pool of processes, each grade under a deadline."""

import asyncio
import logging
import math
import os
import sys
import threading
import weakref
from collections.abc import AsyncIterable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any, Self

from rlcore.rewards.built_in.graders import GRADERS, grader_name, slow_modules
from rlcore.rewards.built_in.scores import score_of_failure
from rlcore.rewards.scorer import RewardNeeds
from rlcore.sandbox import open_sandbox
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Response
from rlcore.user_code.provided import is_provided, pickle_code
from workers.reward.calls import CallGroup
from workers.reward.dispatcher import Dispatcher
from workers.reward.messages import RewardSpec
from workers.reward.output import relay_output

logger = logging.getLogger(__name__)

# Each name becomes a metric, so a reward that makes new names up for each response has to be bounded.
MAX_PART_NAMES = 1_000


class RewardPool:
    """A call that misses its deadline or ends its process fails only its own grade.

    The processes are served from a thread of the pool's own, so deadlines hold whatever the caller's event loop does.
    """

    def __init__(
        self,
        custom: CustomRewardSettings,
        settings: RewardSettings,
        graders: Collection[str],
        log: Callable[[str], Any],
        plugins: Sequence[str] = (),
        columns: Collection[str] = (),
    ) -> None:
        """`graders` names the built-in rewards in use, and `columns` the columns of the data.

        `log` gets what the reward prints, and its tracebacks.
        """
        self.all_at_once = custom.path is not None and settings.reward_manager.name == "batch"
        self.needs = RewardNeeds()  # known once `check` has run
        self._settings = settings
        self._runs_code = any(GRADERS[name].runs_code for name in graders if name in GRADERS)
        self._always_runs_user_code = custom.path is not None or bool(plugins and settings.function_weights)
        self._part_names = {"acc", *settings.weights}
        self._has_dropped_parts = False

        spec = RewardSpec(
            custom=custom,
            settings=settings,
            plugins=list(plugins),
            columns=set(columns),
            preload=slow_modules(graders),
            import_path=list(sys.path),
            pickled_functions=pickle_code(custom.path) if custom.path and is_provided(custom.path) else None,
        )
        printed, self._output = os.pipe()
        self._relay = threading.Thread(target=relay_output, args=(os.fdopen(printed, "rb"), log), daemon=True)
        self._relay.start()
        self._close_output = weakref.finalize(self, os.close, self._output)  # it runs once, however often it is called
        self._dispatcher = Dispatcher(spec, self._output)
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._dispatcher.run())
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Waits for the processes, and raises the reason why the reward does not load or has no sandbox, if any."""
        if self._runs_code:
            open_sandbox(self._settings.sandbox_fusion).check()
        self.needs = asyncio.run_coroutine_threadsafe(self._dispatcher.wait_until_loaded(), self._loop).result()

    async def grade(self, arrivals: AsyncIterable[tuple[int, Response]]) -> dict[int, Grade]:
        """Grades each numbered response as it arrives. A reward that takes lists gets them all at the end, in order.

        Raises `RewardUnresponsive` if the reward answers no call. The pool can still be used after that.
        """
        group = CallGroup()
        self._loop.call_soon_threadsafe(self._dispatcher.open_group, group)
        grading: dict[int, asyncio.Task[list[Grade]]] = {}
        try:
            if self.all_at_once or self.needs.groups:
                responses = dict(sorted([arrival async for arrival in arrivals], key=itemgetter(0)))
                grades = await self._grade([*responses.values()], group) if responses else []
                return dict(zip(responses, grades, strict=True))
            async for number, response in arrivals:
                grading[number] = asyncio.create_task(self._grade([response], group))
            results = await asyncio.gather(*grading.values())
            return {number: grade for number, (grade,) in zip(grading, results, strict=True)}
        finally:
            for task in grading.values():
                task.cancel()
            with suppress(RuntimeError):  # the pool has been closed
                self._loop.call_soon_threadsafe(self._dispatcher.close_group, group)

    async def _grade(self, responses: list[Response], group: CallGroup) -> list[Grade]:
        first = responses[0]
        is_built_in = not self._always_runs_user_code and grader_name(first.data_source, self._settings) in GRADERS
        work = self._dispatcher.grade(responses, group, runs_user_code=not is_built_in)
        grades = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        if is_built_in and math.isnan(grades[0].score):
            return [replace(grades[0], score=score_of_failure(self._settings, first.cut_off))]
        return [self._limit_part_names(grade) for grade in grades]

    def _limit_part_names(self, grade: Grade) -> Grade:
        for name in grade.parts:
            if len(self._part_names) < MAX_PART_NAMES:
                self._part_names.add(name)
        if self._part_names.issuperset(grade.parts):
            return grade
        if not self._has_dropped_parts:
            self._has_dropped_parts = True
            logger.info(
                f"The reward has returned numbers under {MAX_PART_NAMES:,} names. Further names are not logged."
            )
        return replace(grade, parts={name: value for name, value in grade.parts.items() if name in self._part_names})

    def _serve(self) -> None:
        """On leaving, the runner cancels whatever still waits for a grade, and closes the loop."""
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner, suppress(asyncio.CancelledError):
            runner.get_loop().run_until_complete(self._serving)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._serving.cancel)
        self._thread.join()
        self._close_output()
        self._relay.join(timeout=2)  # a process that left its group may still hold the pipe
