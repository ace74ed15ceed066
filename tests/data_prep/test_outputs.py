"""A command replaces only its own earlier output, and only with whole files."""

import pyarrow.parquet as pq
import pytest

from data_prep import arithmetic, convert, gsm8k
from tests.data_prep.files import save, truths


def quiz(path, *answers):
    return save(path, [{"question": f"q{answer}", "answer": f"#### {answer}"} for answer in answers])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("command", ["convert", "convert a test file", "gsm8k", "arithmetic"])
def test_another_tables_output_is_replaced_only_with_the_flag(run, tmp_path, capsys, command):
    run(convert, quiz(tmp_path / "first/test.jsonl", 1, 2), "--test_size", 1)
    before = contents(tmp_path / "out")
    other = quiz(tmp_path / "second/test.jsonl", 3)
    arguments = {
        "convert": [convert, other],
        "convert a test file": [convert, other, "--split", "test"],
        "gsm8k": [gsm8k, "--local_dataset_path", other],
        "arithmetic": [arithmetic],
    }[command]
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    assert "--overwrite" in capsys.readouterr().err
    assert contents(tmp_path / "out") == before
    run(*arguments, "--overwrite")
    assert contents(tmp_path / "out") != before


def test_a_file_from_elsewhere_stops_every_split_from_being_written(run, tmp_path):
    save(tmp_path / "out/test.parquet", [{"mine": 1}])
    before = contents(tmp_path / "out")
    with pytest.raises(SystemExit, match="2"):
        run(convert, quiz(tmp_path / "a.jsonl", 1, 2), "--test_size", 1)
    assert contents(tmp_path / "out") == before


def test_an_output_that_was_filtered_since_is_kept(run, tmp_path):
    file = quiz(tmp_path / "a.jsonl", 1, 2)
    run(convert, file)
    output = tmp_path / "out/train.parquet"
    pq.write_table(pq.read_table(output).slice(1), output)
    with pytest.raises(SystemExit, match="2"):
        run(convert, file)


def test_running_again_needs_no_flag(run, tmp_path):
    folder = quiz(tmp_path / "in/a.jsonl", 1).parent
    rows = run(convert, folder)["train"]
    save(tmp_path / "out/train.parquet", rows)  # as an earlier release wrote it, with no metadata
    assert run(convert, folder)["train"] == rows
    quiz(folder / "a.jsonl", 2)
    quiz(folder / "b.jsonl", 3)
    assert truths(run(convert, folder, "--extract", "hashes")["train"]) == ["2", "3"]


def test_an_interrupted_write_leaves_the_earlier_files(run, tmp_path, monkeypatch):
    run(arithmetic)
    before = contents(tmp_path / "out")
    write_table = pq.write_table

    def interrupted(table, path):
        write_table(table, path)
        if "test" in path.name:
            raise KeyboardInterrupt

    monkeypatch.setattr(pq, "write_table", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(arithmetic, "--seed", 1)
    assert contents(tmp_path / "out") == before
