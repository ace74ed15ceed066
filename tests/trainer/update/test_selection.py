"""Which samples a step trains on, and with what reward."""

from itertools import groupby

import pytest
import torch

from rlcore.errors import UserError
from rlcore.rewards.grades import NoGrades
from tests.support.modeling import plain
from tests.support.modeling.models import open_plain, scripted_model
from tests.support.settings import sums
from tests.support.workers import read_lines, samples
from trainer.rollout.collector import Collector

# Only the rows whose number is a multiple of 3 have rewards that differ.
EVERY_THIRD = """
import time, zlib
def compute_score(solution_str, ground_truth, **_):
    time.sleep(DELAY if ground_truth == "0" else 0)
    return 1.0 if int(ground_truth) % 3 else zlib.crc32(solution_str.encode()) / 2**32
DELAY = 0
"""
IN_LISTS = (
    EVERY_THIRD
    + "def in_lists(solution_strs, ground_truths, **_): return list(map(compute_score, solution_strs, ground_truths))"
)
FILTER = ["algorithm.filter_groups.enable=true", "data.shuffle=false"]


def groups(folder, step=1):
    return [group for group, _ in groupby(sample["group"] for sample in samples(folder, step))]


@pytest.mark.parametrize(
    ("workers", "overrides"),
    [
        (1, []),
        (2, ["data.gen_batch_size=20", "data.max_response_length=100"]),
        (1, ["reward.reward_manager.name=batch", "custom_reward_function.name=in_lists"]),
    ],
)
def test_the_filter_keeps_the_first_groups_that_do_not_tie(run, workers, overrides):
    settings = [*FILTER, *overrides, "trainer.total_training_steps=2"]
    folder = run(*settings, reward=IN_LISTS, rows=sums(12), workers=workers)
    assert [groups(folder, step) for step in (1, 2)] == [[0, 3, 6], [9, 12, 15]]
    first, second = read_lines(folder / "metrics.jsonl")
    assert (first["filter_groups/drawn"], second["filter_groups/drawn"], second["training/epoch"]) == (7, 9, 1)
    assert first["filter_groups/score_mean"] == pytest.approx((4 + 3 * first["critic/score/mean"]) / 7)


def test_a_refill_does_not_wait_for_the_rest_of_its_round(run, monkeypatch):
    unfinished, futures, start = [], [], Collector.start

    def watched(*arguments):
        unfinished.append(sum(not future.done() for future in futures))
        futures.extend((started := start(*arguments)).values())
        return started

    monkeypatch.setattr(Collector, "start", watched)
    reward = EVERY_THIRD.replace("DELAY = 0", "DELAY = 1")
    folder = run(*FILTER, "reward.num_workers=6", reward=reward, rows=sums(12))
    assert unfinished[1] > 0 and groups(folder) == [0, 3, 6]


def test_at_its_limit_the_filter_trains_on_what_it_has(run, capsys):
    settings = [*FILTER, "algorithm.filter_groups.max_num_gen_batches=2", "data.train_batch_size=2"]
    rows = [sums(9)[number] for number in (0, 1, 2, 4, 5, 7, 8, 1)]
    folder = run(*settings, "trainer.total_training_steps=2", reward=EVERY_THIRD, rows=rows)
    assert [groups(folder, step) for step in (1, 2)] == [[0], []] and run.calls.count("step") == 1
    assert "only 1 of 4 groups" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("result", "overrides", "error", "words"),
    [
        ("0", [], UserError, "dropped 256 groups in a row"),
        ("1 / 0", [], NoGrades, "ZeroDivisionError"),
        ("0", ["algorithm.filter_groups.metric=ac"], UserError, "Did you mean acc"),
    ],
)
def test_a_filter_that_can_keep_nothing_says_why(run, result, overrides, error, words):
    with pytest.raises(error, match=words):
        run(*FILTER, *overrides, "data.max_response_length=1", reward=f"def compute_score(**_): return {result}")


@pytest.mark.parametrize(("good_from", "redraws"), [(0, 0), (12, 1), (99, 2)])
def test_a_step_with_no_good_sample_is_drawn_again(run, good_from, redraws):
    reward = f"import itertools\nturns = itertools.count()\ndef compute_score(**_): return next(turns) >= {good_from}"
    folder, once = run("algorithm.redraw.attempts=3", reward=reward), run(name="once")
    assert read_lines(folder / "metrics.jsonl")[0]["training/redraws"] == redraws and groups(folder) == groups(once)
    assert (samples(folder)[0]["response_ids"] == samples(once)[0]["response_ids"]) == (not redraws)


def test_length_shapes_the_reward_and_cut_off_samples_can_be_masked(run, model_path):
    folder = run(
        "algorithm={reward_discount: 0.99, norm_adv_by_std_in_grpo: false, cut_off: {mask: true, zero_reward: true}}",
        "reward_model.reward_kwargs={overlong_buffer_cfg: {enable: true, len: 30, penalty_factor: 2}}",
        "data.max_response_length=40",
        "rollout.n=8",
        reward="def compute_score(**_): return 3",
    )
    dump, model = samples(folder), open_plain(model_path())
    lengths = [len(sample["response_ids"]) if sample["finish_reason"] == "stop" else None for sample in dump]
    scores = torch.tensor([3 * 0.99**n - max(n - 10, 0) / 15 if n else -2.0 for n in lengths])
    assert [sample["score"] for sample in dump] == pytest.approx(scores.tolist()) and None in lengths
    advantages = (scores.view(3, 8) - scores.view(3, 8).mean(1, True)).flatten()
    terms = [
        -advantage * plain.logprobs(model, sample["prompt_ids"], sample["response_ids"])
        for sample, advantage, length in zip(dump, advantages, lengths, strict=True)
        if length
    ]
    torch.cat(terms).mean().backward()
    (metrics,), norm = (
        read_lines(folder / "metrics.jsonl"),
        torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]),
    )
    assert metrics["actor/grad_norm"] == pytest.approx(float(norm), rel=1e-4) and "forward" not in run.calls


def test_skipping_the_backward_pass_changes_neither_weights_nor_metrics(run):
    """An entropy bonus too small to count makes every row take the pass. In step 2, all groups tie."""
    settings = ["data.shuffle=false", "actor.optim.lr=0.01", "trainer.total_training_steps=2"]
    rows = [sums(9)[number] for number in (0, 1, 3, 2, 4, 5)]
    skipping, full = (
        run(*settings, f"actor.entropy_coeff={bonus}", reward=EVERY_THIRD, rows=rows, workers=2, name=f"run{bonus}")
        for bonus in (0, 1e-30)
    )
    ours, theirs = (read_lines(folder / "metrics.jsonl") for folder in (skipping, full))
    assert [m["actor/backward_share"] for m in ours + theirs] == pytest.approx([2 / 3, 0, 1, 1])
    for name in ("actor/entropy", "actor/pg_loss", "actor/grad_norm"):
        assert [m[name] for m in ours] == pytest.approx([m[name] for m in theirs], abs=1e-5)
    torch.testing.assert_close(*(open_plain(f / "final").state_dict() for f in (skipping, full)), atol=2e-4, rtol=0)


def test_a_step_whose_samples_are_all_masked_says_so(run, tmp_path, capsys):
    path = scripted_model(tmp_path / "model", dict.fromkeys(range(64), 5))
    (metrics,) = read_lines(run(f"model.path={path}", "algorithm.cut_off.mask=true", workers=2) / "metrics.jsonl")
    assert (metrics["actor/pg_loss"], metrics["actor/grad_norm"]) == (0, 0) and "actor/entropy" not in metrics
    assert "[all_masked]" in capsys.readouterr().out
