"""From `RequestBatcher` to the engines and back, on real worker groups whose engine the test controls."""

import asyncio
import os
import time
from functools import partial

import pytest

from rlcore.errors import WorkersLost
from rlcore.types import Completion, SamplingParams
from tests.support.workers import ReusableWorker
from trainer.rollout.batcher import RequestBatcher
from trainer.rollout.disaggregated import DisaggregatedEngines
from trainer.rollout.engines import ColocatedEngines
from trainer.rollout.replica import Replica
from workers.cluster import group as group_module
from workers.cluster.watchdog import StreamWatchdog
from workers.roles.generator import Generator

NOW, NEVER, DIE = 0, 10**6, -1


class TimedEngine:
    """Answers with its process id, after as many milliseconds as the request's prompt says."""

    def __init__(self):
        self.aborts = {}

    async def generate(self, request):
        (milliseconds,) = request.prompt_ids
        if milliseconds == DIE and request.seed == os.getpid():
            raise WorkersLost("the engine died")
        aborted = self.aborts[request.id] = asyncio.get_running_loop().create_future()
        await asyncio.wait([aborted], timeout=max(milliseconds, 0) / 1000)
        del self.aborts[request.id]
        return Completion(request.id, [os.getpid()], [0.0], [0], "abort" if aborted.done() else "stop")

    async def abort(self, request_id):
        if request_id in self.aborts and not self.aborts[request_id].done():
            self.aborts[request_id].set_result(None)


class TimedGenerator(Generator):
    parts = ()

    def __init__(self, context, roles):
        self.engine = TimedEngine()

    async def wake(self):
        pass

    async def sleep(self):
        pass


def in_flight(generator):
    return len(generator.engine.aborts)


def colocated(group):
    group.call(ReusableWorker.load, None, TimedGenerator)
    engines = ColocatedEngines(group)
    engines.wake()
    return engines


@pytest.fixture
def singles(group_of, monkeypatch):
    groups = [group_of(1, number=number) for number in (1, 2)]
    for group in groups:
        group.call(ReusableWorker.load, None, TimedGenerator)
        monkeypatch.setattr(group, "close", lambda: None)
    return groups


def disaggregated(groups):
    replicas = [Replica(partial(lambda group: group, group)) for group in groups]
    for replica in replicas:
        replica.wait()
        replica.serves = True
    return DisaggregatedEngines(None, replicas, 1, (), None)


@pytest.fixture(params=["colocated", "disaggregated"])
def two_engines(request, group_of):
    """The `Engines`, and their worker groups."""
    if request.param == "colocated":
        return colocated(group_of(2)), [group_of(2)]
    groups = request.getfixturevalue("singles")
    return disaggregated(groups), groups


def ask(batcher, episode, milliseconds=NOW, seed=0, max_tokens=1):
    return batcher.submit(episode // 2, [milliseconds], SamplingParams(max_tokens), seed, episode=episode)


async def processes(results):
    return [completion.token_ids[0] for completion in await asyncio.gather(*results)]


def test_first_turns_are_balanced_and_later_ones_follow_them_until_the_episode_ends(two_engines):
    async def scenario():
        batcher = RequestBatcher(two_engines[0], None)
        first = await processes([ask(batcher, episode) for episode in range(8)])
        assert first[::2] == first[1::2] and sorted(map(first.count, set(first))) == [4, 4]

        async def go_on(episode):
            return {(await ask(batcher, episode, milliseconds=3 * episode)).token_ids[0] for _ in range(4)}

        assert await asyncio.gather(*map(go_on, range(8))) == [{process} for process in first]
        neighbours = [episode for episode in range(8) if first[episode] == first[0]]
        for episode in neighbours:
            batcher.end_episode(episode)
        assert len(set(await processes([ask(batcher, episode) for episode in neighbours]))) == 2

    asyncio.run(scenario())


def test_a_turn_waits_for_no_other_and_a_cancelled_one_leaves_its_engine(two_engines):
    engines, groups = two_engines

    async def wait_until_in_flight(requests):
        while sum(sum(group.call(ReusableWorker.run, in_flight)) for group in groups) != requests:
            await asyncio.sleep(0.02)

    async def scenario():
        batcher = RequestBatcher(engines, None)
        slow = [ask(batcher, episode, NEVER) for episode in range(4)]
        ask(batcher, 4, NEVER).cancel()  # before it is sent
        for _ in range(3):
            await processes([ask(batcher, episode) for episode in range(5, 9)])
        await wait_until_in_flight(4)
        slow[0].cancel()
        slow[3].cancel()
        batcher.end_episode(0)
        await wait_until_in_flight(2)
        assert not slow[1].done() and not slow[2].done()
        await batcher.abort_all()
        assert [slow[number].result().finish_reason for number in (1, 2)] == ["abort"] * 2
        await wait_until_in_flight(0)

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_a_later_turn_calls_its_own_rank_alone(group_of):
    async def scenario(batcher):
        await processes([ask(batcher, episode) for episode in range(2)])
        group_of(2).start_trace(None)
        await ask(batcher, 1)

    asyncio.run(scenario(RequestBatcher(colocated(group_of(2)), None)))
    assert [[name for name, *_ in spans] for spans in group_of(2).stop_trace()] == [[], ["generate"]]


def test_an_episode_moves_when_its_engine_dies(singles):
    async def scenario():
        batcher = RequestBatcher(disaggregated(singles), None)
        dying, other = await processes([ask(batcher, 0), ask(batcher, 2)])
        assert dying != other
        assert await processes([ask(batcher, 0, DIE, seed=dying)]) == [other]
        assert await processes([ask(batcher, 0), ask(batcher, 2)]) == [other] * 2

    asyncio.run(scenario())


@pytest.fixture
def impatient(group_of, monkeypatch):
    """Colocated engines that may be silent for half a second, once they have answered."""
    group = group_of(2)
    monkeypatch.setattr(group_module, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr("workers.cluster.watchdog._LONGEST_SILENCE_FACTOR", 0)
    monkeypatch.setattr(group, "_stream_watchdog", StreamWatchdog(group._hosts, 0.5))
    return colocated(group)


def test_idle_time_sleep_and_a_queue_behind_a_long_request_are_no_hang(impatient):
    async def scenario():
        batcher = RequestBatcher(impatient, None)
        await ask(batcher, 0)
        await asyncio.sleep(0.7)  # a tool runs
        reasons = [await ask(batcher, 0, 50)]
        impatient.sleep()
        reasons.append(await ask(batcher, 0, 700))
        impatient.wake()
        long = ask(batcher, 1, 800, max_tokens=1000)
        await asyncio.sleep(0.01)
        reasons += [await ask(batcher, 0, 700), await long]
        return [completion.finish_reason for completion in reasons]

    assert asyncio.run(scenario()) == ["stop"] * 4


def test_new_turns_do_not_hide_a_hang_and_every_turn_hears_of_it(impatient, group_of, monkeypatch):
    async def abort(request_ids):
        return [item async for item in group_of(2).stream(Generator.abort, request_ids)]

    async def scenario():
        batcher = RequestBatcher(impatient, None)
        await ask(batcher, 0)
        results, deadline = [ask(batcher, 0, NEVER)], time.monotonic() + 30
        while not results[0].done():
            assert time.monotonic() < deadline
            results.append(ask(batcher, len(results), NEVER))
            await asyncio.sleep(0.05)
        return await asyncio.gather(*results, return_exceptions=True)

    errors = asyncio.run(scenario())
    monkeypatch.undo()
    asyncio.run(abort(list(range(len(errors) + 1))))  # so the shared workers are left idle
    assert len(errors) > 1 and all(isinstance(error, WorkersLost) and "no progress" in str(error) for error in errors)
