"""The keys of verl 0.2 to 0.9 that are not in the schema: other spellings, and those that do nothing or are refused.

A key that ends in `.*` stands for everything under it, and `NAME` for any teacher's name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

Entry = TypeVar("Entry")

MODEL, ACTOR, REF, ROLLOUT = (f"actor_rollout_ref.{role}" for role in ("model", "actor", "ref", "rollout"))
TEACHERS = "distillation.teacher_models"
_TRAINED = f"{ACTOR} {REF}"
_MODELS = f"{MODEL} critic.model"
_FSDP = f"{ACTOR}.fsdp_config {REF}.fsdp_config critic.fsdp"
_OPTIMS = f"{ACTOR}.optim critic.optim"
_JUDGE = "reward.reward_model"
_SCORERS = f"{ROLLOUT} {REF}"


def look_up(table: Mapping[str, Entry], key: str) -> Entry | None:
    parts = key.split(".")
    if key.startswith(f"{TEACHERS}."):
        parts[2] = "NAME"
        key = ".".join(parts)
    names = [key, *(".".join([*parts[:end], "*"]) for end in range(len(parts), 0, -1))]
    return next((table[name] for name in names if name in table), None)


def _keys(sections: str, names: str) -> list[str]:
    """Every name in every section. Both are separated by spaces."""
    return [f"{section}.{name}" for section in sections.split() for name in names.split()]


# A spelling may be of a whole section. The longest that fits is replaced, until none does.
OTHER_SPELLINGS = {
    **{f"{role}.optim.warmup_style": f"{role}.optim.lr_scheduler_type" for role in (ACTOR, "critic")},
    **{f"{role}.optim.clip_grad": f"{role}.grad_clip" for role in (ACTOR, "critic")},
    **{f"{fsdp}.mixed_precision.param_dtype": f"{fsdp}.dtype" for fsdp in _FSDP.split()},
    f"{ACTOR}.policy_loss.rollout_correction": "algorithm.rollout_correction",
    **{f"{ACTOR}.policy_loss.{name}": f"{ACTOR}.{name}" for name in ("tau_pos", "tau_neg")},
    f"{ACTOR}.use_rollout_log_probs": "algorithm.rollout_correction.bypass_mode",
    f"{ROLLOUT}.update_weights_bucket_megabytes": f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
    f"{ROLLOUT}.response_length": "data.max_response_length",
    f"{ROLLOUT}.multi_turn.max_turns": f"{ROLLOUT}.multi_turn.max_assistant_turns",
    **dict.fromkeys(["sandbox_fusion", "reward_model.sandbox_fusion"], "reward.sandbox_fusion"),
    "critic.model.fsdp_config": "critic.fsdp",
    "data.trust_remote_code": f"{MODEL}.trust_remote_code",
    "reward.custom_reward_function": "custom_reward_function",
    "reward.reward_kwargs.max_resp_len": "reward.overlong_buffer.max_resp_len",
    "reward.reward_kwargs.overlong_buffer_cfg": "reward.overlong_buffer",
    **{
        f"reward_model.{name}": f"{_JUDGE}.{name}"
        for name in ("enable", "max_length", "forward_max_token_len_per_gpu", "ulysses_sequence_parallel_size")
    },
    "reward_model.model.path": f"{_JUDGE}.model_path",
    "reward_model.model.trust_remote_code": f"{_JUDGE}.trust_remote_code",
    **{f"{section}.rollout.dtype": f"{_JUDGE}.dtype" for section in ("reward_model", _JUDGE)},
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.overlong_buffer": "reward.overlong_buffer",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_manager.name": "reward.reward_manager.name",
    "trainer.val_generations_to_log_to_wandb": "trainer.log_val_generations",
}

# Groups of names that verl repeats for each model.
_PIPELINE = "asynchronous training is actor_rollout_ref.hybrid_engine=false, with the keys under pipeline"
_CHECKPOINT = "contents save_contents load_contents async_save strict save_lora_only mbridge_config.*"
_ENTROPY = "entropy_checkpointing entropy_from_logits_with_chunking entropy_from_logits_chunk_size"
_FSDP_TUNING = "wrap_policy.* min_num_params forward_prefetch forward_only use_orig_params turbo_config.*"
_KERNELS = "use_liger use_fused_kernels fused_kernel_options.* tiled_mlp.*"

_KEYS_BY_REASON = {
    "micro-batches are split by token budget, and their size does not change the result": [
        *_keys("critic", "forward_micro_batch_size forward_micro_batch_size_per_gpu"),
        *_keys(f"{ACTOR} critic", "ppo_micro_batch_size ppo_micro_batch_size_per_gpu use_dynamic_bsz"),
        *_keys(f"{ACTOR} critic", "ppo_infer_micro_batch_size_per_gpu ppo_infer_max_token_len_per_gpu"),
        *_keys(_SCORERS, "log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz"),
    ],
    "sequences are always packed and balanced, with a group's prompt once": [
        *_keys(f"{_MODELS} {ACTOR}", "use_remove_padding"),
        *_keys(_TRAINED, "pad_to_length"),
        *_keys(_FSDP, "pad_to_length pad_to_length_bucket"),
        f"{ACTOR}.use_prefix_grouper",
        f"{ROLLOUT}.prompt_length",
        "trainer.balance_batch",
    ],
    "the model is always sharded by FSDP2, a layer at a time": [
        *_keys(_FSDP, f"{_FSDP_TUNING} strategy use_no_sync_for_gradient_accumulation"),
        f"{REF}.strategy",
    ],
    "training is by FSDP2": _keys(f"{_TRAINED} critic reward_model", "megatron.* veomni.* torchtitan.*"),
    "master weights and gradient sums are always float32": _keys(
        _FSDP, "model_dtype mixed_precision.reduce_dtype mixed_precision.buffer_dtype"
    ),
    "param_offload and optimizer_offload do the offloading, and are automatic where unset": [
        *_keys(_FSDP, "grad_offload offload_policy"),
        *_keys(_MODELS, "enable_activation_offload"),
    ],
    "kernels are chosen by device, and logits are always computed in chunks": [
        *_keys(_MODELS, f"{_KERNELS} override_config.attn_implementation override_config._attn_implementation"),
        *_keys(f"{_TRAINED} {_FSDP}", _ENTROPY),
        f"{ACTOR}.use_fused_kernels",
        *_keys("distillation.distillation_loss", "use_chunked_topk chunked_topk_chunk_size"),
    ],
    "actor.use_torch_compile decides for every model": _keys(f"{REF} {_FSDP}", "use_torch_compile"),
    "dropout is always off": _keys(
        f"{MODEL}.override_config critic.model.override_config", "attention_dropout attn_pdrop embd_pdrop resid_pdrop"
    ),
    "entropy and the sampler's log-probs are always logged": [
        f"{ACTOR}.calculate_entropy",
        *_keys(ROLLOUT, "calculate_log_probs logprobs_mode"),
    ],
    "trainer.seed seeds everything": [
        *_keys(_FSDP, "seed"),
        *_keys(f"{_FSDP} {ROLLOUT}", "full_determinism"),
        *_keys(f"{ACTOR} critic", "data_loader_seed"),
    ],
    "it is worked out from other settings, as in verl": [
        *_keys(f"{_TRAINED} critic", "rollout_n"),
        *_keys(_OPTIMS, "total_training_steps"),
    ],
    "the run sets the engine up itself, and takes vLLM's and SGLang's own options under engine_kwargs": _keys(
        ROLLOUT,
        """mode load_format layered_summon multi_stage_wake_up enable_sleep_mode disable_log_stats
        enable_chunked_prefill enable_prefix_caching cudagraph_capture_sizes scheduling_policy skip_tokenizer_init
        server.* sglang_engine_mode layer_name_map.* router_config_path disaggregation.*
        checkpoint_engine.backend checkpoint_engine.engine_kwargs.* checkpoint_engine.custom_backend_module
        checkpoint_manager_class standalone_gpu_memory_utilization micro_batch_size mtp.*""",
    ),
    "the supported engines have no such option": _keys(
        f"{ROLLOUT}.engine_kwargs", "swap_space vllm.swap_space vllm.disable_mm_preprocessor_cache trtllm.*"
    ),
    "an engine spans devices by tensor_model_parallel_size alone": _keys(
        ROLLOUT,
        """data_parallel_size pipeline_model_parallel_size expert_parallel_size moe_tensor_parallel_size
        nnodes n_gpus_per_node""",
    ),
    "the engine takes a validation's prompts all at once": _keys("data", "val_batch_size validation_shuffle"),
    "data is read once, on the driver, with the model's tokenizer": _keys(
        "data",
        """dataloader_num_workers filter_overlong_prompts_workers filter_prompts cache_dir use_shm tokenizer
        return_raw_chat return_raw_input_ids return_full_prompt""",
    ),
    "weights are mapped from their files": _keys(_MODELS, "use_shm"),
    "workers always make the pixel values themselves, from each image's file": ["data.return_multi_modal_inputs"],
    "a row's agent_name and the tool settings decide whether tools are used": [
        f"{ROLLOUT}.multi_turn.enable",
        "data.need_tools_kwargs",
    ],
    "episodes run in the driver, and their tokens are kept as they were sampled": [
        *_keys(ROLLOUT, "agent.num_workers chat_scheduler"),
        *_keys(f"{ROLLOUT}.multi_turn", "use_inference_chat_template tokenization_sanity_check_mode"),
        *_keys(f"{ROLLOUT}.multi_turn", "enable_tokenization_sanity_check num_repeat_rollouts"),
        *_keys("data", "continuous_token.* tool_config_path function_tool_path"),
    ],
    "a checkpoint is always whole, with critic and optimizers, and `python -m trainer.export` makes a model of it": [
        *_keys(f"{ACTOR}.checkpoint critic.checkpoint", _CHECKPOINT),
        "trainer.max_critic_ckpt_to_keep",
    ],
    "checkpoints stay in the run folder, where save_freq and autosave_minutes say when they are written": _keys(
        "trainer", "del_local_ckpt_after_load default_hdfs_dir esi_redundant_time checkpoint_callback_class"
    ),
    "the critic reads the actor's tokens": _keys("critic.model", "tokenizer_path custom_chat_template"),
    "the reward model is sharded over the actor's devices, and reads text with its own tokenizer": [
        *_keys(f"reward_model {_JUDGE}", "enable_resource_pool n_gpus_per_node nnodes rollout.*"),
        *_keys("reward_model", "strategy micro_batch_size micro_batch_size_per_gpu use_dynamic_bsz"),
        *_keys(
            "reward_model.model",
            f"{_KERNELS} input_tokenizer use_shm use_remove_padding enable_gradient_checkpointing fsdp_config.*",
        ),
    ],
    "a teacher is sharded over the actor's devices, and needs no engine": [
        *_keys("distillation", "nnodes n_gpus_per_node"),
        *_keys(f"{TEACHERS}.NAME", "num_replicas inference.* _target_"),
    ],
    "rewards always run in their own processes, beside generation": [
        *_keys("reward_model", "launch_reward_fn_async use_reward_loop reward_loop_class_name"),
        *_keys("reward.reward_manager reward_manager", "module.name"),
        "reward.reward_kwargs.num_examine",
    ],
    "an estimator that needs this gets it in any case": _keys(
        ACTOR, "calculate_sum_pi_squared sum_pi_squared_checkpointing"
    ),
    "it tunes Megatron's LoRA; here engines always get merged weights": _keys(_MODELS, "lora.*"),
    "data.gen_batch_size bounds the prompts in flight": ["algorithm.filter_groups.max_inflight_gen_batches"],
    "the overlong penalty is always logged": ["reward.overlong_buffer.log"],
    "the feature that it tunes is off": [
        *_keys(_MODELS, "mtp.*"),
        *_keys(f"{ACTOR} {_FSDP} {ROLLOUT}", "qat.*"),
        *_keys(_TRAINED, "router_replay.*"),
        *_keys(ROLLOUT, "quantization_config_file skip_dump_dir skip.*"),
        "algorithm.rollout_correction.rollout_rs_threshold_lower",
        *_keys("algorithm", "rollout_is_level rollout_is_mode rollout_is_threshold rollout_is_threshold_lower"),
        "algorithm.rollout_is_veto_threshold",
        *_keys("data", "custom_cls.name datagen.name sampler.class_name"),
        "skip.*",
    ],
    "trainer.profile_steps is the one profiler": [
        *_keys(f"actor_rollout_ref {_TRAINED} {ROLLOUT} critic reward_model", "profiler.*"),
        *_keys(ROLLOUT, "trace.* prometheus.* moe_load_balance_metrics_interval"),
        *_keys("trainer", "profile_continuous_steps npu_profile.*"),
        *_keys("trainer", "controller_nsight_options.* worker_nsight_options.*"),
        "global_profiler.*",
    ],
    "Ray and wandb take such options from the environment, as in RAY_ADDRESS or HTTPS_PROXY": [
        *_keys("ray_init ray_kwargs", "*"),
        "trainer.wandb_proxy",
    ],
    "there is one trainer, with one way to move data": [
        *_keys("trainer", "use_legacy_worker_impl use_v1 v1.*"),
        "transfer_queue.*",
    ],
}
NO_EFFECT = {key: reason for reason, keys in _KEYS_BY_REASON.items() for key in keys}


@dataclass(frozen=True)
class Refusal:
    reason: str
    accepted: tuple[object, ...]  # besides null: the values that ask for nothing that is missing


def _refuse(keys: list[str], reason: str, *accepted: object) -> dict[str, Refusal]:
    return dict.fromkeys(keys, Refusal(reason, accepted))


# These would change the result. They are looked up before the keys with no effect.
NOT_SUPPORTED = {
    **_refuse(_keys(f"{ACTOR} critic", "strategy"), "training is by FSDP2", "fsdp", "fsdp2"),
    **_refuse(["model_engine"], "training is by FSDP2", "dp"),
    **_refuse(_keys(_OPTIMS, "optimizer"), "the optimizer is AdamW", "AdamW"),
    **_refuse(_keys(_OPTIMS, "optimizer_impl"), "the optimizer is torch's AdamW", "torch.optim"),
    **_refuse(_keys(_OPTIMS, "override_optimizer_config.*"), "AdamW takes only lr, betas and weight_decay"),
    **_refuse(_keys(_MODELS, "lora.rank lora.adapter_path"), "LoRA takes lora_rank and lora_adapter_path", 0),
    **_refuse(_keys(_MODELS, "target_parameters"), "adapters go only on linear layers"),
    **_refuse(["algorithm.rollout_is"], "it is replaced by algorithm.rollout_correction.rollout_is", False),
    **_refuse(
        _keys("algorithm.rollout_correction", "rollout_token_veto_threshold use_policy_gradient"),
        "verl has replaced these with rollout_rs and loss_type",
        False,
    ),
    **_refuse(["trainer.v1.trainer_mode"], _PIPELINE, "sync"),
    **_refuse(["async_training.*"], _PIPELINE),
    **_refuse([f"{ROLLOUT}.over_sample_rate"], "every sample runs to its end", 0),
    **_refuse([f"{ROLLOUT}.do_sample"], "greedy samples are all alike, so nothing would be learned", True),
    **_refuse(
        _keys(ROLLOUT, "stop_token_ids min_tokens min_p presence_penalty frequency_penalty use_fire_sampling"),
        "sampling takes temperature, top_p, top_k, repetition_penalty and stop",
        0,
    ),
    **_refuse(
        [
            *_keys(f"{ROLLOUT}.agent", "agent_loop_manager_class custom_async_server.*"),
            f"{ROLLOUT}.multi_turn.completion_callback",
        ],
        f"verl's servers and managers do not run here; set {ROLLOUT}.agent.path or agent_loop_config_path",
    ),
    **_refuse(
        [f"{ROLLOUT}.multi_turn.interaction_config_path"],
        f"verl removed interactions in 0.8; write the exchange as an agent, and set {ROLLOUT}.agent.path",
    ),
    **_refuse(
        [f"{ROLLOUT}.quantization", *_keys(f"{ACTOR} {_FSDP} {ROLLOUT}", "qat.enable")], "nothing is quantised", False
    ),
    **_refuse(_keys(_MODELS, "mtp.enable"), "there is no multi-token prediction", False),
    **_refuse(_keys(_TRAINED, "router_replay.mode"), "experts' routing is not replayed", "disabled"),
    **_refuse([f"{ROLLOUT}.enable_rollout_routing_replay"], "experts' routing is not replayed", False),
    **_refuse(
        [
            *_keys(ROLLOUT, "skip_rollout skip.enable"),
            *_keys("skip.rollout skip.async_rollout skip.rollout_tq", "enable"),
        ],
        "samples are always generated, never read from a cache",
        False,
    ),
    **_refuse(
        _keys(f"{_MODELS} reward_model.model", "external_lib hf_config_path"),
        "a model and its config come only from its path",
    ),
    **_refuse(["reward_model.model.override_config.*"], "the reward model's config comes only from its path"),
    **_refuse([f"{REF}.model.*"], "the reference is the model that the run starts from"),
    **_refuse(
        [
            *_keys("data", "custom_cls.path datagen.path sampler.class_path chat_template_func"),
            *_keys("trainer.v1.sampler", "custom_sampler.path"),
        ],
        "verl's data classes do not run here; write the rows to a file",
    ),
    **_refuse(
        [
            *_keys("reward.reward_manager reward_manager", "module.path source"),
            *_keys("reward_model", "reward_loop_source reward_loop_module_path"),
        ],
        "verl's reward manager classes do not run here; use custom_reward_function",
        "register",
    ),
}

# Why a setting takes fewer values than verl's.
NARROWER_CHOICES = {
    "reward.reward_manager.name": "verl's other managers, and a fork's own, do not run here",
    **dict.fromkeys([*_keys(_FSDP, "dtype"), f"{ROLLOUT}.dtype"], "float16 needs loss scaling, which is not built"),
}
