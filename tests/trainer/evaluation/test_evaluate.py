"""`trainer.evaluate` with real engines."""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest

from rlcore.errors import UserError
from rlcore.rewards.grades import NoGrades
from rlcore.types import SamplingParams
from tests.support.modeling import plain
from tests.support.modeling.models import EOS, make_tokenizer, open_plain
from tests.support.settings import sums, write_rows
from tests.support.workers import ReusableWorker, read_lines
from tests.trainer.agents.test_tool_loop import MULTIPLY
from tests.trainer.evaluation.conftest import NOISY, SMALL, files_in
from tests.trainer.evaluation.test_statistics import noise


def greedy_texts(path, rows, tokens=6):
    model = open_plain(path)
    tokenizer = make_tokenizer()
    sampling = SamplingParams(max_tokens=tokens, temperature=0, stop_ids=frozenset([EOS]))
    responses = [plain.sample(model, tokenizer.encode(row["prompt"]), sampling, seed=0)[0] for row in rows]
    return [tokenizer.decode([i for i in ids if i < len(tokenizer)], skip_special_tokens=True) for ids in responses]


def has_trainer(worker):
    return worker.trainer is not None


def test_two_models_are_compared_on_their_greedy_answers_with_no_trainer(commands, model_path, group_of):
    baseline = model_path(seed=1)
    metrics = commands.evaluate("tiny", "test.parquet", "--compare", baseline, NOISY, *SMALL)
    assert group_of(1).call(ReusableWorker.run, has_trainer) == [False]
    means = []
    for model, folder in (("tiny", "out"), (baseline, "out/baseline")):
        texts = greedy_texts(model, sums(6))
        assert [line["output"] for line in read_lines(f"{folder}/samples.jsonl")] == texts
        means.append(fmean(map(noise, texts)))
    assert metrics["val-core/arithmetic/reward/mean@1"] == pytest.approx(means[0])
    assert metrics["compare/arithmetic/reward/difference"] == pytest.approx(means[0] - means[1])

    files = files_in("out")
    assert commands.evaluate("tiny", "test.parquet", "--compare", baseline, NOISY, *SMALL, workers=0) == metrics
    with pytest.raises(UserError, match="differed in the model"):
        commands.evaluate("tiny", "test.parquet", "--compare", "tiny", NOISY, *SMALL, workers=0)
    assert files_in("out") == files


def test_a_mistyped_baseline_is_refused_before_any_work(commands):
    with pytest.raises(UserError, match="The baseline tinny is neither"):
        commands.evaluate("tiny", "test.parquet", "--compare", "tinny", NOISY, *SMALL, workers=0)
    assert not Path("out").exists()


@pytest.mark.slow
def test_several_answers_are_sampled_at_temperature_1_whatever_the_number_of_workers(commands):
    drawn = []
    for workers in (1, 2):
        commands.evaluate("tiny", "test.parquet", "--n", 3, NOISY, *SMALL, output=f"on_{workers}", workers=workers)
        lines = read_lines(f"on_{workers}/samples.jsonl")
        drawn.append([tuple(line["response_ids"]) for line in lines])
    assert drawn[0] == drawn[1] and len(set(drawn[0])) == 18
    model = open_plain("tiny")
    for line in lines:
        expected = plain.logprobs(model, line["prompt_ids"], line["response_ids"])
        assert line["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


# Its score depends on all that it is given.
FINGERPRINT = """
import json, zlib
def compute_score(solution_str, ground_truth, data_source, extra_info):
    given = json.dumps([solution_str, ground_truth, data_source, extra_info], sort_keys=True)
    return zlib.crc32(given.encode()) / 2**32
"""


@pytest.mark.slow
def test_tools_are_called_and_their_conversations_get_the_same_grades_again_with_no_model(commands, tool_model):
    Path("reward.py").write_text(FINGERPRINT)
    reward = "custom_reward_function.path=reward.py"
    data = write_rows(Path(), sums(4, chat=True), "chat")
    sizes = ["data.max_prompt_length=200", "data.max_response_length=200", "rollout.multi_turn.max_assistant_turns=3"]
    metrics = commands.evaluate(tool_model, data, "--n", 3, MULTIPLY, reward, *sizes)
    lines = read_lines("out/samples.jsonl")
    assert ("tool", "42") in {(message["role"], message["content"]) for line in lines for message in line["messages"]}
    assert metrics["val-aux/num_turns/mean"] == pytest.approx(fmean(line["num_turns"] for line in lines))
    assert commands.evaluate("--responses", "out", reward, output="again", workers=0) == metrics
    assert read_lines("again/samples.jsonl") == lines


AGENT = """
async def run(task, client):
    number = task["extra_info"]["index"]
    if number == 3:
        raise ValueError("a bug")
    await client.chat(task["prompt"])
    return number / 10 if number else None
"""


def test_an_agents_own_scores_and_failures_stay_when_the_rest_is_graded_again(commands):
    Path("agent.py").write_text(AGENT)
    data = write_rows(Path(), sums(4, chat=True), "chat")
    metrics = commands.evaluate("tiny", data, "rollout.agent.path=agent.py", NOISY, *SMALL)
    first = read_lines("out/samples.jsonl")[0]
    assert metrics["val-core/arithmetic/reward/mean@1"] == pytest.approx((noise(first["output"]) + 0.1 + 0.2 + 0) / 4)
    assert metrics["val-aux/arithmetic/reward/errors"] == 1
    assert commands.evaluate("--responses", "out", NOISY, output="again", workers=0) == metrics


@pytest.mark.slow
def test_a_broken_reward_leaves_nothing_in_the_way_of_the_corrected_one(commands):
    Path("reward.py").write_text("def compute_score(solution_str, **_):\n    return 1 / 0\n")
    arguments = ["tiny", "test.parquet", "custom_reward_function.path=reward.py", *SMALL]
    with pytest.raises(NoGrades, match="ZeroDivisionError"):
        commands.evaluate(*arguments)
    Path("reward.py").write_text("def compute_score(solution_str, **_):\n    return 1 / 4\n")
    assert commands.evaluate(*arguments)["val-core/arithmetic/reward/mean@1"] == 0.25


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give a model"),
        (["tiny"], "Give the data"),
        (["test.parquet"], "the model comes first"),
        (["tiny", "test.parquet", "--n", "0"], "greater than"),
        (["tiny", "test.parquet", "data.val_files=other.jsonl"], "contradicts the argument"),
        (["tiny", "test.parquet", "--compare", "out"], "compared with itself"),
        (["tiny", "--responses", "test.parquet"], "graded as they are"),
        (["--responses", "test.parquet", "model.path=tiny"], "graded as they are"),
        (["tiny", "test.parquet", "rollout.temprature=1"], "temperature"),
    ],
)
def test_bad_arguments_are_named(commands, arguments, cause):
    with pytest.raises(UserError, match=cause):
        commands.evaluate(*arguments, workers=0)


def test_a_folder_with_someone_elses_metrics_is_left_alone(commands):
    Path("out").mkdir()
    Path("out/metrics.json").write_text("mine")
    with pytest.raises(UserError, match="Name another folder"):
        commands.evaluate("tiny", "test.parquet", NOISY, *SMALL, workers=0)
    assert files_in("out") == {Path("out/metrics.json"): b"mine"}


DRY_RUNS = """
import runpy, sys
for command in ("evaluate m d.jsonl --compare old", "evaluate --responses saved", "generate m d.jsonl --n 2"):
    sys.argv = [*command.split(), "--output", "out.jsonl", "trainer.dry_run=true"]
    runpy.run_module(f"trainer.{sys.argv[0]}", run_name="__main__")
assert not {"torch", "transformers", "ray"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_dry_runs_show_the_plan_and_import_no_torch(tmp_path):
    done = subprocess.run([sys.executable, "-c", DRY_RUNS], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for row in ("Baseline    old", "Responses   saved", "2 answers per prompt (at temperature 1"):
        assert row in done.stdout
    assert not any(tmp_path.iterdir())
