"""One row of training data, in verl's layout."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlcore.data.errors import DataError, Place, brief
from rlcore.data.formats.columns import Columns, missing_column
from rlcore.data.formats.readers import default_source, read_records
from rlcore.data.messages import Messages, as_messages
from rlcore.data.prompt_columns import PromptColumns
from rlcore.images.rows import RowImages
from rlcore.images.sources import RowImage
from rlcore.settings.schema.data import DataSettings
from rlcore.types import SINGLE_TURN, Images, Task

_EXAMPLE = "such as {'ground_truth': '42'}"


class Row(NamedTuple):
    place: Place
    prompt: str | Messages
    data_source: str
    ground_truth: Any  # None if the row has none
    extra_info: Any
    columns: dict[str, Any]  # all that the file has for the row, with the normalised prompt under "prompt"
    agent: str = SINGLE_TURN  # the name of its rollout function
    tools: list[dict[str, Any]] | None = None  # the schemas that the chat template shows with the prompt
    images: tuple[RowImage, ...] = ()  # in the order of their marks in the prompt. `columns` has only the marks

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else [message["content"] for message in self.prompt]

    @property
    def question(self) -> str:
        """The last user message, or the plain string."""
        if isinstance(self.prompt, str):
            return self.prompt
        return str(next((m for m in reversed(self.prompt) if m["role"] == "user"), self.prompt[-1])["content"])

    def as_task(self, prompt_ids: list[int], index: int, images: Images = ()) -> Task:
        return Task(
            prompt_ids=prompt_ids,
            data_source=self.data_source,
            ground_truth=self.ground_truth,
            extra_info=self.extra_info,
            question=self.question,
            messages=as_messages(self.prompt),
            index=index,
            columns=self.columns,
            agent=self.agent,
            images=images,
        )


def wanted_columns(settings: DataSettings) -> Columns:
    return Columns(prompt=settings.prompt_key, others=(settings.reward_fn_key, *PromptColumns(settings).names))


def read_rows(files: Iterable[str], settings: DataSettings) -> Iterator[Row]:
    """Yields the rows of each file in turn. A bad row is named by file and row."""
    prompt_key = settings.prompt_key
    source_key = settings.reward_fn_key
    prompt_columns = PromptColumns(settings)
    columns = wanted_columns(settings)
    for file in files:
        stem = default_source(file)
        place = None
        for place, record in read_records(file, columns):
            if prompt_key not in record:
                remedy = "Set data.prompt_key to the column that holds the prompts, or use python -m data_prep.convert."
                raise missing_column(place, record, prompt_key, remedy)
            if source_key not in record and source_key != "data_source":
                raise missing_column(place, record, source_key, "Set data.reward_fn_key to the column of the task.")
            found = RowImages(place)
            prompt = prompt_columns.read_prompt(place, record, prompt_key, found)
            images: tuple[RowImage, ...] = ()
            if found:  # only a chat template knows what goes around an image, so a plain string becomes a message
                prompt, images = found.placed(as_messages(prompt))
                record = record | found.cells | {prompt_key: prompt}
            source = record.get(source_key)
            source_name = "" if source is None else str(source).strip()
            yield Row(
                place=place,
                prompt=prompt,
                data_source=source_name or stem,
                ground_truth=_ground_truth(place, record),
                extra_info=record.get("extra_info") or {},
                columns=record | {"prompt": prompt},
                images=images,
            )
        if place is None and Path(file).suffix.lower() != ".parquet":  # Spark leaves empty shards
            raise DataError(f"{file} has no rows. Export it again, or leave it out.")


def require_ground_truth_column(row: Row, reward: str) -> None:
    """Refuses a row that has no place for a ground truth. `reward` names the built-in reward that needs one."""
    if row.ground_truth is not None or "ground_truth" in row.columns:
        return
    need = f"The {reward} reward of the data source {brief(row.data_source)} needs a ground truth."
    if "reward_model" not in row.columns:
        remedy = f"Add it, with records {_EXAMPLE}, or a column 'ground_truth'. python -m data_prep.convert does that."
        raise missing_column(row.place, row.columns, "reward_model", f"{need} {remedy}")
    record = row.columns["reward_model"]
    if record is not None and "ground_truth" not in record:
        raise DataError(f"{row.place}: 'reward_model' must hold records {_EXAMPLE}, and holds {brief(record)}.\n{need}")


def _ground_truth(place: Place, record: dict[str, Any]) -> Any:
    reward_model = record.get("reward_model")
    if isinstance(reward_model, dict):
        ground_truth = reward_model.get("ground_truth")
        if ground_truth is not None:
            return ground_truth
    elif reward_model is not None and "ground_truth" not in record:
        raise DataError(f"{place}: 'reward_model' must hold records {_EXAMPLE}, and holds {brief(reward_model)}.")
    return record.get("ground_truth")
