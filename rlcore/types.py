"""The vocabulary of a run, from a row of data to a graded episode.

A `Task` goes to a rollout function. That sends each `Request` to an engine and gets a `Completion` back, and returns
an `Episode` of one or more `TrainingRow`. The reward reads the episode as a `Response`, and gives it a `Grade`.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal

from rlcore.errors import UserError

if TYPE_CHECKING:  # a dry run and a reward process need no numpy
    from rlcore.batching.kept_sets import KeptSets

FinishReason = Literal["stop", "length", "abort"]
Metrics = dict[str, float]
History = list[tuple[int, Metrics]]  # by step
SINGLE_TURN = "single_turn_agent"
TOOL_AGENT = "tool_agent"

MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 1000  # characters
# A larger kept set is not recorded. The engine and the trainer then both normalise over the whole vocabulary.
MOST_KEPT_IDS = 1024


@dataclass(frozen=True)
class PromptImage:
    """An image at its place in a sequence of tokens. For example, the diagram that a question is about.

    `start` and `end` enclose all that the model's processor writes for it: the placeholder tokens, whose embeddings
    the vision tower supplies, and any markers between its tiles. A sequence has no placeholder outside its images.
    """

    file: bytes = field(repr=False, compare=False)  # as it was stored, such as a PNG. Workers decode it
    digest: str  # the file's SHA-256 in hexadecimal
    start: int
    end: int


Images = tuple[PromptImage, ...]  # of one sequence, in order


@dataclass(frozen=True)
class ImageUse:
    """What workers must know about a run's images before they load a model. A run on text alone has none."""

    processor_options: dict[str, Any] = field(default_factory=dict)  # `data.mm_processor_kwargs`
    in_training_data: bool = True  # if false, the vision tower is not trained
    most_tokens: int | None = None  # of one image. None if the data has not been read
    most_in_sequence: int | None = None  # images. None if the data has not been read


@dataclass(frozen=True)
class Task:
    """One row of data, with its prompt tokenised. For example, a question and its ground truth."""

    prompt_ids: list[int]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    question: str = ""  # the last message, or the plain string, for showing to the user
    messages: list[dict[str, Any]] = field(default_factory=list)  # for a reward model, which has its own template
    index: int = 0  # the row's number among all rows of the data files, from 0, before any are dropped
    columns: dict[str, Any] = field(default_factory=dict)  # the row's own columns, with its prompt under "prompt"
    agent: str = SINGLE_TURN  # the name of the rollout function that makes its episodes
    images: Images = ()


@dataclass(frozen=True)
class SamplingParams:
    """How to draw a response. Temperature 0 is greedy; a `top_k` below 1 keeps every token."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    repetition_penalty: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()  # the token that completes one of these strings is the last
    for_training: bool = False  # the native engine then reuses no prefix that a validation has cached
    replay: bool = False  # the trainer will apply the same truncation and penalty. See `Completion`
    # Equally likely lengths of the response, if any are known. The native engine plans by them. They change no sample.
    expected_lengths: tuple[int, ...] = ()

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def records_kept_sets(self) -> bool:
        return self.replay and self.truncates

    def __post_init__(self) -> None:
        """Refuses bad stop strings here, since in an engine they would fail the other requests of their batch too."""
        if len(self.stop) > MOST_STOP_STRINGS:
            raise UserError(f"stop has {len(self.stop)} strings. Give at most {MOST_STOP_STRINGS}.")
        for string in self.stop:
            if not isinstance(string, str) or not 0 < len(string) <= LONGEST_STOP_STRING:
                raise UserError(f"stop has {string!r:.60}. Give strings of 1 to {LONGEST_STOP_STRING} characters.")


@dataclass(frozen=True)
class Request:
    """Asks an engine for one response. `id` is unique among the requests in flight."""

    id: int
    prompt_ids: list[int]
    sampling: SamplingParams
    seed: int
    episode: int | None = None  # the requests of one episode go to one engine, which has their prefix in its cache
    images: Images = ()


@dataclass(frozen=True)
class Completion:
    """An engine's response, with its stop token, or the token that completed a stop string, if it has one.

    `logprobs` are at the sampling temperature (1 if greedy). With `SamplingParams.replay` they include the penalty,
    and are normalised over `kept_sets`. Without it they are from before both, if the engine can give that.
    `weight_versions` says which weights sampled each token.
    """

    request_id: int
    token_ids: list[int]
    logprobs: list[float]
    weight_versions: list[int]
    finish_reason: FinishReason
    cached_tokens: int = 0  # how many of the prompt's tokens the engine reports that it took from its prefix cache
    kept_sets: "KeptSets | None" = None  # if `SamplingParams.records_kept_sets`
    # For each token, the position in the whole sequence from which earlier tokens were penalised. None stands for 0.
    penalty_starts: list[int] | None = None


@dataclass(frozen=True)
class ResponseDetails:
    """What a reward in TRL's form may ask about a response, beside its text."""

    token_ids: list[int] | None = None  # None for a saved response that has only its text
    messages: list[dict[str, Any]] | None = None  # of an agent's episode: those that follow the prompt
    environment: dict[str, bytes | None] | None = None  # as in `AgentRecord`
    steps_done: int = 0
    total_steps: int = 0


@dataclass(frozen=True)
class Response:
    """What a reward is given: a completion as text, and what its row says of the answer."""

    text: str
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any] = field(default_factory=dict)
    cut_off: bool = False
    columns: dict[str, Any] = field(default_factory=dict)  # as in `Task`
    starts_in_thinking: bool = False  # the prompt ends inside a `<think>` block, which the response continues
    last_turn: "Response | None" = None  # of an episode of several turns: what the policy wrote last, and nothing else
    details: "ResponseDetails | None" = None  # it is sent only to a reward in TRL's form
    images: Images = ()  # those of the prompt. One is sent only to a reward that asks for its column


@dataclass(frozen=True)
class Grade:
    """A reward function's verdict. With `error` set it gave none, and `score` is a stand-in."""

    score: float
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    answer: str | None = None  # as the reward read it, for a majority vote
    texts: dict[str, str] = field(default_factory=dict)  # the strings in a reward's result, such as a judge's reason
    applies: bool = True  # false if no reward applies to the sample. Its score of 0 is then not trained on

    @property
    def accuracy(self) -> float:
        return 0.0 if self.error else self.parts.get("acc", self.score)


UNGRADED = Grade(math.nan, error="it has not been graded")
NOT_APPLICABLE = Grade(0.0, applies=False)


@dataclass(frozen=True)
class TrainingRow:
    """One sequence for the trainer: a prompt, and a response whose sampled tokens are trained on.

    In a single turn every token of the response was sampled. Over several turns the response also holds what came
    between them, such as a tool's output, and that is masked. All but the prompt have one length.
    """

    prompt_ids: list[int]
    response_ids: list[int]
    loss_mask: list[bool]  # true where the policy sampled the token
    logprobs: list[float]  # the sampler's, and 0 where masked
    weight_versions: list[int]  # of the weights that sampled each token, or that first read a masked one
    kept_sets: "KeptSets | None" = None  # these two are as in `Completion`, with sizes and positions of 0 where masked
    penalty_starts: list[int] | None = None
    images: Images = ()  # in the prompt, or among the response's masked tokens. Their places count from the row's start

    def head(self, tokens: int) -> "TrainingRow":
        """The row with only the first `tokens` tokens of its response."""
        return TrainingRow(
            prompt_ids=self.prompt_ids,
            response_ids=self.response_ids[:tokens],
            loss_mask=self.loss_mask[:tokens],
            logprobs=self.logprobs[:tokens],
            weight_versions=self.weight_versions[:tokens],
            kept_sets=None if self.kept_sets is None else self.kept_sets.head(tokens),
            penalty_starts=None if self.penalty_starts is None else self.penalty_starts[:tokens],
            images=tuple(image for image in self.images if image.start < len(self.prompt_ids) + tokens),
        )


@dataclass(frozen=True)
class AgentRecord:
    """What happened in an episode of a tool loop or an agent, beside its tokens."""

    messages: list[dict[str, Any]] = field(default_factory=list)  # the conversation, as of the policy's last turn
    calls: int = 0  # the tool calls that the policy wrote, valid or not
    invalid_calls: int = 0  # those that could not be parsed, named no tool or had wrong arguments
    tool_errors: int = 0  # those whose tool raised an error
    tool_timeouts: int = 0
    tool_seconds: float = 0.0  # the episode's time outside the engines
    generation_seconds: float = 0.0
    reward_info: dict[str, Any] = field(default_factory=dict)  # the reward function gets it in `extra_info`
    environment_reward: float | None = None  # it is added to the reward function's score
    environment: dict[str, bytes | None] | None = None  # its attributes at the end, pickled, if a reward reads them
    gave_score: bool = False  # the agent scored the episode, in place of the reward function
    retried: bool = False  # the first attempt crashed or was late
    failed: bool = False  # and so did the second


@dataclass(frozen=True)
class Episode:
    """One attempt at a task: one or more training rows, and one reward for them all.

    For example, one of a prompt's `rollout.n` answers is an episode of one row. Episodes of one task form a group,
    and `group` is the task's position in the run.
    """

    group: int
    task: Task
    rows: list[TrainingRow]
    finish_reason: FinishReason  # of the last turn
    num_turns: int = 2  # as verl counts them: the prompt, each turn of the policy and each reply to one
    text: str = ""  # the response, as the reward read it
    grade: Grade = UNGRADED  # a rollout function may give one itself
    agent: AgentRecord | None = None  # None for a single turn
    greedy: bool = False  # it is its group's baseline, and is not trained on

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def has_failed(self) -> bool:
        """Whether its rollout function failed, so that it was never given to the reward."""
        return bool(self.agent and self.agent.failed)

    @cached_property
    def sampled_ids(self) -> list[int]:
        """The tokens that the policy sampled, over all rows. Their number is the episode's length."""
        return [token for row in self.rows for token in compress(row.response_ids, row.loss_mask)]

    @property
    def length(self) -> int | None:
        """The number of sampled tokens. A response that was saved as text has none."""
        return len(self.sampled_ids)

    @property
    def sampled_versions(self) -> list[int]:
        """The version of the weights that sampled each of `sampled_ids`."""
        return [version for row in self.rows for version in compress(row.weight_versions, row.loss_mask)]


Group = list[Episode]  # the episodes of one task
