"""Runs programs on a SandboxFusion server, through its `run_code` endpoint."""

import base64
import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from rlcore.sandbox.interface import MAX_OUTPUT_BYTES, RunResult, Sandbox, SandboxError

ATTEMPTS = 4
FIRST_WAIT_SECONDS = 1.0
ANSWER_SECONDS = 30.0  # how long the server may take beyond the program's own timeout

_BUSY_STATUSES = (429, 502, 503, 504)
_MAX_ANSWER_BYTES = 2 * MAX_OUTPUT_BYTES  # JSON's escapes make output longer
_REMEDY = (
    "Check the server, and that reward.sandbox_fusion.url has the form http://HOST:PORT/run_code. "
    "Unset it to run code on this machine."
)


class SandboxFusion(Sandbox):
    """What a program can see and do there is up to the server."""

    def __init__(self, url: str, max_concurrent: int, memory_limit_mb: int) -> None:
        super().__init__(max_concurrent, memory_limit_mb)
        self._url = url

    def _run(self, code: str, stdin: str, timeout_seconds: float) -> RunResult:
        request = self._request(
            language="python",
            code=code,
            stdin=stdin,
            run_timeout=timeout_seconds,
            memory_limit_MB=self.memory_limit_mb,
        )
        retrying = Retrying(
            retry=retry_if_exception(_may_pass),
            wait=wait_random_exponential(multiplier=FIRST_WAIT_SECONDS, min=FIRST_WAIT_SECONDS / 2),
            stop=stop_after_attempt(ATTEMPTS),
            reraise=True,
        )
        # A URL's password, path and query may be secrets, so messages name the host alone.
        server = f"The SandboxFusion server at {request.host}"
        try:
            answer = retrying(_post, request, timeout_seconds + ANSWER_SECONDS)
        except urllib.error.HTTPError as error:
            raise SandboxError(f"{server} answered with HTTP status {error.code}.\n{_REMEDY}") from error
        except (OSError, http.client.HTTPException) as error:
            raise SandboxError(f"{server} does not answer: {getattr(error, 'reason', error)}.\n{_REMEDY}") from error
        if len(answer) > _MAX_ANSWER_BYTES:
            return RunResult("", "", exit_code=None, exceeded="output")
        try:
            return _read_answer(json.loads(answer), server)
        except (ValueError, LookupError, TypeError):
            raise SandboxError(f"{server} gave an answer that is no result: {answer[:200]!r}.\n{_REMEDY}") from None

    def _request(self, **fields: Any) -> urllib.request.Request:
        try:
            parts = urllib.parse.urlsplit(self._url)
            is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not self._url.isascii() or any(map(str.isspace, self._url)):
            raise SandboxError("reward.sandbox_fusion.url is no HTTP address. Write it as http://HOST:PORT/run_code.")
        login, _, host = parts.netloc.rpartition("@")
        address = parts._replace(netloc=host).geturl()
        request = urllib.request.Request(address, json.dumps(fields).encode(), {"Content-Type": "application/json"})
        if login:
            credentials = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {credentials}")
        return request


def _post(request: urllib.request.Request, timeout_seconds: float) -> bytes:
    with urllib.request.urlopen(request, timeout=timeout_seconds) as response:
        return response.read(_MAX_ANSWER_BYTES + 1)


def _may_pass(error: BaseException) -> bool:
    """Whether the server is busy or restarting. One that has let a whole timeout go by is not asked again."""
    if isinstance(error, urllib.error.HTTPError):
        return error.code in _BUSY_STATUSES
    return isinstance(getattr(error, "reason", error), ConnectionError | http.client.IncompleteRead)


def _read_answer(answer: Any, server: str) -> RunResult:
    if answer["status"] == "SandboxError":
        raise SandboxError(f"{server} failed to run a program: {str(answer.get('message'))[-300:]}\n{_REMEDY}")
    run = dict(answer["run_result"])
    stdout = str(run.get("stdout") or "")
    stderr = str(run.get("stderr") or "")
    if run["status"] == "TimeLimitExceeded":
        return RunResult(stdout, stderr, exit_code=None, exceeded="time")
    if run["status"] != "Finished":
        raise ValueError(run["status"])
    if len(stdout) + len(stderr) > MAX_OUTPUT_BYTES:
        return RunResult(stdout[:MAX_OUTPUT_BYTES], "", exit_code=None, exceeded="output")
    return RunResult(stdout, stderr, exit_code=int(run["return_code"]))
