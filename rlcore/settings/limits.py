"""Upper limits on settings, far above real use. Without them, a typo could hang the run or exhaust memory.

They are not part of the schema, so that the stored settings of any earlier run still load.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from rlcore.errors import UserError
from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ACTOR, MODEL, REF, ROLLOUT

MOST_STEPS = 10_000_000
MOST_SAMPLES = 2_000_000  # held by the driver at once: in a step, the pipeline's queue or a validation
MOST_NESTING = 32
MOST_VALUES = 100_000
LONGEST_KEY = 1_000
LONGEST_ARGUMENT = 100_000
MOST_JOBS = 10_000  # of one --multirun
LARGEST_INTEGER = 2**63 - 1

_KEYS_BY_LIMIT = {
    128: ["trainer.n_gpus_per_node"],
    1_000: [f"{ACTOR}.ppo_epochs", "critic.ppo_epochs", "algorithm.redraw.attempts"],
    1_024: ["reward.num_workers", "distillation.distillation_loss.topk"],
    4_096: ["trainer.nnodes", f"{ROLLOUT}.tensor_model_parallel_size"],
    16_384: [f"{ROLLOUT}.n", f"{ROLLOUT}.val_kwargs.n", f"{MODEL}.lora_rank", "critic.model.lora_rank"],
    100_000: ["reward.max_concurrency", f"{ROLLOUT}.max_num_seqs", "pipeline.max_lag", "pipeline.rollout_gpus"],
    1_000_000: [
        *("data.train_batch_size", "data.gen_batch_size", "pipeline.max_generating", "pipeline.max_queued"),
        *("trainer.log_val_generations", "trainer.show_answers"),
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
    ],
    MOST_STEPS: [
        *("trainer.total_training_steps", "trainer.total_epochs", "trainer.autosave_minutes"),
        *("data.max_prompt_length", "data.max_response_length", f"{ROLLOUT}.val_kwargs.max_tokens"),
        "sft.max_length",
    ],
    100_000_000: [
        *("reward.timeout_seconds", "actor_rollout_ref.nccl_timeout", "trainer.ray_wait_register_center_timeout"),
        *(f"{ROLLOUT}.top_k", f"{ROLLOUT}.val_kwargs.top_k", f"{ROLLOUT}.max_num_batched_tokens"),
        *(f"{section}.ppo_max_token_len_per_gpu" for section in (ACTOR, "critic")),
        *(f"{section}.log_prob_max_token_len_per_gpu" for section in (ROLLOUT, REF)),
        *(f"{section}.forward_max_token_len_per_gpu" for section in ("critic", "reward.reward_model")),
        "reward.memory_limit_mb",
    ],
}
LIMITS = {key: limit for limit, keys in _KEYS_BY_LIMIT.items() for key in keys}


def exceeded_limit(key: str, value: Any) -> int | None:
    """Returns the limit that `value` exceeds for the dotted `key`, or None."""
    if key in LIMITS and value is not None and value > LIMITS[key]:
        return LIMITS[key]
    if isinstance(value, int) and abs(value) > LARGEST_INTEGER:
        return LARGEST_INTEGER
    return None


def too_many_samples(settings: Settings) -> Iterator[str]:
    """Yields an error message if the driver would hold more than `MOST_SAMPLES` training samples at once."""
    data = settings.data
    prompts = {"data.train_batch_size": data.train_batch_size}
    if settings.algorithm.filter_groups.enable and data.gen_batch_size:
        prompts["data.gen_batch_size"] = data.gen_batch_size
    if settings.streams:
        generating, queued = settings.pipeline.limits(data.train_batch_size)
        prompts["pipeline.max_generating (by default, max_lag + 1 batches)"] = generating
        prompts["pipeline.max_queued (by default, max_lag + 1 batches)"] = queued
    key = max(prompts, key=prompts.__getitem__)
    samples_per_prompt = settings.actor_rollout_ref.rollout.n
    if prompts[key] * samples_per_prompt > MOST_SAMPLES:
        yield (
            f"{key} x {ROLLOUT}.n is {prompts[key]:,} x {samples_per_prompt:,} samples, "
            f"which is over the limit of {MOST_SAMPLES:,}. Lower either."
        )


def check_validation_size(settings: Settings, prompts: int) -> None:
    samples_per_prompt = settings.actor_rollout_ref.rollout.val_kwargs.n
    if prompts * samples_per_prompt > MOST_SAMPLES:
        raise UserError(
            f"A validation would have {prompts:,} prompts x {samples_per_prompt:,} samples, which is over the limit of "
            f"{MOST_SAMPLES:,}. Lower {ROLLOUT}.val_kwargs.n, or set data.val_max_samples."
        )


def check_tree_size(tree: Mapping[Any, Any]) -> None:
    """Refuses settings that are too deep or too many to walk. It stops early, since YAML's aliases can multiply."""
    pending: list[tuple[Any, tuple[Any, ...]]] = [(tree, ())]
    values = 0
    while pending:
        node, names = pending.pop()
        if len(names) > MOST_NESTING:
            start = ".".join(map(str, names[:4]))
            raise UserError(f"{start[:200]} is nested over {MOST_NESTING} levels deep, which is the limit. Flatten it.")
        if isinstance(node, Mapping | list | tuple):
            values += len(node)
            entries = node.items() if isinstance(node, Mapping) else enumerate(node)
            pending += [(entry, (*names, name)) for name, entry in entries]
        if values > MOST_VALUES:
            raise UserError(
                f"The settings have over {MOST_VALUES:,} values, which is the limit. "
                "Name data files by a folder or a glob, and keep large arguments in a file that your code reads."
            )
