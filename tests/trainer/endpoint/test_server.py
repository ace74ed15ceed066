import asyncio
import gzip
import io
import json
import logging
import resource
from contextlib import ExitStack, asynccontextmanager
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest

from tests.trainer.endpoint.scripted import (
    ANSWER,
    QUESTION,
    SAMPLING,
    ScriptedChat,
    Wait,
    in_event_loop,
    openai,
    post,
    serving,
    turn,
)
from trainer.endpoint.interface import TokenLimitReached
from trainer.endpoint.server import MAX_REQUEST_MIB


def ask(client, **arguments):
    return client.chat.completions.create(model="any", messages=QUESTION, **arguments)


@asynccontextmanager
async def sending_only_headers(served, key):
    address = urlsplit(served.base_url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    headers = f"Host: localhost\r\nAuthorization: Bearer {key}\r\nContent-Length: 1000\r\n"
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n".encode())
    try:
        yield reader
    finally:
        writer.close()


@in_event_loop
async def test_it_listens_on_loopback_alone_and_leaves_no_socket_open():
    def sockets(port):
        return [each for each in psutil.Process().net_connections() if each.laddr.port == port]

    async with serving() as served:
        port = urlsplit(served.base_url).port
        await ask(served.client)
        await asyncio.sleep(0.01)
        assert served.base_url == f"http://127.0.0.1:{port}/v1"
        assert [(each.laddr.ip, each.status) for each in sockets(port)] == [("127.0.0.1", "LISTEN")]
    assert sockets(port) == []


@in_event_loop
async def test_a_key_reaches_its_own_episode_until_that_ends():
    async with serving() as served:
        with served.endpoint.episode(ScriptedChat(turn("other")), SAMPLING) as key:
            other = served.client.with_options(api_key=key)
            assert (await ask(other)).choices[0].message.content == "other"
        assert (await ask(served.client)).choices[0].message.content == "42"
        with pytest.raises(openai.AuthenticationError) as raised:
            await ask(other)
        assert raised.value.code == "invalid_api_key"
        assert key not in str(raised.value)
        for header in ("", "Bearer ", served.api_key, f"Basic {served.api_key}", f"Bearer {served.api_key[:-1]}"):
            status, _ = await post(served, headers={"Authorization": header}, json={"messages": QUESTION})
            assert status == 401
    assert len(served.calls) == 1


@in_event_loop
async def test_a_wrong_key_is_refused_before_the_body_is_sent():
    async with serving() as served, sending_only_headers(served, "wrong") as reader:
        assert b"401" in await reader.readline()


@in_event_loop
async def test_the_end_of_an_episode_ends_its_requests():
    wait = Wait()
    async with serving() as served:
        with ExitStack() as episode:
            key = episode.enter_context(served.endpoint.episode(ScriptedChat(wait), SAMPLING))
            async with sending_only_headers(served, key) as reader:
                request = asyncio.create_task(ask(served.client.with_options(api_key=key)))
                await wait.started.wait()
                episode.close()
                assert b"401" in await reader.readline()
        with pytest.raises(openai.AuthenticationError, match="episode ended"):
            await request
        assert wait.cancelled.is_set()


@in_event_loop
async def test_a_turn_whose_tokens_arrive_as_the_episode_ends_does_not_go_on():
    started = asyncio.Event()
    tokens = asyncio.Event()
    recorded = []

    async def sample():
        started.set()
        await tokens.wait()
        recorded.append(ANSWER)
        return ANSWER

    async with serving() as served:
        with served.endpoint.episode(ScriptedChat(sample), SAMPLING) as key:
            request = asyncio.create_task(ask(served.client.with_options(api_key=key)))
            await started.wait()
            tokens.set()
        with pytest.raises(openai.AuthenticationError):
            await request
    assert recorded == []


@in_event_loop
async def test_closing_the_endpoint_ends_its_requests():
    wait = Wait()
    async with serving(wait) as served:
        request = asyncio.create_task(ask(served.client))
        await wait.started.wait()
        await served.endpoint.close()
        assert wait.cancelled.is_set()
        with pytest.raises(openai.AuthenticationError):
            await request


@pytest.mark.parametrize("stream", [False, True])
@in_event_loop
async def test_a_client_that_leaves_cancels_its_turn(stream):
    wait = Wait()
    async with serving(wait) as served:
        request = asyncio.create_task(ask(served.client, stream=stream))
        await wait.started.wait()
        assert not wait.cancelled.is_set()
        request.cancel()
        await wait.cancelled.wait()


@in_event_loop
async def test_the_retry_after_a_timeout_samples_only_the_turns_that_had_not_finished():
    wait = Wait()
    async with serving(turn("first"), wait, turn("second"), turn("new")) as served:
        completion = await ask(served.client, n=2, timeout=openai.Timeout(60, read=0.5))
        assert wait.cancelled.is_set()
        assert [choice.message.content for choice in completion.choices] == ["first", "second"]
        assert len(served.calls) == 3
        completion = await ask(served.client, n=2)
        assert [choice.message.content for choice in completion.choices] == ["new", "new"]


@pytest.mark.parametrize(
    ("error", "status", "code", "message"),
    [
        (TokenLimitReached(), 400, "context_length_exceeded", "no room"),
        (ValueError("Roles must alternate."), 400, None, "Roles must alternate."),
        (KeyError("engine"), 500, None, "KeyError: 'engine'"),
        (TimeoutError("engine"), 500, None, "TimeoutError: engine"),
        (asyncio.CancelledError(), 500, None, "cancelled"),
    ],
)
@in_event_loop
async def test_an_error_of_the_chat_reaches_the_client_and_is_not_retried(error, status, code, message):
    async with serving(error) as served:
        with pytest.raises(openai.APIStatusError, match=message) as raised:
            await ask(served.client, stream=True)
    assert (raised.value.status_code, raised.value.code) == (status, code)
    assert len(served.calls) == 1


@in_event_loop
async def test_one_failed_choice_cancels_the_others():
    wait = Wait()
    async with serving(wait, TokenLimitReached()) as served:
        with pytest.raises(openai.BadRequestError):
            await ask(served.client, n=2)
        assert wait.cancelled.is_set()


@in_event_loop
async def test_the_size_of_a_request_is_limited():
    largest = json.dumps({"messages": QUESTION}).encode().ljust(MAX_REQUEST_MIB * 2**20)
    async with serving() as served:
        assert (await post(served, data=io.BytesIO(largest)))[0] == 200
        for chunked in (None, True):
            status, reply = await post(served, data=io.BytesIO(largest + b" "), chunked=chunked)
            assert status == 413
            assert "32 MiB" in reply["error"]["message"]
        status, _ = await post(served, data=gzip.compress(largest + b" ", 1), headers={"Content-Encoding": "gzip"})
        assert status == 415
    assert len(served.calls) == 1


@in_event_loop
async def test_a_body_that_is_not_usable_json_gets_a_400():
    def with_metadata(text):
        return f'{{"messages": {json.dumps(QUESTION)}, "metadata": {text}}}'.encode()

    bad_values = ["NaN", '"\\ud800"', "[" * 210 + "]" * 210, "[" * 100_000]
    async with serving() as served:
        assert (await post(served, data=with_metadata("[" * 190 + "]" * 190)))[0] == 200
        for data in [b"", b"{", b"[]", b'"\xff"', *map(with_metadata, bad_values)]:
            status, reply = await post(served, data=data)
            assert status == 400
            assert "The request's body" in reply["error"]["message"]


@in_event_loop
async def test_another_path_gets_a_404_that_says_what_is_served():
    async with serving() as served:
        with pytest.raises(openai.NotFoundError, match="POST /v1/chat/completions, POST /v1/responses and GET"):
            await served.client.embeddings.create(model="any", input="Hi")
        with pytest.raises(openai.NotFoundError):
            await served.client.get("/responses", cast_to=object)


def test_nothing_is_logged_or_printed(caplog, capfd):
    @in_event_loop
    async def misbehave():
        async with serving(RuntimeError("broken")) as served:
            assert (await post(served, json={"messages": QUESTION}))[0] == 500
            async with sending_only_headers(served, served.api_key + "\0") as reader:
                assert b"400" in await reader.readline()
            async with sending_only_headers(served, served.api_key):
                await asyncio.sleep(0.01)

    caplog.set_level(logging.INFO)
    misbehave()
    assert caplog.records == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@in_event_loop
async def test_thousands_of_episodes_wait_at_once():
    count = 3000
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 3 * count:
        pytest.skip("needs a higher `ulimit -n`")
    everyone = asyncio.Barrier(count)

    async def episode(served, session, number):
        async def sample():
            await everyone.wait()
            return turn(str(number))

        with served.endpoint.episode(ScriptedChat(sample), SAMPLING) as key:
            url = f"{served.base_url}/chat/completions"
            headers = {"Authorization": f"Bearer {key}"}
            async with session.post(url, json={"messages": QUESTION}, headers=headers) as response:
                return int((await response.json())["choices"][0]["message"]["content"])

    async with serving() as served, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        answers = await asyncio.gather(*(episode(served, session, number) for number in range(count)))
    assert answers == list(range(count))
