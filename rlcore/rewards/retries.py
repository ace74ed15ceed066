"""Calls a reward again after a connection error or a rate limit, with exponential backoff and jitter."""

import math
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_random_exponential

from rlcore.rewards.transient_errors import TransientError, find_transient_error

Result = TypeVar("Result")

# A call is given up once neither it nor any other call in its process has succeeded for this long.
# The waits and the other limits are multiples of it.
PATIENCE_SECONDS = 20.0
_FIRST_WAIT = 1 / 40
_LONGEST_WAIT = 1 / 5
_RATE_LIMIT_PATIENCE = 3  # quotas are commonly by the minute
_LONGEST_RETRYING = 15  # even while other calls succeed

_MIN_ATTEMPTS = 3
_LONGEST_RETRY_AFTER_SECONDS = 120


class RetriesExhausted(Exception):
    """Every attempt ended in a transient error."""

    def __init__(self, attempts: int, last_error: BaseException) -> None:
        super().__init__(attempts)
        self.attempts = attempts
        self.last_error = last_error


class Retrier:
    """Retries the calls of one reward function.

    While some calls get through, as under a rate limit, the service is up and the others keep trying.
    """

    def __init__(self, sleep: Callable[[float], Awaitable[None]]) -> None:
        self._sleep = sleep
        self._last_success = -math.inf

    async def call(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Raises `RetriesExhausted`, or an error of `attempt` that is not transient."""
        first_failure = math.inf

        def should_stop(state: RetryCallState) -> bool:
            nonlocal first_failure
            first_failure = min(first_failure, time.monotonic())
            return self._is_hopeless(_transient_error(state), state.attempt_number, first_failure)

        retrying = AsyncRetrying(
            sleep=self._sleep,
            retry=retry_if_exception(lambda error: find_transient_error(error) is not None),
            wait=_seconds_to_wait,
            stop=should_stop,
            retry_error_callback=_give_up,
        )
        result: Result = await retrying(attempt)
        self._last_success = time.monotonic()
        return result

    def _is_hopeless(self, error: TransientError, attempts: int, first_failure: float) -> bool:
        now = time.monotonic()
        if error.retry_after > _LONGEST_RETRY_AFTER_SECONDS:
            return True
        if attempts < _MIN_ATTEMPTS:
            return False
        if now - first_failure > PATIENCE_SECONDS * _LONGEST_RETRYING:
            return True
        patience = PATIENCE_SECONDS * _RATE_LIMIT_PATIENCE if error.is_rate_limit else PATIENCE_SECONDS
        return now - max(first_failure, self._last_success) > patience


def _seconds_to_wait(state: RetryCallState) -> float:
    first_wait = PATIENCE_SECONDS * _FIRST_WAIT
    backoff = wait_random_exponential(multiplier=first_wait, min=first_wait / 2, max=PATIENCE_SECONDS * _LONGEST_WAIT)
    return _transient_error(state).retry_after + backoff(state)


def _give_up(state: RetryCallState) -> NoReturn:
    raise RetriesExhausted(state.attempt_number, _last_error(state))


def _last_error(state: RetryCallState) -> BaseException:
    assert state.outcome is not None
    error = state.outcome.exception()
    assert error is not None
    return error


def _transient_error(state: RetryCallState) -> TransientError:
    return find_transient_error(_last_error(state)) or TransientError()
