"""Settings under `reward` and `custom_reward_function`."""

from typing import Any, Literal

from rlcore.settings.kinds import ComputeType, Count, NonNegative, Positive, Section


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


class OverlongSettings(Section):
    enable: bool = False
    """In training, take a penalty off the reward of a response that ends near the limit, as DAPO does."""
    len: Count = 4096
    """The penalty starts this many tokens before the limit, and grows linearly."""
    penalty_factor: NonNegative = 1.0
    """The penalty at the limit."""
    max_resp_len: Count | None = None
    """That limit. Unset: `data.max_response_length`."""


class RewardModelSettings(Section):
    enable: bool = False
    """Score with a model. Its score is the whole reward, unless `reward.weights` gives `reward_model` a weight."""
    model_path: str | None = None
    """A sequence classifier with its tokenizer: a folder, or a name on the Hugging Face hub."""
    trust_remote_code: bool = False
    """Run code that comes with it."""
    max_length: Count | None = None
    """A longer conversation loses its start. Unset: the model's context."""
    forward_max_token_len_per_gpu: Count = 8192
    """Tokens a micro-batch, with its padding."""
    dtype: ComputeType = "bfloat16"
    """Compute type. A device without native bfloat16 uses float32."""


class RewardSettings(Section):
    default: str | None = None
    """The [built-in reward](rewards.md#built-in), or a plugin's, for data sources that have none. Unset: refuse."""
    gsm8k_method: Literal["strict", "flexible"] = "strict"
    """GSM8K's answer is the number after the last `####`, or with `flexible` the last number."""
    weights: dict[str, float] = {}
    """Train on a weighted sum of [parts](rewards.md#weighted-parts), such as `accuracy`, `format` and `tag`."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for the function, under the `batch` manager."""
    num_workers: Count | None = None
    """Processes that grade. Unset: one a core, at most 8."""
    timeout_seconds: Positive = 60
    """The deadline for one attempt at a grade. A `batch` call has this for each of its samples, up to 30."""
    failure_score: float | None = None
    """The score of a failed grade. Unset: the lower of 0 and the step's lowest score for that data source."""
    max_concurrency: Count = 256
    """Calls of an `async` reward that are in flight at once, over all processes."""
    memory_limit_mb: Count = 4096
    """What a grading process may allocate once its reward file has loaded."""
    reward_manager: RewardManagerSettings = RewardManagerSettings()
    outcomes: OutcomeSettings = OutcomeSettings()
    overlong_buffer: OverlongSettings = OverlongSettings()
    reward_model: RewardModelSettings = RewardModelSettings()

    @property
    def function_weights(self) -> dict[str, float]:
        """Of the parts that the reward processes work out."""
        return {name: weight for name, weight in self.weights.items() if name != "reward_model"}

    @property
    def needs_accuracy(self) -> bool:
        """If not, a data source may have no reward of its own."""
        return not self.reward_model.enable or "accuracy" in self.weights
