"""The HTTP server, which gives each request to the episode whose key it bears."""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from aiohttp import web

from rlcore.types import SamplingParams
from trainer.endpoint import chat_completions, responses
from trainer.endpoint.interface import Chat, ChatTurn, TokenLimitReached
from trainer.endpoint.overrides import overridden_parameters
from trainer.endpoint.parsing import MODEL_NAME, Json, TurnRequest, parse_body

MAX_REQUEST_MIB = 32  # a million tokens are about 4 MiB of text

_HOST = "127.0.0.1"
_BACKLOG = 4096  # all the episodes of a step may connect at once


class _Api(Protocol):
    """A module that translates one of OpenAI's APIs."""

    def parse(self, body: Json) -> TurnRequest: ...

    def reply(self, request: TurnRequest, turns: list[ChatTurn]) -> Json: ...

    def stream(self, request: TurnRequest, turns: list[ChatTurn]) -> Iterator[str]: ...


_APIS: dict[str, _Api] = {"/v1/chat/completions": chat_completions, "/v1/responses": responses}


@dataclass
class _OpenEpisode:
    chat: Chat
    sampling: SamplingParams
    in_flight: set[asyncio.Task[web.Response]] = field(default_factory=set)
    undelivered: dict[bytes, list[ChatTurn]] = field(default_factory=dict)  # by the hash of the request's body

    async def take_turns(self, request: TurnRequest, body_hash: bytes) -> list[ChatTurn]:
        """Samples the request's `n` turns.

        If the client leaves, those that had finished are already recorded. Its retry gets them, and samples the rest.
        """
        turns = self.undelivered.pop(body_hash, [])
        if surplus := turns[request.n :]:
            self.undelivered[body_hash] = surplus
            del turns[request.n :]

        async def take_turn() -> None:
            turns.append(await self.chat(list(request.messages), request.tools, request.max_tokens, request.stop))

        tasks = [asyncio.create_task(take_turn()) for _ in range(request.n - len(turns))]
        try:
            await asyncio.gather(*tasks)
        except BaseException:
            for task in tasks:
                task.cancel()
            if turns:
                self.undelivered.setdefault(body_hash, []).extend(turns)
            raise
        return turns


class ChatEndpoint:
    """Serves all open episodes on one loopback port. Call every method on the same event loop.

    `on_overridden` gets the name of each parameter that a request sets in vain, every time that one does.
    The server sets no deadline on a turn, which may wait for minutes while an engine sleeps.
    """

    def __init__(self, on_overridden: Callable[[str], None]) -> None:
        self._on_overridden = on_overridden
        self._episodes: dict[str, _OpenEpisode] = {}  # by key
        self._runner: web.AppRunner | None = None

    async def start(self) -> None:
        app = web.Application(client_max_size=MAX_REQUEST_MIB * 2**20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        silent = logging.Logger(__name__)
        silent.disabled = True  # aiohttp logs a header that it cannot parse, and that may hold a key
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,  # when the client disconnects
            auto_decompress=False,  # aiohttp would inflate a body even to discard it
            access_log=None,
            logger=silent,
            shutdown_timeout=1,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, _HOST, port=0, backlog=_BACKLOG).start()

    async def close(self) -> None:
        for key in list(self._episodes):
            self._end_episode(key)
        runner, self._runner = self._runner, None
        if runner is not None:
            await runner.cleanup()

    @property
    def base_url(self) -> str:
        if self._runner is None:
            raise RuntimeError("The endpoint has no address, since it is not running.")
        host, port = self._runner.addresses[0]
        return f"http://{host}:{port}/v1"

    @contextmanager
    def episode(self, chat: Chat, sampling: SamplingParams) -> Iterator[str]:
        """Gives a new API key, whose requests go to `chat`. Leaving the block ends the key and cancels its turns."""
        key = f"sk-{secrets.token_hex(24)}"
        self._episodes[key] = _OpenEpisode(chat, sampling)
        try:
            yield key
        finally:
            self._end_episode(key)

    def _end_episode(self, key: str) -> None:
        if episode := self._episodes.pop(key, None):
            for task in episode.in_flight:
                task.cancel()

    async def _handle(self, request: web.Request) -> web.Response:
        response = await self._respond_while_open(request)
        # A connection serves one request. So none goes stale while a tool runs, and a client that an agent never
        # closes leaves none open.
        response.force_close()
        return response

    async def _respond_while_open(self, request: web.Request) -> web.Response:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        episode = self._episodes.get(key) if scheme.lower() == "bearer" else None
        if episode is None:
            message = "The API key is not that of an open episode. Use client.api_key, which lasts for one episode."
            return _error(401, message, "invalid_api_key")
        task = asyncio.create_task(self._respond(request, episode))
        episode.in_flight.add(task)
        try:
            return await task
        except asyncio.CancelledError:
            if request.task.cancelling():  # the client has gone
                raise
            if key in self._episodes:
                return _error(500, "The turn was cancelled.")
            return _error(401, "The episode ended before this request was answered.", "invalid_api_key")
        except TokenLimitReached as error:
            return _error(400, str(error) or "The episode has no room for another turn.", "context_length_exceeded")
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"The request is larger than {MAX_REQUEST_MIB} MiB. Shorten the messages.")
        except ValueError as error:
            return _error(400, str(error))
        except Exception as error:
            return _error(500, f"The turn failed with {type(error).__name__}: {error}")
        finally:
            episode.in_flight.discard(task)

    async def _respond(self, request: web.Request, episode: _OpenEpisode) -> web.Response:
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "rlcore"}
            return web.json_response({"object": "list", "data": [model]})
        api = _APIS.get(request.path)
        if api is None or request.method != "POST":
            served = ", ".join(f"POST {path}" for path in _APIS)
            return _error(404, f"This endpoint serves only {served} and GET /v1/models.", "unknown_url")
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            return _error(415, "Compressed requests are not accepted. Send the JSON with no Content-Encoding.")

        data = await request.read()
        turn_request = api.parse(parse_body(data))
        for name in overridden_parameters(turn_request, episode.sampling):
            self._on_overridden(name)
        turns = await episode.take_turns(turn_request, hashlib.sha256(data).digest())
        if turn_request.stream:
            return web.Response(text="".join(api.stream(turn_request, turns)), content_type="text/event-stream")
        return web.json_response(api.reply(turn_request, turns))


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return web.json_response(
        {"error": {"message": message, "type": kind, "param": None, "code": code}},
        status=status,
        headers={"x-should-retry": "false"},  # OpenAI's clients obey this
    )
