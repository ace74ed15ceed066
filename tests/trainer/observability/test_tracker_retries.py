"""A tracker that does not start at first."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from tests.support.settings import settings_of
from trainer.observability import tracking
from trainer.observability.console import Log
from trainer.observability.messages import showing_messages
from trainer.observability.trackers import TRACKERS
from trainer.observability.tracking import Tracking

PROJECT = {"id": "1", "name": "project", "entity": {"id": "1", "name": "user"}}
# One reply serves all of the client's GraphQL queries, since each reads only its own field.
REPLY = {
    "viewer": {"id": "1", "entity": "user", "username": "user"},
    "upsertBucket": {"bucket": {"id": "1", "name": "id", "displayName": "run", "project": PROJECT}},
    "createRunFiles": {"runID": "id", "uploadHeaders": [], "files": []},
}


class WandbServer(ThreadingHTTPServer):
    """Refuses to start a run until `is_up` is set, and keeps the rows that it is sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), WandbHandler)
        self.is_up = threading.Event()
        self.has_refused = threading.Event()
        self.has_started_run = threading.Event()
        self.rows = []


class WandbHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        status = 200
        if self.path.endswith("/file_stream"):
            history = (json.loads(body).get("files") or {}).get("wandb-history.jsonl", {})
            self.server.rows += [json.loads(line) for line in history.get("content", [])]
        elif b"RunResumeStatus" in body and not self.server.is_up.is_set():
            status = 400  # the client itself retries a 5xx until its own timeout, which would slow the test
            self.server.has_refused.set()
        elif b"UpsertBucket" in body:
            self.server.has_started_run.set()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"data": REPLY}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path))
        yield server
        server.shutdown()


def test_wandb_gets_every_step_once_its_server_is_back(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tracking, "FIRST_RETRY_SECONDS", 0.01)
    with showing_messages(print), Tracking(settings_of("trainer.logger=wandb"), tmp_path, Log(), "id") as trackers:
        trackers.start(2, [(1, {"x": 10})])
        assert server.has_refused.wait(60)
        trackers.log(2, {"x": 20})
        server.is_up.set()
        assert server.has_started_run.wait(60)
        trackers.log(3, {"x": 30})
    assert [(row["_step"], row["x"]) for row in server.rows] == [(1, 10), (2, 20), (3, 30)]
    output = capsys.readouterr().out
    assert output.count("[tracker_failed]") == 1 and "Logging to wandb" in output


@pytest.mark.parametrize("last_attempt_works", [True, False])
def test_the_end_of_the_run_brings_one_last_attempt(tmp_path, monkeypatch, capsys, last_attempt_works):
    tracker = mock.Mock()
    attempts = []
    has_failed = threading.Event()

    def open_tracker(*_):
        attempts.append(None)
        if has_failed.is_set() and last_attempt_works:
            return tracker
        has_failed.set()
        raise ConnectionError("no route")

    monkeypatch.setitem(TRACKERS, "wandb", open_tracker)
    monkeypatch.setattr(tracking, "FIRST_RETRY_SECONDS", 3600)
    with showing_messages(print), Tracking(settings_of("trainer.logger=wandb"), tmp_path, Log(), "id") as trackers:
        trackers.start(1, [])
        assert has_failed.wait(60)
        trackers.log(1, {"x": 1})
        trackers.log_finding(1, "repetition", "loops")
    assert len(attempts) == 2
    calls = [name for name, _, _ in tracker.mock_calls]
    assert calls == (["start", "log", "log_finding", "close"] if last_attempt_works else [])
    output = capsys.readouterr().out
    assert output.count("[tracker_failed]") == 1
    assert ("[tracker_never_started]" in output) != last_attempt_works
