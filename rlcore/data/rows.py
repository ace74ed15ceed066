"""One row of training data, in verl's layout."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlcore.data.readers import SAVED_MESSAGES, Place, read_records
from rlcore.errors import UserError, suggest
from rlcore.settings.schema.data import DataSettings

MAX_PROMPT_CHARACTERS = 10_000_000

Messages = list[dict[str, Any]]


class Row(NamedTuple):
    place: Place
    prompt: str | Messages
    data_source: str
    ground_truth: Any
    extra_info: Any

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else [message["content"] for message in self.prompt]

    @property
    def question(self) -> str:
        """The last user message, or the plain string."""
        if isinstance(self.prompt, str):
            return self.prompt
        return str(next((m for m in reversed(self.prompt) if m["role"] == "user"), self.prompt[-1])["content"])


def read_rows(files: Iterable[str], settings: DataSettings) -> Iterator[Row]:
    """A bad row is named by file and row."""
    for file in files:
        stem, place = Path(file).stem, None
        for place, record in read_records(file):
            prompt, source = _prompt(place, record, settings.prompt_key), record.get(settings.reward_fn_key)
            if settings.reward_fn_key not in record and settings.reward_fn_key != "data_source":
                raise lacks(place, record, settings.reward_fn_key, "Set data.reward_fn_key to the column of the task.")
            if record.get("images") or record.get("videos") or record.get("audios"):
                raise UserError(f"{place} has images, videos or audio, and a prompt can be text alone.")
            name = "" if source is None else str(source).strip()
            yield Row(place, prompt, name or stem, _ground_truth(place, record), record.get("extra_info") or {})
        if place is None and Path(file).suffix.lower() != ".parquet":  # Spark leaves empty shards
            raise UserError(f"{file} has no rows. Export it again, or leave it out.")


def lacks(place: Place, record: dict[str, Any], column: str, remedy: str) -> UserError:
    same_letters = next((name for name in record if name.lower() == column.lower()), column)
    origin = ", from its first line," if place.file.lower().endswith((".csv", ".tsv")) else ""
    return UserError(
        f"{place} has no column {column!r}.{suggest(same_letters, record)} "
        f"Its columns{origin} are: {', '.join(record)[:300]}.\n{remedy}"
    )


def _prompt(place: Place, record: dict[str, Any], key: str) -> str | Messages:
    if key not in record:
        remedy = "Set data.prompt_key to the column that holds the prompts, or use python -m data_prep.convert."
        raise lacks(place, record, key, remedy)
    prompt = record[key]
    try:
        if isinstance(prompt, list):
            text = "".join([message["content"] for message in prompt])
            "".join([message["role"] for message in prompt])  # as the line above, it takes strings alone
            if sum(map(len, prompt)) > 2 * len(prompt):
                # Parquet gives every message all the fields that any has, and templates take a null for a value.
                prompt = [{name: value for name, value in m.items() if value is not None} for m in prompt]
        elif SAVED_MESSAGES.match(text := "" if prompt is None else prompt):
            raise _bad(place, "is a list of messages saved as text. Store it as a list, or in a CSV cell as JSON.")
        text.encode()
    except (TypeError, KeyError):
        raise _bad(place, "must be a string, or a list of messages whose role and content are strings.") from None
    except UnicodeEncodeError as error:
        raise _bad(place, f"holds {text[error.start]!a}, which is half of a character. Remove it.") from None
    if not text or text.isspace():
        raise _bad(place, "is empty. Remove the row or fill it in.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise _bad(place, f"has over {MAX_PROMPT_CHARACTERS:,} characters. Remove the row.")
    return prompt


def _bad(place: Place, fault: str) -> UserError:
    return UserError(f"{place}: the prompt {fault}")


def _ground_truth(place: Place, record: dict[str, Any]) -> Any:
    answer = record.get("reward_model")
    if isinstance(answer, dict) and "ground_truth" in answer:
        return answer["ground_truth"]
    if "ground_truth" in record:
        return record["ground_truth"]
    example = "such as {'ground_truth': '42'}"
    if "reward_model" not in record:
        remedy = f"Add it, with records {example}, or a column 'ground_truth'. python -m data_prep.convert does that."
        raise lacks(place, record, "reward_model", remedy)
    if answer is not None:
        raise UserError(f"{place}: 'reward_model' must hold records {example}, and holds {str(answer)[:80]}.")
    return None
