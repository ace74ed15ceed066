"""A `Chat` that plays a script, and an endpoint to serve it."""

import asyncio
import functools
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest

from rlcore.types import SamplingParams
from trainer.endpoint.interface import ChatTurn
from trainer.endpoint.server import ChatEndpoint

openai = pytest.importorskip("openai")

SAMPLING = SamplingParams(max_tokens=64, temperature=0.7)
QUESTION = [{"role": "user", "content": "What is 6 times 7?"}]
SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "multiply", "description": "Multiplies.", "parameters": SCHEMA}}


def call(id, name="multiply", arguments='{"a": 6,  "b":7}'):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def turn(content, finish_reason="stop", **fields):
    return ChatTurn({"role": "assistant", "content": content, **fields}, [], finish_reason, 11, 5)


ANSWER = turn("42")
# Every shape of an assistant's message.
TURNS = [
    turn("Forty-two,\n\nor 四十二. \u2028"),
    turn(""),
    turn(None),
    turn(None, tool_calls=[call("call_1")]),
    turn("", tool_calls=[call("call_1")]),
    turn("42", reasoning_content=""),
    turn(None, reasoning_content="Hmm.", tool_calls=[call("call_1")]),
    turn(" Let me see.\n", reasoning_content="\nUse the tool.\n", tool_calls=[call("call_1"), call("call_2")]),
]


class Wait:
    """A step of a script that lasts until it is cancelled."""

    def __init__(self):
        self.started = asyncio.Event()
        self.cancelled = asyncio.Event()

    async def __call__(self):
        self.started.set()
        try:
            await asyncio.Future()
        finally:
            self.cancelled.set()


class ScriptedChat:
    """Each step is a turn, an exception or an async function. The last step repeats."""

    def __init__(self, *steps):
        self.steps = steps or [ANSWER]
        self.calls = []

    async def __call__(self, messages, tools, max_tokens, stop):
        step = self.steps[min(len(self.calls), len(self.steps) - 1)]
        self.calls.append(SimpleNamespace(messages=messages, tools=tools, max_tokens=max_tokens, stop=stop))
        if isinstance(step, BaseException):
            raise step
        return await step() if callable(step) else step


def in_event_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 120))

    return run


@asynccontextmanager
async def serving(*steps, sampling=SAMPLING):
    """One open episode, with a client that fails on any reply that departs from OpenAI's types."""
    overridden = []
    chat = ScriptedChat(*steps)
    endpoint = ChatEndpoint(overridden.append)
    await endpoint.start()
    try:
        with endpoint.episode(chat, sampling) as key:
            http_client = openai.DefaultAsyncHttpxClient(verify=False, trust_env=False)  # certificates load slowly
            client = openai.AsyncOpenAI(
                base_url=endpoint.base_url, api_key=key, http_client=http_client, _strict_response_validation=True
            )
            async with client:
                yield SimpleNamespace(
                    endpoint=endpoint,
                    base_url=endpoint.base_url,
                    api_key=key,
                    client=client,
                    calls=chat.calls,
                    overridden=overridden,
                )
    finally:
        await endpoint.close()


async def post(served, path="/chat/completions", headers=None, **body):
    """The status and the JSON of the reply to a request that OpenAI's client would not send."""
    headers = {"Authorization": f"Bearer {served.api_key}", **(headers or {})}
    async with aiohttp.request("POST", served.base_url + path, headers=headers, **body) as response:
        return response.status, await response.json()
