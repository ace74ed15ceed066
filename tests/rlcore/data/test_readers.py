"""Finding data files, and reading rows from each format."""

import csv
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlcore.data.files import find_files, write_splits
from rlcore.data.formats import readers
from rlcore.data.records import make_row
from rlcore.data.rows import read_rows
from rlcore.errors import UserError
from rlcore.settings.schema.data import DataSettings
from tests.support.settings import write_rows

PROMPTS = ["2+2, or 2;2|2?", 'Caf\u00e9 sells "pies"\tand \\frac{1}{2}', "Two lines\n\nof text\u2028here"]
ANSWERS = ["4", "025", "1,250.5"]
CHATS = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in PROMPTS]


def read(path, **settings):
    """Each row's prompt, source, ground truth and extra information."""
    return [row[1:5] for row in read_rows([str(path)], DataSettings(**settings))]


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def as_text(ending, prompts=PROMPTS, separator=None):
    records = [make_row("sums", p, a, chat=False, level="easy") for p, a in zip(prompts, ANSWERS, strict=True)]
    if ending == "jsonl":
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    if ending == "json":
        return json.dumps(records, indent=1, ensure_ascii=False)
    writer = csv.writer(text := io.StringIO(), delimiter=separator or ",\t"[ending == "tsv"], lineterminator="\n")
    writer.writerow(["data_source", "prompt", "reward_model.ground_truth", "extra_info.level"])
    for prompt, answer in zip(prompts, ANSWERS, strict=True):
        writer.writerow(["sums", prompt if isinstance(prompt, str) else json.dumps(prompt), answer, "easy"])
    return text.getvalue()


def expected(prompts=PROMPTS):
    return [(prompt, "sums", answer, {"level": "easy"}) for prompt, answer in zip(prompts, ANSWERS, strict=True)]


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    names = ["b.parquet", "a.JSONL", "README.md", "._a.csv", "_meta.json", "deep/c.csv", "docs/x.txt", "x[1]/d.tsv"]
    for path in (tmp_path / "data" / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["data/b.parquet", "~/data/a.JSONL"], ["b.parquet", "a.JSONL"]),
        (["data"], ["a.JSONL", "b.parquet"]),
        (["~/data/*"], ["a.JSONL", "b.parquet"]),
        (["data/**/*.csv", "data/?.parquet"], ["deep/c.csv", "b.parquet"]),
        (["data/x[1]"], ["x[1]/d.tsv"]),
    ],
)
def test_files_folders_and_globs(tree, names, found):
    assert find_files(names) == [str(tree / name) for name in found]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("data/b.parqet", "no data file at .*Did you mean .*b.parquet"),
        ("data/docs", "The folder .*docs has no .parquet"),
        ("data/*.arrow", "No data file matches"),
        ("hdfs://data/b.parquet", "not on this machine"),
        ("builtin:sums", "The built-in data is builtin:arithmetic/train"),
    ],
)
def test_a_name_with_no_data_is_refused(tree, name, words):
    with pytest.raises(UserError, match=words):
        find_files([name])


def test_the_built_in_data_reads_like_a_file():
    rows = read(*find_files(["builtin:arithmetic/test"]))
    assert len(rows) == 128 and {source for _, source, _, _ in rows} == {"arithmetic"}


@pytest.mark.parametrize("prompts", [PROMPTS, CHATS], ids=["strings", "messages"])
@pytest.mark.parametrize("ending", ["parquet", "jsonl", "json", "csv", "tsv"])
def test_every_format_gives_the_same_rows(tmp_path, ending, prompts):
    if ending == "parquet":
        path = write_rows(tmp_path, json.loads(as_text("json", prompts)))
    else:
        path = save(tmp_path, f"train.{ending}", as_text(ending, prompts))
    assert read(path) == expected(prompts)


@pytest.mark.parametrize("ending", ["jsonl", "json", "csv", "tsv"])
@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda text: "\ufeff" + text, id="bom"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: "\n \n" + text.replace("\n", "\n\n", 2) + "\n\n", id="empty lines"),
        pytest.param(str.rstrip, id="no last line end"),
    ],
)
def test_a_file_saved_another_way_gives_the_same_rows(tmp_path, ending, resave):
    assert read(save(tmp_path, f"train.{ending}", resave(as_text(ending)))) == expected()


@pytest.mark.parametrize("separator", ",;\t|")
def test_any_separator_with_a_spreadsheets_empty_rows(tmp_path, separator):
    empty = separator * 3 + "\n"
    assert read(save(tmp_path, "train.csv", empty + as_text("csv", separator=separator) + empty)) == expected()


@pytest.mark.parametrize("ending", ["jsonl", "json", "csv"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named(tmp_path, ending, encoding):
    with pytest.raises(UserError, match=rf"train.{ending} is not UTF-8"):
        read(save(tmp_path, f"train.{ending}", as_text(ending).encode(encoding, "replace")))


HI = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.json", '{"prompt": "x", "ground_truth": 1}\n' * 2, [("x", "a", 1, {})] * 2),
        ("a.json", '{\n"prompt": "x",\n"ground_truth": 0\n}', [("x", "a", 0, {})]),
        ("a.jsonl", '{}\n{"prompt": null}\n{"prompt": "x", "reward_model": null}', [("x", "a", None, {})]),
        ("a.csv", 'prompt, ground_truth\n"x, y", 1\n', [("x, y", "a", "1", {})]),
        ("a.csv", "prompt,ground_truth\n" + "x" * 200_000 + ",[1]\n", [("x" * 200_000, "a", "[1]", {})]),
        ("a.csv", f",prompt,reward_model\n0,\"{HI}\",{{'ground_truth': [1]}}\n", [(HI, "a", [1], {})]),
    ],
    ids=["a record a line", "one record", "empty records", "typed by hand", "a long cell", "saved by pandas"],
)
def test_other_layouts(tmp_path, name, text, rows):
    assert read(save(tmp_path, name, text)) == rows


def test_parquets_maps_are_dicts_and_its_filled_in_nulls_leave_messages(tmp_path):
    messages = [*HI, {"role": "tool", "content": "7", "name": "add"}]
    extra = pa.array([[("level", 3)]], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"prompt": [messages], "ground_truth": [1.5], "extra_info": extra}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [(messages, "a", 1.5, {"level": 3})]


def test_other_column_names(tmp_path):
    path = save(tmp_path, "a.csv", "prompt,question,data_source,task,ground_truth\nno,yes,no,sums,1\n")
    assert read(path, prompt_key="question", reward_fn_key="task") == [("yes", "sums", "1", {})]
    with pytest.raises(UserError, match=r"(?s)no column 'tasks'. Did you mean task.*data.reward_fn_key"):
        read(path, reward_fn_key="tasks")


@pytest.mark.parametrize("source", [{}, {"data_source": None}, {"data_source": ""}, {"data_source": " "}])
def test_an_empty_source_takes_the_files_name(tmp_path, source):
    path = write_rows(tmp_path, [{"prompt": "x", "ground_truth": "1"} | source], "aime24")
    assert read(path) == [("x", "aime24", "1", {})]


GOOD = '{"prompt": "x", "ground_truth": "1"}\n'


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.jsonl", GOOD + "\n" + GOOD[:20], "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", GOOD + "\n[1]", "a.jsonl, row 1 (counting from 0; line 3) must be a record"),
        ("a.jsonl", GOOD.replace("x", "\\ud83d"), "half of a character"),
        ("a.jsonl", GOOD.replace("{", '{"images": ["a.png"], '), "in the column 'images'"),
        ("a.jsonl", "", "a.jsonl has no rows"),
        ("a.json", "", "a.json has no rows"),
        ("a.json", f"[{GOOD},]", "a.json is not JSON"),
        ("a.json", f'[{GOOD}, {{"prompt": 5}}]', "a.json, row 1 (counting from 0): the prompt must be"),
        ("a.csv", "prompt,ground_truth\n", "a.csv has no rows"),
        ("a.csv", 'prompt,ground_truth\n"x\ny",1\n,2\n', "row 1 (counting from 0; line 4): the prompt is empty"),
        ("a.csv", "prompt,ground_truth\nx,1\nx,1,250\n", "a.csv, line 3 has 3 cells, and the header has 2"),
        ("a.csv", 'prompt,ground_truth\n"x,1\ny,2\n', "a.csv, line 2 is not CSV"),
        ("a.csv", "prompt,prompt\nx,y\n", "two columns named 'prompt'"),
        ("a.csv", "Prompts,ground_truth\nx,1\n", "no column 'prompt'. Did you mean Prompts?"),
        ("a.csv", "sep=;\ntext;ground_truth\nx;1\n", "Its columns, from its header, are: text, ground_truth."),
        ("a.csv", "prompt,ground_truth\n[{'role': user}],1\n", "line 2, column 'prompt'"),
        ("a.parquet", GOOD, "a.parquet cannot be read as parquet"),
        ("a.txt", GOOD, "name must end in its format"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, name, text, words):
    with pytest.raises(UserError, match=re.escape(words)):
        read(save(tmp_path, name, text))


def test_a_parquet_shard_may_be_empty(tmp_path):
    pq.write_table(pa.table({"prompt": pa.array([], pa.string())}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == []


def test_only_a_json_file_that_is_read_whole_has_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_JSON_BYTES", 100)
    assert len(read(save(tmp_path, "a.json", GOOD * 9))) == 9
    with pytest.raises(UserError, match="Save it as JSONL"):
        read(save(tmp_path, "a.json", as_text("json")))


def test_splits_that_cannot_be_written_leave_nothing(tmp_path):
    with pytest.raises(UserError, match="a column has one type"):
        write_splits(str(tmp_path), {"train": [{"a": 1}], "test": [{"a": 1}, {"a": "x"}]})
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="Choose another folder"):
        write_splits(str(save(tmp_path, "file", "")), {"train": [{"a": 1}]})


def test_a_ground_truth_cell_may_hold_answers_or_a_record_but_an_interval_stays_text(tmp_path):
    text = "prompt;ground_truth\na;['3', '4']\nb;{'target': 3}\nc;[1, 2]\n"
    assert [row[2] for row in read(save(tmp_path, "a.csv", text))] == [["3", "4"], {"target": 3}, "[1, 2]"]
