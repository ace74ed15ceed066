"""Shows progress while no row can be written, since long answers may keep the first row waiting for an hour."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rlcore.types import Episode, Group, Task
from trainer.rollout.client import EpisodeClient, RolloutFunction

logger = logging.getLogger(__name__)

_SECONDS = 30.0


class Heartbeat:
    """Counts the answers that `rollout` has begun and finished, and reports them when no group has ended of late."""

    def __init__(self, rollout: RolloutFunction) -> None:
        self._rollout = rollout
        self._begun = 0
        self._finished = 0
        self._has_news = False

    async def roll_out(self, task: Task, client: EpisodeClient) -> Episode:
        self._begun += 1
        try:
            return await self._rollout(task, client)
        finally:
            self._finished += 1

    def watching(self, groups: Iterator[Group]) -> Iterator[Group]:
        with self._beating():
            for group in groups:
                self._has_news = True
                yield group

    @contextmanager
    def _beating(self) -> Iterator[None]:
        stopped = threading.Event()

        def beat() -> None:
            while not stopped.wait(_SECONDS):
                if not self._has_news:
                    logger.info(
                        f"{self._finished:,}/{self._begun:,} started answers are done | waiting for the next row"
                    )
                self._has_news = False

        thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
