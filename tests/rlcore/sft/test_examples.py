"""The formats of supervised data, and rows that are too long."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlcore.data.errors import DataError
from tests.rlcore.sft.loading import assistant, call, load, texts, tokenizer_of, user
from tests.support.modeling.chat_templates import TOOLS
from tests.support.modeling.models import make_tokenizer

TOKENIZER = make_tokenizer(adds_bos=True)
TEMPLATED = [("<s>u:1+1= a:", "2</s>")]


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        ({"messages": [user("1+1="), assistant("2")]}, (), TEMPLATED),
        ({"chat": [user("1+1="), assistant("2")]}, ("data.multiturn.messages_key=chat",), TEMPLATED),
        ({"conversations": [{"from": "human", "value": "1+1="}, {"from": "gpt", "value": "2"}]}, (), TEMPLATED),
        ({"prompt": [user("1+1=")], "completion": [assistant("2")]}, (), TEMPLATED),
        (
            {"prompt": [user("0"), assistant("1"), user("1+1=")], "completion": [assistant("2")]},
            (),
            [("<s>u:0 a:1 u:1+1= a:", "2</s>")],
        ),
        ({"prompt": "1+1=", "completion": "2"}, (), [("<s>1+1=", "2</s>")]),
        ({"prompt": "a", "completion": "b"}, (), [("<s>a", "b</s>")]),  # together they would be one token
        ({"prompt": "1+1=", "completion": "2"}, ("data.system_prompt=add",), [("<s>s:add u:1+1= a:", "2</s>")]),
        ({"text": "1+1=2"}, (), [("<s>", "1+1=2</s>")]),
        ({"text": "<s>1+1=2</s>"}, (), [("<s>", "1+1=2</s>")]),
        ({"question": "1+1=", "answer": 2}, (), TEMPLATED),
        ({"question": "1+1=", "answer": 2, "text": "other"}, ("data.prompt_key=question",), TEMPLATED),
        ({"question": "other", "answer": 3, "whole": "1+1=2"}, ("data.text_key=whole",), [("<s>", "1+1=2</s>")]),
        (
            {"prompt": [user("other")], "extra_info": {"question": "1+1=", "answer": "2"}},
            (
                "data.prompt_key=extra_info",
                "data.response_key=extra_info",
                "data.prompt_dict_keys=[question]",
                "data.response_dict_keys=[answer]",
            ),
            TEMPLATED,
        ),
    ],
)
def test_each_format_trains_its_answer_and_one_stop_token(tmp_path, row, overrides, expected):
    assert texts(load(tmp_path, TOKENIZER, *overrides, rows=[row])[0], TOKENIZER) == expected


def test_a_model_with_no_template_or_bos_takes_plain_text(tmp_path):
    tokenizer = make_tokenizer(chat_template=None)
    examples = load(tmp_path, tokenizer, rows=[{"text": "1+1=2"}, {"question": "1+1=", "answer": "2"}])
    assert [texts(examples[row], tokenizer) for row in (0, 1)] == [[("1", "+1=2</s>")], [("1+1=", "2</s>")]]
    with pytest.raises(DataError, match="no chat template"):
        load(tmp_path, tokenizer, rows=[{"messages": [user("1+1="), assistant("2")]}])


def test_a_csv_file_keeps_the_spelling_of_its_numbers(tmp_path):
    (file := tmp_path / "rows.csv").write_text("Prompt,Completion\n1+1=,2.0\nbond,007\n")
    examples = load(file, TOKENIZER)
    assert [texts(examples[row], TOKENIZER)[0][1] for row in (0, 1)] == ["2.0</s>", "007</s>"]


def test_tools_and_calls_are_the_same_from_parquet_and_as_json_text(tmp_path):
    """Parquet gives each call and each schema a null for the arguments of the others."""
    calls = [call("multiply", a=6, b=7), call("search", query="x")]
    rows = [
        {"messages": [user("Go."), assistant("", tool_calls=[each])], "tools": [tool]}
        for each, tool in zip(calls, TOOLS, strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    as_text = [row | {"tools": json.dumps(row["tools"])} for row in rows]
    tokenizer = tokenizer_of("qwen2_5")
    plain, *others = (
        [texts(examples[row], tokenizer) for row in (0, 1)]
        for examples in (
            load(tmp_path, tokenizer, rows=rows),
            load(tmp_path, tokenizer, rows=as_text),
            load(tmp_path / "rows.parquet", tokenizer),
        )
    )
    assert others == [plain, plain]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"instruction": "a", "output": "b"}, "data.prompt_key and data.response_key"),
        ({"question": "1+1=", "answer": "2", "text": "1+1=2"}, "a text as well as a question"),
        ({"prompt": "a"}, "no column 'completion'"),
        ({"prompt": "a", "completion": ""}, "the answer is empty"),
        ({"prompt": "a", "completion": None}, "the answer is empty"),
        ({"prompt": "a", "completion": "b", "label": False}, "label=false"),
        ({"prompt": "a", "completion": 7.0}, "Store it as text"),
        ({"messages": json.dumps([user("a"), assistant("b")])}, "saved as text"),
        ({"text": "a", "tools": TOOLS}, "has tools"),
        ({"text": "a", "videos": ["a.mp4"]}, "videos and audio are not supported"),
        ({"text": "a", "enable_thinking": "maybe"}, "true or false"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(tmp_path, row, cause):
    with pytest.raises(DataError, match=rf"(?s)rows\.jsonl.*{cause}"):
        load(tmp_path, TOKENIZER, rows=[{"text": "fine"}, row])


LONG = [
    {"prompt": "1", "completion": "2"},
    {"prompt": "123456789", "completion": "x"},
    {"prompt": "12", "completion": "uvwxyz"},
]


@pytest.mark.parametrize(
    ("setting", "kept", "counts"),
    [
        ("truncation=right", [("<s>12", "uvw")], (0, 1, 1)),
        ("truncation=left", [("<s>789", "x</s>"), ("<s>", "wxyz</s>")], (0, 2, 0)),
        ("truncation=middle", [("<s>129", "x</s>"), ("<s>12", "yz</s>")], (0, 2, 0)),
        ("filter_overlong_prompts=true", [], (2, 0, 0)),
    ],
)
def test_long_rows_are_cut_or_left_out_and_counted(tmp_path, setting, kept, counts):
    examples = load(tmp_path, TOKENIZER, "data.max_length=6", f"data.{setting}", rows=LONG)
    assert [texts(examples[row], TOKENIZER)[0] for row in range(len(examples))] == [("<s>1", "2</s>"), *kept]
    assert (examples.dropped.count, examples.truncated.count, examples.emptied.count) == counts


def test_a_long_row_is_an_error_by_default(tmp_path):
    with pytest.raises(DataError, match=r"12 tokens, and data\.max_length is 6"):
        load(tmp_path, TOKENIZER, "data.max_length=6", rows=LONG)
