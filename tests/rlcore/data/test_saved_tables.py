"""Files as people and their tools save them give the value that was meant, or a refusal that says where."""

import csv
import io
import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlcore.errors import UserError
from tests.rlcore.data.test_readers import as_text, expected, read, save
from tests.support.settings import write_rows


def table(*rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def ground_truth_in(folder, cell):
    ((_, _, ground_truth, _),) = read(save(folder, "a.csv", table(["prompt", "ground_truth"], ["q", cell])))
    return ground_truth


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        ("['1' '2']", ["1", "2"]),
        ("[np.str_('1'), np.str_('2')]", ["1", "2"]),
        ("['1' \"it's\"\n '3']", ["1", "it's", "3"]),
        ("{'numbers': array([1, -2]), 'names': array(['a'], dtype=object)}", {"numbers": [1, -2], "names": ["a"]}),
        (r'["\sqrt{2}", "\pi"]', [r"\sqrt{2}", r"\pi"]),
        (r'["\\frac{1}{2}", "1\/2", "\ud83d\ude00"]', [r"\frac{1}{2}", "1/2", "\U0001f600"]),
        (r'["d) 4\ne) 5", "a\tb\r\n"]', ["d) 4\ne) 5", "a\tb\r\n"]),
        ('{"a": true, "b": null, "c": None, "d": -Infinity}', {"a": True, "b": None, "c": None, "d": -float("inf")}),
        (r"\frac{1}{2}", r"\frac{1}{2}"),
    ],
)
def test_a_cell_gives_the_value_that_was_meant(tmp_path, cell, meant):
    assert ground_truth_in(tmp_path, cell) == meant


LATEX = [r"\frac{1}{2}", r"\boxed{1}", r"2\times 3", r"\theta", r"5\text{ cm}", r"x\neq 0", r"\nu", r"x\ne 0", r"\rho"]
LATEX += [r"\alpha", r"\vec{v}", r"\sqrt{2}\tan x", r"\sqrt{2} \\ 3", r"\xi", r"\underline{2}", r"\right)"]


@pytest.mark.parametrize(
    "cell",
    [
        *(f'["{text}"]' for text in LATEX),
        r"['\frac{1}{2}']",
        "['1' '2' ... '9']",
        "['1', ...]",
        "['it''s']",
        "['1', '2'",
        "{'a', 'b'}",
        "{'a': 1, 'a': 2}",
        "['a', print(1)]",
    ],
)
def test_a_cell_that_would_be_misread_is_named(tmp_path, cell):
    with pytest.raises(UserError, match=r"a.csv, line 2, column 'ground_truth'"):
        ground_truth_in(tmp_path, cell)


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_what_json_and_python_write_is_read_back(tmp_path, write):
    rng = random.Random(0)
    pieces = [*"'\"[]{}, \n\t/\u00e9\U0001f600\x00", "\\", r"\frac", "' '", "] [", "true", "The", "1"]
    values = [["".join(rng.choices(pieces, k=rng.randrange(8))) for _ in range(2)] for _ in range(500)]
    text = table(["prompt", "ground_truth"], *(["q", write(value)] for value in values))
    assert [row[2] for row in read(save(tmp_path, "a.csv", text))] == values


def test_messages_that_pandas_read_from_parquet_and_saved_as_csv(tmp_path):
    cell = "[{'content': 'Be brief.', 'role': 'system'}\n {'content': 'Why?', 'role': 'user'}]"
    ((prompt, *_),) = read(save(tmp_path, "a.csv", table(["prompt", "ground_truth"], [cell, "1"])))
    assert prompt == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.tsv", 'prompt\tground_truth\n"Hi\t1\nb\t2\n5 ft 3"\t3\n', "line 2, column 'prompt'"),
        ("a.tsv", 'prompt\tground_truth\na\t"1\nb\t2"\n', "line 2, column 'ground_truth'"),
        ("a.tsv", 'prompt\tground_truth\n"To be"\t1\n', "line 2, column 'prompt'"),
        ("a.tsv", 'prompt\tground_truth\n"Hi" he said\t1\n', """The line is '"Hi" he said"""),
        ("a.csv", "prompt,ground_truth,\nx,1,250\n", "line 2 has '250' in column 3, which has no name"),
        ("a.csv", "x,1\nprompt,ground_truth\ny,2\n", "line 1 looks like a row"),
        ("a.csv", "Prompt,PROMPT,ground_truth\nx,y,1\n", "two columns named 'prompt'"),
        ("a.csv", "prompt,ground_truth,extra_info\nx,1,{level: 3}\n", "line 2, column 'extra_info'"),
        ("a.jsonl", '{"prompt": "x", "ground_truth": 1, "ground_truth": 2}', "two fields named 'ground_truth'"),
        ("a.jsonl", r'{"prompt": "x", "ground_truth": "\frac{1}{2}"}', r"line 1: the backslash of \frac{1}{2}"),
        ("a.json", r'[{"prompt": "2 \times 3", "ground_truth": "6"}]', r"the backslash of \times"),
    ],
)
def test_a_row_that_would_be_misread_is_named(tmp_path, name, text, words):
    with pytest.raises(UserError, match=re.escape(words)):
        read(save(tmp_path, name, text))


def test_a_tsv_file_that_a_program_quoted_is_read_back(tmp_path):
    rows = [['"Hi" he said', "1"], ["def f():\n\treturn 1", "2"], ["Code?", "if x:\n\tpass"], ['"To be"', "3"]]
    path = save(tmp_path, "a.tsv", table(["prompt", "ground_truth"], *rows, separator="\t"))
    assert [[prompt, answer] for prompt, _, answer, _ in read(path)] == rows


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "above", ["sep=S\n", "My sumsSSS\nSSS\n", "Sums, week 3; easy\n\n", "# Exported: today\n# Source: a, b\n"]
)
def test_lines_above_the_header_change_nothing(tmp_path, separator, above):
    text = re.sub(r"S(?![a-z])", separator, above) + as_text("csv", separator=separator)
    assert read(save(tmp_path, "a.csv", text)) == expected()


@pytest.mark.parametrize("respell", [str.upper, str.title, lambda name: name.replace("_", " ").title()])
@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_column_names_may_be_capitalised(tmp_path, ending, respell):
    record = {respell("prompt"): "q", respell("data_source"): "sums", respell("ground_truth"): "1"}
    if ending == "parquet":
        path = write_rows(tmp_path, [record])
    else:
        path = save(tmp_path, f"a.{ending}", table(record, record.values()) if ending == "csv" else json.dumps(record))
    assert read(path) == [("q", "sums", "1", {})]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Prompt\nx; y\n", [("x; y", "a", None, {})]),
        ("prompt;ground_truth;price, net\nx;1;2\n", [("x", "a", "1", {})]),
        ("Prompt,prompt,Reward_Model.Ground_Truth\nno,x,1\n", [("x", "a", "1", {})]),
        ("prompt,ground_truth\nx,1\n" * 2, [("x", "a", "1", {})] * 2),
    ],
    ids=["one column", "a comma in a name", "the exact name first", "two files joined"],
)
def test_other_headers(tmp_path, text, rows):
    assert read(save(tmp_path, "a.csv", text)) == rows


@pytest.mark.parametrize("column", ["extra_info", "ground_truth"])
@pytest.mark.parametrize("depth", [101, 900, 100_000])
@pytest.mark.parametrize("ending", ["jsonl", "json", "csv"])
def test_deep_nesting_is_refused_with_the_limit(tmp_path, ending, depth, column):
    def file(depth):
        value = '{"a": ' * depth + "1" + "}" * depth
        record = f'{{"prompt": "q", "{column}": {value}}}'
        texts = {"jsonl": record, "json": f"[{record}]", "csv": table(["prompt", column], ["q", value])}
        return save(tmp_path, f"a.{ending}", texts[ending])

    with pytest.raises(UserError, match="nested over 100 deep"):
        read(file(depth))
    assert len(read(file(100))) == 1


@pytest.mark.parametrize("depth", [101, 900])
def test_deep_nesting_in_parquet_is_refused(tmp_path, depth):
    column = pa.array([1])
    for _ in range(depth):
        column = pa.StructArray.from_arrays([column], ["a"])
    pq.write_table(pa.table({"prompt": ["q"], "extra_info": column}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(UserError, match="nested"):
        read(tmp_path / "a.parquet")


ESCAPE = "\x1b]0;x\x07\x9b2J\u202e"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", f"text{ESCAPE},ground_truth\nx,1\n"),
        ("a.csv", f"prompt,{ESCAPE}\nx,1,2\n"),
        ("a.csv", f"prompt,reward_model\nx,{ESCAPE}\n"),
        ("a.jsonl", json.dumps(ESCAPE)),
        (f"{ESCAPE}.jsonl", "{"),
        (f"{ESCAPE}.parquet", "x"),
    ],
)
def test_terminal_escapes_are_shown_as_text(tmp_path, name, text):
    with pytest.raises(UserError, match=r"\\x1b") as refusal:
        read(save(tmp_path, name, text))
    assert str(refusal.value).replace("\n", "").isprintable()


@pytest.mark.parametrize("cell", ["[1 2]", "[1.  2.5]", "[ 1 -2]"])
def test_numbers_as_numpy_prints_them_are_refused_as_a_ground_truth(tmp_path, cell):
    with pytest.raises(UserError, match="line 2, column 'ground_truth'"):
        ground_truth_in(tmp_path, cell)
