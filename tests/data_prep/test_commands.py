import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_prep import arithmetic, gsm8k
from rlcore.data.arithmetic import make_splits

RECORDS = [
    {"question": "Zoë has 1,000 pins and gets 250 more. How many?", "answer": "1000+250=1250\n#### 1,250"},
    {"question": "What is 2 minus 5?", "answer": "#### -3"},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["prep", "--local_save_dir", str(tmp_path / "out"), *map(str, arguments)])
        command.main()
        return {split: pq.read_table(tmp_path / f"out/{split}.parquet").to_pylist() for split in ("train", "test")}

    return run


def write_both(folder, content):
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_bytes(content)


def assert_converted(splits):
    for split, rows in splits.items():
        assert [row["reward_model"]["ground_truth"] for row in rows] == ["1250", "-3"]
        assert rows[0]["prompt"] == [{"role": "user", "content": f"{RECORDS[0]['question']} {gsm8k.INSTRUCTION}"}]
        assert rows[1]["extra_info"] == {"split": split, "index": 1, **RECORDS[1]}


@pytest.mark.parametrize("text", [LINES, "\ufeff" + LINES, LINES.replace("}\n", "}\r\n\r\n")])
def test_gsm8k_from_local_files_however_they_were_saved(run, tmp_path, text):
    write_both(tmp_path, text.encode())
    assert_converted(run(gsm8k, "--local_dataset_path", tmp_path))


def test_gsm8k_from_the_hubs_cache(run, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/datasets--openai--gsm8k", "0" * 40
    (files := repository / "snapshots" / commit / "main").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist(RECORDS), files / f"{split}-00000-of-00001.parquet")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert_converted(run(gsm8k))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LINES.encode("utf-16"), "not UTF-8"),
        (LINES.encode() + b"{broken", "line 3 is not JSON"),
        (b'{"question": "a"}', "line 1 must have"),
        (b'{"question": "a", "answer": "7"}', "must end with '#### NUMBER'"),
        (b"\n", "no records"),
    ],
)
def test_bad_gsm8k_files_exit_2_and_write_nothing(run, tmp_path, capsys, content, words):
    write_both(tmp_path, content)
    with pytest.raises(SystemExit, match="2"):
        run(gsm8k, "--local_dataset_path", tmp_path)
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_without_the_hub_the_error_names_the_local_flag(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(SystemExit, match="2"):
        run(gsm8k)
    assert "--local_dataset_path" in capsys.readouterr().err


def test_arithmetic_writes_the_quickstarts_data(run):
    assert run(arithmetic) == make_splits()
    assert [len(rows) for rows in run(arithmetic, "--largest", 3, "--test_size", 5).values()] == [15, 5]
