"""Settings that a launch gives, and that another of its settings takes precedence over."""

from collections.abc import Iterator

from rlcore.settings.schema import Settings
from rlcore.settings.schema.roles import OptimSettings
from rlcore.settings.verl_keys import ACTOR, REF, ROLLOUT

# For each engine, the options of engine_kwargs that replace a setting of the rollout's, with that setting.
_ENGINE_OPTIONS = {
    "native": {},
    "vllm": {
        "gpu_memory_utilization": "gpu_memory_utilization",
        "max_num_seqs": "max_num_seqs",
        "max_num_batched_tokens": "max_num_batched_tokens",
        "enforce_eager": "enforce_eager",
    },
    "sglang": {
        "mem_fraction_static": "gpu_memory_utilization",
        "max_running_requests": "max_num_seqs",
        "chunked_prefill_size": "max_num_batched_tokens",
        "disable_cuda_graph": "enforce_eager",
    },
}


def superseded_settings(settings: Settings) -> Iterator[tuple[str, str]]:
    """The keys whose value does not count under these settings, each with the reason."""
    yield from _superseded_in_loss(settings)
    yield from _superseded_in_lr_schedule(settings.actor_rollout_ref.actor.optim, f"{ACTOR}.optim")
    if settings.uses_critic:
        yield from _superseded_in_lr_schedule(settings.critic.optim, "critic.optim")
    yield from _superseded_in_sampling(settings)
    yield from _superseded_in_sequence_parallelism(settings)
    yield from _superseded_in_data_and_rewards(settings)

    trainer = settings.trainer
    if trainer.total_training_steps:
        yield "trainer.total_epochs", "trainer.total_training_steps sets the run's length"
    if trainer.remove_previous_ckpt_in_save and trainer.max_actor_ckpt_to_keep != 1:
        yield "trainer.max_actor_ckpt_to_keep", "trainer.remove_previous_ckpt_in_save keeps one checkpoint"


def _superseded_in_loss(settings: Settings) -> Iterator[tuple[str, str]]:
    actor = settings.actor_rollout_ref.actor
    if actor.clip_ratio_low is not None and actor.clip_ratio_high is not None:
        yield f"{ACTOR}.clip_ratio", "clip_ratio_low and clip_ratio_high set both bounds"
    if not actor.use_kl_loss:
        yield f"{ACTOR}.kl_loss_type", f"{ACTOR}.use_kl_loss is off"

    threshold = settings.algorithm.rollout_correction.rollout_is_threshold
    if settings.correction.rollout_is and settings.correction.rollout_is_threshold != threshold:
        yield "algorithm.rollout_correction.rollout_is_threshold", f"{ACTOR}.tis_imp_ratio_cap sets the cap"

    critic = settings.critic_like_actor
    scales_critic = settings.uses_critic and critic.loss_agg_mode == "seq-mean-token-sum-norm"
    critic_uses_actors_factor = scales_critic and settings.critic.loss_scale_factor is None
    if actor.loss_agg_mode != "seq-mean-token-sum-norm" and not critic_uses_actors_factor:
        yield f"{ACTOR}.loss_scale_factor", f"loss_agg_mode is {actor.loss_agg_mode}"
    if settings.uses_critic and not scales_critic:
        yield "critic.loss_scale_factor", f"loss_agg_mode is {critic.loss_agg_mode}"


def _superseded_in_lr_schedule(optim: OptimSettings, section: str) -> Iterator[tuple[str, str]]:
    if optim.lr_warmup_steps > 0:
        yield f"{section}.lr_warmup_steps_ratio", "lr_warmup_steps sets the warm-up"
    if optim.lr_scheduler_type != "cosine":
        for name in ("min_lr_ratio", "num_cycles", "zero_indexed_step"):
            yield f"{section}.{name}", "lr_scheduler_type is not cosine"


def _superseded_in_sampling(settings: Settings) -> Iterator[tuple[str, str]]:
    rollout = settings.actor_rollout_ref.rollout
    if rollout.val_kwargs.do_sample and rollout.val_kwargs.greedy:
        yield f"{ROLLOUT}.val_kwargs.do_sample", "val_kwargs.temperature is 0, so validation is greedy"
    for option, name in _ENGINE_OPTIONS[rollout.name].items():
        if option in rollout.engine_options:
            yield f"{ROLLOUT}.{name}", f"engine_kwargs.{rollout.name}.{option} overrides it"


def _superseded_in_data_and_rewards(settings: Settings) -> Iterator[tuple[str, str]]:
    data = settings.data
    if not data.shuffle:
        yield "data.seed", "data.shuffle is off"
    if data.filter_overlong_prompts and data.truncation != "error":
        yield "data.truncation", "data.filter_overlong_prompts drops the prompts that it would truncate"
    for name in settings.reward.reward_kwargs:
        if name in settings.custom_reward_function.reward_kwargs:
            yield f"reward.reward_kwargs.{name}", "custom_reward_function.reward_kwargs has the same argument"


def _superseded_in_sequence_parallelism(settings: Settings) -> Iterator[tuple[str, str]]:
    roles = settings.actor_rollout_ref
    name = "ulysses_sequence_parallel_size"
    for section, role, fsdp_name in [
        (ACTOR, roles.actor, "fsdp_config"),
        (REF, roles.ref, "fsdp_config"),
        ("critic", settings.critic, "fsdp"),
    ]:
        fsdp = getattr(role, fsdp_name)
        size = fsdp.sequence_parallel_size(getattr(role, name))
        if getattr(fsdp, name) not in (None, 1, size):
            yield f"{section}.{fsdp_name}.{name}", f"{section}.{name} takes precedence"
        if section == REF and roles.model.uses_lora and size != settings.sequence_parallel_sizes.get("actor"):
            for key in (f"{REF}.{name}", f"{REF}.fsdp_config.{name}"):
                yield key, "with LoRA the reference is the actor, and has its size"
