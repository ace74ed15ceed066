"""The driver's record of the calls that it has been asked to make."""

import asyncio
import sys
import time
from dataclasses import dataclass, field

from rlcore.types import Grade, Response


@dataclass(eq=False)
class CallGroup:
    """The calls of one `RewardPool.grade`, which are usually the responses to one prompt."""

    opened_at: float = field(default_factory=time.monotonic)
    error: str | None = None  # why the pool has given up on the group, whose further calls are then not made


@dataclass(eq=False)
class Call:
    """One call of the reward. It has one response, a prompt's for TRL's form, or a step's under the `batch` manager."""

    number: int  # in order of arrival
    responses: list[Response]
    group: CallGroup
    runs_user_code: bool
    grades: asyncio.Future[list[Grade]] = field(default_factory=asyncio.Future)
    max_calls_in_process: int = sys.maxsize  # lowered when the call is suspected of ending or blocking a process
