"""Settings under `actor_rollout_ref.rollout`."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from rlcore.settings.schema.agents import AgentSettings, MultiTurnSettings
from rlcore.settings.schema.kinds import (
    ComputeType,
    Count,
    NonNegative,
    Positive,
    Section,
    Share,
    TopK,
    one_or_more,
    spelled,
)
from rlcore.types import MOST_KEPT_IDS, SamplingParams


class WeightSyncSettings(Section):
    update_weights_bucket_megabytes: Positive = 512
    """The size of the buckets in which weights are sent to the engine. A larger tensor is sent on its own."""


class ValidationSettings(Section):
    n: Count = 1
    """Samples per validation prompt."""
    do_sample: bool | None = None
    """Off: validate with greedy decoding. Unset: the temperature decides."""
    temperature: NonNegative = 0.0
    """The sampling temperature in validation. 0 is greedy."""
    top_p: Share = 1.0
    """Like `rollout.top_p`, for validation."""
    top_k: TopK = -1
    """Like `rollout.top_k`, for validation."""
    max_tokens: Count | None = None
    """The longest validation response, in tokens. Unset: `data.max_response_length`."""

    @property
    def greedy(self) -> bool:
        return self.do_sample is False or self.temperature == 0


class EngineOptions(Section):
    vllm: dict[str, Any] = {}
    """Further arguments for vLLM's `AsyncEngineArgs`. They override those that the run sets."""
    sglang: dict[str, Any] = {}
    """Further arguments for SGLang's `ServerArgs`. They override those that the run sets."""


def _within_stop_limits(strings: list[str]) -> list[str]:
    SamplingParams(max_tokens=1, stop=tuple(strings))  # raises a UserError if not
    return strings


class RolloutSettings(Section):
    name: Annotated[Literal["native", "vllm", "sglang"], spelled(hf="native")] = "native"
    """The [rollout engine](engines.md)."""
    n: Count = 1
    """Samples per prompt."""
    seed: int | None = None
    """A seed for sampling only. It is combined with `trainer.seed`, so a sweep may vary either."""
    temperature: Positive = 1.0
    """The sampling temperature. It also applies to every log-prob in the loss."""
    top_p: Share = 1.0
    """Nucleus sampling: sample from the most likely tokens whose probabilities add up to this."""
    top_k: TopK = -1
    """Sample from this many of the most likely tokens. Below 1: all."""
    repetition_penalty: Positive = 1.0
    """Penalises the tokens of the prompt and of the response so far. SGLang ignores the prompt's tokens."""
    replay_sampling: bool = True
    """Train on [the distribution that was sampled](algorithms.md#top-p-top-k-and-the-repetition-penalty), after
    `top_p`, `top_k` and `repetition_penalty`. Off: on the model's unmodified one, as verl does.
    """
    stop: Annotated[list[str], one_or_more, AfterValidator(_within_stop_limits)] = []
    """Strings that end a turn. The response keeps the token that completes one."""
    ignore_eos: bool = False
    """Always generate `data.max_response_length` tokens."""
    dtype: ComputeType = "bfloat16"
    """The engine's compute dtype. A device without native bfloat16 uses float32."""
    gpu_memory_utilization: Share | None = None
    """The fraction of a worker's memory for the engine's weights and KV cache. Unset: what is free."""
    max_num_seqs: Count = 1024
    """The most responses that one engine generates at once."""
    max_num_batched_tokens: Count = 8192
    """Tokens in one prefill pass. A longer prompt is prefilled in chunks."""
    enforce_eager: bool = False
    """On CUDA, decode with no compilation and no CUDA graphs."""
    speculative_drafts: bool | None = None
    """When few responses are left, the native engine [drafts](engines.md#speculative-drafts) tokens from the group's
    other responses. The samples are the same, up to rounding. Unset: on a GPU, for as long as it pays.
    """
    tensor_model_parallel_size: Count = 1
    """Devices per engine. It must divide the number of workers. The native engine always uses one."""
    free_cache_engine: bool = True
    """The engine sleeps during the update. Off: it keeps its memory, if the update fits beside it."""
    max_logprob_gap: Positive | None = None
    """The [log-prob gap](engines.md#the-guard) between the engine and the trainer that stops the run. Unset: 0.01 if
    both are set to float32, otherwise 0.3.
    """
    max_model_len: Count | None = None
    """The most tokens of a prompt and its response together. A response is truncated there. Unset: no such limit."""
    limit_images: Count | None = None
    """The most images in one prompt. A row with more is an error. Unset: as many as the data has."""
    log_prob_max_token_len_per_gpu: Count | None = None
    """Tokens per micro-batch when the actor computes old log-probs. Unset: as in its update."""
    checkpoint_engine: WeightSyncSettings = WeightSyncSettings()
    engine_kwargs: EngineOptions = EngineOptions()
    val_kwargs: ValidationSettings = ValidationSettings()
    multi_turn: MultiTurnSettings = MultiTurnSettings()
    agent: AgentSettings = AgentSettings()

    @property
    def engine_options(self) -> dict[str, Any]:
        """The `engine_kwargs` of the engine in use, without the nulls that verl's default config has there."""
        return {name: value for name, value in getattr(self.engine_kwargs, self.name, {}).items() if value is not None}

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def replays(self) -> bool:
        """Whether sampling changes the model's distribution, and the trainer makes the same change."""
        return self.replay_sampling and (self.truncates or self.repetition_penalty != 1)

    @property
    def exact_logprobs(self) -> bool:
        """Whether the engine's log-probs are of the same distribution as the trainer's."""
        if self.replay_sampling:
            # Where a kept set is too large to record, vLLM's log-prob can be corrected for top-p alone.
            return self.name != "vllm" or self.top_k <= MOST_KEPT_IDS
        penalises = self.repetition_penalty != 1
        return {"native": True, "vllm": not (self.truncates or penalises), "sglang": not penalises}[self.name]

    def fit_sequence(self, tokens: int) -> int:
        """Caps `tokens`, the length of a prompt and its response, at `max_model_len`."""
        return min(tokens, self.max_model_len or tokens)

    def engine_devices(self, workers_on_node: int) -> int:
        """Returns the number of devices per engine, given that an engine must stay on one node."""
        return 1 if self.name == "native" else math.gcd(self.tensor_model_parallel_size, workers_on_node)
