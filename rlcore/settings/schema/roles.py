"""Settings of the models that workers host: `actor_rollout_ref` and `critic`."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlcore.settings.kinds import (
    AggregationMode,
    Beta,
    ComputeType,
    Count,
    CountOrAll,
    CountOrZero,
    KLForm,
    NonNegative,
    Positive,
    Ratio,
    Section,
    Share,
    TopK,
    spelled,
)


class WeightsSettings(Section):
    path: str | None = None
    """A folder that `from_pretrained` opens, or a name on the Hugging Face hub."""
    override_config: dict[str, Any] = {}
    """Entries of the model's `config.json` to change, such as `max_position_embeddings`."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    enable_gradient_checkpointing: bool | None = None
    """Recompute layers in the backward pass. Unset: only where memory demands it."""
    lora_rank: Annotated[CountOrZero, BeforeValidator(lambda rank: 0 if rank == -1 else rank)] = 0
    """Above 0: train LoRA adapters of this rank, and leave the model's own weights as they are."""
    lora_alpha: Positive = 16
    """An adapter's output is scaled by this over the rank."""
    target_modules: str | list[str] = "all-linear"
    """The layers that get adapters: `all-linear`, a list of names or a regular expression, as in peft."""
    exclude_modules: str | list[str] | None = None
    """The layers that get none."""
    lora_adapter_path: str | None = None
    """The folder of a peft adapter to go on training. It brings its own rank and layers."""

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)


class ModelSettings(WeightsSettings):
    tokenizer_path: str | None = None
    """As `path`, for the tokenizer. Unset: `path`."""
    custom_chat_template: str | None = None
    """A Jinja template in the place of the tokenizer's."""
    fp32_output_layer: bool = False
    """Compute the output layer in float32, in the engine and the trainer, which brings their log-probs closer."""


class OptimSettings(Section):
    lr: NonNegative = 1e-6
    """AdamW's learning rate."""
    weight_decay: NonNegative = 0.01
    """AdamW's decay, on every parameter."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's betas."""
    lr_scheduler_type: Literal["constant", "cosine"] = "constant"
    """What follows the warm-up."""
    lr_warmup_steps: int = -1
    """Steps of linear warm-up. Below 1: use the ratio."""
    lr_warmup_steps_ratio: Ratio = 0.0
    """The warm-up as a share of the run."""
    min_lr_ratio: Ratio = 0.0
    """The cosine's floor, as a share of `lr`."""
    num_cycles: Positive = 0.5
    """Cosine periods over the run."""
    zero_indexed_step: bool = True
    """The cosine schedule starts at its step 0. Off: at its step 1."""


class FsdpSettings(Section):
    dtype: ComputeType = "bfloat16"
    """Compute type. A device without native bfloat16 uses float32."""
    fsdp_size: CountOrAll = -1
    """Workers that share one copy of the model; the rest hold replicas. -1: all."""
    reshard_after_forward: bool | None = None
    """Free a layer's gathered weights between forward and backward. Unset: if sharded, or short of memory."""
    param_offload: bool | None = None
    """Keep the weights in host memory between this model's turns. Unset: if the run would not fit otherwise."""
    optimizer_offload: bool | None = None
    """The same for Adam's moments."""

    def shard_count(self, workers: int) -> int:
        return workers if self.fsdp_size == -1 else min(self.fsdp_size, workers)


class PolicyLossSettings(Section):
    loss_mode: str = "vanilla"
    """One of [the policy losses](algorithms.md#policy-losses), or a plugin's."""
    loss_kwargs: dict[str, Any] = {}
    """Further keyword arguments for a plugin's loss."""
    clip_cov_ratio: Share = 0.0002
    """For `clip_cov`: the share of the tokens that get no loss."""
    clip_cov_lb: float = 1.0
    """They are picked from those whose covariance of advantage and log-prob is above this."""
    clip_cov_ub: float = 5.0
    """And below this."""
    kl_cov_ratio: Share = 0.0002
    """For `kl_cov`: the share of the tokens, by that covariance, that are held to the old policy."""
    ppo_kl_coef: NonNegative = 0.1
    """How strongly."""


class ActorSettings(Section):
    ppo_mini_batch_size: Count = 256
    """Prompts an update, each with all its samples."""
    ppo_epochs: Count = 1
    """Passes over a step's samples."""
    shuffle: bool = False
    """Deal the prompts into mini-batches anew on each pass."""
    ppo_max_token_len_per_gpu: Count | None = None
    """The most tokens a micro-batch. It changes speed and memory, not the result. Unset: what fits."""
    clip_ratio: NonNegative = 0.2
    """Both bounds of the clipped ratio."""
    clip_ratio_low: NonNegative | None = None
    """The lower bound. Unset: `clip_ratio`."""
    clip_ratio_high: NonNegative | None = None
    """The upper bound. Unset: `clip_ratio`."""
    clip_ratio_c: Annotated[float, Field(gt=1)] = 3.0
    """The dual clip: the most that the ratio counts for under a negative advantage. 1e9 turns it off."""
    tau_pos: Positive = 1.0
    """For `sapo`: the sharpness of its gate under a positive advantage."""
    tau_neg: Positive = 1.05
    """And under a negative one."""
    tis_imp_ratio_cap: float = -1
    """Above 0: verl 0.5's name for `rollout_is_threshold`. It also sets `rollout_is=token` if that is unset."""
    loss_agg_mode: AggregationMode = "token-mean"
    """How token losses become one, over the whole mini-batch."""
    loss_scale_factor: Positive | None = None
    """The divisor of `seq-mean-token-sum-norm`. Unset: `data.max_response_length`."""
    entropy_coeff: float = 0.0
    """Weight of the entropy bonus."""
    use_kl_loss: bool = False
    """Add the KL divergence from the starting model to the loss."""
    kl_loss_coef: NonNegative = 0.001
    """Its weight. At 0 no reference is loaded."""
    kl_loss_final_coef: NonNegative | None = None
    """The weight at the last step, reached linearly. Unset: it stays as it is."""
    kl_loss_type: KLForm = "low_var_kl"
    """Its estimate. A trailing `+` takes the gradient of `k2`."""
    grad_clip: Positive = 1.0
    """The largest gradient norm."""
    use_torch_compile: bool = True
    """On CUDA, compile the layers of the actor, the reference and the critic."""
    policy_loss: PolicyLossSettings = PolicyLossSettings()
    optim: OptimSettings = OptimSettings()
    fsdp_config: FsdpSettings = FsdpSettings()

    @property
    def clip_bounds(self) -> tuple[float, float]:
        low, high = self.clip_ratio_low, self.clip_ratio_high
        return self.clip_ratio if low is None else low, self.clip_ratio if high is None else high

    @property
    def has_kl_loss(self) -> bool:
        return self.use_kl_loss and bool(self.kl_loss_coef or self.kl_loss_final_coef)


class RefSettings(Section):
    log_prob_max_token_len_per_gpu: Count | None = None
    """Tokens a micro-batch of the reference. Unset: the actor's."""
    fsdp_config: FsdpSettings = FsdpSettings()


class WeightSyncSettings(Section):
    update_weights_bucket_megabytes: Positive = 512
    """The most that is gathered at once on the way to the engine. A larger tensor goes alone."""


class ValidationSettings(Section):
    n: Count = 1
    """Samples of each held-out prompt."""
    do_sample: bool | None = None
    """Off: greedy answers. Unset: the temperature decides."""
    temperature: NonNegative = 0.0
    """0 is greedy."""
    top_p: Share = 1.0
    """As in training."""
    top_k: TopK = -1
    """As in training."""
    max_tokens: Count | None = None
    """The limit on a held-out answer. Unset: `data.max_response_length`."""

    @property
    def greedy(self) -> bool:
        return self.do_sample is False or self.temperature == 0


class EngineOptions(Section):
    vllm: dict[str, Any] = {}
    """Further arguments of vLLM's `AsyncEngineArgs`. They come after the run's own."""
    sglang: dict[str, Any] = {}
    """The same for SGLang's `ServerArgs`."""


class RolloutSettings(Section):
    name: Annotated[Literal["native", "vllm", "sglang"], spelled(hf="native")] = "native"
    """The [engine](engines.md)."""
    n: Count = 1
    """Samples of each prompt."""
    seed: int | None = None
    """Changes the samples and nothing else. It is combined with `trainer.seed`, so a sweep may vary either."""
    temperature: Positive = 1.0
    """For sampling, and for every log-prob in the loss."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens that hold this share."""
    top_k: TopK = -1
    """Sample from this many tokens. Below 1: all."""
    repetition_penalty: Positive = 1.0
    """Applies to the tokens of the prompt and of the response so far. SGLang leaves the prompt's out."""
    ignore_eos: bool = False
    """Always generate `data.max_response_length` tokens."""
    dtype: ComputeType = "bfloat16"
    """The engine's compute type. A device without native bfloat16 uses float32."""
    gpu_memory_utilization: Share | None = None
    """The share of a worker's memory for the engine's weights and cache. Unset: what is free."""
    max_num_seqs: Count = 1024
    """Responses in progress on one engine."""
    max_num_batched_tokens: Count = 8192
    """Tokens in one prefill pass. A longer prompt is prefilled in chunks."""
    enforce_eager: bool = False
    """On CUDA, decode with no compilation and no CUDA graphs."""
    tensor_model_parallel_size: Count = 1
    """Devices that one engine spans. It must divide the workers. The native engine always uses one."""
    free_cache_engine: bool = True
    """The engine sleeps during the update. Off: it keeps its memory, if the update fits beside it."""
    max_logprob_gap: Positive | None = None
    """The [gap](engines.md#the-guard) that stops the run. Unset: 0.01 if both sides are set to float32, else 0.3."""
    max_model_len: Count | None = None
    """The most tokens of a prompt and its response together. A response is cut off there. Unset: no such limit."""
    log_prob_max_token_len_per_gpu: Count | None = None
    """Tokens a micro-batch when the actor scores old log-probs. Unset: as in its update."""
    checkpoint_engine: WeightSyncSettings = WeightSyncSettings()
    engine_kwargs: EngineOptions = EngineOptions()
    val_kwargs: ValidationSettings = ValidationSettings()

    @property
    def engine_options(self) -> dict[str, Any]:
        """Those of the engine in use. verl's defaults have nulls there."""
        return {name: value for name, value in getattr(self.engine_kwargs, self.name, {}).items() if value is not None}

    @property
    def exact_logprobs(self) -> bool:
        """Whether the engine's log-probs are from before truncation and penalties, as the trainer's are."""
        truncates, penalises = self.top_p < 1 or self.top_k > 0, self.repetition_penalty != 1
        return {"native": True, "vllm": not (truncates or penalises), "sglang": not penalises}[self.name]

    def fit_sequence(self, tokens: int) -> int:
        """How many of a prompt's and response's `tokens` are left under `max_model_len`."""
        return min(tokens, self.max_model_len or tokens)

    def engine_devices(self, workers_on_node: int) -> int:
        """An engine stays on one node."""
        return 1 if self.name == "native" else math.gcd(self.tensor_model_parallel_size, workers_on_node)


class WorkerSettings(Section):
    hybrid_engine: bool = True
    """Training and generation take turns on the same devices. Off: [each has its own](pipeline.md)."""
    nccl_timeout: Count = 600
    """Seconds that a worker waits for the others in a collective. [Hangs](checkpoints.md#hangs) go by it too."""
    model: ModelSettings = ModelSettings()
    actor: ActorSettings = ActorSettings()
    ref: RefSettings = RefSettings()
    rollout: RolloutSettings = RolloutSettings()


class CriticOptimSettings(OptimSettings):
    lr: NonNegative = 1e-5
    """AdamW's learning rate."""


class CriticSettings(Section):
    enable: bool | None = None
    """A check: there is a critic if, and only if, the estimator is `gae`."""
    ppo_mini_batch_size: Count | None = None
    """Prompts an update. Unset: the actor's."""
    ppo_epochs: Count | None = None
    """Passes over a step's samples. Unset: the actor's."""
    shuffle: bool | None = None
    """Deal the prompts into mini-batches anew on each pass. Unset: as the actor does."""
    loss_agg_mode: AggregationMode | None = None
    """How token losses become one. Unset: the actor's."""
    loss_scale_factor: Positive | None = None
    """The divisor of `seq-mean-token-sum-norm`. Unset: the actor's."""
    ppo_max_token_len_per_gpu: Count | None = None
    """The most tokens a micro-batch. It changes speed and memory, not the result. Unset: what fits."""
    forward_max_token_len_per_gpu: Count | None = None
    """The same, when the critic only scores. Unset: as in its update."""
    cliprange_value: NonNegative = 0.5
    """How far a value may move from the old one within a step before its gradient stops."""
    grad_clip: Positive = 1.0
    """The largest gradient norm."""
    model: WeightsSettings = WeightsSettings()
    optim: CriticOptimSettings = CriticOptimSettings()
    fsdp: FsdpSettings = FsdpSettings()
