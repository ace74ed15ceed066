"""Reads the rows of supervised data, in verl's formats and in TRL's, and brings them into one form."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlcore.chat.messages import BadMessages, normalise_messages, normalise_tools
from rlcore.data.errors import DataError, Place, brief
from rlcore.data.formats.columns import Columns, is_empty, missing_column
from rlcore.data.formats.readers import read_records
from rlcore.data.messages import Messages, as_messages, normalise_prompt
from rlcore.data.prompt_columns import PromptColumns, is_stored_media
from rlcore.images.rows import RowImages
from rlcore.images.sources import RowImage
from rlcore.settings.schema.data import DataSettings
from rlcore.settings.schema.sft import SftSettings

_TEMPLATE_OPTIONS = "chat_template_kwargs"


class Demonstration(NamedTuple):
    """One row: what the model is given, and what it should write after that.

    Both are messages, or both are plain strings that get no chat template. Among the messages of `completion`, only the
    assistant's are trained on. A plain text has an empty prompt.
    """

    place: Place
    format: str  # as the plan calls it
    prompt: str | Messages
    completion: str | Messages
    tools: list[dict[str, Any]]
    template_options: dict[str, Any]
    images: tuple[RowImage, ...] = ()  # in the order of their marks in the messages


class DemonstrationReader:
    def __init__(self, data: DataSettings, settings: SftSettings, has_template: bool) -> None:
        self._settings = settings
        self._has_template = has_template
        self._has_system_prompt = bool(data.system_prompt)
        self._prompt_columns = PromptColumns(data)
        self._question = settings.prompt_key or "question"
        self._answer = settings.response_key or "answer"
        names = (self._question, self._answer, "prompt", "completion", settings.text_key, settings.tools_key)
        others = (*names, "conversations", settings.enable_thinking_key, *self._prompt_columns.names)
        self._columns = Columns(
            prompt=settings.prompt_key or settings.messages_key,
            answer=settings.tools_key,
            others=others,
            header_names=(self._question, "prompt", settings.text_key, "conversations"),
        )

    def read(self, files: Iterable[str]) -> Iterator[Demonstration]:
        for file in files:
            # In a table of Arrow's, each record has a null for every field that only other records have.
            has_padding = Path(file).suffix.lower() not in (".json", ".jsonl", ".csv", ".tsv")
            for place, record in read_records(file, self._columns):
                try:
                    yield self._demonstration(place, _without_nulls(record) if has_padding else record)
                except BadMessages as error:
                    raise DataError(f"{place}: {error}") from None

    def _demonstration(self, place: Place, record: dict[str, Any]) -> Demonstration:
        options = _parsed(place, record, _TEMPLATE_OPTIONS) or {}
        if not isinstance(options, dict):
            raise DataError(f"{place}: {_TEMPLATE_OPTIONS} must be a record, and is {brief(options)}.")
        if (thinking := self._enable_thinking(place, record)) is not None:
            options = {"enable_thinking": thinking} | options
        tools = normalise_tools(_parsed(place, record, self._settings.tools_key))
        record = {name: value for name, value in record.items() if name != _TEMPLATE_OPTIONS}
        found = RowImages(place)
        format, prompt, completion = self._prompt_and_completion(place, record, found)

        needs_template = not isinstance(prompt, str) or not isinstance(completion, str) or found
        wants_template = format == "question + answer" or (self._has_system_prompt and format != "text")
        if not (needs_template or (wants_template and self._has_template)):
            if tools:
                raise DataError(f"{place} has tools, but is plain text. Store it as messages, or remove the tools.")
            return Demonstration(place, format, prompt, completion, [], {})
        prompt = as_messages(prompt)
        completion = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        messages = normalise_messages([*prompt, *completion])
        messages, images = found.placed(messages) if found else (messages, ())
        return Demonstration(place, format, messages[: len(prompt)], messages[len(prompt) :], tools, options, images)

    def _prompt_and_completion(
        self, place: Place, record: dict[str, Any], images: RowImages
    ) -> tuple[str, str | Messages, str | Messages]:
        """Finds the row's format by the columns that it fills in."""
        settings = self._settings

        def read(column: str, fields: Sequence[str] = ()) -> str | Messages:
            value = _field(place, record, column, fields)
            return self._prompt_columns.read_prompt(place, record | {column: value}, column, images)

        def question_and_answer() -> tuple[str, str | Messages, str | Messages]:
            answer = _answer(place, _field(place, record, self._answer, settings.response_dict_keys), images)
            return "question + answer", read(self._question, settings.prompt_dict_keys), answer

        def plain_text() -> tuple[str, str, str]:
            text = read(settings.text_key)
            if images:
                raise DataError(f"{place} has an image beside a plain text. Store the row as messages.")
            if not isinstance(text, str):
                raise DataError(f"{place}: {settings.text_key} must be one string, with no system message beside it.")
            return "text", "", text

        names_question = settings.prompt_key or settings.response_key
        conversation = next((name for name in (settings.messages_key, "conversations") if record.get(name)), None)
        if names_question and (not conversation or self._answer in record):
            return question_and_answer()
        if settings.text_key != "text" and record.get(settings.text_key):
            return plain_text()
        if record.get("prompt") and record.get("completion") is not None and settings.messages_key == "messages":
            if str(record.get("label")).lower() == "false":
                raise DataError(f"{place} has label=false, which marks a bad completion. Remove such rows.")
            return "prompt + completion", read("prompt"), _answer(place, record["completion"], images)
        if conversation:
            if not isinstance(record[conversation], list):
                normalise_prompt(place, record[conversation], images)  # it has a better message for a saved list
                raise DataError(
                    f"{place}: {conversation} must be a list of messages, and is {brief(record[conversation])}."
                )
            return "messages", [], read(conversation)
        if record.get(self._question) and self._answer in record:
            if record.get(settings.text_key):  # TRL would train on the text, and verl on the other two
                raise DataError(
                    f"{place} has a text as well as a question and an answer. To train on the text, remove the other "
                    "two columns. To train on the answer, set data.prompt_key=question."
                )
            return question_and_answer()
        if record.get(settings.text_key):
            return plain_text()
        if record.get("prompt") and "completion" in record:
            _answer(place, None, images)
        raise missing_column(
            place,
            record,
            "completion" if record.get("prompt") else settings.messages_key,
            "A row needs messages, or prompt and completion, or text. For a question and an answer in other columns, "
            "set data.prompt_key and data.response_key.",
        )

    def _enable_thinking(self, place: Place, record: dict[str, Any]) -> bool | None:
        value = record.get(self._settings.enable_thinking_key)
        if is_empty(value):
            return self._settings.enable_thinking_default
        if str(value).strip().lower() not in ("true", "false", "1", "0"):
            raise DataError(f"{place}: {self._settings.enable_thinking_key} must be true or false, not {brief(value)}.")
        return str(value).strip().lower() in ("true", "1")


def _field(place: Place, record: dict[str, Any], column: str, fields: Sequence[str]) -> Any:
    if column not in record:
        raise missing_column(place, record, column, "Set data.prompt_key and data.response_key to the two columns.")
    value = record[column]
    for field in fields:
        if not isinstance(value, dict) or field not in value:
            raise DataError(
                f"{place}: the column {column!r} has no field {field!r}, and holds {brief(value)}.\n"
                "Correct data.prompt_dict_keys or data.response_dict_keys."
            )
        value = value[field]
    return value


def _answer(place: Place, stored: Any, images: RowImages) -> str | Messages:
    is_whole_number = isinstance(stored, int) and not isinstance(stored, bool)
    if isinstance(stored, float):  # pandas turns 7 into 7.0 in a column that has an empty cell
        raise DataError(f"{place}: the answer is the number {stored}, whose spelling is unclear. Store it as text.")
    try:
        return normalise_prompt(place, str(stored) if is_whole_number else stored, images)
    except DataError as error:
        raise DataError(str(error).replace(": the prompt ", ": the answer ", 1)) from None


def _parsed(place: Place, record: dict[str, Any], column: str) -> Any:
    """The value of a column that may be stored as JSON text, or None if it is empty."""
    value = record.get(column)
    if is_empty(value):
        return None
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise DataError(f"{place}: {column} is text, but not JSON: {brief(value)}.") from None


def _without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Removes the null fields inside a row's cells."""

    def inside(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: inside(entry) for name, entry in value.items() if entry is not None}
        return list(map(inside, value)) if isinstance(value, list) else value

    return {name: value if is_stored_media(value) else inside(value) for name, value in record.items()}
