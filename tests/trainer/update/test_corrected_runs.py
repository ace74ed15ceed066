"""Whole runs with rejection, and with the estimators that need more than a score."""

import pytest

from tests.support.workers import read_lines, stale_engine

CORRECTION = "algorithm.rollout_correction"
TWO_PARTS = """
def compute_score(solution_str, extra_info):
    assert extra_info["experiment_name"] == "parts"
    return {"score": 0, "digits": sum(map(str.isdigit, solution_str)), "length": len(solution_str)}
"""


def test_gdpo_trains_on_parts_where_the_score_ties(run):
    settings = ["algorithm={adv_estimator: gdpo, gdpo_reward_keys: [digits, length]}", "trainer.experiment_name=parts"]
    (metrics,) = read_lines(run(*settings, "reward.reward_manager.name=gdpo", reward=TWO_PARTS) / "metrics.jsonl")
    assert metrics["reward/errors"] == 0 and metrics["critic/score/max"] == 0 and metrics["actor/grad_norm"] > 0


@pytest.mark.parametrize("bypass", [False, True])
def test_a_step_that_rejects_every_token_says_so_and_the_run_goes_on(run, group_of, monkeypatch, capsys, bypass):
    stale_engine(monkeypatch, group_of(1))
    correction = f"{CORRECTION}={{rollout_rs: seq_max_k2, rollout_rs_threshold: 1.0e-8, bypass_mode: {bypass}}}"
    folder = run(correction, "actor.optim.lr=0.01", "rollout.max_logprob_gap=10", "trainer.total_training_steps=3")
    metrics = read_lines(folder / "metrics.jsonl")
    assert [step["rollout_corr/rollout_rs_masked_fraction"] for step in metrics] == pytest.approx([0, 1, 1])
    assert [step["actor/grad_norm"] > 0 for step in metrics] == [True, False, False]
    assert "[all_rejected]" in capsys.readouterr().out
