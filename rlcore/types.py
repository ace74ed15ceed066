"""The vocabulary of a run, from a row of data to a graded sample."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort"]
Metrics = dict[str, float]
History = list[tuple[int, Metrics]]  # by step


@dataclass(frozen=True)
class Prompt:
    """One row of data, tokenised."""

    token_ids: list[int]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    question: str = ""  # the last message, or the plain string, for showing to the user
    messages: list[dict[str, Any]] = field(default_factory=list)  # for a reward model, which has its own template
    index: int = 0  # the row's number among all rows of the data files, from 0, before any are dropped
    columns: dict[str, Any] = field(default_factory=dict)  # the row's own columns, with its prompt under "prompt"


@dataclass(frozen=True)
class SamplingParams:
    """How to draw a response. Temperature 0 is greedy; a `top_k` below 1 keeps every token."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    repetition_penalty: float = 1.0
    stop_ids: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Request:
    """Asks an engine for one response. `id` is unique among the requests in flight."""

    id: int
    prompt_ids: list[int]
    sampling: SamplingParams
    seed: int


@dataclass(frozen=True)
class Completion:
    """An engine's response, with its stop token if it has one.

    `logprobs` are at the sampling temperature (1 if greedy), before truncation and penalties.
    `weight_versions` says which weights sampled each token.
    """

    request_id: int
    token_ids: list[int]
    logprobs: list[float]
    weight_versions: list[int]
    finish_reason: FinishReason


@dataclass(frozen=True)
class Response:
    """What a reward is given: a completion as text, and what its row says of the answer."""

    text: str
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any] = field(default_factory=dict)
    cut_off: bool = False
    columns: dict[str, Any] = field(default_factory=dict)  # as in `Prompt`
    starts_in_thinking: bool = False  # the prompt ends inside a `<think>` block, which the response continues


@dataclass(frozen=True)
class Grade:
    """A reward function's verdict. With `error` set it gave none, and `score` is a stand-in."""

    score: float
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    answer: str | None = None  # as the reward read it, for a majority vote
    texts: dict[str, str] = field(default_factory=dict)  # the strings in a reward's result, such as a judge's reason

    @property
    def accuracy(self) -> float:
        return 0.0 if self.error else self.parts.get("acc", self.score)


@dataclass(frozen=True)
class Trajectory:
    """A graded response. `group` is its prompt's position in the run, which its siblings share."""

    group: int
    prompt: Prompt
    completion: Completion
    text: str
    grade: Grade
    greedy: bool = False  # it is its group's baseline, and is not trained on

    @property
    def cut_off(self) -> bool:
        return self.completion.finish_reason == "length"
