"""Writes the plan: what a launch will do, worked out before any model loads."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlcore.algorithms.lr_schedule import warmup_steps
from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.pipeline.split import choose_split
from rlcore.settings.limits import MOST_STEPS
from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from rlcore.settings.schema.reward import OutcomeSettings
from rlcore.settings.verl_keys import ACTOR, REF
from rlcore.user_code.provided import is_provided
from trainer.plan.agents import AgentFacts, describe_agents
from trainer.plan.algorithm import algorithm_warnings, describe_algorithm, describe_model
from trainer.plan.engine import check_engine_span, describe_context, describe_engine
from trainer.plan.images import ImageFacts, describe_images, with_idle_image_keys
from trainer.plan.pipeline import describe_pipeline, engine_workers, pipeline_warnings
from trainer.plan.risks import risk_warnings, schedule_warnings, validation_warnings
from trainer.wording import count, listing


@dataclass(frozen=True)
class Facts:
    """What a real run knows from its files and its cluster, and a dry run does not."""

    training_prompts: int
    validation_prompts: int
    dropped: int
    truncated: int
    devices: str
    workers_per_node: int = 1
    folder: Path | None = None
    files: Sequence[str] = ()  # the training files, with folders and globs expanded
    graders: Mapping[str, str] = field(default_factory=dict)  # by data source
    warnings: Sequence[CodedWarning] = ()
    agents: AgentFacts | None = None
    parameters: float | None = None  # a rough count of the model's parameters
    images: ImageFacts | None = None


def total_steps(settings: Settings, training_prompts: int) -> int:
    """Returns the number of training steps in the run, which is 0 if it only validates."""
    if settings.trainer.val_only:
        return 0
    steps_per_epoch = training_prompts // settings.data.train_batch_size
    steps = settings.trainer.total_training_steps or settings.trainer.total_epochs * steps_per_epoch
    if steps > MOST_STEPS:
        raise UserError(
            f"trainer.total_epochs={settings.trainer.total_epochs} makes {steps:,} steps, which is over the limit of "
            f"{MOST_STEPS:,}. Lower it, or set trainer.total_training_steps."
        )
    return steps


def check_sharding(settings: Settings, per_node: int) -> None:
    """Raises if an `fsdp_size`, a sequence-parallel size or the engine's size does not divide the number of workers."""
    roles = settings.actor_rollout_ref
    workers = settings.trainer.nnodes * per_node
    if settings.pipelined:
        workers = choose_split(settings, settings.trainer.nnodes, per_node).training
    else:
        check_engine_span(roles.rollout, workers)
    sections = {f"{ACTOR}.fsdp_config": roles.actor.fsdp_config}
    if settings.uses_reference and not roles.model.uses_lora:
        sections[f"{REF}.fsdp_config"] = roles.ref.fsdp_config
    if settings.uses_critic:
        sections["critic.fsdp"] = settings.critic.fsdp
    for section, fsdp in sections.items():
        size = fsdp.fsdp_size
        if 0 < size < workers and workers % size:
            raise UserError(
                f"{section}.fsdp_size is {size}, which does not divide "
                f"{workers} workers. Use a number that does, or -1 for all."
            )
    for role, size in settings.sequence_parallel_sizes.items():
        if size < workers and workers % size:
            raise UserError(
                f"The {role.replace('_', ' ')}'s ulysses_sequence_parallel_size is {size}, which does not divide "
                f"{workers} workers. Use a number that does, or leave it unset."
            )


def describe_devices(kind: str, nodes: int, per_node: int) -> str:
    workers = count(nodes * per_node, {"cuda": "GPU", "cpu": "CPU worker"}.get(kind, "worker"))
    return workers if nodes == 1 else f"{workers} on {nodes} nodes"


def describe_plan(launch: Launch, facts: Facts | None = None) -> str:
    """Returns the plan and its warnings as text. `facts` is None for a dry run."""
    settings = launch.settings
    per_node = facts.workers_per_node if facts else settings.trainer.n_gpus_per_node
    training = {
        **describe_algorithm(settings),
        "Length": describe_length(settings, facts.training_prompts if facts else None),
        "Saving": describe_saving(settings),
        "Health": _describe_health(settings),
    }
    rows = {
        "Model": describe_model(settings.actor_rollout_ref.model),
        "Data": _describe_data(settings, facts),
        **describe_images(settings, facts.images if facts else None, trains=not settings.trainer.val_only),
        **describe_agents(settings.actor_rollout_ref.rollout, facts.agents if facts else None),
        "Reward": describe_reward(settings, facts.graders if facts else {}),
        **({} if settings.trainer.val_only else training),
        "Validation": describe_validation(settings, facts),
        "Devices": facts.devices if facts else describe_requested_devices(settings),
        "Engine": describe_engine(settings.actor_rollout_ref.rollout, engine_workers(settings, per_node)),
        **describe_context(settings),
        **describe_pipeline(settings, per_node),
        **({} if facts or settings.trainer.val_only else _dry_run_device_rows(settings)),
        "Run folder": str((facts and facts.folder) or absolute(settings.trainer.default_local_dir)),
    }
    launch = with_idle_image_keys(launch, facts.images) if facts else launch
    return format_plan(launch, rows, plan_warnings(launch, facts))


def format_plan(launch: Launch, rows: Mapping[str, str], warnings: Iterable[CodedWarning]) -> str:
    lines = [*_no_effect(launch.no_effect), "Plan", *plan_rows(rows.items())]
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)])


def plan_warnings(launch: Launch, facts: Facts | None = None) -> list[CodedWarning]:
    """Returns every warning that is known before training. A dry run has no `facts`, so it gets none about the data."""
    settings = launch.settings
    warnings = [*launch.warnings, *validation_warnings(settings)]
    if not settings.trainer.val_only:
        steps = total_steps(settings, facts.training_prompts) if facts else settings.trainer.total_training_steps
        warnings += schedule_warnings(settings, steps)
        warnings += pipeline_warnings(settings)
        warnings += algorithm_warnings(settings, steps)
        warnings += risk_warnings(settings, facts.parameters if facts else None)
    if facts:
        warnings += facts.warnings
    return warnings


def plan_rows(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Formats (label, text) pairs as aligned lines."""
    return [f"  {label:<11} {text}" for label, text in rows]


def _dry_run_device_rows(settings: Settings) -> dict[str, str]:
    """Returns the rows on memory and attention for a dry run. A real run prints them once its workers start."""
    roles = settings.actor_rollout_ref
    critic = settings.critic.fsdp
    own_reference = settings.uses_reference and not roles.model.uses_lora
    offload_settings = {
        "the actor's weights": roles.actor.fsdp_config.param_offload,
        "the actor's optimizer": roles.actor.fsdp_config.optimizer_offload,
        "the reference's weights": own_reference and roles.ref.fsdp_config.param_offload,
        "the critic's weights": settings.uses_critic and critic.param_offload,
        "the critic's optimizer": settings.uses_critic and critic.optimizer_offload,
    }
    offloaded = [part for part, is_offloaded in offload_settings.items() if is_offloaded]
    memory = []
    if offloaded:
        memory.append(f"offloaded as set: {', '.join(offloaded)}")
    if None in offload_settings.values():
        memory.append("the least offload that fits is picked at start-up")
    return {
        "Memory": "; ".join(memory) or "nothing is offloaded, as set",
        "Attention": "flash-attn on a GPU where it is installed, and otherwise torch's own kernels",
    }


def _no_effect(reasons: Mapping[str, str]) -> Iterator[str]:
    """Lists the keys that have no effect, grouped by reason.

    They are printed before the plan, since a full verl launch has hundreds, which would push the plan off the screen.
    """
    keys = defaultdict(list)
    for key, reason in reasons.items():
        keys[reason].append(key)
    for reason, reason_keys in keys.items():
        yield f"No effect, since {reason}:"
        yield from textwrap.wrap(", ".join(reason_keys), 120, initial_indent="  ", subsequent_indent="  ")


def _describe_data(settings: Settings, facts: Facts | None) -> str:
    files = listing(facts.files if facts and facts.files else settings.data.train_files) or "not set"
    text = "no training, since trainer.val_only is on" if settings.trainer.val_only else files
    if facts is None:
        return text
    if facts.training_prompts:
        text = f"{count(facts.training_prompts, 'prompt')} from {text}"
    if facts.dropped or facts.truncated:
        overlong = f"{facts.dropped:,} dropped" if facts.dropped else f"{facts.truncated:,} truncated"
        text += f"; over {settings.data.max_prompt_length} tokens, validation included: {overlong}"
    return text


def describe_reward(settings: Settings, graders: Mapping[str, str]) -> str:
    custom = settings.custom_reward_function
    reward = settings.reward
    sources = defaultdict(list)
    for source, grader in graders.items():
        sources[grader].append(source)
    if custom.path:
        manager = reward.reward_manager.name
        text = " + ".join(custom.names) + (
            ", from the calling code" if is_provided(custom.path) else f" in {custom.path}"
        )
        if manager != "naive":
            text += f", called as by the {manager} manager"
    else:
        text = "; ".join(f"{grader} for {listing(names)}" for grader, names in sources.items())
        if not text:
            text = "built in, by each row's data source"
            if reward.default:
                text += f", or else {reward.default}"
        if reward.outcomes != OutcomeSettings():
            text += "; scored by reward.outcomes"
    rollout = settings.actor_rollout_ref.rollout
    if rollout.multi_turn.environment_path:
        text += "; plus any reward of the environment"
    if rollout.agent.path:
        text = f"the agent's own score, or without one: {text}"
    weighted = " + ".join(f"{weight:g} x {part}" for part, weight in reward.weights.items())
    judge = f"the model {reward.reward_model.model_path}"
    if reward.reward_model.enable and not reward.function_weights:
        return f"{judge} alone"
    if weighted:
        text = f"{weighted}, with {'the functions' if len(custom.names) > 1 else 'accuracy from'}: {text}"
    return f"{text}; and {judge}" if reward.reward_model.enable else text


def describe_length(settings: Settings, training_rows: int | None) -> str:
    optim = settings.actor_rollout_ref.actor.optim
    steps = settings.trainer.total_training_steps
    if training_rows:
        steps = total_steps(settings, training_rows)
        steps_per_epoch = training_rows // settings.data.train_batch_size
        text = f"{count(steps, 'step')} in total (an epoch is {count(steps_per_epoch, 'step')})"
    else:
        text = f"{count(steps, 'step')} in total" if steps else count(settings.trainer.total_epochs, "epoch")
    if settings.algorithm.filter_groups.enable and not settings.trainer.total_training_steps:
        text += ", counted as if no group were dropped"
    elif settings.algorithm.curriculum and not settings.trainer.total_training_steps:
        text += ", counted as if no prompt were skipped"
    warmup = warmup_steps(optim, steps or 0)
    after = f" after {count(warmup, 'step')} of warm-up" if warmup else ""
    if not steps and not warmup and optim.lr_warmup_steps_ratio:
        after = f" after a warm-up over {optim.lr_warmup_steps_ratio:.0%} of the run"
    elif steps and warmup >= steps:
        after += ", which lasts for the whole run"
    return f"{text}; learning rate {optim.lr:g}, {optim.lr_scheduler_type}{after}"


def describe_validation(settings: Settings, facts: Facts | None) -> str:
    trainer = settings.trainer
    times = []
    if not settings.data.val_files:
        return "none, since data.val_files is not set"
    prompts = count(facts.validation_prompts, "prompt") if facts else listing(settings.data.val_files)
    text = f"{prompts}, with {describe_sampling(settings)}"
    if trainer.val_only:
        return text
    if trainer.val_before_train:
        times.append("before training")
    if 0 < trainer.test_freq < (trainer.total_training_steps or float("inf")):
        times.append(f"every {count(trainer.test_freq, 'step')}")
    if trainer.test_freq > 0:
        times.append("at the last step")
    text += f"; runs {listing(times)}" if times else "; never runs"
    return text if trainer.test_freq > 0 else f"{text}. To validate during training, set trainer.test_freq"


def describe_sampling(settings: Settings) -> str:
    """How a validation samples its answers."""
    val_kwargs = settings.actor_rollout_ref.rollout.val_kwargs
    sampling = "greedy" if val_kwargs.greedy else f"at temperature {val_kwargs.temperature:g}"
    return f"{count(val_kwargs.n, 'answer')} per prompt ({sampling}, up to {settings.validation_tokens} tokens)"


def describe_saving(settings: Settings) -> str:
    trainer = settings.trainer
    kinds = []
    if trainer.save_freq > 0:
        kept = f", keeping the last {trainer.checkpoints_kept}" if trainer.checkpoints_kept else ""
        kinds.append(f"a checkpoint every {count(trainer.save_freq, 'step')} and at the end{kept}")
    if trainer.autosave_minutes:
        minutes = trainer.autosave_minutes
        kinds.append(f"a recovery checkpoint every {minutes:g} min, and if an error or a signal stops the run")
    else:
        kinds.append("a checkpoint on SIGTERM or Ctrl-C, and no recovery checkpoints")
    resumes = {
        "auto": "resumes from the last checkpoint, if any",
        "disable": "starts from scratch",
        "resume_path": f"resumes from {trainer.resume_from_path}",
    }
    return "; ".join([*kinds, resumes[trainer.resume_mode]])


def _describe_health(settings: Settings) -> str:
    health = settings.health
    actions = {
        "warn": "warn and continue",
        "stop": "save a checkpoint and stop",
        "rollback": f"roll back up to {count(health.max_rollbacks, 'time')}, "
        f"multiplying the learning rate by {health.lr_factor:g} each time",
    }
    return f"on collapse: {actions[health.action]}"


def describe_requested_devices(settings: Settings) -> str:
    trainer = settings.trainer
    if trainer.n_gpus_per_node is None and trainer.device != "cpu":
        fallback = ", or one CPU worker if there is none" if trainer.device == "auto" else ""
        return f"every GPU of {count(trainer.nnodes, 'node')}{fallback}"
    return describe_devices(trainer.device, trainer.nnodes, trainer.n_gpus_per_node or 1)
