"""Every setting that acts, with its default. The names and meanings are verl's.

docs/settings.md is generated from this file by `make docs`.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

AggregationMode = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]
KLForm = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"
]  # fmt: skip
ComputeType = Annotated[
    Literal["bfloat16", "float32"],
    BeforeValidator(lambda name: {"bf16": "bfloat16", "fp32": "float32"}.get(str(name), name)),
]
_listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def _positive_or_all(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("use a positive number, or -1 for all workers")
    return size


Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_min_length=1,  # an empty value is nearly always a shell variable that was not set
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


class DataSettings(Section):
    train_files: Annotated[list[str], _listed] = []
    """One parquet file or a list of them."""
    val_files: Annotated[list[str], _listed] = []
    """The same, for validation. With none, the run does not validate."""
    prompt_key: str = "prompt"
    """The column that holds the prompt: a list of messages, or a plain string."""
    reward_fn_key: str = "data_source"
    """The column that picks the reward."""
    train_batch_size: Count = 1024
    """Prompts a step. An epoch's short last batch is dropped."""
    max_prompt_length: Count = 512
    """In tokens, after the chat template."""
    max_response_length: Count = 512
    """In tokens."""
    filter_overlong_prompts: bool = False
    """Drop and count the prompts over the limit."""
    truncation: Literal["error", "left", "right", "middle"] = "error"
    """Which part to cut from a prompt over the limit, if it is not dropped."""
    shuffle: bool = True
    """Take each epoch's prompts in a new order."""
    seed: int | None = None
    """Seeds that order. Unset: `trainer.seed`."""


class ModelSettings(Section):
    path: str | None = None
    """A folder that `from_pretrained` opens, or a name on the Hugging Face hub."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    enable_gradient_checkpointing: bool | None = None
    """Recompute layers in the backward pass. Unset: only where memory demands it."""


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


class FsdpSettings(Section):
    dtype: ComputeType = "bfloat16"
    """Compute type. A device without native bfloat16 uses float32."""
    fsdp_size: Annotated[int, AfterValidator(_positive_or_all)] = -1
    """Workers that share one copy of the model; the rest hold replicas. -1: all."""
    reshard_after_forward: bool | None = None
    """Free a layer's gathered weights between forward and backward. Unset: if the model is sharded."""


class PolicyLossSettings(Section):
    loss_mode: Literal["vanilla"] = "vanilla"
    """The policy loss."""


class ActorSettings(Section):
    ppo_mini_batch_size: Count = 256
    """Prompts an update, each with all its samples."""
    ppo_epochs: Count = 1
    """Passes over a step's samples."""
    shuffle: bool = False
    """Deal the prompts into mini-batches anew on each pass."""
    ppo_max_token_len_per_gpu: Count | None = None
    """Tokens a micro-batch. It changes speed and memory, not the result. Unset: what fits."""
    clip_ratio: NonNegative = 0.2
    """Both bounds of the clipped ratio."""
    clip_ratio_low: NonNegative | None = None
    """The lower bound. Unset: `clip_ratio`."""
    clip_ratio_high: NonNegative | None = None
    """The upper bound. Unset: `clip_ratio`."""
    clip_ratio_c: Annotated[float, Field(gt=1)] = 3.0
    """The dual clip: the most that the ratio counts for under a negative advantage."""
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
    kl_loss_type: KLForm = "low_var_kl"
    """Its estimate. A trailing `+` takes the gradient of `k2`."""
    grad_clip: Positive = 1.0
    """The largest gradient norm."""
    use_torch_compile: bool = True
    """On CUDA, compile the layers of the actor and the reference."""
    policy_loss: PolicyLossSettings = PolicyLossSettings()
    optim: OptimSettings = OptimSettings()
    fsdp_config: FsdpSettings = FsdpSettings()

    @property
    def clip_bounds(self) -> tuple[float, float]:
        low, high = self.clip_ratio_low, self.clip_ratio_high
        return self.clip_ratio if low is None else low, self.clip_ratio if high is None else high

    @property
    def uses_reference(self) -> bool:
        return self.use_kl_loss and self.kl_loss_coef > 0


class RefSettings(Section):
    log_prob_max_token_len_per_gpu: Count | None = None
    """Tokens a micro-batch of the reference. Unset: the actor's."""
    fsdp_config: FsdpSettings = FsdpSettings()


class WeightSyncSettings(Section):
    update_weights_bucket_megabytes: Positive = 512
    """The most that is gathered at once on the way to the engine. A larger tensor goes alone."""


class RolloutSettings(Section):
    name: Literal["native"] = "native"
    """The engine."""
    n: Count = 1
    """Samples of each prompt."""
    temperature: Positive = 1.0
    """For sampling, and for every log-prob in the loss."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens that hold this share."""
    top_k: Annotated[int, Field(ge=-1)] = -1
    """Sample from this many tokens. Below 1: all."""
    repetition_penalty: Positive = 1.0
    """Applies to the tokens of the prompt and of the response so far."""
    ignore_eos: bool = False
    """Always generate `data.max_response_length` tokens."""
    dtype: ComputeType = "bfloat16"
    """The engine's compute type. A device without native bfloat16 uses float32."""
    gpu_memory_utilization: Share | None = None
    """The share of a worker's memory for the engine's weights and cache. Unset: what is free."""
    max_num_seqs: Count = 1024
    """Responses in progress on one worker."""
    max_num_batched_tokens: Count = 8192
    """Tokens in one prefill. A longer prompt goes alone."""
    enforce_eager: bool = False
    """On CUDA, decode with no compilation and no CUDA graphs."""
    tensor_model_parallel_size: Literal[1] = 1
    """The native engine uses one device."""
    log_prob_max_token_len_per_gpu: Count | None = None
    """Tokens a micro-batch when the actor scores old log-probs. Unset: as in its update."""
    checkpoint_engine: WeightSyncSettings = WeightSyncSettings()


class WorkerSettings(Section):
    hybrid_engine: Literal[True] = True
    """Training and generation take turns on the same devices."""
    nccl_timeout: Count = 600
    """Seconds that a worker waits for the others in a collective, on NCCL or gloo."""
    model: ModelSettings = ModelSettings()
    actor: ActorSettings = ActorSettings()
    ref: RefSettings = RefSettings()
    rollout: RolloutSettings = RolloutSettings()


class AlgorithmSettings(Section):
    adv_estimator: Literal["grpo"] = "grpo"
    """The advantage estimator."""
    norm_adv_by_std_in_grpo: bool = True
    """Divide by the group's standard deviation."""
    use_kl_in_reward: Literal[False] = False
    """The KL term goes in the loss: see `actor.use_kl_loss`."""


class CustomRewardSettings(Section):
    path: str | None = None
    """A Python file whose function scores every row. Unset: the reward of each row's data source."""
    name: str = "compute_score"
    """The function."""


class RewardSettings(Section):
    num_workers: Count | None = None
    """Processes that grade. Unset: one a core, at most 8."""
    timeout_seconds: Positive = 60
    """The deadline for one grade."""
    memory_limit_mb: Count = 4096
    """What a grading process may allocate once its reward file has loaded."""


class TrainerSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes the GPUs if there are any."""
    nnodes: Count = 1
    """Nodes. More than one needs `RAY_ADDRESS`."""
    n_gpus_per_node: Count | None = None
    """Workers a node, on CPU too. Unset: one for each GPU, or one on a CPU."""
    ray_wait_register_center_timeout: Positive = 60
    """Seconds to wait for a cluster to have the devices."""
    seed: int = 0
    """Seeds everything."""
    total_epochs: Count = 30
    """The run's length in passes over the data."""
    total_training_steps: Count | None = None
    """The run's length in steps. It overrides `total_epochs`."""
    val_before_train: bool = True
    """Validate at step 0."""
    test_freq: int = -1
    """Validate every so many steps, and at the last. Below 1: at neither."""
    project_name: str = "verl_examples"
    """Part of the run folder's default name."""
    experiment_name: str = "gsm8k"
    """Part of the run folder's default name."""
    default_local_dir: str = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    """The run folder."""
    rollout_data_dir: str | None = "${trainer.default_local_dir}/rollouts"
    """Where each step's samples go. `null` writes none."""
    logger: Annotated[list[Literal["console"]], _listed] = ["console"]
    """Where a step's line goes, besides the run folder."""
    show_answers: Annotated[int, Field(ge=0)] = 0
    """At the end, show this many prompts' answers from the first and the last validation."""
    closing_note: str | None = None
    """Text to print when the run is done."""
    dry_run: bool = False
    """Check the settings, print the plan and exit."""


class Settings(Section):
    data: DataSettings = DataSettings()
    actor_rollout_ref: WorkerSettings = WorkerSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    custom_reward_function: CustomRewardSettings = CustomRewardSettings()
    reward: RewardSettings = RewardSettings()
    trainer: TrainerSettings = TrainerSettings()
