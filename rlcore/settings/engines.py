"""What is known of vLLM and SGLang without importing them."""

# pyproject.toml's extras pin the same.
TESTED_VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1"}

_ROLLOUT_KEY = "the run sets it from its own settings"
_SAME_POLICY = "the engine must sample from the trainer's model as it is, and score it as the trainer does"
_ONE_CONFIG = "actor_rollout_ref.model.override_config changes the model for the engine and the trainer alike"
_ONE_KIND = "an engine spans devices by tensor_model_parallel_size alone"

# Options of engine_kwargs that would break the rollout interface.
RESERVED_OPTIONS = {
    "vllm": {
        **dict.fromkeys(["model", "dtype", "max_model_len", "worker_extension_cls", "enable_sleep_mode"], _ROLLOUT_KEY),
        **dict.fromkeys(["quantization", "speculative_config", "logprobs_mode", "generation_config"], _SAME_POLICY),
        **dict.fromkeys(["override_generation_config", "return_sampling_mask"], _SAME_POLICY),
        **dict.fromkeys(["language_model_only", "mm_device_do_normalize"], _ROLLOUT_KEY),
        "mm_processor_kwargs": "data.mm_processor_kwargs changes the images for the engine and the trainer alike",
        "hf_overrides": _ONE_CONFIG,
        **dict.fromkeys(["tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"], _ONE_KIND),
        **dict.fromkeys(["distributed_executor_backend"], _ONE_KIND),
    },
    "sglang": {
        **dict.fromkeys(["model_path", "dtype", "context_length"], _ROLLOUT_KEY),
        **dict.fromkeys(["custom_weight_loader", "enable_memory_saver", "incremental_streaming_output"], _ROLLOUT_KEY),
        **dict.fromkeys(["quantization", "speculative_algorithm", "preferred_sampling_params"], _SAME_POLICY),
        "json_model_override_args": _ONE_CONFIG,
        **dict.fromkeys(["tp_size", "pp_size", "dp_size", "nnodes"], _ONE_KIND),
    },
}

NO_IMAGES_ON_SGLANG = (
    "images are not supported on SGLang, which tokenises such a prompt again. "
    "Set actor_rollout_ref.rollout.name to vllm or native."
)
