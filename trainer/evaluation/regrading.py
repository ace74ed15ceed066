"""Grades saved responses again, with no model."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlcore.data.errors import DataError
from rlcore.data.files import find_files
from rlcore.errors import UserError
from rlcore.images.marks import marks_in_cell
from rlcore.paths import absolute
from rlcore.rewards.failures import final_grade
from rlcore.types import Grade, Response
from trainer.background import background_loop
from trainer.checkpoints.input_digests import reward_code_digests
from trainer.evaluation.output import is_unfinished
from trainer.evaluation.requests import SAMPLES, EvaluationRequest
from trainer.evaluation.sampling import settings_that_affect_results
from trainer.evaluation.saved import SavedGroup, episode_of, graded_line, read_generated, read_samples
from trainer.inference import open_rewards
from trainer.observability.console import Console
from trainer.observability.samples import Record
from trainer.plan.inference import describe_regrading_plan
from trainer.setup.plugins import open_plugins
from trainer.setup.preflight import choose_graders, reward_check
from trainer.wording import count

_GROUPS_AT_ONCE = 256


class Regrader:
    """Has checked the saved responses and opened the reward, which stays open as long as `stack`."""

    def __init__(self, request: EvaluationRequest, console: Console, stack: ExitStack) -> None:
        launch = request.launch
        location = str(request.responses)
        settings = launch.settings
        if settings.reward.reward_model.enable:
            raise UserError("Saved responses are graded by reward functions alone, and a reward model needs workers.")
        self._settings = settings
        path = absolute(location)
        self.samples_file = next(
            (each for each in (path / SAMPLES, path) if each.name == SAMPLES and each.is_file()), None
        )
        self._files = [] if self.samples_file else find_files([location], held_out=True)
        for file in map(Path, [self.samples_file] if self.samples_file else self._files):
            if is_unfinished(file):
                raise UserError(
                    f"{file} is not finished. Run its command again, or grade a copy of the rows that it has."
                )
        open_plugins(settings)

        check = reward_check(settings)
        sources = Counter[str]()
        columns: set[str] = set()
        columns_of_lost_images: set[str] = set()
        digest = hashlib.sha256()
        self.samples = 0
        for group in self._groups():
            self.samples = self.samples or len(group.lines)
            if len(group.lines) != self.samples:
                raise DataError(
                    f"{group.row.place} has {count(len(group.lines), 'response')}, and the rows before have "
                    f"{self.samples}. Each row needs the same number."
                )
            if not all(map(_has_own_grade, group.lines)):
                check(group.row)
            sources[group.row.data_source] += 1
            columns.update(group.row.columns)
            if not group.row.images:
                columns_of_lost_images.update(name for name, cell in group.row.columns.items() if marks_in_cell(cell))
            digest.update(json.dumps(group.lines, default=str).encode())
        self.rows = sources.total()
        if not self.rows:
            raise DataError(f"{location} has no responses.")

        graders = choose_graders(settings, sources)
        self._pool = stack.enter_context(open_rewards(settings, graders.values(), columns, console.log.write))
        if self._pool.needs.environments:
            raise UserError(
                "The reward reads each episode's environment, which is not saved. Evaluate the model again."
            )
        if lost := self._pool.needs.asked_columns & columns_of_lost_images:
            raise UserError(
                f"The reward reads the images in the column {min(lost)!r}, which are not saved. "
                "Evaluate the model again."
            )
        self._events = stack.enter_context(background_loop())
        self.identity: dict[str, Any] = {
            "the responses": digest.hexdigest(),
            **reward_code_digests(settings),
            **settings_that_affect_results(settings),
        }
        responses = f"{count(self.samples, 'answer')} to each of {count(self.rows, 'prompt')}, from {location}"
        counted = replace(launch, notes={**launch.notes, "Responses": responses})
        self.plan = describe_regrading_plan(counted, request.output, graders)

    def grade(self, first_row: int) -> Iterator[list[Record]]:
        """Yields each row's lines, with their new grades."""
        remaining = islice(self._groups(), first_row, None)
        while groups := list(islice(remaining, _GROUPS_AT_ONCE)):
            grades = asyncio.run_coroutine_threadsafe(self._grade(groups), self._events).result()
            for number, group in enumerate(groups):
                lines = []
                for position, (line, response) in enumerate(zip(group.lines, group.responses, strict=True)):
                    grade = final_grade(episode_of(line), grades.get(number * self.samples + position))
                    lines.append(graded_line(line, grade, response))
                yield lines

    def _groups(self) -> Iterator[SavedGroup]:
        if self.samples_file:
            return read_samples(self.samples_file)
        return read_generated(self._files, self._settings.data)

    async def _grade(self, groups: Sequence[SavedGroup]) -> dict[int, Grade]:
        """Returns the grades by each response's number among those of `groups`."""
        calls = [
            [
                (number * self.samples + position, group.responses[position])
                for position, line in enumerate(group.lines)
                if not _has_own_grade(line)
            ]
            for number, group in enumerate(groups)
        ]
        if self._pool.all_at_once:
            calls = [list(chain(*calls))]
        results = await asyncio.gather(*(self._pool.grade(_arriving(call)) for call in calls))
        return {number: grade for grades in results for number, grade in grades.items()}


def _has_own_grade(line: Record) -> bool:
    """Whether the episode failed or its agent scored it, so that no reward function is asked."""
    agent = line.get("agent", {})
    return bool(agent.get("failed") or agent.get("gave_score"))


async def _arriving(responses: Sequence[tuple[int, Response]]) -> AsyncIterator[tuple[int, Response]]:
    for response in responses:
        yield response
