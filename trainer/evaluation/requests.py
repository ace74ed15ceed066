"""What an evaluation or a generation is asked to do, and what it returns. This module imports no torch."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlcore.data.formats.columns import Columns
from rlcore.data.formats.readers import READERS, read_records
from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.settings.compose import literal
from rlcore.settings.dialects import EVALUATION, GENERATION, Dialect
from rlcore.settings.keys import canonical_key, dotted_values, nest_keys
from rlcore.settings.parse import parse_launch
from rlcore.settings.verl_keys import MODEL, ROLLOUT
from rlcore.types import Metrics
from trainer.evaluation.inherited import inherited_settings
from trainer.plan.inference import InferenceLaunch

SAMPLES = "samples.jsonl"
RESPONSES = "responses"  # the column that a generation adds
_VALIDATION = f"{ROLLOUT}.val_kwargs"
_AS_THEY_ARE = "Saved responses are graded as they are, so give no model, data or n with them."
_LONGEST_SHOWN_VALUE = 60  # characters


@dataclass(frozen=True)
class EvaluationRequest:
    launch: InferenceLaunch
    output: Path
    compare: str | None = None  # a model, or an earlier evaluation's folder
    responses: str | None = None  # saved ones, which take the place of the model and the data
    overwrite: bool = False


@dataclass(frozen=True)
class EvaluationResult:
    folder: Path
    metrics: Metrics  # as in metrics.json

    @property
    def samples(self) -> Path:
        return self.folder / SAMPLES


@dataclass(frozen=True)
class GenerationRequest:
    launch: InferenceLaunch
    output: Path
    overwrite: bool = False


@dataclass(frozen=True)
class GenerationResult:
    path: Path

    def rows(self) -> Iterator[dict[str, Any]]:
        """Reads the output, a row at a time."""
        return (record for _, record in read_records(str(self.path), Columns(prompt=RESPONSES)))

    @property
    def responses(self) -> list[list[str | None]]:
        """Each row's responses. That of a failed episode is None, and a row that was dropped has none."""
        return [row[RESPONSES] for row in self.rows()]


def evaluation_request(
    model: str | None,
    data: list[str],
    output: Path,
    n: int | None,
    values: Mapping[str, Any],
    compare: str | None,
    responses: str | None,
    overwrite: bool,
) -> EvaluationRequest:
    """`values` has the user's settings, by dotted key."""
    if responses and (model or data or n):
        raise UserError(_AS_THEY_ARE)
    if output.exists() and not output.is_dir():
        raise UserError(f"The output {output} is a file. Name a folder, which gets metrics.json and {SAMPLES}.")
    if compare and absolute(compare).resolve() == output.resolve():
        raise UserError(f"{output} cannot be compared with itself. Give the new evaluation another output folder.")
    if responses:
        given = nest_keys(values)
        parsed = parse_launch(given, list(dotted_values(given)), EVALUATION)
        sampling = parsed.settings.actor_rollout_ref
        if sampling.model.path or parsed.settings.data.val_files or sampling.rollout.val_kwargs.n != 1:
            raise UserError(_AS_THEY_ARE)
        launch = InferenceLaunch(parsed.settings, parsed.no_effect, parsed.warnings, {"Responses": responses})
    else:
        launch = _launch(model, data, n, values, EVALUATION)
    if compare:
        launch = replace(launch, notes={**launch.notes, "Baseline": compare})
    return EvaluationRequest(launch, output, compare, responses, overwrite)


def generation_request(
    model: str | None, data: list[str], output: Path, n: int | None, values: Mapping[str, Any], overwrite: bool
) -> GenerationRequest:
    if output.suffix.lower() not in (".jsonl", ".parquet") or output.is_dir():
        raise UserError(f"The output {output} must be a file that ends in .jsonl or .parquet.")
    launch = _launch(model, data, n, values, GENERATION)
    for name in launch.settings.data.val_files:
        if _takes_in(name, output):
            raise UserError(f"The output {output} would be read as part of the data {name}. Write it somewhere else.")
    return GenerationRequest(launch, output, overwrite)


def _takes_in(data: str, file: Path) -> bool:
    """Whether a file, folder or glob includes `file`, once that exists."""
    path = absolute(data)
    return path.resolve() in (file.resolve(), file.parent.resolve()) or file.match(str(path))


def _launch(
    model: str | None, data: list[str], n: int | None, values: Mapping[str, Any], dialect: Dialect
) -> InferenceLaunch:
    if model and Path(model).suffix.lower() in READERS and not absolute(model).is_dir():
        raise UserError(
            f"{model} is a data file, and the model comes first. To grade saved responses, use --responses."
        )
    arguments = {f"{MODEL}.path": model, "data.val_files": data or None, f"{_VALIDATION}.n": n}
    arguments = {key: value for key, value in arguments.items() if value is not None}
    for key, value in dotted_values(nest_keys(values)).items():
        argument = arguments.get(canonical_key(key, dialect), value)
        if argument not in (value, [value]):
            raise UserError(f"{key}={value} contradicts the argument {argument}. Give only one of the two.")
    tree = nest_keys({**values, **literal(arguments)})
    keys = dotted_values(tree)
    given = {canonical_key(key, dialect): value for key, value in keys.items()}
    model = model or given.get(f"{MODEL}.path")
    if not model:
        raise UserError("Give a model: a hub name, a model folder, a checkpoint or a run folder.")
    files = data or given.get("data.val_files") or []
    inherited = inherited_settings(
        str(model), [files] if isinstance(files, str) else files, given, grades=dialect is EVALUATION
    )
    defaults = {**dialect.defaults, **literal(inherited), **_sampling_defaults(inherited | given)}
    launch = parse_launch(tree, list(keys), replace(dialect, defaults=defaults))
    if not launch.settings.data.val_files:
        raise UserError("Give the data after the model: files, folders, globs or the names of hub data sets.")
    notes = {"Inherited": " ".join(_shown(key, value) for key, value in inherited.items())} if inherited else {}
    return InferenceLaunch(launch.settings, launch.no_effect, launch.warnings, notes)


def _shown(key: str, value: Any) -> str:
    """A setting under its shortest name. A long text, such as a chat template, is abridged."""
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
    if len(text) > _LONGEST_SHOWN_VALUE and not key.endswith(("path", "files", "plugins")):
        text = f"{text[:_LONGEST_SHOWN_VALUE]}..."
    return f"{key.removeprefix('actor_rollout_ref.')}={shlex.quote(text)}"


def _sampling_defaults(known: Mapping[str, Any]) -> dict[str, Any]:
    """One answer is greedy, and several are sampled at temperature 1, unless a key says otherwise."""
    temperature = known.get(f"{_VALIDATION}.temperature")
    do_sample = known.get(f"{_VALIDATION}.do_sample")
    if do_sample is False or temperature == 0:
        return {}
    if temperature is not None:
        return {f"{_VALIDATION}.do_sample": True}
    if do_sample or known.get(f"{_VALIDATION}.n") not in (None, 1):
        return {f"{_VALIDATION}.do_sample": True, f"{_VALIDATION}.temperature": 1.0}
    return {}
