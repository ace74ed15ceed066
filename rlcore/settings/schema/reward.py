"""Settings under `reward` and `custom_reward_function`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rlcore.settings.schema.kinds import ComputeType, Count, NonNegative, Positive, Section


class CustomRewardSettings(Section):
    path: str | None = None
    """A Python file, or `pkg://MODULE`, whose function scores every row. Unset: the built-in rewards."""
    name: str | Annotated[list[str], Field(min_length=1)] = "compute_score"
    """The name of the reward function in that file or module, or a list of names whose results are added up."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for the reward function."""

    @property
    def names(self) -> list[str]:
        return [self.name] if isinstance(self.name, str) else self.name


class RewardManagerSettings(Section):
    name: Literal["naive", "batch", "prime", "dapo", "gdpo"] = "naive"
    """How the function is called: for each sample by keyword, by position (`prime`), or once with lists (`batch`)."""
    experiment_name: str | None = None
    """For `gdpo`, which passes it on in `extra_info`. Unset: `trainer.experiment_name`."""


class FinishedScores(Section):
    correct: float = 1.0
    """A built-in reward's score for a correct answer."""
    wrong: float = 0.0
    """The score for a wrong answer."""
    no_answer: float = 0.0
    """The score for a response with no answer in the form that the reward looks for, such as a box."""
    unparsable: float = 0.0
    """The score for an answer that cannot be parsed, or not within the deadline."""


class CutOffScores(Section):
    correct: float | None = None
    """The score for a correct answer in a truncated response. Unset: as under `finished`."""
    wrong: float | None = None
    """The score for a wrong answer in a truncated response. Unset: as under `finished`."""
    no_answer: float | None = None
    """The score for a truncated response with no answer. Unset: as under `finished`."""
    unparsable: float | None = None
    """The score for an unparsable answer in a truncated response. Unset: as under `finished`."""


class OutcomeSettings(Section):
    finished: FinishedScores = FinishedScores()
    cut_off: CutOffScores = CutOffScores()


class OverlongSettings(Section):
    enable: bool = False
    """In training, penalise a response that ends near the length limit, as DAPO does."""
    len: Count = 4096
    """The penalty starts this many tokens before the limit, and grows linearly."""
    penalty_factor: NonNegative = 1.0
    """The penalty at the limit."""
    max_resp_len: Count | None = None
    """The length limit that the penalty refers to. Unset: `data.max_response_length`."""


class RewardModelSettings(Section):
    enable: bool = False
    """Score with a model. Its score is the whole reward, unless `reward.weights` gives `reward_model` a weight."""
    model_path: str | None = None
    """A sequence classifier with its tokenizer: a folder, or a name on the Hugging Face hub."""
    trust_remote_code: bool = False
    """Run code that comes with the reward model."""
    max_length: Count | None = None
    """A conversation with more tokens is truncated from the left. Unset: the model's context length."""
    forward_max_token_len_per_gpu: Count = 8192
    """Tokens per micro-batch, including padding."""
    ulysses_sequence_parallel_size: Count | None = None
    """How many workers [share each sequence](memory.md#sequence-parallelism). Unset: 1, or as few as fit."""
    dtype: ComputeType = "bfloat16"
    """The compute dtype. A device without native bfloat16 uses float32."""


class SandboxSettings(Section):
    url: str | None = None
    """The `run_code` address of a SandboxFusion server. Unset: code runs locally, in [bubblewrap](sandbox.md)."""
    max_concurrent: Count = 64
    """The most programs that run at once. On this machine, no more than one for each core does."""
    memory_limit_mb: Count = 1024
    """The memory that one program may use."""


class RewardSettings(Section):
    default: str | None = None
    """The [built-in reward](rewards.md#built-in), or a plugin's, for data sources that have none. Unset: refuse."""
    required: bool = True
    """Refuse a row that no reward can score. Off, as in distillation without task rewards: it stays unscored."""
    gsm8k_method: Literal["strict", "flexible"] = "strict"
    """GSM8K's answer is the number after the last `####`, or with `flexible` the last number."""
    weights: dict[str, float] = {}
    """Train on a weighted sum of [parts](rewards.md#weighted-parts), such as `accuracy`, `format` and `tag`."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for the function, under the `batch` manager."""
    num_workers: Count | None = None
    """The number of reward processes. Unset: one per core, at most 8."""
    timeout_seconds: Positive = 60
    """The timeout for one attempt to grade a sample. A `batch` call gets this much per sample, for up to 30 samples."""
    failure_score: float | None = None
    """The score of a failed grade. Unset: the lower of 0 and the step's lowest score for that data source."""
    max_concurrency: Count = 256
    """Calls of an `async` reward that are in flight at once, over all processes."""
    memory_limit_mb: Count = 4096
    """The memory that a reward process may allocate after its reward file has loaded."""
    reward_manager: RewardManagerSettings = RewardManagerSettings()
    outcomes: OutcomeSettings = OutcomeSettings()
    overlong_buffer: OverlongSettings = OverlongSettings()
    reward_model: RewardModelSettings = RewardModelSettings()
    sandbox_fusion: SandboxSettings = SandboxSettings()

    @property
    def function_weights(self) -> dict[str, float]:
        """The weights of the parts that the reward processes compute, which are all but the reward model's."""
        return {name: weight for name, weight in self.weights.items() if name != "reward_model"}

    @property
    def is_from_model_alone(self) -> bool:
        return self.reward_model.enable and not self.function_weights

    @property
    def needs_accuracy(self) -> bool:
        """Whether every data source needs a reward function. With a reward model alone, it does not."""
        return self.required and (not self.reward_model.enable or "accuracy" in self.weights)
