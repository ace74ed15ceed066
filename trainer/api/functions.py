"""The Python API. docs/python-api.md describes it.

Data is a path, a hub name, a list of those, a list of dicts, a pandas DataFrame or a `datasets.Dataset`. A model is a
hub name, a model folder, a checkpoint or a run folder. `settings` has the command line's keys, with their values.
Errors are `UserError`, `RunStopped` and `RunFailed`, from `rlcore.errors`.
"""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.settings.compose import compose_recipe, merge_trees
from rlcore.settings.dialects import EVALUATION, GENERATION, SFT, Dialect
from rlcore.settings.keys import dotted_values, nest_keys
from rlcore.settings.parse import parse_launch
from rlcore.settings.verl_keys import MODEL
from rlcore.user_code.provided import providing
from trainer.api.arguments import CallArguments, Location, Rewards, Tools, plain_value
from trainer.api.jobs import start_evaluation, start_generation, start_training
from trainer.checkpoints.run_result import RunResult
from trainer.evaluation.requests import EvaluationResult, GenerationResult, evaluation_request, generation_request
from trainer.process import as_call

_CALL_IN_PROGRESS = threading.Lock()


def train(
    model: Location | None = None,
    train_data: Any = None,
    reward: Rewards | None = None,
    output_dir: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    val_data: Any = None,
    reward_weights: Sequence[float] | None = None,
    recipe: Location | None = None,
    tools: Tools | None = None,
    environment: Any = None,
    agent: Any = None,
) -> RunResult:
    """Trains a model by reinforcement learning, as `python -m trainer.main` does. The same call resumes the run.

    `reward` is a function in verl's or TRL's form, or a list of them. `recipe` is a built-in recipe or a YAML file.
    Without one, a step is GRPO on 8 prompts with 8 samples each.
    """
    arguments = CallArguments(settings, Dialect())
    arguments.set_rewards(reward, reward_weights)
    arguments.set_agents(tools, environment, agent)
    return _train(arguments, model, train_data, val_data, output_dir, recipe or "python_api", Dialect())


def sft(
    model: Location | None = None,
    train_data: Any = None,
    output_dir: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    val_data: Any = None,
    recipe: Location | None = None,
) -> RunResult:
    """Fine-tunes a model on the data's own answers, as `python -m trainer.sft` does. The same call resumes the run."""
    return _train(
        CallArguments(settings, SFT), model, train_data, val_data, output_dir, recipe or "sft_trainer_engine", SFT
    )


def evaluate(
    model: Location | None = None,
    data: Any = None,
    reward: Rewards | None = None,
    output_dir: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    n: int | None = None,
    compare: Location | None = None,
    responses: Any = None,
    reward_weights: Sequence[float] | None = None,
    tools: Tools | None = None,
    environment: Any = None,
    agent: Any = None,
    overwrite: bool = False,
) -> EvaluationResult:
    """Grades `n` answers to each prompt, as `python -m trainer.evaluate` does. The same call continues its output.

    `compare` is another model, or an earlier evaluation's folder, for a paired test. `responses` takes the place of
    `model` and `data`: an earlier evaluation's folder, or data with a column `responses`.
    """
    if output_dir is None:
        raise UserError("Give output_dir, the folder for metrics.json and samples.jsonl.")
    arguments = CallArguments(settings, EVALUATION)
    arguments.set_rewards(reward, reward_weights)
    arguments.set_agents(tools, environment, agent)
    saved = arguments.locate_data("val_data", responses)
    if saved and len(saved) > 1:
        raise UserError("responses must be one file, folder or table.")
    request = evaluation_request(
        model=_path(model),
        data=arguments.locate_data("val_data", data) or [],
        output=absolute(os.fspath(output_dir)),
        n=plain_value(n),
        values=arguments.values,
        compare=_path(compare),
        responses=saved[0] if saved else None,
        overwrite=overwrite,
    )
    with _calling(arguments):
        return start_evaluation(request, as_call)


def generate(
    model: Location | None = None,
    data: Any = None,
    output: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    n: int | None = None,
    tools: Tools | None = None,
    environment: Any = None,
    agent: Any = None,
    overwrite: bool = False,
) -> GenerationResult:
    """Writes `n` responses to each prompt, as `python -m trainer.generate` does. The same call continues its output."""
    if output is None:
        raise UserError("Give output, a file that ends in .jsonl or .parquet.")
    arguments = CallArguments(settings, GENERATION)
    arguments.set_agents(tools, environment, agent)
    request = generation_request(
        model=_path(model),
        data=arguments.locate_data("data", data) or [],
        output=absolute(os.fspath(output)),
        n=plain_value(n),
        values=arguments.values,
        overwrite=overwrite,
    )
    with _calling(arguments):
        return start_generation(request, as_call)


def _train(
    arguments: CallArguments,
    model: Location | None,
    train_data: Any,
    val_data: Any,
    output_dir: Location | None,
    recipe: Location,
    dialect: Dialect,
) -> RunResult:
    arguments.set("model", f"{MODEL}.path", _path(model))
    arguments.set("train_data", "data.train_files", arguments.locate_data("train_data", train_data))
    arguments.set("val_data", "data.val_files", arguments.locate_data("val_data", val_data))
    arguments.set("output_dir", "trainer.default_local_dir", output_dir)
    given = nest_keys(arguments.values)
    launch = parse_launch(merge_trees(compose_recipe(os.fspath(recipe)), given), list(dotted_values(given)), dialect)
    with _calling(arguments):
        return start_training(launch, as_call)


def _path(model: Any) -> str | None:
    if not isinstance(model, str | os.PathLike | None):
        raise UserError(
            f"A model is given by its folder or its name on the hub, and this is a {type(model).__name__}. "
            "Save a loaded model and its tokenizer with save_pretrained. For a run's result, give result.final."
        )
    return None if model is None else os.fspath(model)


@contextmanager
def _calling(arguments: CallArguments) -> Iterator[None]:
    """A call takes over the process's output and its Ray, so there is one at a time."""
    if not _CALL_IN_PROGRESS.acquire(blocking=False):
        raise UserError("Another call of train, sft, evaluate or generate is running in this process. Wait for it.")
    try:
        with providing(arguments.objects):
            yield
    finally:
        _CALL_IN_PROGRESS.release()
