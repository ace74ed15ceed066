import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from data_prep import aime, arithmetic, countdown, dapo_math, gsm8k, math, math500
from rlcore.data.built_in.arithmetic import make_splits
from rlcore.rewards import default_compute_score
from tests.data_prep.files import questions, save, truths
from tests.support.shared import shared_data

GSM8K = [
    {"question": "Zoë has 1,000 pins and gets 250 more. How many?", "answer": "1000+250=1250\n#### 1,250"},
    {"question": "What is 2 minus 5?", "answer": "#### -3"},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in GSM8K)
MATH = {"problem": "Halve 1.", "solution": "Not $\\boxed{2}$ but $\\boxed{\\frac{1}{2}}$.", "level": "Level 1"}
MARK = ' Let\'s think step by step and output the final answer after "####".'
BOX = " Let's think step by step and output the final answer within \\boxed{}."
SHARD = "-00000-of-00001.parquet"


def dapo_row(question, answer):
    prompt = [{"role": "user", "content": question}]
    return {"prompt": prompt, "reward_model": {"ground_truth": answer}, "extra_info": {"index": question}}


# A command and its flags, the hub's repository and files, a record, and what must come of it.
SETS = [
    ([gsm8k], "openai/gsm8k", [f"main/train{SHARD}", f"main/test{SHARD}"], GSM8K[1],
     "train test", "What is 2 minus 5?" + MARK, "-3", "#### -3"),
    ([gsm8k, "--boxed"], "openai/gsm8k", [f"main/train{SHARD}", f"main/test{SHARD}"], GSM8K[1],
     "train test", "What is 2 minus 5?" + BOX, "-3", "\\boxed{-3}"),
    ([math], "DigitalLearningGmbH/MATH-lighteval", [f"data/train{SHARD}", f"data/test{SHARD}"], MATH,
     "train test", "Halve 1." + BOX, "\\frac{1}{2}", "\\boxed{0.5}"),
    ([math500], "HuggingFaceH4/MATH-500", ["test.jsonl"], {"problem": "P", "answer": "\\pi", "level": 2},
     "test", "P" + BOX, "\\pi", "\\boxed{\\pi}"),
    ([aime], "HuggingFaceH4/aime_2024", [f"data/train{SHARD}"], {"problem": "P", "answer": "025"},
     "test", "P" + BOX, "25", "\\boxed{25}"),
    ([aime, "--year", 2025], "math-ai/aime25", ["test.jsonl"], {"problem": "P", "answer": 0},
     "test", "P" + BOX, "0", "Answer: 0"),
    ([dapo_math], "BytedTsinghua-SIA/DAPO-Math-17k", ["data/dapo-math-17k.parquet"], dapo_row("P", "34"),
     "train", "P", "34", "Answer: 34"),
    ([countdown, "--train_size", 1, "--test_size", 0], "Jiayi-Pan/Countdown-Tasks-3to4", [f"data/train{SHARD}"],
     {"target": 14, "nums": [5, 2, 4]},
     "train", "Make 14 from the numbers 5, 2, 4.", {"target": 14, "numbers": [5, 2, 4]}, "<answer>5*2+4</answer>"),
]  # fmt: skip


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """`hub(repository)`: the folder of its files in an empty cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def hub(repository):
        folder, commit = tmp_path / "hub" / f"datasets--{repository.replace('/', '--')}", "0" * 40
        (folder / "refs").mkdir(parents=True)
        (folder / "refs/main").write_text(commit)
        return folder / "snapshots" / commit

    return hub


@pytest.mark.parametrize("place", ["hub", "copy", "folder"])
@pytest.mark.parametrize("case", SETS, ids=[case[1] for case in SETS])
def test_each_set_gives_rows_that_its_built_in_reward_scores(run, hub, tmp_path, case, place):
    command, repository, files, record, splits, prompt, truth, response = case
    folder = hub(repository) if place == "hub" else tmp_path / "local"
    for name in files:
        save(folder / (name.rpartition("/")[2] if place == "folder" else name), [record])
    written = run(*command, *([] if place == "hub" else ["--local_dataset_path", folder]))
    assert set(written) == set(splits.split())
    for (row,) in written.values():
        (question,) = questions([row])
        assert question == prompt or (command[0] is countdown and question.startswith(prompt))
        assert truths([row]) == [truth]
        assert [default_compute_score(row["data_source"], text, truth) for text in (response, "#### 77")] == [1, 0]


@pytest.mark.parametrize("text", [LINES, "\ufeff" + LINES, LINES.replace("}\n", "}\r\n\r\n")])
def test_one_file_gives_the_split_in_its_name_however_it_was_saved(run, tmp_path, text):
    (file := tmp_path / "gsm8k_test.jsonl").write_bytes(text.encode())
    ((split, rows),) = run(gsm8k, "--local_dataset_path", file).items()
    assert split == "test" and truths(rows) == ["1250", "-3"]
    assert rows[1]["extra_info"] == {"split": "test", "index": 1, **GSM8K[1]}


def test_a_folder_gives_all_shards_and_not_their_neighbours(run, tmp_path):
    for name, record in [("train-00000-of-00002.parquet", 0), ("train-00001-of-00002.parquet", 1), ("test.jsonl", 0)]:
        save(tmp_path / "in" / name, [GSM8K[record]])
    save(tmp_path / "in/test_socratic.jsonl", GSM8K)
    written = run(gsm8k, "--local_dataset_path", tmp_path / "in")
    assert truths(written["train"]) == ["1250", "-3"] and truths(written["test"]) == ["1250"]


def test_the_output_may_lie_beside_the_input_but_not_replace_it(run, refusal, tmp_path):
    folder = tmp_path / "in"
    for split in ("train", "test"):
        save(folder / f"{split}.jsonl", GSM8K)
    for _ in range(2):
        run(gsm8k, "--local_dataset_path", folder, "--local_dir", folder)
    assert truths(pq.read_table(folder / "train.parquet").to_pylist()) == ["1250", "-3"]
    before = save(folder / "test.parquet", GSM8K).read_bytes()
    assert "overwritten" in refusal(gsm8k, "--local_dataset_path", folder / "test.parquet", "--local_dir", folder)
    assert (folder / "test.parquet").read_bytes() == before


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LINES.encode("utf-16"), "not UTF-8"),
        (LINES.encode() + b"{broken", "line 3 is not JSON"),
        (b'{"question": "a"}', "line 1): it has no column 'answer'"),
        (b'{"question": "a", "answer": "7"}', "must end with '#### NUMBER'"),
        (b'{"question": "a", "answer": "#### seven"}', "is not a number"),
        (b"\n", "no records"),
    ],
)
def test_a_bad_second_split_stops_the_first_from_being_written(refusal, tmp_path, content, words):
    save(tmp_path / "train.jsonl", GSM8K)
    (tmp_path / "test.jsonl").write_bytes(content)
    assert words in refusal(gsm8k, "--local_dataset_path", tmp_path)


def test_what_cannot_be_found_or_told_apart_is_refused(refusal, tmp_path):
    assert "--local_dataset_path" in refusal(gsm8k)
    assert "--hdfs_dir is not supported" in refusal(gsm8k, "--hdfs_dir", "somewhere")
    assert "such as train.jsonl" in refusal(gsm8k, "--local_dataset_path", tmp_path)
    assert "which split" in refusal(gsm8k, "--local_dataset_path", save(tmp_path / "a.jsonl", GSM8K))
    save(tmp_path / "b.jsonl", GSM8K)
    assert "a.jsonl, b.jsonl" in refusal(aime, "--local_dataset_path", tmp_path)


def test_a_few_empty_boxes_are_left_out_aloud(run, tmp_path, capsys):
    file = save(tmp_path / "train.jsonl", [MATH] * 7 + [MATH | {"solution": "$\\boxed{}$"}] + [MATH] * 32)
    assert len(run(math, "--local_dataset_path", file)["train"]) == 39
    said = capsys.readouterr().out
    assert "Left out 1 of 40 rows" in said and f"{file}, row 7" in said


def test_dapo_keeps_one_copy_and_no_problem_with_two_answers(run, tmp_path, capsys):
    rows = [dapo_row("a", "1"), dapo_row("b", "2"), dapo_row("c", "3"), dapo_row("b", "4"), dapo_row("d", "")] * 100
    written = run(dapo_math, "--local_dataset_path", save(tmp_path / "dapo.parquet", rows))["train"]
    assert questions(written) == ["a", "c"] and truths(written) == ["1", "3"]
    said = capsys.readouterr().out
    assert "500 rows, which hold 4 distinct problems" in said and "Left out 2 problems" in said


def test_countdown_holds_out_the_rows_after_the_training_ones(run, refusal, tmp_path):
    (file := tmp_path / "puzzles.csv").write_text("target,nums\n" + "".join(f'{n},"[{n}, 1]"\n' for n in range(6)))
    assert "the data has 6" in refusal(countdown, "--local_dataset_path", file)
    written = run(countdown, "--local_dataset_path", file, "--train_size", 3, "--test_size", 2)
    assert [truth["target"] for truth in truths(written["train"])] == [0, 1, 2]
    assert truths(written["test"]) == [{"target": 3, "numbers": [3, 1]}, {"target": 4, "numbers": [4, 1]}]


def test_math_runs_as_a_module_despite_its_name(tmp_path):
    flags = ["--local_dataset_path", save(tmp_path / "test.jsonl", [MATH]), "--local_dir", tmp_path]
    done = subprocess.run([sys.executable, "-m", "data_prep.math", *flags], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{tmp_path}/test.parquet: 1 row\n", "")


def test_arithmetic_writes_the_quickstarts_data(run):
    assert run(arithmetic) == make_splits()
    small = run(arithmetic, "--largest", 3, "--test_size", 5)
    assert (len(small["train"]), len(small["test"])) == (15, 5)


def test_real_gsm8k_is_what_verls_script_wrote(run):
    written = run(gsm8k, "--local_dataset_path", shared_data("gsm8k"))
    assert written["test"] == pq.read_table(shared_data("parquet/gsm8k_test_standard.parquet")).to_pylist()
    assert len(written["train"]) == 7473


def test_real_math_boxes_hold_the_published_answers(run, tmp_path):
    (file := tmp_path / "test.jsonl").symlink_to(shared_data("math/math500.jsonl"))
    published = [json.loads(line)["answer"].strip() for line in file.read_bytes().splitlines()]
    for command in (math, math500):
        assert truths(run(command, "--local_dataset_path", file)["test"]) == published
