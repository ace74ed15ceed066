"""Tells connection errors and rate limits from other errors, without importing any client library."""

import errno
import socket
import time
import urllib.error
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http.client import IncompleteRead

_TOO_MANY_REQUESTS = 429
_TRANSIENT_STATUSES = {_TOO_MANY_REQUESTS, 502, 503, 504, 529}  # 529 is Anthropic's "overloaded"
_NETWORK_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ETIMEDOUT}
_CONNECTION_ERROR_NAMES = {
    "ConnectionError",  # Python's own, and those of requests and redis
    "APIConnectionError",  # openai, anthropic and clients modelled on them, where it includes time-outs
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",
    "ChunkedEncodingError",  # requests
    "ReadTimeout",
    "NetworkError",  # httpx
    "RemoteProtocolError",
    "ConnectTimeout",
    "WriteTimeout",
    "PoolTimeout",
    "ConnectTimeoutError",  # urllib3
    "ReadTimeoutError",
}
_MAX_LINKED_ERRORS = 100


@dataclass(frozen=True)
class TransientError:
    """An error that may pass if the call is made again."""

    is_rate_limit: bool = False
    retry_after: float = 0.0  # the seconds for which the server asked to be left alone


def find_transient_error(error: BaseException) -> TransientError | None:
    """Looks at `error`, at the errors that led to it, and at the members of an exception group."""
    errors = [error]
    for current in errors:
        if not isinstance(current, Exception) or len(errors) > _MAX_LINKED_ERRORS:
            break
        status = _http_status(current)
        if status in _TRANSIENT_STATUSES or (status is None and "RateLimitError" in _class_names(current)):
            return TransientError(status in (None, _TOO_MANY_REQUESTS), _retry_after(current))
        if status is not None:
            continue  # the server has answered, and would give the same answer again
        if _is_connection_error(current):
            return TransientError()
        errors += _linked_errors(current)[: _MAX_LINKED_ERRORS // 2]
    return None


def _class_names(error: Exception) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _is_connection_error(error: Exception) -> bool:
    if isinstance(error, urllib.error.URLError):
        return isinstance(error.reason, OSError) and not isinstance(error.reason, FileNotFoundError)
    if isinstance(error, OSError) and error.errno in _NETWORK_ERRNOS:
        return True
    return isinstance(error, socket.gaierror | IncompleteRead) or bool(_class_names(error) & _CONNECTION_ERROR_NAMES)


def _linked_errors(error: Exception) -> list[BaseException]:
    members = list(error.exceptions) if isinstance(error, ExceptionGroup) else []
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    return members if cause is None else [cause, *members]


def _http_status(error: Exception) -> int | None:
    """Libraries keep it on the error or on its response, under one of three names."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "code"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


def _retry_after(error: Exception) -> float:
    """Reads the Retry-After header, which holds seconds or a date. It is 0 if that is missing or unreadable."""
    for holder in (error, getattr(error, "response", None)):
        for name, value in (getattr(holder, "headers", None) or {}).items():
            if str(name).lower() == "retry-after":
                with suppress(TypeError, ValueError):
                    return max(0.0, float(value))
                with suppress(TypeError, ValueError, OverflowError):
                    return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0
