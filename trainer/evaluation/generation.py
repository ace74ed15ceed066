"""The job of `trainer.generate`."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import islice
from pathlib import Path

import numpy as np

from rlcore.data.errors import DataError
from rlcore.data.files import parquet_schema, write_parquet_stream
from rlcore.data.formats.readers import read_records
from rlcore.data.prompt_columns import PromptColumns
from rlcore.data.prompts import PromptSet
from rlcore.data.rows import wanted_columns
from rlcore.errors import UserError
from rlcore.images.rows import moved_to
from rlcore.settings.schema.data import DataSettings
from trainer.evaluation.output import ResumableOutput, read_lines
from trainer.evaluation.requests import RESPONSES, GenerationRequest, GenerationResult
from trainer.evaluation.sampling import Sampler
from trainer.observability.console import Console
from trainer.observability.samples import Record
from trainer.wording import count

logger = logging.getLogger(__name__)


def run_generation(
    request: GenerationRequest, console: Console, cluster: AbstractContextManager[object]
) -> GenerationResult:
    """A JSONL output grows as the rows are done. For parquet, the responses collect in a file beside it until then."""
    target = request.output
    data = request.launch.settings.data
    is_parquet = target.suffix.lower() == ".parquet"
    log_path = target.with_name(f"{target.name}.log")
    with ExitStack() as stack:
        sampler = Sampler(request.launch, console, stack, grades=False)
        prompts = sampler.prompts
        _check_output(target, prompts)
        schema = None
        if is_parquet:  # before the work, since some rows fit only one of the formats
            schema = parquet_schema(row | {RESPONSES: [""]} for row in _input_rows(prompts, data, target))
        else:
            _refuse_bytes(_input_rows(prompts, data, target))
        output = ResumableOutput(
            path=target.with_name(f"{target.name}.partial") if is_parquet else target,
            identity=sampler.identity,
            rows=len(prompts.chosen),
            lines_per_row=1,
            overwrite=request.overwrite,
            converted_to=target if is_parquet else None,
        )
        stack.enter_context(output)
        if output.done < output.rows:
            console.log.attach(log_path)
            _generate(sampler, output, target, data, lambda: stack.enter_context(cluster))
        if schema and not output.is_converted:
            rows = zip(_input_rows(prompts, data, target), read_lines(output.path), strict=True)
            write_parquet_stream(target, (row | responses for row, responses in rows), schema)
        if is_parquet:
            output.path.unlink()
    log_path.unlink(missing_ok=True)  # it explains a failure, and there was none
    console.say(f"\nThe responses to {count(output.rows, 'prompt')} are in {target}")
    return GenerationResult(target)


def _generate(
    sampler: Sampler, output: ResumableOutput, target: Path, data: DataSettings, connect: Callable[[], object]
) -> None:
    """A row whose prompt is dropped as too long keeps its place, with no responses."""
    prompts = sampler.prompts
    has_columns = output.path == target
    rows = islice(_input_rows(prompts, data, target), output.done, None)
    endings = Counter[str]()

    def write(responses: list[str | None]) -> None:
        output.append([(next(rows) if has_columns else {}) | {RESPONSES: responses}])

    def first_row() -> int:
        return int(np.searchsorted(prompts.kept, prompts.chosen[min(output.done, output.rows - 1)]))

    with closing(sampler.sample(target, first_row, connect, output.start_clock)) as groups:
        for group in groups:
            while prompts.chosen[output.done] < group[0].task.index:
                write([])
            write([None if episode.has_failed else episode.text for episode in group])
            endings.update("failed" if episode.has_failed else episode.finish_reason for episode in group)
    while output.done < output.rows:
        write([])
    if endings["length"]:
        logger.info(
            f"{endings['length']:,} of {count(endings.total(), 'response')} were truncated. "
            "data.max_response_length sets the limit."
        )
    if endings["failed"]:
        logger.info(f"{count(endings['failed'], 'episode')} failed. Their responses are null.")


def _input_rows(prompts: PromptSet, data: DataSettings, target: Path) -> Iterator[Record]:
    """The chosen rows, as their files have them, with paths to images that hold beside `target` too."""
    is_chosen = np.zeros(prompts.rows_in_files, dtype=bool)
    is_chosen[prompts.chosen] = True
    image_columns = PromptColumns(data).image_columns
    records = (entry for file in prompts.files for entry in read_records(file, wanted_columns(data)))
    for (place, record), chosen in zip(records, is_chosen, strict=True):
        if chosen:
            yield moved_to(target.parent, place, record, image_columns) if prompts.image_bytes else record


def _refuse_bytes(rows: Iterator[Record]) -> None:
    """JSON has no binary data. Other values that it lacks, such as dates, are written as their text."""

    def as_text(value: object) -> str:
        if isinstance(value, bytes):
            raise DataError("The data has a column of binary data, which JSON cannot hold. Write to a .parquet file.")
        return str(value)

    encoder = json.JSONEncoder(default=as_text)
    for row in rows:
        encoder.encode(row)


def _check_output(target: Path, prompts: PromptSet) -> None:
    if any(Path(file).resolve() == target.resolve() for file in prompts.files):
        raise UserError(f"The output {target} is among the data. Write it to another file or folder.")
    if RESPONSES in prompts.column_names:
        raise DataError(f"The data has a column {RESPONSES!r} already, which the output would replace. Rename it.")
