"""Calls meet at barriers to show that they overlap, so no test depends on speed."""

import asyncio
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from textwrap import dedent

import pytest

from rlcore.tools import runner as runner_module
from rlcore.tools.threads import UserCodeExit

PATIENCE = 20


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(runner_module, "_GRACE_SECONDS", 0.05)


def together(runner, function, count):
    async def calls():
        return await asyncio.gather(*(runner.call(function, timeout=PATIENCE) for _ in range(count)))

    return asyncio.run(calls())


def in_each_form(body):
    async def without_await(*args, **kwargs):
        return body(*args, **kwargs)

    async def with_await(*args, **kwargs):
        await asyncio.sleep(0)
        return body(*args, **kwargs)

    return [body, without_await, with_await, lambda *args, **kwargs: with_await(*args, **kwargs)]


def test_a_function_gets_its_arguments_and_runs_on_another_thread(runner):
    for function in in_each_form(lambda a, function: (a + function, threading.current_thread())):
        total, thread = asyncio.run(runner.call(function, 1, function=2))
        assert total == 3 and thread is not threading.current_thread()


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError()])
def test_whatever_a_function_raises_reaches_its_caller_as_an_ordinary_exception(runner, error):
    def fail():
        raise error

    for function in in_each_form(fail):
        with pytest.raises(KeyError if isinstance(error, KeyError) else UserCodeExit):
            asyncio.run(runner.call(function, timeout=PATIENCE))


def test_the_shared_loop_outlives_a_task_that_exits_and_code_that_stops_it(runner):
    async def leave():
        sys.exit(1)

    async def misbehave():
        await asyncio.gather(leave(), return_exceptions=True)
        asyncio.get_running_loop().stop()
        await asyncio.sleep(0.01)
        return asyncio.get_running_loop()

    assert together(runner, misbehave, 1) == together(runner, misbehave, 1)


def test_more_blocking_calls_overlap_than_a_thread_pool_would_allow(runner):
    barrier = threading.Barrier(50, timeout=PATIENCE)

    async def without_await():
        return barrier.wait()

    async def in_a_thread():
        return await asyncio.to_thread(barrier.wait)

    async def sleeps():
        await asyncio.sleep(0)
        time.sleep(0)
        return barrier.wait()

    for function in (barrier.wait, without_await, in_a_thread, sleeps):
        assert sorted(together(runner, function, 50)) == list(range(50))


def test_a_function_that_is_seen_to_block_leaves_the_shared_loop(runner):
    barrier = threading.Barrier(8, timeout=PATIENCE)

    async def blocks():
        place = barrier.wait()
        await asyncio.sleep(0)
        return place

    assert sorted(together(runner, blocks, 8)) == list(range(8))


def test_agents_on_the_blocking_openai_client_overlap(runner):
    openai = pytest.importorskip("openai")
    barrier = threading.Barrier(3, timeout=PATIENCE)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            barrier.wait()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"id": "policy"}')

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.server_port}", api_key="none", max_retries=0)

        async def agent():
            await asyncio.sleep(0.01)
            return client.models.retrieve("policy").id

        assert together(runner, agent, 3) == ["policy"] * 3
        server.shutdown()


def test_a_thousand_calls_share_one_loop_and_its_semaphore(runner):
    semaphore = asyncio.Semaphore(100)
    barrier = asyncio.Barrier(100)

    async def polite():
        async with semaphore:
            await barrier.wait()
            return threading.get_ident()

    assert len(set(together(runner, polite, 1000))) == 1


def test_a_function_that_blocks_and_shares_a_semaphore_stays_on_the_shared_loop_with_a_warning(runner, caplog):
    semaphore = asyncio.Semaphore(1)

    async def mixed():
        async with semaphore:
            await asyncio.sleep(0)
            deadline = time.monotonic() + PATIENCE
            while "to_thread" not in caplog.text and time.monotonic() < deadline:
                time.sleep(0.3)
            return asyncio.get_running_loop()

    assert len(set(together(runner, mixed, 3) + together(runner, mixed, 3))) == 1
    assert caplog.text.count("mixed blocks its event loop") == 1


def test_what_a_function_with_no_await_creates_belongs_to_the_shared_loop(runner):
    async def create():
        return asyncio.create_task(asyncio.sleep(0, "done"))

    async def use(task):
        return await task

    task = asyncio.run(runner.call(create))
    assert asyncio.run(runner.call(use, task, timeout=PATIENCE)) == "done"


def test_cancelling_the_caller_cancels_the_coroutine(runner):
    started, cleaned_up = threading.Event(), threading.Event()

    async def waits():
        started.set()
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(0)
            cleaned_up.set()

    async def cancel():
        call = asyncio.create_task(runner.call(waits))
        await asyncio.to_thread(started.wait)
        call.cancel()

    asyncio.run(cancel())
    assert cleaned_up.wait(PATIENCE)


@pytest.mark.parametrize("form", range(3))
def test_an_endless_loop_is_stopped_after_its_deadline(runner, form):
    stopped = threading.Event()

    def spin():
        try:
            while True:
                try:  # noqa: SIM105
                    sum(range(10))
                except Exception:
                    pass
        finally:
            stopped.set()

    with pytest.raises(TimeoutError):
        asyncio.run(runner.call(in_each_form(spin)[form], timeout=0.2))
    assert stopped.wait(PATIENCE)
    assert asyncio.run(runner.call(asyncio.sleep, 0, "alive", timeout=PATIENCE)) == "alive"


def test_a_shared_loop_that_hangs_is_replaced(runner):
    never = threading.Event()

    async def hangs():
        await asyncio.sleep(0)
        never.wait()

    with pytest.raises(TimeoutError):
        asyncio.run(runner.call(hangs, timeout=0.2))
    assert asyncio.run(runner.call(asyncio.sleep, 0, "alive", timeout=PATIENCE)) == "alive"
    never.set()


def test_hung_calls_do_not_keep_the_process_from_ending():
    script = """
        import asyncio, time
        from rlcore.tools.runner import UserCodeRunner

        async def in_a_thread():
            await asyncio.to_thread(time.sleep, 1000)

        async def on_a_loop():
            await asyncio.sleep(0)
            time.sleep(1000)

        async def main(runner):
            calls = [runner.call(f, timeout=0.1) for f in (lambda: time.sleep(1000), in_a_thread, on_a_loop)]
            print(*(type(error).__name__ for error in await asyncio.gather(*calls, return_exceptions=True)))

        with UserCodeRunner() as runner:
            asyncio.run(main(runner))
    """
    finished = subprocess.run([sys.executable, "-c", dedent(script)], capture_output=True, text=True, timeout=60)
    assert (finished.stdout.split(), finished.stderr) == (["TimeoutError"] * 3, "")
