"""Hands calls to the reward processes, and replaces a process that ends."""

import asyncio
import logging
import time
from collections import OrderedDict
from itertools import count

from rlcore.errors import UserError
from rlcore.rewards.grades import SERVICE_UNAVAILABLE, RewardUnresponsive, failed
from rlcore.rewards.scorer import RewardNeeds
from rlcore.types import Grade, Response
from rlcore.user_code.provided import is_provided
from workers.reward.calls import Call, CallGroup
from workers.reward.handle import LOAD_SECONDS, ProcessHandle
from workers.reward.messages import Graded, Loaded, LoadFailed, Ready, RewardSpec, TimedOut
from workers.reward.outage import Diagnosis, OutageDetector
from workers.reward.progress import Progress

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_RELOAD_PAUSE_SECONDS = 1.0
# When it is unknown which call ended a process, its calls are made again in sets that are this many times smaller.
_SPLIT_FACTOR = 8


class Dispatcher:
    """Every method but the constructor runs on one event loop, the one on which `run` does."""

    def __init__(self, spec: RewardSpec, output: int) -> None:
        self._spec = spec
        self._output = output
        self._process_count = spec.process_count
        self._timeout_error = f"it ran past reward.timeout_seconds={spec.settings.timeout_seconds:g}"
        self._processes: list[ProcessHandle] = []
        self._waiting: OrderedDict[int, Call] = OrderedDict()
        self._open_groups: set[CallGroup] = set()
        self._unfinished_responses = 0
        self._call_numbers = count()
        self._outage = OutageDetector()
        self._progress = Progress()
        self._tasks = asyncio.TaskGroup()
        self._first_load_over = asyncio.Event()
        self._needs = RewardNeeds()
        self._load_error: str | None = None
        self._next_load_at = 0.0

    async def run(self) -> None:
        """Serves until it is cancelled, and then kills the processes."""
        try:
            async with self._tasks:
                self._start_missing_processes()
                while True:
                    await asyncio.sleep(_TICK_SECONDS)
                    self._dispatch()
                    self._progress.report_if_due(self._unfinished_responses)
        finally:
            for process in self._processes:
                process.kill()

    async def wait_until_loaded(self) -> RewardNeeds:
        """Returns what the reward takes. Raises UserError if any process could not load it."""
        await self._first_load_over.wait()
        if self._load_error:
            raise UserError(self._load_error)
        return self._needs

    def open_group(self, group: CallGroup) -> None:
        if not self._open_groups:
            self._progress.reset()
        self._open_groups.add(group)

    def close_group(self, group: CallGroup) -> None:
        self._open_groups.discard(group)

    async def grade(self, responses: list[Response], group: CallGroup, runs_user_code: bool) -> list[Grade]:
        """If this is cancelled after the call has started, the call runs on, so that no process is lost."""
        if group.error:
            raise RewardUnresponsive(group.error)
        call = Call(next(self._call_numbers), responses, group, runs_user_code)
        self._waiting[call.number] = call
        self._unfinished_responses += len(responses)
        try:
            self._dispatch()
            return await call.grades
        finally:
            self._waiting.pop(call.number, None)
            self._unfinished_responses -= len(responses)

    def _running_calls(self) -> list[Call]:
        return [call for process in self._processes for call in process.calls.values()]

    def _dispatch(self) -> None:
        """Starts as many of the waiting calls as there is room for."""
        if self._waiting and time.monotonic() >= self._next_load_at:
            self._start_missing_processes()
        while self._waiting and self._first_load_over.is_set():
            ready = [process for process in self._processes if process.is_ready and not process.is_retiring]
            running = sum(len(process.calls) for process in self._processes)
            if not ready or running >= self._spec.settings.max_concurrency:
                return
            call = next(iter(self._waiting.values()))
            if self._outage.wants_probe:
                call = self._outage.choose_probe(self._waiting.values())
            with_room = [process for process in ready if process.has_room_for(call)]
            if not with_room:
                return
            del self._waiting[call.number]
            self._start(call, min(with_room, key=lambda process: len(process.calls)))

    def _start(self, call: Call, process: ProcessHandle) -> None:
        try:
            process.send(call, self._needs)
        except Exception as error:  # pickling runs the objects' own code
            self._fail(call, f"its row could not be sent to a reward process: {error}")
        else:
            self._outage.record_start(call)

    def _start_missing_processes(self) -> None:
        for _ in range(self._process_count - sum(not process.is_retiring for process in self._processes)):
            process = ProcessHandle(self._spec, self._output)
            self._processes.append(process)
            self._tasks.create_task(self._supervise(process))

    async def _supervise(self, process: ProcessHandle) -> None:
        load_error = None
        async for message in process.messages():
            match message:
                case Loaded(needs):
                    self._on_loaded(process, needs)
                case LoadFailed(error):
                    load_error = error
                    process.kill()
                case Ready():
                    process.is_ready = True
                case Graded(number, grades) if number in process.calls:
                    self._on_graded(process.calls.pop(number), grades)
                case TimedOut(number) if number in process.calls:
                    process.is_retiring = True  # cancelling a call does not end the threads and processes it started
                    self._on_no_answer(process.calls.pop(number), self._timeout_error)
            if process.is_retiring and not process.calls:
                process.kill()
            self._dispatch()
        self._processes.remove(process)
        if process.is_loaded:
            self._on_process_ended(process)
        else:
            self._on_load_failed(load_error or self._describe_silent_load_failure(process))
        self._dispatch()

    def _on_loaded(self, process: ProcessHandle, needs: RewardNeeds) -> None:
        process.is_loaded = True
        self._needs = needs
        if all(each.is_loaded for each in self._processes):
            self._first_load_over.set()

    def _on_load_failed(self, error: str) -> None:
        """The waiting calls fail only if no process is left that could take them."""
        self._load_error = error
        self._next_load_at = time.monotonic() + _RELOAD_PAUSE_SECONDS
        self._first_load_over.set()
        if not any(process.is_loaded and not process.is_retiring for process in self._processes):
            while self._waiting:
                self._fail(self._waiting.popitem()[1], error)

    def _describe_silent_load_failure(self, process: ProcessHandle) -> str:
        file = self._spec.custom.path or ", ".join(self._spec.plugins)
        name = "the reward function" if is_provided(file) else f"the reward file {file}"
        if process.was_stuck:
            return f"Loading {name} had not finished after {LOAD_SECONDS} s."
        return f"Loading {name} ended its process. Try it alone with python."

    def _on_process_ended(self, process: ProcessHandle) -> None:
        """Fails the call that is known to be the cause, and queues the others again."""
        calls = list(process.calls.values())
        was_alone = len(calls) == 1 and not process.is_retiring  # a call that timed out may have left work running
        suspect = next((call for call in calls if was_alone or call.number == process.last_running_call), None)
        # After a crash the suspect may be innocent, since a thread or a signal can end a process at any moment.
        culprit = suspect if process.was_stuck or was_alone else None
        for call in reversed(calls):
            if call is culprit:
                continue
            if call is suspect:
                call.max_calls_in_process = 1
            elif suspect is None:
                call.max_calls_in_process = max(len(calls) // _SPLIT_FACTOR, 1)
            self._outage.record_interruption(call)
            self._queue_first(call)
        if culprit and process.was_stuck:
            self._on_no_answer(culprit, self._timeout_error)
        elif culprit:
            self._outage.record_answer(culprit, succeeded=False)
            self._fail(culprit, f"its process ended with status {process.exit_code}")

    def _queue_first(self, call: Call) -> None:
        if not call.grades.done():
            self._waiting[call.number] = call
            self._waiting.move_to_end(call.number, last=False)

    def _on_graded(self, call: Call, grades: list[Grade]) -> None:
        error = grades[0].error
        is_whole_step = self._spec.settings.reward_manager.name == "batch" and len(grades) > 1
        if not is_whole_step and all((grade.error or "").startswith(SERVICE_UNAVAILABLE) for grade in grades):
            assert error
            self._on_no_answer(call, error)
        else:
            self._outage.record_answer(call, succeeded=error is None)
            self._finish(call, grades)

    def _on_no_answer(self, call: Call, error: str) -> None:
        self._fail(call, error)
        if not call.runs_user_code:  # only the response can make a built-in reward hang
            return
        diagnosis = self._outage.record_no_answer(call, self._open_groups)
        if diagnosis is Diagnosis.NEEDS_CONTROL:
            self._queue_first(self._outage.repeat_control(next(self._call_numbers)))
        elif diagnosis is Diagnosis.OUTAGE:
            self._give_up(error)

    def _give_up(self, last_error: str) -> None:
        """Fails every open group, and leaves the pool ready for new ones."""
        summary = f"The reward has given no answer to {len(self._outage.unanswered):,} calls in a row"
        logger.info(f"{summary}, so the remaining calls are not made.")
        error = (
            f"{summary}. On the last, {last_error}\n"
            "Check the service or program that it waits for. If that is only slow, raise reward.timeout_seconds "
            "or lower reward.max_concurrency."
        )
        for group in self._open_groups:
            group.error = error
        for call in (*self._waiting.values(), *self._running_calls()):
            if call.group.error and not call.grades.done():
                call.grades.set_exception(RewardUnresponsive(error))
        self._waiting.clear()
        for process in self._processes:
            if process.calls:
                process.calls.clear()
                process.kill()
        self._outage.end_streak()

    def _fail(self, call: Call, error: str) -> None:
        self._finish(call, [failed(error)] * len(call.responses))

    def _finish(self, call: Call, grades: list[Grade]) -> None:
        if call.grades.done():  # it was cancelled
            return
        call.grades.set_result(grades)
        if call.group in self._open_groups:
            self._progress.count(grades)
