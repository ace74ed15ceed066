"""An evaluation's samples.jsonl, which has a line for each answer, with all that is needed to grade it again."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from rlcore.data.errors import DataError, Place, brief
from rlcore.data.rows import Row, read_rows
from rlcore.errors import UserError
from rlcore.rewards import last_boxed
from rlcore.rewards.built_in.final_answer import final_answer, grading
from rlcore.settings.schema.data import DataSettings
from rlcore.types import AgentRecord, Episode, Grade, Response, ResponseDetails, Task
from trainer.evaluation.metrics import names_answer
from trainer.evaluation.output import read_lines
from trainer.evaluation.requests import RESPONSES
from trainer.observability.samples import Record, conversation_of, sample_record, with_grade

_AGENT_FIELDS = [
    field.name for field in fields(AgentRecord) if field.name not in ("messages", "reward_info", "environment")
]
# The fields of a line that do not come from its grade.
_ANSWER_FIELDS = (
    *("input", "output", "gts", "data_source", "group", "index", "num_turns", "messages", "finish_reason"),
    *("prompt_ids", "response_ids", "response_mask", "logprobs", "response_length", "agent", "reward_input", "row"),
    "images",
)
_LONGEST_VOTE = 1000  # characters


@dataclass(frozen=True)
class SavedEpisode(Episode):
    """An episode that was read from a line, without its tokens."""

    saved_length: int | None = None
    stated_answer: str | None = None

    @property
    def length(self) -> int | None:
        return self.saved_length


@dataclass(frozen=True)
class SavedGroup:
    """One row of the data, and the lines of its answers."""

    row: Row
    lines: list[Record]

    @cached_property
    def responses(self) -> list[Response]:
        return [_response_of(self.row, line) for line in self.lines]


def lines_of_group(
    group: Sequence[Episode], responses: Sequence[Response], decode: Callable[[Sequence[int]], str]
) -> list[Record]:
    """An episode of several training rows is shown by its last. The first line also has the data's `row`."""
    lines: list[Record] = []
    for episode, response in zip(group, responses, strict=True):
        line = sample_record(episode, episode.rows[-1], decode) | {"response_length": episode.length}
        line["reward_input"] = _reward_input(episode, response)
        if episode.agent:
            line["agent"] = {name: getattr(episode.agent, name) for name in _AGENT_FIELDS}
        if not lines:
            line["row"] = episode.task.columns
        lines.append(graded_line(line, episode.grade, response))
    return lines


def graded_line(line: Record, grade: Grade, response: Response) -> Record:
    """Replaces any grade that `line` has."""
    answer = {name: line.get(name) for name in _ANSWER_FIELDS}  # all of them, so that no field of the reward takes one
    stated = _stated_answer(response.last_turn or response)
    graded = with_grade(answer | {"stated_answer": stated, "reward_parts": grade.parts}, grade)
    return {name: value for name, value in graded.items() if name in line or name not in _ANSWER_FIELDS}


def episode_of(line: Record) -> SavedEpisode:
    score = line["score"]
    error = line.get("grader_error")
    grade = Grade(
        score=(math.nan if error else 0.0) if score is None else float(score),
        parts={name: float(value) for name, value in line["reward_parts"].items()},
        error=error,
        answer=line.get("pred"),
        applies=score is not None or bool(error),
    )
    return SavedEpisode(
        group=line["group"],
        task=Task([], line["data_source"], None, {}, index=line["index"]),
        rows=[],
        finish_reason=line["finish_reason"],
        num_turns=line["num_turns"],
        grade=grade,
        agent=AgentRecord(**line["agent"]) if "agent" in line else None,
        saved_length=line.get("response_length"),
        stated_answer=line.get("stated_answer"),
    )


def with_stated_answers(episodes: Sequence[SavedEpisode]) -> list[SavedEpisode]:
    """Where a data source's reward names no answers, the majority vote is on those that the responses state."""
    named = {episode.task.data_source for episode in episodes if names_answer(episode.grade)}
    return [
        episode
        if episode.task.data_source in named or episode.grade.error
        else replace(episode, grade=replace(episode.grade, answer=episode.stated_answer))
        for episode in episodes
    ]


def read_samples(path: Path) -> Iterator[SavedGroup]:
    """Reads an evaluation's samples.jsonl."""
    number = 0
    try:
        for _, grouped in groupby(read_lines(path), itemgetter("group")):
            lines = list(grouped)
            first = lines[0]
            columns = first["row"]
            row = Row(
                place=Place(str(path), first["index"], number + 1),
                prompt=columns["prompt"],
                data_source=first["data_source"],
                ground_truth=first["gts"],
                extra_info=columns.get("extra_info") or {},
                columns=columns,
            )
            for line in lines:
                episode_of(line)
                _response_of(row, line)
            number += len(lines)
            yield SavedGroup(row, lines)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} is not as an evaluation wrote it, at line {number + 1} or soon after: {error!r}. "
            "Each prompt needs all of its lines, in their order."
        ) from error


def read_generated(files: Sequence[str], settings: DataSettings) -> Iterator[SavedGroup]:
    """Reads data with a column `responses`. A row that has an empty list there is passed over."""
    for index, row in enumerate(read_rows(files, settings)):
        texts = row.columns.get(RESPONSES)
        if isinstance(texts, str) and not texts.lstrip().startswith("["):
            texts = [texts]
        if not isinstance(texts, list) or not all(isinstance(text, str | None) for text in texts):
            raise DataError(
                f"{row.place}: the column {RESPONSES!r} must hold a list of texts, and holds {brief(texts)}.\n"
                "Give an evaluation's folder, or a JSONL or parquet file such as python -m trainer.generate writes."
            )
        row = row._replace(columns={name: value for name, value in row.columns.items() if name != RESPONSES})
        lines = [_line_of_text(row, index, text) for text in texts]
        if lines:
            lines[0]["row"] = row.columns
            yield SavedGroup(row, lines)


def _line_of_text(row: Row, index: int, text: str | None) -> Record:
    episode = Episode(index, row.as_task([], index), rows=[], finish_reason="stop", text=text or "")
    line = {
        "output": episode.text,
        "gts": row.ground_truth,
        "data_source": row.data_source,
        "group": index,
        "index": index,
        "num_turns": episode.num_turns,
        "messages": conversation_of(episode),
        "finish_reason": episode.finish_reason,
        "reward_input": {},
        "score": 0.0,
        "reward_parts": {},
    }
    if text is None:
        line |= {"score": None, "grader_error": "it has no response", "agent": {"failed": True}}
    return line


def _reward_input(episode: Episode, response: Response) -> dict[str, Any]:
    """What the reward was given that the line's other fields and the row do not tell."""
    given: dict[str, Any] = {"starts_in_thinking": True} if response.starts_in_thinking else {}
    details = response.details
    if response.last_turn and details:
        own = episode.task.extra_info
        given |= {
            "last_turn": [response.last_turn.text, response.last_turn.starts_in_thinking],
            "extra_info": {name: value for name, value in response.extra_info.items() if own.get(name) is not value},
            "completion_ids": details.token_ids,
            "completion_messages": len(details.messages or ()),
        }
        given["extra_info"].pop("messages", None)
    return given


def _response_of(row: Row, line: Record) -> Response:
    given = line["reward_input"]
    message_count = given.get("completion_messages")
    response = Response(
        text=line["output"],
        data_source=row.data_source,
        ground_truth=row.ground_truth,
        extra_info=row.extra_info,
        cut_off=line["finish_reason"] != "stop",
        columns=row.columns,
        images=tuple(image.unplaced for image in row.images),
        starts_in_thinking=given.get("starts_in_thinking", False),
        details=ResponseDetails(
            token_ids=given.get("completion_ids", line.get("response_ids")),
            messages=line["messages"][-message_count:] if message_count else None,
        ),
    )
    if "last_turn" not in given:
        return response
    text, starts_in_thinking = given["last_turn"]
    last_turn = replace(
        response, text=text, extra_info={}, columns={}, images=(), starts_in_thinking=starts_in_thinking, details=None
    )
    extra_info = {"messages": line["messages"]} | row.extra_info | given["extra_info"]
    return replace(response, extra_info=extra_info, last_turn=last_turn)


def _stated_answer(response: Response) -> str | None:
    """The last box, or else what follows the last `####`, or else the whole final answer."""
    with grading(response):
        answer = last_boxed(response.text) or final_answer(response.text).text.rpartition("####")[2]
    return " ".join(answer.split())[:_LONGEST_VOTE] or None
