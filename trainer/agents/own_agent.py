"""A user's own agent: `async def run(task, client)`, from the file that `rollout.agent.path` names."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from rlcore.errors import UserError, suggest
from rlcore.rewards.grades import grade_from
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.tools.runner import UserCodeRunner
from rlcore.user_code import load_module
from trainer.agents.attempt import Attempt
from trainer.endpoint.interface import ChatTurn, Message
from trainer.endpoint.server import ChatEndpoint


class AgentClient:
    """The model, for one episode. Give `base_url` and `api_key` to an OpenAI client, or call `chat`."""

    def __init__(self, chat: Callable[..., Awaitable[ChatTurn]], base_url: str, api_key: str) -> None:
        self._chat = chat
        self.base_url = base_url
        self.api_key = api_key

    async def chat(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Message:
        """Returns the assistant's next message, in OpenAI's form.

        Raises `TokenLimitReached` if the episode has no room left. Unless the agent catches that, the episode ends
        there, as a truncated one.
        """
        stop_strings = [stop] if isinstance(stop, str) else list(stop or ())
        turn = await self._chat(deepcopy(messages), deepcopy(tools), max_tokens, stop_strings)
        return turn.message


class OwnAgent:
    def __init__(self, path: str, name: str, runner: UserCodeRunner, on_overridden: Callable[[str], None]) -> None:
        with runner.as_shared_loop():
            module = load_module(path, "agent file", f"{ROLLOUT}.agent.path")
        function = getattr(module, name, None)
        if not callable(function):
            defined = [own for own, value in vars(module).items() if inspect.isfunction(value)]
            raise UserError(
                f"{path} has no function {name}.{suggest(name, defined)} "
                f"Define `async def {name}(task, client)`, or set {ROLLOUT}.agent.name."
            )
        try:
            inspect.signature(function).bind(None, None)
        except TypeError:
            raise UserError(f"{name} in {path} must take two arguments: `async def {name}(task, client)`.") from None
        self._function = function
        self._runner = runner
        self._endpoint = ChatEndpoint(on_overridden)

    @contextmanager
    def serving(self, events: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Runs the OpenAI-compatible endpoint on `events`, the loop on which the episodes run."""
        asyncio.run_coroutine_threadsafe(self._endpoint.start(), events).result()
        try:
            yield
        finally:
            asyncio.run_coroutine_threadsafe(self._endpoint.close(), events).result()

    async def __call__(self, attempt: Attempt) -> None:
        task = attempt.task
        policy = attempt.policy
        known = {"data_source": task.data_source, "ground_truth": task.ground_truth, "extra_info": task.extra_info}
        row = deepcopy(task.columns | known | {"prompt": attempt.prompt})
        with self._endpoint.episode(policy.chat, policy.sampling) as api_key:
            client = AgentClient(attempt.from_any_loop(policy.chat), self._endpoint.base_url, api_key)
            result = await self._runner.call(self._function, row, client)
        if result is not None:
            attempt.grade = grade_from(result)
