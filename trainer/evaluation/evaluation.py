"""The job of `trainer.evaluate`."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, closing
from functools import cache
from pathlib import Path

from rlcore.checkpoint import is_ours, is_run_folder
from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError, writing_files
from rlcore.paths import absolute, replace_text
from rlcore.rewards.failures import require_a_grade, settle_failures
from rlcore.types import Episode
from trainer.checkpoints.resume import REWARD_FILE, REWARD_FUNCTION
from trainer.evaluation.comparison import paired_metrics
from trainer.evaluation.metrics import validation_metrics
from trainer.evaluation.output import ResumableOutput, differences, is_unfinished, stored_identity
from trainer.evaluation.regrading import Regrader
from trainer.evaluation.requests import SAMPLES, EvaluationRequest, EvaluationResult
from trainer.evaluation.sampling import Sampler
from trainer.evaluation.saved import SavedEpisode, episode_of, lines_of_group, read_samples, with_stated_answers
from trainer.evaluation.summary import summary_lines
from trainer.observability.console import Console
from trainer.observability.samples import Record
from trainer.plan.inference import InferenceLaunch
from trainer.setup.models import locate_models

logger = logging.getLogger(__name__)

METRICS = "metrics.json"
_BASELINE = "baseline"  # the subfolder for the model that is compared
# How the reward's entries in an identity begin.
_OF_THE_REWARD = (REWARD_FILE, REWARD_FUNCTION, "the plugins with rewards", "reward.", "custom_reward_function.")
_MOST_UNGRADED_ROWS = 32  # at the start. If every grade of so many fails, the reward is broken


def run_evaluation(
    request: EvaluationRequest, console: Console, cluster: AbstractContextManager[object]
) -> EvaluationResult:
    folder = request.output
    failure_score = request.launch.settings.reward.failure_score
    _check_folder(folder, request.overwrite)
    baseline_folder, baseline_launch = _baseline(request)

    @cache
    def on_open() -> None:
        """Called once the output is known to be this job's."""
        console.log.attach(folder / "log.txt")
        if request.overwrite and baseline_folder and baseline_launch:  # now, so that an interrupted job can continue
            with writing_files(baseline_folder):
                for name in (METRICS, SAMPLES):
                    (baseline_folder / name).unlink(missing_ok=True)

    with ExitStack() as stack:
        connect = cache(lambda: stack.enter_context(cluster))
        if request.responses:
            _grade_saved(request, console, on_open)
        else:
            _sample_and_grade(request.launch, folder, request.overwrite, console, connect, on_open)
        episodes, rows = _read_episodes(folder, failure_score)
        metrics = validation_metrics(episodes)
        if not (folder / METRICS).exists():  # in case the comparison fails. An earlier one stays until then
            _write_metrics(folder, metrics)
        if baseline_folder:
            if baseline_launch:
                console.say("\nThe baseline gets the same data and settings.")
                _sample_and_grade(baseline_launch, baseline_folder, request.overwrite, console, connect, on_open)
            baseline, baseline_rows = _read_episodes(baseline_folder, failure_score)
            if baseline_launch:
                _write_metrics(baseline_folder, validation_metrics(baseline))
            _check_comparable(folder, rows, baseline_folder, baseline_rows)
            metrics |= paired_metrics(episodes, baseline)
        _write_metrics(folder, metrics)
    for line in summary_lines(metrics):
        console.say(line)
    console.say(f"\nThe metrics are in {folder / METRICS}, and the answers in {folder / SAMPLES}")
    return EvaluationResult(folder, metrics)


def _check_folder(folder: Path, overwrite: bool) -> None:
    if is_run_folder(folder) or is_ours(folder):
        raise UserError(
            f"{folder} holds a run. Give the evaluation a folder of its own, such as {folder / 'evaluation'}."
        )
    if (folder / METRICS).exists() and not (overwrite or stored_identity(folder / SAMPLES)):
        raise UserError(f"{folder} has a {METRICS} that no evaluation is known to have written. Name another folder.")


def _baseline(request: EvaluationRequest) -> tuple[Path | None, InferenceLaunch | None]:
    """The folder of the evaluation to compare with, and the launch that makes it if it does not exist yet."""
    if not request.compare:
        return None, None
    path = absolute(request.compare)
    if (path / SAMPLES).is_file():
        if is_unfinished(path / SAMPLES):
            raise UserError(f"The evaluation in {path} has not finished. Run its command again first.")
        return path, None
    if request.responses:
        raise UserError(f"Saved responses are compared with an evaluation's folder, and {path} has no {SAMPLES}.")
    settings = request.launch.settings
    roles = settings.actor_rollout_ref
    model = roles.model.model_copy(update={"path": request.compare, "lora_adapter_path": None, "tokenizer_path": None})
    changed = settings.model_copy(update={"actor_rollout_ref": roles.model_copy(update={"model": model})})
    try:
        locate_models(changed)  # before the first model's work
    except UserError as error:
        raise UserError(
            f"The baseline {request.compare} is neither an evaluation's folder nor a model that can be used.\n{error}"
        ) from error
    return request.output / _BASELINE, InferenceLaunch(changed, no_effect={}, warnings=[], notes={})


def _sample_and_grade(
    launch: InferenceLaunch,
    folder: Path,
    overwrite: bool,
    console: Console,
    connect: Callable[[], object],
    on_open: Callable[[], None],
) -> None:
    with ExitStack() as stack:
        sampler = Sampler(launch, console, stack, grades=True)
        output = ResumableOutput(folder / SAMPLES, sampler.identity, len(sampler.prompts), sampler.samples, overwrite)
        stack.enter_context(output)
        on_open()
        if output.done == output.rows:
            console.say(f"{output.path} has all of its answers already.")
            return
        read = sampler.inference.reader.read
        decode = sampler.inputs.chat_tokenizer.decode
        writer = _GradedWriter(output)
        groups = stack.enter_context(closing(sampler.sample(folder, writer.next_row, connect, output.start_clock)))
        writer.write(lines_of_group(group, list(map(read, group)), decode) for group in groups)


def _grade_saved(request: EvaluationRequest, console: Console, on_open: Callable[[], None]) -> None:
    path = request.output / SAMPLES
    with ExitStack() as stack:
        regrader = Regrader(request, console, stack)
        if regrader.samples_file and regrader.samples_file.resolve() == path.resolve():
            raise UserError(f"The new grades would replace those in {path}. Name another output folder.")
        output = ResumableOutput(path, regrader.identity, regrader.rows, regrader.samples, request.overwrite)
        stack.enter_context(output)
        on_open()
        console.say(regrader.plan)
        if output.done < output.rows:
            _GradedWriter(output).write(regrader.grade(output.done))


class _GradedWriter:
    """Holds the first rows back until one has a grade, so that a broken reward leaves nothing to clear away."""

    def __init__(self, output: ResumableOutput) -> None:
        self._output = output
        self._held: list[list[Record]] = []
        with writing_files(output.path):
            (output.path.parent / METRICS).unlink(missing_ok=True)  # they were those of other samples

    def next_row(self) -> int:
        return self._output.done + len(self._held)

    def write(self, rows: Iterable[list[Record]]) -> None:
        for lines in rows:
            self._held.append(lines)
            if self._output.done or not all(line.get("grader_error") for line in lines):
                for held in self._held:
                    self._output.append(held)
                self._held.clear()
            elif len(self._held) == min(_MOST_UNGRADED_ROWS, self._output.rows):
                require_a_grade([episode_of(line) for held in self._held for line in held])


def _read_episodes(folder: Path, failure_score: float | None) -> tuple[list[Episode], dict[int, bytes]]:
    """Returns an evaluation's episodes with their final scores, and a digest of each row by its index."""
    episodes: list[SavedEpisode] = []
    rows = {}
    for group in read_samples(folder / SAMPLES):
        row = group.row
        episodes += map(episode_of, group.lines)
        content = json.dumps([row.data_source, row.prompt, row.ground_truth], sort_keys=True)
        rows[row.place.row] = hashlib.sha256(content.encode()).digest()
    if failed := [episode.grade.error for episode in episodes if episode.grade.error]:
        text = f"{len(failed):,} of the {len(episodes):,} grades in {folder} failed. The first, since {failed[0]}"
        logger.warning(CodedWarning("reward_failed", text))
    return settle_failures(with_stated_answers(episodes), failure_score), rows


def _write_metrics(folder: Path, metrics: dict[str, float]) -> None:
    with writing_files(folder / METRICS):
        replace_text(folder / METRICS, json.dumps(metrics, indent=1) + "\n")


def _check_comparable(folder: Path, rows: dict[int, bytes], baseline: Path, baseline_rows: dict[int, bytes]) -> None:
    shared = sorted(rows.keys() & baseline_rows.keys())
    different = next((index for index in shared if rows[index] != baseline_rows[index]), None)
    if different is not None or not shared:
        cause = f"row {different} has another prompt, ground truth or data source" if shared else "they share no row"
        raise UserError(
            f"{baseline} evaluated other data than {folder}: {cause}. A paired test needs the same rows.\n"
            f"This model's own metrics are in {folder / METRICS}."
        )
    if len(shared) < max(len(rows), len(baseline_rows)):
        logger.info(f"The comparison is on the {len(shared):,} rows that both evaluations have.")
    own, other = (stored_identity(each / SAMPLES) for each in (folder, baseline))
    if own and other and any(name.startswith(_OF_THE_REWARD) for name in differences(own, other)):
        logger.warning(
            CodedWarning(
                "baseline_graded_differently",
                f"{baseline} was graded by another reward, so the difference may not be the models'. "
                "Grade it again with --responses, and compare with that.",
            )
        )
