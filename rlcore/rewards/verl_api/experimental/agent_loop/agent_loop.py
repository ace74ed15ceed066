"""Stands in for `verl.experimental.agent_loop.agent_loop`, with the methods of verl 0.5 to 0.9.1 for text."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from pydantic import BaseModel

from rlcore.tools.signatures import accepted

Messages = list[dict[str, Any]]
LoopClass = TypeVar("LoopClass", bound=type)
AsyncLLMServerManager = Any  # loops import it for their type hints

_agent_loop_registry: dict[str, dict[str, str]] = {}


class AgentLoopMetrics(BaseModel):
    generate_sequences: float = 0.0
    tool_calls: float = 0.0
    compute_score: float = 0.0
    num_preempted: int = -1


class AgentLoopOutput(BaseModel):
    """One training row. `response_mask` is 1 for each token that the model sampled, and 0 for the others."""

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    response_logprobs: list[float] | None = None
    routed_experts: Any = None
    multi_modal_data: dict[str, Any] | None = None
    reward_score: float | None = None
    num_turns: int = 0
    metrics: AgentLoopMetrics = AgentLoopMetrics()
    extra_fields: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] | None = None
    mm_processor_output: Any = None


@dataclass
class DictConfigWrap:
    config: Any


_DummyConfig = DictConfigWrap  # its name in verl 0.5 and 0.6


@dataclass
class ToolListWrap:
    tools: list[Any]


@dataclass(frozen=True)
class MergeResult:
    token_ids: list[int]  # the whole sequence
    appended_token_count: int


Merged = tuple[MergeResult, list[int], list[float] | None]  # with the response's mask and log-probs


def register(agent_name: str) -> Callable[[LoopClass], LoopClass]:
    """Makes a loop class the one for rows with this `agent_name`."""

    def add(loop_class: LoopClass) -> LoopClass:
        _agent_loop_registry[agent_name] = {"_target_": f"{loop_class.__module__}.{loop_class.__qualname__}"}
        return loop_class

    return add


class AgentLoopBase(ABC):
    """One episode, which samples with `self.server_manager.generate`."""

    _class_initialized = False

    def __init__(
        self,
        trainer_config: DictConfigWrap,
        server_manager: Any,
        tokenizer: Any,
        processor: Any = None,
        dataset_cls: Any = None,
        data_config: DictConfigWrap | None = None,
        hf_model_type: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.config = trainer_config.config
        self.rollout_config = self.config.actor_rollout_ref.rollout
        self.data_config = data_config.config if data_config else self.config.data
        self.server_manager = server_manager
        self.tokenizer = tokenizer
        self.processor = processor
        self.dataset_cls = dataset_cls
        self.apply_chat_template_kwargs = dict(self.data_config.get("apply_chat_template_kwargs") or {})
        self.mm_processor_kwargs: dict[str, Any] = {}
        shared = {"config": self.config, "tokenizer": tokenizer, "processor": processor}
        self.init_class(**accepted(self.init_class, kwargs | shared))

    @classmethod
    def init_class(cls, *args: Any, **kwargs: Any) -> None:
        """Loops for verl 0.5 and 0.6 override it, for the set-up that their instances share."""
        cls._class_initialized = True

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The event loop of whichever method asks. `run` need not have the constructor's."""
        return asyncio.get_running_loop()

    @loop.setter  # noqa: B027
    def loop(self, loop: asyncio.AbstractEventLoop) -> None:
        """Subclasses store the running loop here, which the property gives anyway."""

    @abstractmethod
    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        """`kwargs` are the row's columns, with its messages as `raw_prompt`."""

    @cached_property
    def system_prompt(self) -> list[int]:
        """The tokens that the chat template puts before the first message, such as its default system prompt."""
        message = {"role": "user", "content": ""}
        once = self._encode(self._render([message], add_generation_prompt=False))
        twice = self._encode(self._render([message, message], add_generation_prompt=False))
        return once[: 2 * len(once) - len(twice)]

    async def process_multi_modal_info(self, messages: Messages) -> dict[str, Any]:
        """The images, videos and sounds of the messages. Prompts here are text."""
        return {}

    process_vision_info = process_multi_modal_info

    # Loops that began as copies of verl's own call these three on text as well.
    def _get_mm_processor_kwargs(self, audio_data: Any = None) -> dict[str, Any]:
        return {}

    def _assert_mm_supported(self, has_multi_modal: bool) -> None:
        if has_multi_modal:
            raise ValueError("The loop has images, videos or sounds, and the model reads only text.")

    def build_sglang_video_payload(self, videos: Any, mm_inputs: Any) -> None:
        self._assert_mm_supported(bool(videos))

    async def apply_chat_template(
        self, messages: Messages, tools: Any = None, remove_system_prompt: bool = False, **media: Any
    ) -> list[int]:
        """The messages' tokens, followed by the start of the model's turn."""
        ids = self._encode(self._render(messages, tools))
        return ids[len(self.system_prompt) :] if remove_system_prompt else ids

    async def ct_build_initial_tokens(self, messages: Messages, tools: Any = None, **media: Any) -> list[int]:
        """The prompt's tokens, without their start if there are more than `data.max_prompt_length`."""
        return self._encode(self._render(messages, tools))[-self.rollout_config.prompt_length :]

    async def ct_merge_assistant_token(
        self,
        runtime_token_ids: list[int],
        assistant_token_ids: list[int],
        response_mask: list[int],
        response_logprobs: list[float] | None = None,
        assistant_logprobs: list[float] | None = None,
    ) -> Merged:
        """Appends sampled tokens to the sequence."""
        count = len(assistant_token_ids)
        new_logprobs = assistant_logprobs or [0.0] * count
        logprobs = None if response_logprobs is None else [*response_logprobs, *new_logprobs]
        return MergeResult([*runtime_token_ids, *assistant_token_ids], count), response_mask + [1] * count, logprobs

    async def ct_merge_context_msg(
        self,
        previous_messages: Messages,
        updated_messages: Messages,
        runtime_token_ids: list[int],
        response_mask: list[int],
        response_logprobs: list[float] | None = None,
        tools: Any = None,
    ) -> Merged:
        """Appends the new messages, and the start of the model's next turn, as masked tokens."""
        ids = self._new_tokens(previous_messages, updated_messages, runtime_token_ids[-1], tools)
        logprobs = None if response_logprobs is None else response_logprobs + [0.0] * len(ids)
        return MergeResult([*runtime_token_ids, *ids], len(ids)), response_mask + [0] * len(ids), logprobs

    def _new_tokens(self, previous: Messages, updated: Messages, last_id: int, tools: Any) -> list[int]:
        """What the template writes after the sampled turn, which is the last of `previous` and ends in `last_id`."""
        if len(updated) == len(previous):
            return []
        closed = self._render(previous, tools, add_generation_prompt=False)
        continued = self._render(updated, tools)
        end_token = self.tokenizer.decode([last_id])
        if last_id in self.tokenizer.added_tokens_decoder and closed.rstrip().endswith(end_token):
            # A template may rewrite earlier turns once others follow, so the place is found by counting their ends.
            parts = continued.split(end_token, closed.count(end_token))
            if len(parts) > closed.count(end_token):
                return self._encode(parts[-1])
        # The turn has not been closed as the template would, so all that follows its content is new.
        mark = "The-end-of-the-sampled-turn"
        marked = [*previous[:-1], {"role": previous[-1]["role"], "content": mark}, *updated[len(previous) :]]
        ids = self._encode(self._render(marked, tools).rpartition(mark)[2])
        return (
            ids[1:] if last_id in self.tokenizer.all_special_ids and ids[0] in self.tokenizer.all_special_ids else ids
        )

    def _render(self, messages: Messages, tools: Any = None, add_generation_prompt: bool = True) -> str:
        fixed = {"tools": tools or None, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        return str(self.tokenizer.apply_chat_template(messages, **self.apply_chat_template_kwargs | fixed))

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))
