"""Starts each kind of job, or prints its plan for a dry run. Nothing here imports torch before a job starts."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from rlcore.paths import absolute
from rlcore.settings.parse import Launch
from trainer.checkpoints.run_result import RunResult
from trainer.evaluation.requests import EvaluationRequest, EvaluationResult, GenerationRequest, GenerationResult
from trainer.observability.console import Console
from trainer.observability.messages import showing_messages
from trainer.plan.describe import check_sharding, describe_plan
from trainer.plan.engine import require_engine
from trainer.plan.inference import describe_inference_plan
from trainer.plan.supervised import describe_supervised_plan
from trainer.process import Job
from trainer.signals import Signals

Starter = Callable[[Job[Any]], Any]  # `as_command` or `as_call`


def start_training(launch: Launch, start: Starter) -> RunResult:
    settings = launch.settings
    if settings.trainer.dry_run:
        if per_node := settings.trainer.n_gpus_per_node:
            check_sharding(settings, per_node)
        Console().say(describe_supervised_plan(launch) if settings.sft.enable else describe_plan(launch))
        return RunResult(absolute(settings.trainer.default_local_dir))
    if not settings.sft.enable:
        require_engine(settings.actor_rollout_ref.rollout)

    def job(console: Console, cluster: AbstractContextManager[object], signals: Signals) -> RunResult:
        from trainer.run import run

        return run(launch, console, cluster, signals)

    result: RunResult = start(job)
    return result


def start_evaluation(request: EvaluationRequest, start: Starter) -> EvaluationResult:
    settings = request.launch.settings
    if settings.trainer.dry_run:
        Console().say(describe_inference_plan(request.launch, request.output, grades=True))
        return EvaluationResult(request.output, metrics={})
    if not request.responses:
        require_engine(settings.actor_rollout_ref.rollout)

    def job(console: Console, cluster: AbstractContextManager[object], _: Signals) -> EvaluationResult:
        from trainer.evaluation.evaluation import run_evaluation

        with showing_messages(console.say):
            return run_evaluation(request, console, cluster)

    result: EvaluationResult = start(job)
    return result


def start_generation(request: GenerationRequest, start: Starter) -> GenerationResult:
    settings = request.launch.settings
    if settings.trainer.dry_run:
        Console().say(describe_inference_plan(request.launch, request.output, grades=False))
        return GenerationResult(request.output)
    require_engine(settings.actor_rollout_ref.rollout)

    def job(console: Console, cluster: AbstractContextManager[object], _: Signals) -> GenerationResult:
        from trainer.evaluation.generation import run_generation

        with showing_messages(console.say):
            return run_generation(request, console, cluster)

    result: GenerationResult = start(job)
    return result
