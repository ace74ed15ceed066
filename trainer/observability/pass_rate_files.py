"""pass_rates.csv has each training row's pass rate. unsolved.json has, for the report, rows that no sample solved."""

from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv
from pydantic import BaseModel, NonNegativeInt, ValidationError

from rlcore.data.pass_rates import PassRates
from rlcore.data.prompts import PromptSet
from rlcore.errors import UserError
from rlcore.paths import replace_text
from rlcore.secrets.redaction import redact
from trainer.wording import excerpt

PASS_RATES_CSV = "pass_rates.csv"
UNSOLVED = "unsolved.json"
_MOST_ROWS = 500
_MOST_CHARACTERS = 400  # of each text


class UnsolvedRow(BaseModel):
    index: NonNegativeInt
    place: str
    samples: NonNegativeInt
    question: str
    expected: str


class Unsolved(BaseModel):
    sampled_rows: NonNegativeInt
    unsolved_rows: NonNegativeInt
    rows: list[UnsolvedRow]  # those with the most samples


def read_unsolved(folder: Path) -> Unsolved | None:
    try:
        return Unsolved.model_validate_json((folder / UNSOLVED).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise UserError(f"{folder / UNSOLVED} is not a run's unsolved rows as JSON in UTF-8. Remove it.") from None


def write_pass_rates(folder: Path, rates: PassRates, prompts: PromptSet) -> None:
    """Writes both files, unless no sample has had a grade."""
    if rates.samples.any():
        replace_text(folder / PASS_RATES_CSV, _csv(rates, prompts.kept))
        replace_text(folder / UNSOLVED, _unsolved(rates, prompts).model_dump_json())


def _csv(rates: PassRates, indices: np.ndarray) -> str:
    """`indices` [rows] are the rows' numbers in the data files. There is no text, which a spreadsheet might run."""
    unsampled = rates.samples == 0
    columns = {
        "index": indices,
        "samples": rates.samples,
        "solved": rates.solved,
        "pass_rate": pyarrow.array((rates.solved / np.maximum(rates.samples, 1)).round(5), mask=unsampled),
        "recent_pass_rate": pyarrow.array(rates.recent.astype(float).round(3), mask=unsampled),
    }
    lines = pyarrow.BufferOutputStream()
    pyarrow.csv.write_csv(pyarrow.table(columns), lines, pyarrow.csv.WriteOptions(include_header=False))
    return f"{','.join(columns)}\n{lines.getvalue().to_pybytes().decode()}"


def _unsolved(rates: PassRates, prompts: PromptSet) -> Unsolved:
    unsolved = np.flatnonzero((rates.samples > 0) & (rates.solved == 0))
    most_sampled_first = unsolved[np.argsort(-rates.samples[unsolved].astype(int), kind="stable")]
    rows = []
    for number in most_sampled_first[:_MOST_ROWS].tolist():
        row = prompts.row(number)
        rows.append(
            UnsolvedRow(
                index=int(prompts.kept[number]),
                place=_shown(redact(f"{Path(row.place.file).name}, row {row.place.row}")),
                samples=int(rates.samples[number]),
                question=_shown(row.question),
                expected="" if row.ground_truth is None else _shown(str(row.ground_truth)),
            )
        )
    return Unsolved(sampled_rows=int(np.count_nonzero(rates.samples)), unsolved_rows=len(unsolved), rows=rows)


def _shown(text: str) -> str:
    return excerpt(text, _MOST_CHARACTERS).encode(errors="replace").decode()
