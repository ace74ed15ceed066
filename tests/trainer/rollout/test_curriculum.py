"""The curriculum's draws, and the pass rates in a run's files and checkpoints."""

import csv
import random
from collections import Counter, defaultdict
from html import unescape
from itertools import pairwise

import pytest

from rlcore.checkpoint import Progress
from rlcore.data.pass_rates import PassRates
from rlcore.data.records import make_row
from rlcore.errors import UserError
from rlcore.pipeline.curriculum import Curriculum
from rlcore.types import Grade
from tests.support.checkpoints import assert_same_run, flip_a_byte
from tests.support.episodes import single_turn
from tests.support.settings import settings_of, sums
from tests.support.workers import read_lines, samples
from trainer.observability.pass_rate_files import read_unsolved
from trainer.rollout.task_source import TaskSource
from trainer.update.learner import PolicyGradientLearner

# By its number modulo 4, a row is solved at random, never, always or always.
FOUR_KINDS = """
import zlib
def compute_score(solution_str, ground_truth, **_):
    return [zlib.crc32(solution_str.encode()) % 2, 0, 1, 1][int(ground_truth) % 4]
"""
CURRICULUM = ["algorithm.curriculum=true", "rollout.n=8", "data.max_response_length=4", "actor.optim.lr=0.001"]
FILTER = "algorithm.filter_groups.enable=true"


def group(*scores):
    return [single_turn(Grade(score)) for score in scores]


def source(rows, rates, start=None):
    tasks = TaskSource(range(rows), 4, 0, start or Progress())
    tasks.skip_where(Curriculum(rates).skips)
    return tasks


def pass_rates(folder):
    with (folder / "pass_rates.csv").open() as file:
        return {int(line["index"]): line for line in csv.DictReader(file)}


def rows_drawn(folder, steps):
    """The row of each group that was trained on, by its position."""
    return {sample["group"]: sample["index"] for step in range(1, steps + 1) for sample in samples(folder, step)}


def test_a_row_comes_back_less_often_the_longer_it_has_tied():
    history = [group(0, 1) * 8, group(1) * 3, group(0) * 4, group(1) * 8, group(0) * 16, group(1) * 300]
    tasks = source(60, PassRates(60).after((row, history[row % 6]) for row in range(60)))
    epochs = defaultdict(list)
    for position, row in tasks.take(1000).items():
        epochs[row].append(position // 60)
    gaps = [{later - earlier for earlier, later in pairwise(epochs[row])} for row in range(60)]
    assert gaps == [{1}, {1}, {2}, {4}, {8}, {8}] * 10
    assert len({epochs[row][0] for row in range(5, 60, 6)}) > 3


def test_when_every_row_ties_all_are_drawn_equally_often():
    tasks = source(4, PassRates(4).after((row, group(1) * 16) for row in range(4)))
    assert Counter(tasks.take(40).values()) == dict.fromkeys(range(4), 10)


@pytest.mark.parametrize("seed", range(5))
def test_the_draws_depend_neither_on_tasks_started_in_vain_nor_on_a_resume(seed):
    rng = random.Random(seed)
    rates = PassRates(18)
    eager = source(18, rates)
    place = {}
    for _ in range(40):
        resumed = source(18, PassRates(18, rates.stored), Progress(**place))
        want = resumed.take(4)
        place = resumed.place()
        eager.skip_where(Curriculum(rates).skips)
        started = eager.take(3) | eager.take(rng.randrange(1, 12))
        eager.give_back(list(started)[4:])
        assert list(started.items())[:4] == list(want.items()) and eager.place() == place
        rates = rates.after((row, group(0, rng.random() < 0.3) * 4) for row in want.values())
    assert place["epoch"] > 40 * 4 / 16


def test_the_mean_score_stands_for_the_skipped_rows_too():
    history = [group(0, 1) * 8, *[group(1) * 16] * 3]
    rates = PassRates(40).after((row, history[row % 4]) for row in range(40))
    eight_epochs = source(40, rates).take(8 * 10 + 30)
    metrics = Curriculum(rates).metrics([(row, history[row % 4]) for row in eight_epochs.values()])
    assert metrics == {"curriculum/deferred_share": 0.75, "curriculum/score_mean": pytest.approx(3.5 / 4)}


def test_a_run_draws_the_rows_that_teach_and_records_every_rate(run):
    folder = run(
        *CURRICULUM, "data.train_batch_size=4", "trainer.total_training_steps=10", reward=FOUR_KINDS, rows=sums(8)
    )
    visits = Counter(rows_drawn(folder, 10).values())
    assert min(visits[0], visits[4]) >= 2 * max(visits[row] for row in range(8) if row % 4) and min(visits.values()) > 1
    scores = defaultdict(list)
    for step in range(1, 11):
        for sample in samples(folder, step):
            scores[sample["index"]].append(sample["score"])
    for row, line in pass_rates(folder).items():
        assert (int(line["samples"]), int(line["solved"])) == (len(scores[row]), sum(scores[row]))
        assert float(line["pass_rate"]) == pytest.approx(sum(scores[row]) / len(scores[row]), abs=1e-5)
    assert sorted(row.index for row in read_unsolved(folder).rows) == [1, 5]


def test_without_the_curriculum_the_report_lists_unsolved_rows_that_the_filter_dropped(run):
    reward = FOUR_KINDS.replace("    return", "    assert ground_truth != '3'\n    return")
    rows = sums(12)
    rows[1] = make_row("arithmetic", "=1<i>&", "1", chat=False, index=1)
    rows[2] = make_row("arithmetic", "9" * 99, "2", chat=False, index=2)
    settings = ["data.shuffle=false", "data.filter_overlong_prompts=true", "data.train_batch_size=2", "rollout.n=8"]
    folder = run(FILTER, *settings, reward=reward, rows=rows)
    lines = pass_rates(folder)
    assert {row: line["samples"] for row, line in lines.items() if line["pass_rate"]} == {0: "8", 1: "8", 4: "8"}
    assert list(lines) == [0, 1, *range(3, 12)] and "=" not in (folder / "pass_rates.csv").read_text()
    listed = (folder / "report.html").read_text().partition("Rows that no sample solved")[2]
    assert "1 of the 3" in listed and "=1<i>&" in unescape(listed) and "<i>" not in listed
    assert "train.parquet, row 1" in listed
    (metrics,) = read_lines(folder / "metrics.jsonl")
    trained = sum(len(sample["response_ids"]) for sample in samples(folder))
    assert trained + 2 * 8 <= metrics["filter_groups/generated_tokens"] <= trained + 2 * 8 * 12


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        pytest.param([FILTER, "data.gen_batch_size=7"], marks=pytest.mark.slow),
        pytest.param([FILTER, "pipeline.partial_rollouts=true", "pipeline.max_lag=0"], marks=pytest.mark.slow),
    ],
)
def test_a_resume_after_an_error_is_exact(run, monkeypatch, overrides):
    """The error comes after step 4 has been sampled, so the checkpoint must not have that step's grades."""
    settings = [*CURRICULUM, *overrides, "trainer.total_training_steps=6"]
    options = {"reward": FOUR_KINDS, "rows": sums(9)}
    unbroken = run(*settings, name="unbroken", **options)
    fail_in_step(4, monkeypatch, lambda: run(*settings, **options))
    resumed = run(*settings, **options)
    assert "load_checkpoint" in run.calls and max(rows_drawn(resumed, 6)) > 6 * 3
    assert rows_drawn(resumed, 6) == rows_drawn(unbroken, 6) and pass_rates(resumed) == pass_rates(unbroken)
    if "pipeline.max_lag=0" not in overrides:  # whose metrics include the depth of the queue
        assert_same_run(resumed, unbroken)


def fail_in_step(failing_step, monkeypatch, train):
    learn = PolicyGradientLearner.learn

    def failing(self, step, given):
        return learn(self, step, given) if step < failing_step else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PolicyGradientLearner, "learn", failing)
        train()


@pytest.mark.slow
def test_under_lag_a_resume_counts_each_group_once(run, group_of, monkeypatch):
    settings = [*CURRICULUM, "trainer.total_training_steps=10", "trainer.save_freq=5", "pipeline.max_lag=2"]
    options = {"reward": FOUR_KINDS, "rows": sums(6), "engines": [group_of(1, number=1)]}
    fail_in_step(6, monkeypatch, lambda: run(*settings, **options))
    folder = run(*settings, **options)
    drawn = rows_drawn(folder, 10)
    assert len(drawn) == 30 < max(drawn)
    assert {row: int(line["samples"]) / 8 for row, line in pass_rates(folder).items()} == Counter(drawn.values())


@pytest.mark.slow
def test_a_redraw_keeps_its_rows_and_counts_every_attempt(run):
    never = "def compute_score(**_): return 0"
    folder = run(*CURRICULUM, "algorithm.redraw.attempts=3", "trainer.total_training_steps=3", reward=never)
    drawn = rows_drawn(folder, 3)
    assert list(drawn)[:6] == list(range(6)) and max(drawn) > 8
    assert {row: int(line["samples"]) / 24 for row, line in pass_rates(folder).items()} == Counter(drawn.values())


@pytest.mark.slow
def test_rates_start_again_under_another_reward_and_damage_is_found(run, capsys):
    def total(steps, *overrides, reward=FOUR_KINDS):
        folder = run(f"trainer.total_training_steps={steps}", "trainer.save_freq=1", *overrides, reward=reward)
        return folder, sum(int(line["samples"]) for line in pass_rates(folder).values())

    folder, _ = total(2)
    flip_a_byte(folder / "global_step_2/pass_rates.bin")
    assert total(3, "rollout.val_kwargs.n=2")[1] == 36 and "[checkpoint_damaged]" in capsys.readouterr().out
    assert total(4, reward=f"{FOUR_KINDS}# corrected")[1] == 12


@pytest.mark.parametrize(
    "overrides",
    [
        "reward.reward_model.enable=true reward.reward_model.model_path=m",
        "distillation.enabled=true distillation.teacher_models.t.model_path=m "
        "distillation.distillation_loss.use_task_rewards=false",
    ],
)
def test_the_curriculum_needs_a_reward_function(overrides):
    with pytest.raises(UserError, match=r"algorithm\.curriculum"):
        settings_of("algorithm.curriculum=true", *overrides.split())
