"""The plan's rows and warnings about pipelined runs and partial rollouts."""

from collections.abc import Iterator

from rlcore.coded_warning import CodedWarning
from rlcore.pipeline.split import choose_split
from rlcore.settings.schema import Settings
from trainer.wording import count


def describe_pipeline(settings: Settings, per_node: int | None) -> dict[str, str]:
    """Returns the plan's rows by label. `per_node` is the workers on a node, or None if not known yet."""
    if not settings.streams:
        return {}
    pipeline = settings.pipeline
    generating, queued = pipeline.limits(settings.data.train_batch_size)
    bound = "no bound on a token's lag"
    if pipeline.lag_bound is not None:
        bound = f"no trained token is over {count(pipeline.max_lag, 'step')} old"
    when_full = "no prompt starts that could not be trained on"
    if pipeline.when_full == "drop_oldest":
        when_full = "beyond that, the oldest are dropped"
    return {
        "Pipeline": _describe_split(settings, per_node),
        "Lag": f"{bound}; up to {count(generating, 'prompt')} generate at once, and {queued:,} wait; {when_full}",
    }


def engine_workers(settings: Settings, per_node: int | None) -> int | None:
    """Returns how many workers of one node are available to an engine, or None if that is not known yet."""
    if settings.pipelined and per_node:
        return choose_split(settings, settings.trainer.nnodes, per_node).span
    return per_node


def pipeline_warnings(settings: Settings) -> Iterator[CodedWarning]:
    if not settings.lags:
        return
    if settings.custom_reward_function.path and settings.reward.reward_manager.name == "batch":
        yield CodedWarning(
            "batch_reward_in_pipeline",
            "the batch reward manager grades all groups that started together in one call, so each of them waits for "
            "the slowest. Set reward.reward_manager.name=naive if the function can grade one sample at a time.",
        )
    if settings.policy_loss_mode == "gpg" and settings.correction.bypass_mode and not settings.correction.rollout_is:
        yield CodedWarning(
            "uncorrected_staleness",
            "some samples come from older weights, and nothing corrects for that: bypass mode relies on the loss's "
            "probability ratio, and the gpg loss has none. Set algorithm.rollout_correction.bypass_mode=false.",
        )


def _describe_split(settings: Settings, per_node: int | None) -> str:
    if not settings.pipelined:
        return "partial rollouts: a step starts once enough groups are done, and the rest go on under its weights"
    asked = settings.pipeline.rollout_gpus
    text = f"{asked or 'half'} of the workers for generation, and the rest for training"
    if per_node:
        split = choose_split(settings, settings.trainer.nnodes, per_node)
        text = f"{count(split.generating, 'worker')} for generation and {split.training} for training"
    interval = settings.weight_update_interval
    return f"{text}; weights are sent " + (f"every {interval} steps" if interval > 1 else "after every step")
