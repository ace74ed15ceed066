"""answers.json: a few prompts' answers, early and late in a run."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from rlcore.errors import UserError
from rlcore.images.decoding import decode_image
from rlcore.paths import replace_text
from rlcore.types import Episode
from trainer.wording import count, excerpt

ANSWERS = "answers.json"
_MOST_PROMPTS = 6
_MOST_CHARACTERS = 3000  # of an answer, or of one message
_MOST_MESSAGES = 200
_MOST_THUMBNAILS = 4  # of one prompt
_THUMBNAIL_SIDE = 192  # pixels


class ShownMessage(BaseModel):
    role: str
    text: str


class Answer(BaseModel):
    step: int
    text: str
    score: float
    cut_off: bool
    grade_failed: bool = False
    conversation: list[ShownMessage] = []  # of an agent's episode


class TrackedPrompt(BaseModel):
    question: str
    expected: str
    thumbnails: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]+$")]] = []  # JPEG files in base64
    answers: list[Answer] = []  # the first, and the latest


_FILE = TypeAdapter(list[TrackedPrompt])


def read_answers(folder: Path) -> list[TrackedPrompt]:
    try:
        return _FILE.validate_json((folder / ANSWERS).read_bytes())
    except FileNotFoundError:
        return []
    except ValidationError:
        raise UserError(f"{folder / ANSWERS} is not a run's answers as JSON in UTF-8. Correct or remove it.") from None


class Answers:
    """Tracks the first few prompts that it sees, and keeps the earliest and the latest answer to each."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tracked = {entry.question: entry for entry in read_answers(folder)}

    def note(self, step: int, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            question = excerpt(episode.task.question, _MOST_CHARACTERS)
            if question not in self._tracked and len(self._tracked) < _MOST_PROMPTS:
                self._tracked[question] = TrackedPrompt(
                    question=question,
                    expected=excerpt(str(episode.task.ground_truth), 200),
                    thumbnails=[
                        _thumbnail(image.file) for image in episode.task.images[:_MOST_THUMBNAILS] if image.file
                    ],
                )
            if entry := self._tracked.get(question):
                answer = Answer(
                    step=step,
                    text=excerpt(episode.text, _MOST_CHARACTERS),
                    score=episode.grade.score,
                    cut_off=episode.truncated,
                    grade_failed=bool(episode.grade.error),
                    conversation=_conversation(episode.agent.messages) if episode.agent else [],
                )
                earliest = [first for first in entry.answers[:1] if first.step < step]
                entry.answers = [*earliest, answer]

    def write(self) -> None:
        replace_text(self._folder / ANSWERS, _FILE.dump_json(list(self._tracked.values())).decode())


def _thumbnail(file: bytes) -> str:
    picture = decode_image(file)
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    small = io.BytesIO()
    picture.save(small, "JPEG", quality=80)
    return base64.b64encode(small.getvalue()).decode()


def _conversation(messages: Sequence[dict[str, Any]]) -> list[ShownMessage]:
    """Of a very long conversation, the start and the end are kept."""
    shown = [ShownMessage(role=message["role"], text=excerpt(_text(message), _MOST_CHARACTERS)) for message in messages]
    if len(shown) <= _MOST_MESSAGES:
        return shown
    half = _MOST_MESSAGES // 2
    gap = ShownMessage(role="...", text=f"{count(len(shown) - 2 * half, 'more message')}, in the samples file")
    return [*shown[:half], gap, *shown[-half:]]


def _text(message: dict[str, Any]) -> str:
    parts = [message.get("reasoning_content"), message.get("content")]
    for call in message.get("tool_calls") or ():
        function = call["function"]
        parts.append(f"Calls {function['name']} with {json.dumps(function['arguments'], ensure_ascii=False)}")
    return "\n".join(filter(None, parts)).encode(errors="replace").decode()
