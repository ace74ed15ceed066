"""What a verl agent loop gets as its `server_manager`."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from rlcore.rewards.verl_api.workers.rollout.replica import TokenOutput
from rlcore.tools.loop_rows import LoopOutputError
from rlcore.turns import Turn
from rlcore.types import Completion

Generate = Callable[..., Awaitable[Completion]]  # generate(prompt_ids, max_tokens=None, stop=(), stop_ids=())

# These end a response, or say what is returned. Any other parameter could change which tokens are drawn.
_ON_POLICY = frozenset(
    {"max_tokens", "max_new_tokens", "stop", "stop_token_ids", "logprobs", "return_logprob"}
    | {"include_stop_str_in_output", "no_stop_trim", "skip_special_tokens", "spaces_between_special_tokens"}
)


class RecordingServer:
    """Samples for one episode with the run's own sampling parameters, and keeps each turn."""

    def __init__(
        self,
        generate: Generate,
        sampling_params: Mapping[str, Any],
        on_overridden: Callable[[str], None],
        returns_bare_ids: bool,
    ) -> None:
        self.turns: list[Turn] = []
        self._generate = generate
        self._sampling_params = dict(sampling_params)
        self._on_overridden = on_overridden
        self._returns_bare_ids = returns_bare_ids  # as verl 0.5 does

    async def generate(
        self,
        request_id: str | None = None,
        *,
        prompt_ids: Any,
        sampling_params: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> TokenOutput | list[int]:
        if any(kwargs.get(name) for name in ("image_data", "video_data", "audio_data")):
            raise LoopOutputError("generate was given images, videos or sounds, and the model reads only text.")
        if isinstance(prompt_ids, Mapping):  # what `apply_chat_template` returns since transformers 5
            prompt_ids = prompt_ids["input_ids"]
        asked = {name: value for name, value in (sampling_params or {}).items() if value is not None}
        for name, value in asked.items():
            if name not in _ON_POLICY and value != self._sampling_params.get(name):
                self._on_overridden(name)
        stop = asked.get("stop", ())
        ids = [int(token) for token in prompt_ids]
        completion = await self._generate(
            ids,
            max_tokens=asked.get("max_tokens", asked.get("max_new_tokens")),
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            stop_ids=[int(token) for token in asked.get("stop_token_ids", ())],
        )
        self.turns.append(Turn(ids, completion))
        if self._returns_bare_ids:
            return list(completion.token_ids)
        return TokenOutput(
            token_ids=completion.token_ids,
            log_probs=completion.logprobs,
            stop_reason="aborted" if completion.finish_reason == "abort" else "completed",
        )
