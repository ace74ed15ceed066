"""An interrupted evaluation or generation continues to the same output, and only the same job continues it."""

import logging
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest

from rlcore.errors import RunFailed, UserError, WorkersLost
from tests.support.processes import wait_until
from tests.support.settings import sums, write_rows
from tests.support.workers import read_lines
from tests.trainer.evaluation.conftest import NOISY, SMALL, files_in
from trainer.evaluation.output import ResumableOutput
from trainer.rollout.collector import Collector


@contextmanager
def interrupted_after(rows):
    """The next row is left half written, as a kill may leave it."""
    append = ResumableOutput.append

    def append_or_stop(output, lines):
        append(output, lines)
        if output.done > rows:
            os.truncate(output.path, output.path.stat().st_size - 9)
            raise KeyboardInterrupt

    with mock.patch.object(ResumableOutput, "append", append_or_stop), pytest.raises(KeyboardInterrupt):
        yield


def answers(folder):
    """Without what depends on rounding or on the clock."""
    lines = read_lines(Path(folder) / "samples.jsonl")
    return [{name: value for name, value in line.items() if name not in ("logprobs", "agent")} for line in lines]


def test_an_evaluation_continues_to_the_same_output_and_a_changed_job_is_refused(commands, model_path):
    job = ["tiny", "test.parquet", "--n", 2, NOISY, *SMALL]
    expected = commands.evaluate(*job, output="unbroken")
    with interrupted_after(rows=2):
        commands.evaluate(*job)
    assert not Path("out/metrics.json").exists()

    files = files_in("out")
    other_data = write_rows(Path(), sums(7), "other")
    for changed, cause in [
        ([model_path(seed=1), *job[1:]], "the model"),
        (["tiny", other_data, *job[2:]], "the data"),
        ([*job, "--n", 3], "val_kwargs.n"),
        ([*job, "trainer.seed=1"], "trainer.seed"),
    ]:
        with pytest.raises(UserError, match=f"differed in .*{cause}"):
            commands.evaluate(*changed, workers=0)
    assert files_in("out") == files

    assert commands.evaluate(*job, "rollout.max_num_seqs=2") == expected
    assert answers("out") == answers("unbroken")


@pytest.mark.parametrize("name", ["out.jsonl", pytest.param("out.parquet", marks=pytest.mark.slow)])
def test_a_generation_continues_to_the_same_output(commands, name):
    def rows(path):
        return read_lines(path) if path.suffix == ".jsonl" else pq.read_table(path).to_pylist()

    job = ["tiny", "test.parquet", "--n", 2, *SMALL]
    output = commands.generate(*job, output=name)
    expected = rows(output)
    with pytest.raises(UserError, match="--overwrite"):
        commands.generate(*job, "rollout.temperature=0.5", output=name, workers=0)
    assert rows(commands.generate(*job, output=name, workers=0)) == expected

    with interrupted_after(rows=3):
        commands.generate(*job, "--overwrite", output=name)
    assert not Path("out.parquet").exists()
    assert rows(commands.generate(*job, output=name)) == expected


def test_the_time_left_is_not_estimated_from_rows_that_ran_together(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trainer")
    with (
        mock.patch("trainer.evaluation.output.time") as clock,
        mock.patch.object(clock, "monotonic", return_value=0),
        ResumableOutput(tmp_path / "out.jsonl", {}, 6, 1, overwrite=False) as output,
    ):
        output.start_clock(rows_at_once=2)
        for seconds in (50, 60):
            clock.monotonic.return_value = seconds
            output.append([{}])
    assert caplog.messages == ["1/6 rows | 0:00:50 so far", "2/6 rows | 0:01:00 so far | 0:02:00 left"]


def test_an_input_that_the_first_job_had_and_the_second_lacks_is_a_change(tmp_path):
    with ResumableOutput(tmp_path / "out.jsonl", {"the adapter": "a"}, 2, 1, overwrite=False) as output:
        output.append([{}])
        with pytest.raises(UserError, match="Another job is writing"):
            ResumableOutput(output.path, {"the adapter": "a"}, 2, 1, overwrite=True)
    with pytest.raises(UserError, match="differed in the adapter"):
        ResumableOutput(output.path, {}, 2, 1, overwrite=False)
    assert read_lines(output.path) == [{}]


@pytest.mark.slow
def test_an_overwritten_comparison_that_is_interrupted_continues_with_a_new_baseline(commands, model_path):
    job = ["tiny", "test.parquet", "--compare", model_path(seed=1), NOISY, *SMALL]
    commands.evaluate(*job)
    with interrupted_after(rows=2):
        commands.evaluate(*job, "--n", 2, "--overwrite")
    assert commands.evaluate(*job, "--n", 2) == commands.evaluate(*job, "--n", 2, output="unbroken")


@pytest.mark.slow
def test_lost_workers_are_replaced_while_restarts_are_left(commands, warned):
    stream = Collector.stream

    def fails_after_four_rows(*arguments):
        groups = list(stream(*arguments))
        yield from groups[:4]
        if groups[4:]:
            raise WorkersLost("A worker died.")

    job = ["tiny", "test.parquet", "--n", 2, *SMALL]
    expected = read_lines(commands.generate(*job, output="unbroken.jsonl"))
    with mock.patch.object(Collector, "stream", fails_after_four_rows):
        assert read_lines(commands.generate(*job, "trainer.max_restarts=1")) == expected
        assert warned().count("workers_restarted") == 1
        with pytest.raises(RunFailed, match="no more restarts"):
            commands.generate(*job, "trainer.max_restarts=0", output="failed.jsonl")
    assert read_lines("failed.jsonl") == expected[:4]


WAITING_AGENT = """
import asyncio, os
async def run(task, client):
    while task["extra_info"]["index"] >= 5 and os.path.exists("hold"):
        await asyncio.sleep(0.05)
    await client.chat(task["prompt"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "output", "growing", "number"),
    [
        ("evaluate", "out", "out/samples.jsonl", signal.SIGKILL),
        ("generate", "out.parquet", "out.parquet.partial", signal.SIGKILL),
        ("generate", "out.jsonl", "out.jsonl", signal.SIGINT),
    ],
)
def test_a_command_that_is_killed_continues_to_the_same_output(
    launcher, tmp_path, monkeypatch, command, output, growing, number
):
    def start(target):
        job = ["tiny", "data/train.parquet", "--n", "2", "rollout.agent.path=agent.py", "trainer.device=cpu", *SMALL]
        reward = ["custom_reward_function.path=~/reward.py"] if command == "evaluate" else []
        return launcher.spawn(sys.executable, "-m", f"trainer.{command}", *job, *reward, "--output", target)

    monkeypatch.chdir(tmp_path)
    Path("agent.py").write_text(WAITING_AGENT)
    launcher.finish(start(f"unbroken/{output}"))

    Path("hold").touch()
    process = start(output)
    lines = 10 if command == "evaluate" else 5
    wait_until(lambda: Path(growing).exists() and Path(growing).read_text().count("\n") == lines, seconds=200)
    process.send_signal(number)
    launcher.finish(process, status=-number if number == signal.SIGKILL else 128 + number)
    launcher.assert_no_process_is_left()
    Path("hold").unlink()
    assert "has 5 of its 16 rows" in launcher.finish(start(output))

    if command == "evaluate":
        assert answers("out") == answers("unbroken/out")
        assert Path("out/metrics.json").read_text() == Path("unbroken/out/metrics.json").read_text()
    else:
        assert Path(output).read_bytes() == Path("unbroken", output).read_bytes()
