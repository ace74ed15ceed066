"""Every setting that acts, with its default. The names and meanings are verl's.

docs/settings.md is generated from this file by `make docs`.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlcore.settings.kinds import (
    Beta,
    ComputeType,
    Count,
    CountOrAll,
    CountOrZero,
    NonNegative,
    Paths,
    Positive,
    Ratio,
    Section,
    Share,
    TopK,
    one_or_more,
    spelled,
)

AggregationMode = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]
KLForm = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"
]  # fmt: skip
GraderName = Literal["math", "math_dapo", "gsm8k", "last_number", "countdown", "exact"]
OtherLogger = Literal["mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb", "rl_insight"]
Logger = Annotated[Literal["console", "wandb", "tensorboard", "file", OtherLogger], spelled(tracking="wandb")]


class DataSettings(Section):
    train_files: Paths = []
    """A file, a folder or a glob, or a list of them: parquet, JSONL, JSON or CSV."""
    val_files: Paths = []
    """The same, for validation. With none, the run does not validate."""
    train_max_samples: CountOrAll = -1
    """Use this many rows: a seeded choice, or without `shuffle` the first. -1: all."""
    val_max_samples: CountOrAll = -1
    """The same, for validation."""
    prompt_key: str = "prompt"
    """The column that holds the prompt: a list of messages, or a plain string."""
    reward_fn_key: str = "data_source"
    """The column that picks the reward. Where it is empty, the file's name does."""
    system_prompt: str | None = None
    """A system message for each prompt that has none. A plain string becomes the user message after it."""
    apply_chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as Qwen3's `enable_thinking`."""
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
    tokenizer_path: str | None = None
    """The same, for the tokenizer. Unset: `path`."""
    custom_chat_template: str | None = None
    """A Jinja template in the place of the tokenizer's."""
    override_config: dict[str, Any] = {}
    """Entries of the model's `config.json` to change, such as `max_position_embeddings`."""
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
    zero_indexed_step: bool = True
    """The cosine schedule starts at its step 0. Off: at its step 1."""


class FsdpSettings(Section):
    dtype: ComputeType = "bfloat16"
    """Compute type. A device without native bfloat16 uses float32."""
    fsdp_size: CountOrAll = -1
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


class RolloutSettings(Section):
    name: Annotated[Literal["native", "vllm", "sglang"], spelled(hf="native")] = "native"
    """The engine. Only `native` is built: the others pass a dry run, and a real run refuses them."""
    n: Count = 1
    """Samples of each prompt."""
    temperature: Positive = 1.0
    """For sampling, and for every log-prob in the loss."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens that hold this share."""
    top_k: TopK = -1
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
    tensor_model_parallel_size: Count = 1
    """Devices that one engine spans. The native engine always uses one."""
    max_model_len: Count | None = None
    """A check: the longest prompt and response together must fit in it."""
    log_prob_max_token_len_per_gpu: Count | None = None
    """Tokens a micro-batch when the actor scores old log-probs. Unset: as in its update."""
    checkpoint_engine: WeightSyncSettings = WeightSyncSettings()
    val_kwargs: ValidationSettings = ValidationSettings()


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
    adv_estimator: Annotated[Literal["grpo"], spelled(grpo_vectorized="grpo")] = "grpo"
    """The advantage estimator. A launch that leaves it out and gives `critic.model.path` means `gae`."""
    norm_adv_by_std_in_grpo: bool = True
    """Divide by the group's standard deviation."""


class CustomRewardSettings(Section):
    path: str | None = None
    """A Python file, or `pkg://MODULE`, whose function scores every row. Unset: the built-in rewards."""
    name: str = "compute_score"
    """The function."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for it."""


class RewardManagerSettings(Section):
    name: Literal["naive", "batch", "prime", "dapo"] = "naive"
    """How the function is called: for each sample by keyword, by position (`prime`), or once with lists (`batch`)."""


class FinishedScores(Section):
    correct: float = 1.0
    """A built-in reward's score for a right answer."""
    wrong: float = 0.0
    """For a wrong one."""
    no_answer: float = 0.0
    """For a response with no answer in the form that the reward looks for, such as no box."""
    unparsable: float = 0.0
    """For an answer that cannot be read, or not within the deadline."""


class CutOffScores(Section):
    correct: float | None = None
    """The same, for a response that was cut off at the limit. Unset: as when finished."""
    wrong: float | None = None
    """The same."""
    no_answer: float | None = None
    """The same."""
    unparsable: float | None = None
    """The same."""


class OutcomeSettings(Section):
    finished: FinishedScores = FinishedScores()
    cut_off: CutOffScores = CutOffScores()


class RewardSettings(Section):
    default: GraderName | None = None
    """The built-in reward for data sources that have none of their own. Unset: they are refused."""
    gsm8k_method: Literal["strict", "flexible"] = "strict"
    """GSM8K's answer is the number after the last `####`, or with `flexible` the last number."""
    weights: dict[str, float] = {}
    """Train on a weighted sum of `accuracy` (the reward above), `format`, `tag` and a function's own parts."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for the function, under the `batch` manager."""
    num_workers: Count | None = None
    """Processes that grade. Unset: one a core, at most 8."""
    timeout_seconds: Positive = 60
    """The deadline for one grade. A `batch` call has this for each of its samples."""
    memory_limit_mb: Count = 4096
    """What a grading process may allocate once its reward file has loaded."""
    reward_manager: RewardManagerSettings = RewardManagerSettings()
    outcomes: OutcomeSettings = OutcomeSettings()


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
    total_epochs: CountOrZero = 30
    """The run's length in passes over the data."""
    total_training_steps: Count | None = None
    """The run's length in steps. It overrides `total_epochs`."""
    val_before_train: bool = True
    """Validate at step 0."""
    test_freq: int = -1
    """Validate every so many steps, and at the last. Below 1: at neither."""
    val_only: bool = False
    """Validate the model and exit. It needs no training file."""
    save_best: bool = True
    """With `test_freq` set, keep the model of the best validation in `best/`."""
    save_freq: int = -1
    """Steps between checkpoints. They are not built: a real run is refused if one falls due."""
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    """Resuming is not built: a real run is refused if there is a checkpoint to resume from."""
    resume_from_path: Annotated[str | None, BeforeValidator(lambda path: path or None)] = None
    """The checkpoint for `resume_path`."""
    project_name: str = "verl_examples"
    """wandb's project, and part of the run folder's default name."""
    experiment_name: str = "gsm8k"
    """wandb's run name, and part of the run folder's default name."""
    default_local_dir: str = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    """The run folder."""
    rollout_data_dir: str | None = "${trainer.default_local_dir}/rollouts"
    """Where each step's samples go. `null` writes none."""
    validation_data_dir: str | None = None
    """Where each validation's samples go. Unset: nowhere."""
    logger: Annotated[list[Logger], one_or_more] = ["console"]
    """Where metrics go, besides the run folder: `console`, `wandb`, `tensorboard`. verl's others do nothing."""
    log_val_generations: CountOrZero = 0
    """Send this many answers of each validation to the loggers, for the same prompts each time."""
    show_answers: CountOrZero = 0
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

    @property
    def validation_tokens(self) -> int:
        return self.actor_rollout_ref.rollout.val_kwargs.max_tokens or self.data.max_response_length

    @property
    def longest_response(self) -> int:
        """In tokens, over training and validation, where the run has them."""
        training = 0 if self.trainer.val_only else self.data.max_response_length
        return max(training, self.validation_tokens if self.data.val_files else 0)

    @property
    def data_seed(self) -> int | None:
        """None if the data keeps its order."""
        if not self.data.shuffle:
            return None
        return self.trainer.seed if self.data.seed is None else self.data.seed
