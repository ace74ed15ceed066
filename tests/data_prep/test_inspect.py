import re
import sys

import pytest

from data_prep import inspect
from tests.data_prep.files import save
from tests.data_prep.output import printed_warnings
from tests.support.modeling.image_models import data_url, picture, save_image_model
from tests.support.modeling.models import make_tokenizer
from tests.support.shared import shared_data


def row(question, answer="1", source="openai/gsm8k"):
    return {"prompt": [{"role": "user", "content": question}], "ground_truth": answer, "data_source": source}


def flagged_rows(said):
    """For each code that counts rows, that count and the numbers of the rows shown as examples."""
    return {
        code: (int(count[1].replace(",", "")), [int(number) for number in re.findall(r", row (\d+) ", text)])
        for code, text in printed_warnings(said).items()
        if (count := re.match(r"([\d,]+) rows? ", text))
    }


@pytest.fixture
def report(monkeypatch, capsys, tmp_path):
    """`report(rows, *arguments)`: what the command prints about a file of them."""
    monkeypatch.setattr(sys, "path", sys.path[:])  # a reward file adds its folder

    def report(rows, *arguments):
        files = [] if rows is None else [save(tmp_path / "day=1/data.jsonl", rows)]
        monkeypatch.setattr(sys, "argv", ["inspect", *map(str, [*files, *arguments])])
        inspect.main()
        printed = capsys.readouterr()
        return printed.out + printed.err

    return report


@pytest.fixture
def model(tmp_path):
    """A token a character. With its BOS and template, a prompt has six more than its question."""
    make_tokenizer(adds_bos=True).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def reward(tmp_path):
    def reward(body):
        (file := tmp_path / "own_reward.py").write_text(
            f"import time\ndef compute_score(data_source, solution_str, ground_truth, extra_info):\n    {body}\n"
        )
        return f"custom_reward_function.path={file}"

    return reward


def test_lengths_against_the_limit(report, model):
    said = report([row("x" * n) for n in range(1, 301)], "--model", model, "--max_prompt_length", 296)
    assert "7 tokens:\n  | <s>u:x a:\n" in said
    assert "least 7, median 156, 90% 276, 99% 303, most 306" in said
    assert flagged_rows(said) == {"overlong_prompts": (10, [290, 291, 292])}
    text = printed_warnings(said)["overlong_prompts"]
    assert re.findall(r"data.max_prompt_length=(\d+)", text) == ["296", "306"]
    assert "A run stops" in text and "row 290 (counting from 0; line 291): 297 tokens" in text


def test_a_template_option_that_the_template_does_not_read(report, model):
    warnings = printed_warnings(report([row("a")], "--model", model, "+data.apply_chat_template_kwargs.thinking=false"))
    assert list(warnings) == ["unused_template_kwargs"] and "thinking" in warnings["unused_template_kwargs"]


def test_a_launchs_keys_act_as_in_the_trainer(report, model, tmp_path):
    file = save(tmp_path / "other.jsonl", [{"text": "xyz", "ground_truth": "1"}])
    said = report(
        None,
        f"data.train_files=[{file}]",
        f"actor_rollout_ref.model.path={model}",
        *["data.prompt_key=text", "+data.system_prompt=hi", "reward.default=math", "data.truncation=left"],
        *["data.max_prompt_length=${data.max_response_length}", "data.max_response_length=9"],
        *["actor_rollout_ref.rollout.name=vllm", "trainer.logger=[console,wandb]"],
    )
    assert "14 tokens, over the limit, as cut to 9:\n  | <s>u:xyz a:\n" in said and "1 as \\boxed{ANSWER}" in said


def test_duplicates_and_overlap_need_no_model(report, tmp_path):
    held_out = save(tmp_path / "held.jsonl", [row("B"), row("z")])
    said = report([row("a b"), row("b"), row("A  b"), row("a b", "2"), row("c")], "--val_files", held_out)
    assert "Give --model" in said and "  | [user] a b\n" in said
    assert flagged_rows(said) == {
        "duplicate_prompts": (2, [2, 3]),
        "conflicting_ground_truths": (1, [3]),
        "validation_overlap": (1, [1]),
    }
    assert "Duplicates: none" in said.partition("== Validation data")[2]


def test_own_answers_under_the_built_in_rewards(report):
    rows = [
        row("a", "1,250"),
        row("b", "\\frac{1}{2}", "lighteval/MATH"),
        row("c", {"numbers": [2, 3, 4], "target": 10}, "countdown"),
        row("d", {"numbers": [1, 1], "target": 9}, "countdown"),
        row("e", "\\frac{1}{2", "lighteval/MATH"),
        row("f", "five"),
        row("g", {"numbers": [1] * 9, "target": 999}, "countdown"),
        row("h", "1", "mine"),
    ]
    said = report(rows)
    assert "accepts 3 of 4 checked" in said
    assert flagged_rows(said) == {
        "ground_truth_rejected": (1, [3]),
        "invalid_ground_truth": (2, [4, 5]),
        "ground_truth_unchecked": (1, [6]),
    }
    warnings = printed_warnings(said)
    assert "has no solution" in warnings["ground_truth_rejected"]
    assert re.search(r"row 4 .*unbalanced braces.*\n.*row 5 .*not a number", warnings["invalid_ground_truth"])
    assert "['mine']" in warnings["missing_reward"] and "reward.default" in warnings["missing_reward"]


def test_the_check_is_bounded_and_drawn_from_the_whole_file(report):
    rows = [row(f"q{n}", "1", "openai/gsm8k" if n < 500 else "arithmetic") for n in range(1000)]
    said = report(rows, "--check", 100)
    assert "accepts 100 of 100 checked, drawn from 1,000" in said
    assert 30 < int(re.search(r"(\d+) as #### ANSWER", said)[1]) < 70
    assert "not checked" in report(rows, "--check", 0) and "\n7 rows, by" in report(rows, "--max_rows", 7)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 0 if solution_str == f'Answer: {ground_truth}' else -1", "2 as Answer: ANSWER"),
        ("return solution_str.split('<answer>')[1] == ground_truth + '</answer>'", "2 as <answer>ANSWER</answer>"),
        ("print('\\x1b[2J'); return 1", "accepts 0 of 2"),
        ("return extra_info['missing']", "KeyError: 'missing' (line 3"),
    ],
)
def test_a_custom_reward_must_tell_the_answer_from_a_wrong_one(report, reward, body, words):
    said = report([row("a", "1", "mine"), row("b", "2", "mine")], reward(body))
    assert words in said and "\x1b" not in said and "Traceback" not in said


def test_a_custom_reward_may_take_a_column(report, tmp_path):
    (tmp_path / "by_column.py").write_text("def compute_score(solution_str, target): return target == solution_str")
    said = report([row("a", "1", "mine") | {"target": "1"}], f"custom_reward_function.path={tmp_path}/by_column.py")
    assert "accepts 1 of 1" in said


def test_prompts_that_are_templated_already(report):
    text = "<|im_start|>user\nhi<|im_end|>"
    said = report([row("a <b> |c|"), row(text), row("x") | {"prompt": text}])
    assert flagged_rows(said)["double_chat_template"] == (1, [1])


def test_data_cannot_steer_the_terminal(report):
    text = "a\x1b[2J\r\x07\x9b\u202eb\nDuplicates: none"
    said = report([row(text, text, text)] * 2)
    assert "a\\x1b[2J\\r\\x07\\x9b\\u202eb\n  | Duplicates: none" in said
    assert said.replace("\n", "").isprintable() and "\nDuplicates: none" not in said


def test_faults_exit_2_with_their_cause(report, reward, capsys):
    for rows, arguments, words in [
        (None, [], "Give a data file"),
        ([], [], "has no rows"),
        ([row("a"), row(" ")], [], "row 1 "),
        ([row("a")], ["data.max_promt_length=3"], "Did you mean data.max_prompt_length"),
        ([row("a")], ["data.seed=1,2"], "data.seed=1,2"),
        ([row("a")], [reward("time.sleep(60)"), "reward.timeout_seconds=0.05"], "ran past"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            report(rows, *arguments)
        assert words in capsys.readouterr().err


def test_real_files_as_verl_users_saved_them(report):
    said = report(None, shared_data("parquet"), "reward.default=math", "--check", 200)
    assert "2,856 rows" in said and "accepts 200 of 200" in said
    counts = {code: count for code, (count, _) in flagged_rows(said).items()}
    assert (counts["duplicate_prompts"], counts["double_chat_template"]) == (127, 1024)


def test_rows_with_no_ground_truth_are_treated_as_in_a_run(report, reward, capsys):
    rows = [{"prompt": "q", "answer": "1", "data_source": "openai/gsm8k"}]
    said = report(rows, reward("return 1"))
    assert flagged_rows(said) == {"missing_ground_truth": (1, [0])}
    assert "'answer'" in printed_warnings(said)["missing_ground_truth"]
    with pytest.raises(SystemExit, match="2"):
        report(rows)
    assert "needs a ground truth" in capsys.readouterr().err


def test_a_message_that_the_template_drops_is_refused_as_in_a_run(report, tmp_path, capsys):
    make_tokenizer(chat_template="{{ messages[-1].content }}").save_pretrained(tmp_path / "model")
    with pytest.raises(SystemExit, match="2"):
        report([row("q")], "--model", tmp_path / "model", "data.system_prompt=brief")
    assert "leaves out the system message" in capsys.readouterr().err


def test_images_are_counted_and_checked(report, tmp_path):
    model = save_image_model(tmp_path / "vision", "qwen3_vl")
    rows = [row("a") | {"images": [data_url(picture(seed, 12, 8))]} for seed in range(2)]
    said = report([*rows, row("a")], "--model", model)
    assert "u:<|vision_start|><|image_pad|>[6 times]<|vision_end|>a a:" in said
    assert "2 images in 2 rows" in said and "12 x 8 pixels" in said and "6 tokens each" in said
    assert flagged_rows(said) == {}  # the same question about another picture is no duplicate
    assert "2 images in 2 rows" in report(rows)
