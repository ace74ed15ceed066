import json
import random
from collections import Counter
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
import torch

from rlcore.data.records import make_row
from rlcore.sample_statistics import best_of, majority, worst_of
from rlcore.seeds import derive_seed
from rlcore.types import Grade, SamplingParams
from tests.support.episodes import single_turn
from tests.support.modeling import plain
from tests.support.modeling.models import EOS, make_tokenizer, open_plain, scripted_model
from tests.support.settings import settings_of, sums, write_rows
from tests.support.workers import read_lines
from trainer.evaluation.metrics import validation_metrics
from trainer.evaluation.validator import validation_steps


@pytest.mark.parametrize("seed", range(20))
def test_best_and_worst_of_k_are_the_means_over_every_choice(seed):
    rng = random.Random(seed)
    values = [rng.choice([0, 1, rng.uniform(-2, 2)]) for _ in range(rng.randint(1, 9))]
    for k in range(1, len(values) + 1):
        assert best_of(values, k) == pytest.approx(fmean(map(max, combinations(values, k))))
        assert worst_of(values, k) == pytest.approx(fmean(map(min, combinations(values, k))))


def test_pass_at_k_of_many_samples_does_not_overflow():
    assert best_of([1.0] + [0.0] * 4095, 2048) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("values", "answers", "want"),
    [
        ([1, 0, 0], ["7", "8", "8"], 0),
        ([1, 0, 0], ["7", None, None], 1),
        ([1, 0, 0, 1, 0], ["7", "8", "8", "7", "9"], 0.5),
        ([0, 0], [None, None], 0),
    ],
)
def test_majority(values, answers, want):
    assert majority(values, answers) == want


def answered(source, group, *answers):
    """The right answer is "7"."""
    grades = (Grade(2.0 * (a == "7") - 1, {"acc": a == "7", "wrong_format": a is None}, answer=a) for a in answers)
    return [single_turn(grade, group, source, tokens=2) for grade in grades]


def test_each_source_has_its_own_figures():
    metrics = validation_metrics(
        answered("a/b", 0, "7", "7", "8", None)
        + answered("other", 1, "7", "7", "7", "7")
        + answered("a/b", 2, "8", "8", "7", None)
        + answered("a/b", 3, None, None, "9", "9")
    )
    want = {
        "val-core/a/b/acc/mean@4": 3 / 12,
        "val-core/a/b/reward/mean@4": -0.5,
        "val-aux/a/b/acc/stderr@4": np.std([0.5, 0.25, 0], ddof=1) / 3**0.5,
        "val-aux/a/b/wrong_format/mean@4": 4 / 12,
        "val-aux/a/b/acc/pass@2": (5 / 6 + 3 / 6) / 3,
        "val-core/a/b/acc/pass@4": 2 / 3,
        "val-core/a/b/acc/best@4/mean": 2 / 3,
        "val-core/a/b/acc/maj@4/mean": 1 / 3,
        "val-aux/a/b/reward/worst@4/mean": -1,
        "val-core/other/acc/mean@4": 1,
    }
    assert {name: metrics[name] for name in want} == pytest.approx(want)
    assert "val-aux/other/acc/stderr@4" not in metrics  # one prompt has none


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ([], {0}),
        (["trainer.test_freq=2"], {0, 2, 4, 5}),
        (["trainer.test_freq=9", "trainer.val_before_train=false"], {5}),
        (["trainer.test_freq=2", "data.val_files=null"], set()),
    ],
)
def test_when_a_run_validates(overrides, steps):
    assert validation_steps(settings_of("data.val_files=x", *overrides), 5) == steps


def test_five_validation_rows_on_two_workers(run, tmp_path):
    equals, seven = make_tokenizer().convert_tokens_to_ids(list("=7"))
    path = scripted_model(tmp_path / "model", {equals: seven, seven: EOS})
    rows = [make_row("arithmetic", f"{i}=", truth, chat=False) for i, truth in enumerate("71723")]
    settings = ["custom_reward_function.path=null", "trainer.total_training_steps=3", "trainer.test_freq=2"]
    folder = run(f"model.path={path}", f"data.val_files={write_rows(tmp_path, rows, 'test')}", *settings, workers=2)
    scores = {m["step"]: m.get("val-core/arithmetic/reward/mean@1") for m in read_lines(folder / "metrics.jsonl")}
    assert scores == {0: 0.4, 1: None, 2: 0.4, 3: 0.4}


def test_a_last_validation_that_cannot_be_graded_does_not_cost_the_model(run, tmp_path, capsys):
    held_out = write_rows(tmp_path, [make_row("arithmetic", "1=", "no number", chat=False)], "test")
    settings = [f"data.val_files={held_out}", "trainer.test_freq=1", "trainer.val_before_train=false"]
    folder = run(*settings, reward="def compute_score(ground_truth, **_): return float(ground_truth)")
    assert "[validation_skipped]" in capsys.readouterr().out and (folder / "final").is_dir()


def test_validation_alone_samples_as_val_kwargs_say(run, tmp_path, model_path, capsys):
    folder = run(
        "trainer.val_only=true",
        "data.train_files=null",
        "custom_reward_function.path=null",
        f"data.val_files={write_rows(tmp_path, sums(5), 'test')}",
        f"trainer.validation_data_dir={tmp_path}/answers",
        "trainer.log_val_generations=2",
        "rollout.temperature=0.1",
        "rollout.val_kwargs={n: 3, do_sample: true, temperature: 0.7, top_k: 20, top_p: 0.9, max_tokens: 30}",
        workers=2,
    )
    model, sampling = open_plain(model_path()), SamplingParams(30, 0.7, 0.9, 20, stop_ids=frozenset([EOS]))
    prompts = [make_tokenizer().encode(row["prompt"]) for row in sums(5)]
    want = [
        plain.sample(model, prompt, sampling, derive_seed(0, "validation", row, sample))[0]
        for row, prompt in enumerate(prompts)
        for sample in range(3)
    ]
    answers, (metrics,) = read_lines(tmp_path / "answers/0.jsonl"), read_lines(folder / "metrics.jsonl")
    assert [answer["response_ids"] for answer in answers] == want and max(map(len, want)) > 12
    no_digit = fmean(not any(map(str.isdigit, answer["output"])) for answer in answers)
    assert metrics["val-aux/arithmetic/wrong_format/mean@3"] == pytest.approx(no_digit)
    assert run.calls == ["describe", "step_of_weights", "start_generating"]
    assert {path.name for path in folder.iterdir()} == {
        ".launch.json",
        ".lock",
        "config.yaml",
        "log.txt",
        "metrics.jsonl",
        "answers.json",
        "report.html",
    }
    output = capsys.readouterr().out
    assert output.count("(expected: ") == 2 and "| wrong format" in output and "pass@3" in output


def test_best_holds_the_model_of_the_best_validation(run, tmp_path):
    """The held-out reward is set for each validation: 1, 3, 3 and 2."""
    reward = (
        "import itertools, zlib\nturns = itertools.count()\n"
        "def compute_score(data_source, solution_str, **_):\n"
        "    return [1, 3, 3, 2][next(turns)] if data_source == 'set' else zlib.crc32(solution_str.encode()) % 5\n"
    )
    held_out = write_rows(tmp_path, [make_row("set", "1=", "1", chat=False)], "test")
    settings = [f"data.val_files={held_out}", "trainer.test_freq=1", "actor.optim.lr=0.01"]
    folder = run(*settings, "trainer.total_training_steps=3", reward=reward)
    assert Counter(run.calls)["export"] == 3
    noted = json.loads((folder / "best/validation.json").read_text())
    assert (noted["step"], noted["val-core/set/reward/mean@1"]) == (1, 3)

    one_step = run(*settings, "trainer.save_best=false", reward=reward, name="short")
    assert not (one_step / "best").exists()
    best, final, want = (open_plain(at).state_dict() for at in (folder / "best", folder / "final", one_step / "final"))
    assert all(torch.equal(best[name], want[name]) for name in want)
    assert not all(torch.equal(best[name], final[name]) for name in want)


def test_validating_a_runs_model_leaves_the_run_in_place(run, tmp_path):
    held_out = f"data.val_files={write_rows(tmp_path, sums(5), 'test')}"
    folder = run(held_out, "trainer.test_freq=1", "actor.optim.lr=0.01")
    before = (folder / "metrics.jsonl").read_text()
    run(held_out, "trainer.val_only=true", f"model.path={folder}/final")
    (alone,), name = read_lines(folder / "val_only/metrics.jsonl"), "val-core/arithmetic/reward/mean@1"
    assert (folder / "metrics.jsonl").read_text() == before and (folder / "rollouts/1.jsonl").exists()
    assert alone[name] == read_lines(folder / "metrics.jsonl")[-1][name]


def test_a_source_whose_grades_all_fail_gets_no_figure_and_no_best_model(run, tmp_path, capsys):
    rows = [make_row(source, "1=", truth, chat=False) for source, truth in (("sound", "1"), ("broken", "no number"))]
    settings = [f"data.val_files={write_rows(tmp_path, rows, 'test')}", "trainer.test_freq=1"]
    folder = run(*settings, reward="def compute_score(ground_truth, **_): return float(ground_truth)")
    metrics = read_lines(folder / "metrics.jsonl")[0]
    broken = {name: value for name, value in metrics.items() if "broken" in name}
    assert broken == {"val-aux/broken/reward/errors": 1, "val-aux/broken/reward/error_share": 1}
    assert metrics["val-core/sound/acc/mean@1"] == 1 and not (folder / "best").exists()
    assert "[source_ungraded]" in capsys.readouterr().out
