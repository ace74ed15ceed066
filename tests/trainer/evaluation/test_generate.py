"""`trainer.generate` with real engines."""

from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlcore.errors import UserError
from tests.support.settings import sums, write_rows
from tests.support.workers import read_lines
from tests.trainer.agents.test_tool_loop import MULTIPLY
from tests.trainer.evaluation.conftest import NOISY, SMALL, write_lines
from tests.trainer.evaluation.test_evaluate import greedy_texts
from tests.trainer.evaluation.test_interruptions import interrupted_after
from trainer.evaluation.output import ResumableOutput
from trainer.evaluation.requests import GenerationResult


def test_the_output_has_the_inputs_columns_and_a_dropped_prompt_keeps_its_place(commands):
    prompts = ["9" * 20, "1+2=", "8" * 20, "33+4=", "7" * 20]
    rows = [{"id": number, "prompt": prompt, "tags": {"a": [number]}} for number, prompt in enumerate(prompts)]
    output = commands.generate("tiny", write_lines("in.jsonl", rows), "data.filter_overlong_prompts=true", *SMALL)
    first, second = greedy_texts("tiny", rows[1::2])
    responses = [[], [first], [], [second], []]
    assert read_lines(output) == [row | {"responses": each} for row, each in zip(rows, responses, strict=True)]


def test_generating_and_then_grading_equals_evaluating(commands):
    output = commands.generate("tiny", "test.parquet", "--n", 3, *SMALL, output="out.parquet")
    assert pq.read_table(output).drop_columns("responses").to_pylist() == sums(6)
    assert sorted(path.name for path in Path().glob("*out.parquet*")) == [".out.parquet.job.json", "out.parquet"]
    graded = commands.evaluate("--responses", output, NOISY, output="graded", workers=0)
    evaluated = commands.evaluate("tiny", "test.parquet", "--n", 3, NOISY, *SMALL)
    assert "val-core/arithmetic/acc/pass@3" in graded and graded.items() <= evaluated.items()


def test_a_response_with_tools_has_the_calls_and_their_results(commands, tool_model):
    sizes = ["data.max_prompt_length=200", "data.max_response_length=200", "rollout.multi_turn.max_assistant_turns=2"]
    data = write_rows(Path(), sums(3, chat=True), "chat")
    output = commands.generate(tool_model, data, "--n", 4, MULTIPLY, *sizes)
    responses = [text for row in read_lines(output) for text in row["responses"]]
    assert len(responses) == 12 and any("42" in text.partition("</tool_call>")[2] for text in responses)


def test_only_an_evaluation_has_a_limit_on_its_samples(commands, monkeypatch):
    monkeypatch.setattr("rlcore.settings.limits.MOST_SAMPLES", 2000)
    data = write_lines("many.jsonl", sums(1) * 1001)
    with pytest.raises(UserError, match="over the limit"):
        commands.evaluate("tiny", data, "--n", 2, NOISY, *SMALL, workers=0)
    with interrupted_after(rows=1):
        commands.generate("tiny", data, "--n", 2, "rollout.max_num_seqs=2", *SMALL)


PATIENT_AGENT = """
import asyncio, os
async def run(task, client):
    await client.chat(task["prompt"])
    while task["extra_info"]["index"] == 0 and not os.path.exists("reported"):
        await asyncio.sleep(0.01)
"""


def test_finished_answers_are_reported_while_the_first_row_holds_up_the_output(commands, monkeypatch):
    def release_the_first_row(text):
        if text.startswith("2/3 "):
            Path("reported").touch()

    monkeypatch.setattr("trainer.evaluation.heartbeat._SECONDS", 0.02)
    monkeypatch.setattr("trainer.evaluation.heartbeat.logger.info", release_the_first_row)
    Path("agent.py").write_text(PATIENT_AGENT)
    data = write_rows(Path(), sums(3, chat=True), "chat")
    output = commands.generate("tiny", data, "rollout.agent.path=agent.py", "rollout.agent.timeout_seconds=60", *SMALL)
    assert Path("reported").exists() and all(row["responses"] != [None] for row in read_lines(output))


def test_binary_columns_go_to_parquet_and_are_refused_for_json(commands):
    rows = [{"prompt": "1+2=", "hash": b"\xff", "day": date(2020, 1, 2)}]
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
    with pytest.raises(UserError, match="binary data"):
        commands.generate("tiny", "in.parquet", *SMALL, workers=0)
    output = commands.generate("tiny", "in.parquet", *SMALL, output="out.parquet")
    assert pq.read_table(output).drop_columns("responses").to_pylist() == rows


def test_a_response_that_looks_like_mistyped_latex_is_read_back_as_it_was(tmp_path):
    responses = ["2 \times 3\n\frac{1}{2}", "é\ud800"]
    with ResumableOutput(tmp_path / "out.jsonl", {}, rows=1, lines_per_row=1, overwrite=False) as output:
        output.append([{"prompt": "q", "responses": responses}])
    assert GenerationResult(output.path).responses == [responses]


@pytest.mark.parametrize(
    ("data", "output", "cause"),
    [
        ("test.parquet", "out.csv", "ends in .jsonl or .parquet"),
        ("test.parquet", "test.parquet", "part of the data"),
        (".", "out.jsonl", "part of the data"),
        ("*.parquet", "out.parquet", "part of the data"),
        ("answered.jsonl", "out.jsonl", "has a column 'responses' already"),
        ("mixed.jsonl", "out.parquet", "do not fit parquet"),
        ("test.parquet", "mixed.jsonl", "exists already"),
    ],
)
def test_an_output_that_would_lose_something_is_refused_before_any_work(commands, data, output, cause):
    write_lines("answered.jsonl", [{"prompt": "1", "responses": ["2"]}])
    write_lines("mixed.jsonl", [{"prompt": "1", "id": 1}, {"prompt": "2", "id": "two"}])
    files = {path: path.read_bytes() for path in Path().glob("*.*")}
    with pytest.raises(UserError, match=cause):
        commands.generate("tiny", data, "--n", 2, *SMALL, output=output, workers=0)
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == files
