import json

import pytest

from data_prep import convert
from rlcore.data.rows import read_rows
from rlcore.settings.schema.data import DataSettings
from tests.data_prep.files import questions, save, truths
from tests.data_prep.output import printed_warnings

RECORDS = [{"q": "Zoë's code, please?", "a": "025", "chat": "x"}, {"q": "Two\nlines?", "a": "-1.5", "chat": "y"}]
TEXTS = {
    "json": json.dumps(RECORDS, indent=1),
    "csv": 'q,a,chat\n"Zoë\'s code, please?",025,x\n"Two\nlines?",-1.5,y\n',
    "tsv": '\ufeffq\ta\tchat\r\nZoë\'s code, please?\t025\tx\r\n\r\n"Two\r\nlines?"\t-1.5\ty\r\n',
}


@pytest.fixture
def table(tmp_path):
    """`table(question, answer, question, answer, ...)`"""

    def table(*cells):
        pairs = zip(cells[::2], cells[1::2], strict=True)
        return save(tmp_path / "quiz.jsonl", [{"question": question, "answer": answer} for question, answer in pairs])

    return table


@pytest.mark.parametrize("ending", ["parquet", "jsonl", *TEXTS])
def test_every_format_gives_rows_that_the_trainer_reads(run, tmp_path, ending):
    file = tmp_path / f"quiz.{ending}"
    file.write_bytes(TEXTS[ending].encode()) if ending in TEXTS else save(file, RECORDS)
    assert list(run(convert, file, "--question_key", "q", "--answer_key", "a", "--instruction", "Go.")) == ["train"]
    first, second = read_rows([str(tmp_path / "out/train.parquet")], DataSettings())
    assert first[1:4] == ([{"role": "user", "content": "Zoë's code, please? Go."}], "quiz", "025")
    assert (second.question, second.extra_info) == ("Two\nlines? Go.", {"split": "train", "index": 1, "chat": "y"})


@pytest.mark.parametrize(
    ("answers", "flags", "stored"),
    [
        ([0, 2.0, 2.5, " x "], [], ["0", "2", "2.5", "x"]),
        ([[1, "one"], 2], [], [["1", "one"], ["2"]]),
        ([{"target": 3, "numbers": [1, 2]}], [], [{"target": 3, "numbers": [1, 2]}]),
        (["So\n#### 1,250"], ["--extract", "hashes"], ["1250"]),
        (["So \\boxed{\\frac{1}{2}}."], ["--extract", "box"], ["\\frac{1}{2}"]),
    ],
)
def test_answers_of_any_type(run, table, answers, flags, stored):
    file = table(*[cell for answer in answers for cell in ("q", answer)])
    assert truths(run(convert, file, *flags)["train"]) == stored


def test_messages_plain_strings_and_a_test_file(run, table):
    system = {"role": "system", "content": "Be brief."}
    (row,) = run(convert, table([system, {"role": "user", "content": "Why?"}], 1), "--instruction", "Go.")["train"]
    assert row["prompt"] == [system, {"role": "user", "content": "Why? Go."}]
    assert run(convert, table("Why?", 1), "--plain", "--split", "test")["test"][0]["prompt"] == "Why?"


def test_a_column_of_mixed_types_becomes_text(run, tmp_path, capsys):
    records = [{"question": "q", "answer": 1, "id": id_, "index": 7} for id_ in (1, "b", None, {})]
    rows = run(convert, save(tmp_path / "quiz.jsonl", records))["train"]
    assert [row["extra_info"]["id"] for row in rows] == ["1", "b", None, "{}"]
    assert rows[0]["extra_info"]["index"] == 7 and "'id'" in capsys.readouterr().out


def test_the_held_out_split_is_seeded_and_shares_no_question(run, table):
    cells = [cell for form in ("sum {}?", "SUM  {}?", "Sum\n{}?") for n in range(50) for cell in (form.format(n), n)]

    def held_out(cells, *flags):
        written = run(convert, table(*cells), *flags)
        assert len(written["train"]) == 120 and not set(truths(written["train"])) & set(truths(written["test"]))
        return sorted(questions(written["test"]))

    reordered = cells[100:] + cells[:100]
    assert held_out(cells, "--test_size", 10) == held_out(reordered, "--test_size", 0.2)
    assert held_out(cells, "--test_size", 10) != held_out(cells, "--test_size", 10, "--seed", 1)


@pytest.mark.parametrize(
    ("answer", "flags", "said", "unsaid"),
    [
        (5, [], "reward.default=gsm8k", "countdown"),
        ("\\pi", [], "reward.default=math", "gsm8k"),
        ({"tests": ["a"]}, [], "custom_reward_function.path", "reward.default"),
        (5, ["--data_source", "openai/gsm8k"], "#### ANSWER", "reward.default"),
    ],
)
def test_it_names_the_rewards_that_fit_the_answers(run, table, capsys, answer, flags, said, unsaid):
    run(convert, table("q", answer), *flags)
    output = capsys.readouterr().out
    assert "train.parquet: 1 row" in output and said in output and unsaid not in output


@pytest.mark.parametrize(
    ("question", "answer", "flags", "words"),
    [
        (" ", 1, [], "'question' must be text"),
        ("q", None, [], "'answer' must be text"),
        ("q", float("nan"), [], "'answer' must be text"),
        ("q", [], [], "'answer' must be text"),
        ("q", {"a": 1}, [], "one shape"),
        ("q\ud83d", 1, [], "half of a character"),
        ([{"role": "assistant", "content": "a"}], 1, [], "must be the user's"),
        ("q", "five", ["--data_source", "openai/gsm8k"], "is not a number"),
    ],
)
def test_a_bad_row_is_named(refusal, table, question, answer, flags, words):
    file = table("first", 1, question, answer, "last", 2)
    error = refusal(convert, file, *flags)
    assert f"{file}, row 1 " in error and words in error


def test_flags_that_do_not_fit_the_table(refusal, table, tmp_path):
    assert "nothing to train on" in refusal(convert, table("a", 1, "A", 1), "--test_size", 1)
    assert "has no rows" in refusal(convert, table())
    error = refusal(convert, save(tmp_path / "odd.jsonl", [{"\x1b[2J": 1}]))
    assert "--question_key" in error and "\\x1b[2J" in error and "\x1b" not in error


def test_an_input_is_never_overwritten(refusal, tmp_path):
    file = save(tmp_path / "in/train.parquet", [{"question": "q", "answer": "a"}])
    before = file.read_bytes()
    (tmp_path / "link").symlink_to(file.parent)
    assert "overwritten" in refusal(convert, file.parent, "--local_dir", tmp_path / "link")
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("So 9 * 2\n#### 18", "solution_as_answer"),
        ("2,5", "decimal_comma"),
        ("5-", "accounting_negative"),
        ("(5)", "accounting_negative"),
    ],
)
def test_answers_that_no_response_would_match_get_a_warning(run, table, capsys, answer, code):
    run(convert, table("q", answer, "r", "1,250"))
    warnings = printed_warnings(capsys.readouterr().out)
    assert list(warnings) == [code]
    assert warnings[code].startswith("1 answer,")
    assert ("--extract" in warnings[code]) == (code == "solution_as_answer")


def test_a_tables_own_data_sources_are_kept(run, tmp_path):
    records = [{"question": "q", "answer": "1", "data_source": source} for source in ("openai/gsm8k", None)]
    rows = run(convert, save(tmp_path / "quiz.jsonl", records))["train"]
    assert [row["data_source"] for row in rows] == ["openai/gsm8k", "quiz"]


def test_a_spreadsheet_with_a_title_capitals_and_lists_of_answers(run, tmp_path):
    file = tmp_path / "quiz.csv"
    file.write_text("sep=;\nWeek 3;;\nQuestion;Answer;System\nWhy?;['1' '2'];Be brief.\n")
    (row,) = run(convert, file)["train"]
    assert row["prompt"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    assert truths([row]) == [["1", "2"]]


def test_messages_are_read_as_the_trainer_reads_them(run, table):
    question = [{"role": "human", "content": [{"type": "text", "text": "Why?"}], "name": "ann"}]
    assert run(convert, table(question, 1))["train"][0]["prompt"] == [
        {"role": "user", "content": "Why?", "name": "ann"}
    ]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"image": "a.png"}, "column 'image'"),
        ({"tools": [{"name": "add"}]}, "column 'tools'"),
        ({"level": 1, "extra_info": {"level": 2}}, "column 'level'"),
        ({"question": '[{"role": "user", "content": "q"}]'}, "saved as text"),
    ],
)
def test_what_converting_would_lose_is_refused(refusal, tmp_path, columns, words):
    assert words in refusal(convert, save(tmp_path / "quiz.jsonl", [{"question": "q", "answer": 1} | columns]))


def test_only_thousands_separators_leave_an_extracted_answer(run, table):
    file = table("q", "#### 2,5", "r", "#### -1,250,000.5", "s", "#### (1,2)")
    assert truths(run(convert, file, "--extract", "hashes")["train"]) == ["2,5", "-1250000.5", "(1,2)"]


@pytest.mark.parametrize("depth", [30, 49, 100])
def test_a_deeply_nested_column_gives_a_file_that_the_trainer_reads(run, tmp_path, depth):
    value = json.loads("[" * depth + "1" + "]" * depth)
    run(convert, save(tmp_path / "quiz.jsonl", [{"question": "q", "answer": 1, "tree": value}]))
    (row,) = read_rows([str(tmp_path / "out/train.parquet")], DataSettings())
    assert row.extra_info["tree"] in (value, json.dumps(value))


def test_a_table_may_have_no_answers_if_its_reward_needs_none(run, refusal, tmp_path):
    file = save(tmp_path / "poems.jsonl", [{"question": "q"}])
    assert "--no_answers" in refusal(convert, file)
    assert "openai/gsm8k" in refusal(convert, file, "--no_answers", "--data_source", "openai/gsm8k")
    assert truths(run(convert, file, "--no_answers")["train"]) == [None]
