"""The SandboxFusion client, against a mock server."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlcore.errors import UserError
from rlcore.sandbox import RunResult, SandboxError, fusion, open_sandbox, python_tool
from rlcore.settings.schema.reward import SandboxSettings
from tests.rlcore.sandbox.support import finished, fusion_server


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(fusion, "FIRST_WAIT_SECONDS", 0.001)


def remote(url, **settings):
    return open_sandbox(SandboxSettings(url=url, **settings))


def test_a_request_has_the_program_its_limits_and_the_login():
    with fusion_server(lambda _: finished("out", return_code=3)) as server:
        result = remote(server.url.replace("//", "//me:pw@"), memory_limit_mb=77).run("code", "in", 2.5)
    assert result == RunResult("out", "", 3)
    limits = {"run_timeout": 2.5, "memory_limit_MB": 77}
    address = {"path": "/run_code", "login": "Basic bWU6cHc="}
    assert server.requests == [{"language": "python", "code": "code", "stdin": "in"} | limits | address]


def test_a_busy_server_is_asked_again_and_a_timeout_is_the_programs():
    replies = iter([504, 429, finished(return_code=None, status="TimeLimitExceeded")])
    with fusion_server(lambda _: next(replies)) as server:
        assert remote(server.url).run("code").exceeded == "time"


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (404, "HTTP status 404"),
        (503, "HTTP status 503"),
        (b"<html>", "no result"),
        ([], "no result"),
        ({"status": "Success", "run_result": None}, "no result"),
        ({"status": "SandboxError", "message": "disk full"}, "disk full"),
    ],
)
def test_a_broken_server_raises_and_its_secrets_are_not_shown(reply, words):
    with fusion_server(lambda _: reply) as server:
        sandbox = remote(server.url.replace("//", "//me:SECRET@") + "?key=SECRET")
        with pytest.raises(SandboxError, match=words):
            python_tool(sandbox, 1)("1")
        with pytest.raises(UserError, match=words) as refusal:
            sandbox.check()
    assert "SECRET" not in str(refusal.value)


def test_a_server_that_refuses_or_hangs_raises(monkeypatch):
    monkeypatch.setattr(fusion, "ANSWER_SECONDS", 0.05)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        sandbox = remote(f"http://127.0.0.1:{server.getsockname()[1]}/run_code")
        with pytest.raises(UserError, match=r"does not answer.*refused"):
            sandbox.check()
        server.listen()
        with pytest.raises(SandboxError, match=r"does not answer.*timed out"):
            sandbox.run("code", timeout_seconds=0.05)


@pytest.mark.parametrize("url", ["run_code", "file:///run_code", "http://", "http://[", "http://127.0.0.1:port"])
def test_a_malformed_address_is_refused(url):
    with pytest.raises(UserError, match="no HTTP address"):
        remote(url).check()


def test_no_more_than_max_concurrent_programs_run_at_once():
    pair = threading.Barrier(2, timeout=30)
    running = []
    counts = []

    def answer(_):
        running.append(None)
        pair.wait()
        time.sleep(0.02)
        counts.append(len(running))
        running.pop()
        return finished()

    with fusion_server(answer) as server, ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda _: remote(server.url, max_concurrent=2).run("code"), range(6)))
    assert max(counts) == 2
