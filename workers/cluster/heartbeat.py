"""Lets a worker show that a long call is making progress."""

import time

_last = time.monotonic()


def beat() -> None:
    global _last
    _last = time.monotonic()


def seconds_since() -> float:
    return time.monotonic() - _last
