"""Settings of the models that workers host: `actor_rollout_ref` and `critic`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlcore.settings.schema.kinds import (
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
)
from rlcore.settings.schema.rollout import RolloutSettings


class WeightsSettings(Section):
    path: str | None = None
    """A folder that `from_pretrained` opens, a run folder, a checkpoint, or a name on the Hugging Face hub."""
    override_config: dict[str, Any] = {}
    """Entries of the model's `config.json` to change, such as `max_position_embeddings`."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    enable_gradient_checkpointing: bool | None = None
    """Recompute layers in the backward pass. Unset: only as many as are needed to fit in memory."""
    lora_rank: Annotated[CountOrZero, BeforeValidator(lambda rank: 0 if rank == -1 else rank)] = 0
    """Above 0: train LoRA adapters of this rank, and freeze the model's own weights."""
    lora_alpha: Positive = 16
    """An adapter's output is scaled by `lora_alpha` / `lora_rank`."""
    target_modules: str | list[str] = "all-linear"
    """The layers that get adapters: `all-linear`, a list of names or a regular expression, as in peft."""
    exclude_modules: str | list[str] | None = None
    """The layers that get no adapters."""
    lora_adapter_path: str | None = None
    """The folder of a peft adapter to continue training. Its own rank and layers are used."""

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)


class ModelSettings(WeightsSettings):
    tokenizer_path: str | None = None
    """The tokenizer's folder, or its name on the Hugging Face hub. Unset: `path`."""
    custom_chat_template: str | None = None
    """A Jinja chat template that replaces the tokenizer's."""
    fp32_output_layer: bool = False
    """Compute the output layer in float32, in the engine and the trainer, which brings their log-probs closer."""


class OptimSettings(Section):
    lr: NonNegative = 1e-6
    """AdamW's learning rate."""
    weight_decay: NonNegative = 0.01
    """AdamW's weight decay. It applies to every parameter."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's betas."""
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule after the warm-up."""
    lr_warmup_steps: int = -1
    """Steps of linear warm-up. Below 1: use `lr_warmup_steps_ratio`."""
    lr_warmup_steps_ratio: Ratio = 0.0
    """The length of the warm-up, as a fraction of the run."""
    min_lr_ratio: Ratio = 0.0
    """The minimum of the cosine schedule, as a fraction of `lr`."""
    num_cycles: Positive = 0.5
    """Cosine periods over the run."""
    zero_indexed_step: bool = True
    """The cosine schedule starts at its step 0. Off: at its step 1."""


class FsdpSettings(Section):
    dtype: ComputeType = "bfloat16"
    """The compute dtype. A device without native bfloat16 uses float32."""
    fsdp_size: CountOrAll = -1
    """The number of workers that one copy of the model is sharded over. The rest hold replicas. -1: all."""
    reshard_after_forward: bool | None = None
    """Free a layer's gathered weights between forward and backward. Unset: unless the memory plan has room for them."""
    param_offload: bool | None = None
    """Offload the weights to host memory while the model is idle. Unset: if the run would not fit otherwise."""
    optimizer_offload: bool | None = None
    """Offload Adam's moments to host memory while the model is idle. Unset: if the run would not fit otherwise."""
    ulysses_sequence_parallel_size: Count | None = None
    """The role's key of this name, in verl's newer place. If that one is over 1, it takes precedence."""

    def shard_count(self, workers: int) -> int:
        return workers if self.fsdp_size == -1 else min(self.fsdp_size, workers)

    def sequence_parallel_size(self, of_role: int | None) -> int | None:
        """The size that the user asks for, given the role's own key. Scripts often leave one of the two at 1."""
        return of_role if of_role and of_role > 1 else self.ulysses_sequence_parallel_size or of_role


class PolicyLossSettings(Section):
    loss_mode: str = "vanilla"
    """One of [the policy losses](algorithms.md#policy-losses), or a plugin's."""
    loss_kwargs: dict[str, Any] = {}
    """Further keyword arguments for a plugin's loss."""
    clip_cov_ratio: Share = 0.0002
    """For `clip_cov`: the fraction of the tokens that get no loss."""
    clip_cov_lb: float = 1.0
    """For `clip_cov`: only tokens whose covariance of advantage and log-prob is above this are picked."""
    clip_cov_ub: float = 5.0
    """For `clip_cov`: only tokens whose covariance is below this are picked."""
    kl_cov_ratio: Share = 0.0002
    """For `kl_cov`: the fraction of the tokens, largest covariance first, that get a KL penalty to the old policy."""
    ppo_kl_coef: NonNegative = 0.1
    """For `kl_cov`: the weight of that KL penalty."""
    dro_beta: Positive | None = None
    """For `dro`, which needs it: the weight of the penalty on the squared log-ratio."""


class ActorSettings(Section):
    ppo_mini_batch_size: Count = 256
    """Prompts per optimizer update, each with all its samples."""
    ppo_epochs: Count = 1
    """Passes over a step's samples."""
    shuffle: bool = False
    """Shuffle the prompts into new mini-batches on each pass."""
    ppo_max_token_len_per_gpu: Count | None = None
    """The most tokens per micro-batch. It changes speed and memory, not the result. Unset: what fits."""
    clip_ratio: NonNegative = 0.2
    """PPO's clip range, on both sides of a ratio of 1."""
    clip_ratio_low: NonNegative | None = None
    """The clip range below 1. Unset: `clip_ratio`."""
    clip_ratio_high: NonNegative | None = None
    """The clip range above 1. Unset: `clip_ratio`."""
    clip_ratio_c: Annotated[float, Field(gt=1)] = 3.0
    """The dual clip: the cap on the ratio when the advantage is negative. 1e9 turns it off."""
    tau_pos: Positive = 1.0
    """For `sapo`: the sharpness of the gate when the advantage is positive."""
    tau_neg: Positive = 1.05
    """For `sapo`: the sharpness of the gate when the advantage is negative."""
    tis_imp_ratio_cap: float = -1
    """Above 0: verl 0.5's name for `rollout_is_threshold`. It also sets `rollout_is=token` if that is unset."""
    loss_agg_mode: AggregationMode = "token-mean"
    """How the token losses are aggregated over the whole mini-batch."""
    loss_scale_factor: Positive | None = None
    """The divisor of `seq-mean-token-sum-norm`. Unset: `data.max_response_length`."""
    entropy_coeff: float = 0.0
    """Weight of the entropy bonus."""
    use_kl_loss: bool = False
    """Add the KL divergence from the starting model to the loss."""
    kl_loss_coef: NonNegative = 0.001
    """The weight of the KL loss. At 0 no reference model is loaded."""
    kl_loss_final_coef: NonNegative | None = None
    """The weight of the KL loss at the last step, reached linearly. Unset: the weight is constant."""
    kl_loss_type: KLForm = "low_var_kl"
    """The KL estimator for the KL loss. A trailing `+` uses the gradient of `k2`."""
    grad_clip: Positive = 1.0
    """The gradient is clipped to this norm."""
    freeze_vision_tower: bool = False
    """On [images](images.md), do not train the vision tower and its projector, in the critic too. LoRA never does."""
    use_torch_compile: bool = True
    """On CUDA, compile the layers of the actor, the reference and the critic."""
    ulysses_sequence_parallel_size: Count | None = None
    """How many workers [share each sequence](memory.md#sequence-parallelism). Unset: 1, or as few as fit."""
    policy_loss: PolicyLossSettings = PolicyLossSettings()
    optim: OptimSettings = OptimSettings()
    fsdp_config: FsdpSettings = FsdpSettings()

    @property
    def clip_bounds(self) -> tuple[float, float]:
        low = self.clip_ratio_low
        high = self.clip_ratio_high
        return self.clip_ratio if low is None else low, self.clip_ratio if high is None else high

    @property
    def has_kl_loss(self) -> bool:
        return self.use_kl_loss and bool(self.kl_loss_coef or self.kl_loss_final_coef)


class RefSettings(Section):
    log_prob_max_token_len_per_gpu: Count | None = None
    """Tokens per micro-batch of the reference model. Unset: the actor's."""
    ulysses_sequence_parallel_size: Count | None = None
    """How many workers [share each sequence](memory.md#sequence-parallelism). Unset: the actor's setting."""
    fsdp_config: FsdpSettings = FsdpSettings()


class WorkerSettings(Section):
    hybrid_engine: bool = True
    """Training and generation take turns on the same devices. Off: [each has its own](pipeline.md)."""
    nccl_timeout: Count = 600
    """Seconds that a worker waits for the others in a collective. [Hang detection](checkpoints.md#hangs) uses it too.
    """
    model: ModelSettings = ModelSettings()
    actor: ActorSettings = ActorSettings()
    ref: RefSettings = RefSettings()
    rollout: RolloutSettings = RolloutSettings()


class CriticOptimSettings(OptimSettings):
    lr: NonNegative = 1e-5
    """AdamW's learning rate."""


class CriticSettings(Section):
    enable: bool | None = None
    """This does not turn the critic on: there is one if, and only if, the estimator is `gae`. `false` with `gae` is an
    error.
    """
    ppo_mini_batch_size: Count | None = None
    """Prompts per optimizer update. Unset: the actor's."""
    ppo_epochs: Count | None = None
    """Passes over a step's samples. Unset: the actor's."""
    shuffle: bool | None = None
    """Shuffle the prompts into new mini-batches on each pass. Unset: the actor's."""
    loss_agg_mode: AggregationMode | None = None
    """How the token losses are aggregated. Unset: the actor's."""
    loss_scale_factor: Positive | None = None
    """The divisor of `seq-mean-token-sum-norm`. Unset: the actor's."""
    ppo_max_token_len_per_gpu: Count | None = None
    """The most tokens per micro-batch. It changes speed and memory, not the result. Unset: what fits."""
    forward_max_token_len_per_gpu: Count | None = None
    """The most tokens per micro-batch when the critic only computes values. Unset: as in its update."""
    cliprange_value: NonNegative = 0.5
    """How far a value may move from the old one within a step before its gradient stops."""
    grad_clip: Positive = 1.0
    """The gradient is clipped to this norm."""
    ulysses_sequence_parallel_size: Count | None = None
    """How many workers [share each sequence](memory.md#sequence-parallelism). Unset: 1, or as few as fit."""
    model: WeightsSettings = WeightsSettings()
    optim: CriticOptimSettings = CriticOptimSettings()
    fsdp: FsdpSettings = FsdpSettings()
