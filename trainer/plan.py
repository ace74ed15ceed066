"""The plan in plain words: what a launch will do, worked out before any model loads."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlcore.algorithms.lr_schedule import warmup_steps
from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.settings.parse import Launch
from rlcore.settings.schema import OutcomeSettings, Settings
from trainer.unbuilt import unbuilt


@dataclass(frozen=True)
class Findings:
    """What a real run knows from its files and its cluster, and a dry run does not."""

    training_prompts: int
    validation_prompts: int
    dropped: int
    truncated: int
    devices: str
    folder: Path | None = None
    files: Sequence[str] = ()  # of training, once folders and globs are opened
    graders: Mapping[str, str] = field(default_factory=dict)  # by data source
    warnings: Sequence[str] = ()


def total_steps(settings: Settings, training_prompts: int) -> int:
    if settings.trainer.val_only:
        return 0
    steps_an_epoch = training_prompts // settings.data.train_batch_size
    return settings.trainer.total_training_steps or settings.trainer.total_epochs * steps_an_epoch


def check_sharding(settings: Settings, workers: int) -> None:
    for role in ("actor", "ref"):
        size = getattr(settings.actor_rollout_ref, role).fsdp_config.fsdp_size
        if 0 < size < workers and workers % size:
            raise UserError(
                f"actor_rollout_ref.{role}.fsdp_config.fsdp_size is {size}, which does not divide "
                f"{workers} workers. Use a number that does, or -1 for all."
            )


def describe_devices(kind: str, nodes: int, per_node: int) -> str:
    workers = count(nodes * per_node, {"cuda": "GPU", "cpu": "CPU worker"}.get(kind, "worker"))
    return workers if nodes == 1 else f"{workers} on {nodes} nodes"


def describe_plan(launch: Launch, found: Findings | None = None) -> str:
    settings = launch.settings
    training = {
        "Each step": _step(settings),
        "Updates": _updates(settings),
        "Loss": _loss(settings),
        "Length": _length(settings, found),
    }
    rows = {
        "Model": settings.actor_rollout_ref.model.path or "not set",
        "Data": _data(settings, found),
        "Reward": _reward(settings, found.graders if found else {}),
        **({} if settings.trainer.val_only else training),
        "Validation": _validation(settings, found),
        "Devices": found.devices if found else _devices(settings),
        "Run folder": str((found and found.folder) or absolute(settings.trainer.default_local_dir)),
    }
    warnings = [*launch.warnings, *_warnings(settings, found), *(found.warnings if found else ())]
    return "\n".join(
        [
            *_no_effect(launch.no_effect),
            "Plan",
            *(f"  {label:<11} {text}" for label, text in rows.items()),
            *(f"Warning: {warning}" for warning in warnings),
            *(f"A real run would refuse {fault}" for fault in unbuilt(settings)),
        ]
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _no_effect(reasons: Mapping[str, str]) -> Iterator[str]:
    """These come first, since a full verl launch has hundreds, which would push the plan off the screen."""
    keys = defaultdict(list)
    for key, reason in reasons.items():
        keys[reason].append(key)
    for reason, its_keys in keys.items():
        yield f"No effect, since {reason}:"
        yield from textwrap.wrap(", ".join(its_keys), 120, initial_indent="  ", subsequent_indent="  ")


def _data(settings: Settings, found: Findings | None) -> str:
    files = listing(found.files if found and found.files else settings.data.train_files) or "not set"
    text = "no training, since trainer.val_only is on" if settings.trainer.val_only else files
    if found is None:
        return text
    overlong = [f"{n:,} {fate}" for n, fate in ((found.dropped, "dropped"), (found.truncated, "truncated")) if n]
    note = f"; over {settings.data.max_prompt_length} tokens, validation included: {overlong[0]}" if overlong else ""
    return (f"{count(found.training_prompts, 'prompt')} from {text}" if found.training_prompts else text) + note


def _reward(settings: Settings, graders: Mapping[str, str]) -> str:
    custom, reward = settings.custom_reward_function, settings.reward
    sources = defaultdict(list)
    for source, grader in graders.items():
        sources[grader].append(source)
    if custom.path:
        manager = reward.reward_manager.name
        text = f"{custom.name} in {custom.path}" + f", called as by the {manager} manager" * (manager != "naive")
    else:
        text = "; ".join(f"{grader} for {listing(its)}" for grader, its in sources.items())
        text = text or "built in, by each row's data source" + f", or else {reward.default}" * bool(reward.default)
        text += "; scored by reward.outcomes" * (reward.outcomes != OutcomeSettings())
    weighted = " + ".join(f"{weight:g} x {part}" for part, weight in reward.weights.items())
    return f"{weighted}, with accuracy from: {text}" if weighted else text


def _step(settings: Settings) -> str:
    data, samples = settings.data, settings.actor_rollout_ref.rollout.n
    return (
        f"{count(data.train_batch_size, 'prompt')} x {count(samples, 'sample')} = "
        f"{count(data.train_batch_size * samples, 'sequence')}, "
        f"of up to {data.max_prompt_length} + {data.max_response_length} tokens"
    )


def _updates(settings: Settings) -> str:
    actor, batch = settings.actor_rollout_ref.actor, settings.data.train_batch_size
    size = min(actor.ppo_mini_batch_size, batch)
    sequences = count(size * settings.actor_rollout_ref.rollout.n, "sequence")
    text = f"{count(-(-batch // size) * actor.ppo_epochs, 'update')} a step, on {count(size, 'prompt')} ({sequences})"
    if batch % size:
        text += f"; the last of a pass has {count(batch % size, 'prompt')}"
    if actor.ppo_epochs > 1:
        text += f"; {actor.ppo_epochs} passes over the samples"
    if actor.ppo_mini_batch_size > batch:
        text += f"; ppo_mini_batch_size={actor.ppo_mini_batch_size} is over the batch, so it is the whole batch"
    return text


def _loss(settings: Settings) -> str:
    actor = settings.actor_rollout_ref.actor
    low, high = actor.clip_bounds
    terms = [f"{settings.algorithm.adv_estimator.upper()}, ratio clipped to [{1 - low:g}, {1 + high:g}]"]
    terms.append(actor.loss_agg_mode)
    if actor.entropy_coeff:
        terms.append(f"entropy bonus {actor.entropy_coeff:g}")
    kl = f"{actor.kl_loss_type} loss {actor.kl_loss_coef:g}" if actor.uses_reference else "no KL term or reference"
    return ", ".join([*terms, kl])


def _length(settings: Settings, found: Findings | None) -> str:
    optim, steps = settings.actor_rollout_ref.actor.optim, settings.trainer.total_training_steps
    if found:
        steps = total_steps(settings, found.training_prompts)
        text = (
            f"{count(steps, 'step')} in all, at {found.training_prompts // settings.data.train_batch_size:,} an epoch"
        )
    else:
        text = f"{count(steps, 'step')} in all" if steps else count(settings.trainer.total_epochs, "epoch")
    warmup = warmup_steps(optim, steps or 0)
    after = f" after {count(warmup, 'step')} of warm-up" if warmup else ""
    if not steps and not warmup and optim.lr_warmup_steps_ratio:
        after = f" after a warm-up over {optim.lr_warmup_steps_ratio:.0%} of the run"
    elif steps and warmup >= steps:
        after += ", which outlasts the run"
    return f"{text}; learning rate {optim.lr:g}, {optim.lr_scheduler_type}{after}"


def _validation(settings: Settings, found: Findings | None) -> str:
    trainer, times = settings.trainer, []
    if not settings.data.val_files:
        return "none, since data.val_files is not set"
    held_out = settings.actor_rollout_ref.rollout.val_kwargs
    prompts = count(found.validation_prompts, "prompt") if found else listing(settings.data.val_files)
    drawn = "greedy" if held_out.greedy else f"at temperature {held_out.temperature:g}"
    text = f"{prompts} x {count(held_out.n, 'answer')}, {drawn}, of up to {settings.validation_tokens} tokens"
    if trainer.val_only:
        return text
    if trainer.val_before_train:
        times.append("before training")
    if 0 < trainer.test_freq < (trainer.total_training_steps or float("inf")):
        times.append(f"every {count(trainer.test_freq, 'step')}")
    times.append("at the last step" if trainer.test_freq > 0 else "never later unless trainer.test_freq is set")
    return f"{text}: {', '.join(times)}"


def _devices(settings: Settings) -> str:
    trainer = settings.trainer
    if trainer.n_gpus_per_node is None and trainer.device != "cpu":
        fallback = ", or one CPU worker if there is none" if trainer.device == "auto" else ""
        return f"every GPU of {count(trainer.nnodes, 'node')}{fallback}"
    return describe_devices(trainer.device, trainer.nnodes, trainer.n_gpus_per_node or 1)


def _warnings(settings: Settings, found: Findings | None) -> Iterator[str]:
    rollout, trainer = settings.actor_rollout_ref.rollout, settings.trainer
    if rollout.val_kwargs.n > 1 and rollout.val_kwargs.greedy:
        yield (
            f"val_kwargs.n is {rollout.val_kwargs.n}, but greedy answers are all alike. "
            "Set val_kwargs.do_sample=true and a val_kwargs.temperature."
        )
    if trainer.val_only:
        return
    if trainer.save_freq > 0 and not (found or trainer.total_training_steps):
        yield (
            f"checkpoints are not built yet, so a real run of {trainer.save_freq} steps or more is refused "
            "unless trainer.save_freq=-1."
        )
    elif trainer.save_freq > (total_steps(settings, found.training_prompts if found else 0) or trainer.save_freq):
        yield "trainer.save_freq would have verl save the last step. Here final/ has its model, but no optimizer."
    if rollout.n == 1:
        yield (
            "actor_rollout_ref.rollout.n is 1, so GRPO has no group to compare a sample with, "
            "and its advantage is the bare reward. Use 4 to 16."
        )
    active = {"top_p": rollout.top_p < 1, "top_k": rollout.top_k > 0}
    active["repetition_penalty"] = rollout.repetition_penalty != 1
    if keys := [f"{key}={getattr(rollout, key):g}" for key, is_on in active.items() if is_on]:
        yield (
            f"with {' and '.join(keys)}, training is off-policy: "
            "the samples come from another distribution than the one that the loss scores."
        )
