"""verl's keys that are not in the schema: its other spellings, and those that do nothing or are refused."""

_ACTOR, _ROLLOUT, _REF = (f"actor_rollout_ref.{role}" for role in ("actor", "rollout", "ref"))

OTHER_SPELLINGS = {
    f"{_ACTOR}.optim.warmup_style": f"{_ACTOR}.optim.lr_scheduler_type",
    f"{_ACTOR}.optim.clip_grad": f"{_ACTOR}.grad_clip",
    f"{_ROLLOUT}.update_weights_bucket_megabytes": f"{_ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
    "data.trust_remote_code": "actor_rollout_ref.model.trust_remote_code",
    "reward.custom_reward_function.path": "custom_reward_function.path",
    "reward.custom_reward_function.name": "custom_reward_function.name",
}

_KEYS_BY_REASON = {
    "micro-batches are cut by token budget, and their size does not change the result": [
        f"{_ACTOR}.ppo_micro_batch_size",
        f"{_ACTOR}.ppo_micro_batch_size_per_gpu",
        f"{_ACTOR}.use_dynamic_bsz",
        *(
            f"{role}.log_prob_{key}"
            for role in (_ROLLOUT, _REF)
            for key in ("micro_batch_size", "micro_batch_size_per_gpu", "use_dynamic_bsz")
        ),
    ],
    "sequences are never padded": ["actor_rollout_ref.model.use_remove_padding"],
    "tokens are always balanced over the workers": ["trainer.balance_batch"],
    "the engine always frees its cache for the update": [f"{_ROLLOUT}.free_cache_engine"],
    "the sampler's log-probs are always kept": [f"{_ROLLOUT}.calculate_log_probs"],
    "the engine batches the validation prompts itself": ["data.val_batch_size"],
    "GRPO has no critic": ["trainer.critic_warmup"],
}
NO_EFFECT = {key: reason for reason, keys in _KEYS_BY_REASON.items() for key in keys}

# Each with the value that turns the feature off, which is accepted.
NOT_SUPPORTED: dict[str, tuple[object, str]] = {
    "trainer.save_freq": (-1, "there are no checkpoints, only the model in final/ at the end"),
    **dict.fromkeys(
        [
            f"{_ACTOR}.fsdp_config.param_offload",
            f"{_ACTOR}.fsdp_config.optimizer_offload",
            f"{_REF}.fsdp_config.param_offload",
        ],
        (False, "nothing is offloaded"),
    ),
}
