"""answers.json: a few prompts' answers, early and late in a run."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from rlcore.errors import UserError
from rlcore.paths import replace_text
from rlcore.types import Episode
from trainer.wording import excerpt

ANSWERS = "answers.json"
_PROMPTS, _CHARACTERS = 6, 3000


class Answer(BaseModel):
    step: int
    text: str
    score: float
    cut_off: bool
    grade_failed: bool = False


class Followed(BaseModel):
    question: str
    expected: str
    answers: list[Answer] = []  # the first, and the latest


_FILE = TypeAdapter(list[Followed])


def read_answers(folder: Path) -> list[Followed]:
    try:
        return _FILE.validate_json((folder / ANSWERS).read_bytes())
    except FileNotFoundError:
        return []
    except ValidationError:
        raise UserError(f"{folder / ANSWERS} is not a run's answers as JSON in UTF-8. Correct or remove it.") from None


class Answers:
    """Follows the first prompts that it is shown."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._followed = folder, {entry.question: entry for entry in read_answers(folder)}

    def note(self, step: int, firsts: Sequence[Episode]) -> None:
        for episode in firsts:
            question = excerpt(episode.task.question, _CHARACTERS)
            if question not in self._followed and len(self._followed) < _PROMPTS:
                self._followed[question] = Followed(
                    question=question, expected=excerpt(str(episode.task.ground_truth), 200)
                )
            if entry := self._followed.get(question):
                answer = Answer(
                    step=step,
                    text=excerpt(episode.text, _CHARACTERS),
                    score=episode.grade.score,
                    cut_off=episode.truncated,
                    grade_failed=bool(episode.grade.error),
                )
                entry.answers = [*(first for first in entry.answers[:1] if first.step < step), answer]

    def write(self) -> None:
        replace_text(self._folder / ANSWERS, _FILE.dump_json(list(self._followed.values())).decode())
