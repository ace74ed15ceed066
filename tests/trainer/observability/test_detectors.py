"""The detectors on made-up histories."""

import random

import pytest

from rlcore.repetition import loops
from tests.support.settings import settings_of
from trainer.health.collapse import healthy_steps
from trainer.health.detectors import replay

SETTINGS = ["data.train_batch_size=32", "rollout.n=8"]
VALIDATION = "val-core/sums/reward/mean@1"


def sound_history(seed=0, steps=60):
    rng, history = random.Random(seed), []

    def share(chance, draws=128):
        return sum(rng.random() < chance for _ in range(draws)) / draws

    for step in range(1, steps + 1):
        skill = 0.2 + 0.5 * min(step / 25, 1)
        metrics = {
            "critic/score/mean": share(skill),
            "critic/score/min": 0,
            "critic/score/max": 1,
            "reward/format/mean": share(min(0.5 + step / 20, 1)),
            "reward/wrong_format/mean": 0,
            "response_length/clip_ratio": share(0.15),
            "health/repetition_share": share(0.03),
            "health/tied_share": share(0.4, 32),
            "actor/entropy": (1.2 - skill) * rng.uniform(0.9, 1.1),
            "actor/kl_loss": 0.002 * step * rng.uniform(0.7, 1.3),
            "actor/grad_norm": rng.lognormvariate(0, 0.4),
            "training/rollout_logprobs_diff_mean": rng.uniform(0.01, 0.02),
        }
        if step % 5 == 0:
            metrics |= {VALIDATION: skill + rng.gauss(0, 0.01), "val-aux/sums/reward/stderr@1": 0.02}
        history.append((step, metrics))
    return history


def findings_with(changes, since=30):
    history = sound_history()
    for step, metrics in history:
        metrics |= {name: value for name, value in changes.items() if step >= since and name in metrics}
    return replay(history, settings_of(*SETTINGS)).findings


def test_sound_histories_get_no_finding():
    settings = settings_of(*SETTINGS)
    assert [replay(sound_history(seed, 150), settings).findings for seed in range(20)] == [[]] * 20


@pytest.mark.parametrize(
    ("changes", "kind", "step", "collapse", "key"),
    [
        ({"reward/format/mean": 0}, "dead_reward", 49, False, "data.system_prompt"),
        ({"critic/score/mean": 0}, "dead_reward", 49, False, "custom_reward_function.path"),
        ({"health/tied_share": 1}, "no_signal", 39, False, "rollout.temperature"),
        ({"response_length/clip_ratio": 0.8}, "truncation", 30, True, "data.max_response_length"),
        ({"health/repetition_share": 0.25}, "repetition", 31, True, "cut_off.zero_reward"),
        ({"actor/entropy": 0.01}, "entropy", 32, False, "clip_ratio_high"),
        ({"actor/entropy": 5}, "entropy", 30, False, "entropy_coeff"),
        ({"actor/kl_loss": 1}, "kl_spike", 30, False, "optim.lr"),
        ({"actor/grad_norm": 50}, "grad_spike", 30, False, "grad_clip"),
        ({"training/rollout_logprobs_diff_mean": 0.15}, "engine_mismatch", 30, False, "fp32_output_layer"),
        ({VALIDATION: 0.55}, "validation_drop", 30, True, "use_kl_loss"),
    ],
)
def test_each_sickness_is_found_once_with_a_key_to_change(changes, kind, step, collapse, key):
    (finding,) = findings_with(changes)
    assert (finding.kind, finding.step, finding.collapse) == (kind, step, collapse)
    assert key in finding.message


def test_luck_on_a_small_held_out_set_is_no_collapse():
    for seed in range(20):
        rng = random.Random(seed)
        means = [sum(rng.random() < 0.09 for _ in range(30)) / 30 for _ in range(40)]
        figures = [{VALIDATION: p, "val-aux/sums/reward/stderr@1": (p * (1 - p) / 29) ** 0.5} for p in means]
        assert not replay(list(enumerate(figures)), settings_of()).findings


def test_a_dip_is_recovered_from_and_does_not_hide_a_later_fall():
    def standing_and_steps(means, changed_at=None):
        history = [(step, {VALIDATION: p, "val-aux/sums/reward/stderr@1": 0.01}) for step, p in enumerate(means)]
        if changed_at:
            history[changed_at][1]["training/conditions_changed"] = 1
        result = replay(history, settings_of())
        return result.standing, [finding.step for finding in result.findings]

    assert standing_and_steps([0.4, 0.5, 0.42, 0.8]) == (set(), [2])
    assert standing_and_steps([0.4, 0.5, 0.42, 0.8, 0.3]) == ({"validation_drop"}, [2, 4])
    assert standing_and_steps([0.4, 0.8, 0.3], changed_at=2) == (set(), [])


def test_a_run_that_began_cut_off_and_learned_to_stop_can_still_collapse():
    shares = [0.8] * 10 + [0.05] * 20 + [1] * 3
    history = [(step, {"response_length/clip_ratio": share}) for step, share in enumerate(shares, 1)]
    result = replay(history, settings_of(*SETTINGS))
    assert [(f.kind, f.step) for f in result.findings] == [("truncation", 32)]
    assert healthy_steps(result.curves) == {"truncation": 29}


def test_a_drop_within_the_standard_error_is_none():
    assert not findings_with({VALIDATION: 0.5, "val-aux/sums/reward/stderr@1": 0.11})


def test_a_mastered_task_ties_and_loses_its_entropy_in_good_health():
    assert not findings_with({"critic/score/mean": 1, "health/tied_share": 1, "actor/entropy": 0.001})


def test_answers_that_were_always_cut_off_are_a_finding_and_no_collapse():
    found = findings_with({"response_length/clip_ratio": 1, "critic/score/mean": 0}, since=0)
    assert {(f.kind, f.step, f.collapse) for f in found} == {("truncation", 20, False), ("dead_reward", 20, False)}
    assert all("data.max_response_length" in finding.message for finding in found)


def test_loops_of_any_period_are_seen_and_varied_text_is_not():
    rng = random.Random(0)
    text = rng.choices(range(300), weights=[1 / rank for rank in range(1, 301)], k=3000)
    assert not any(loops(text[:length]) for length in (1, 11, 12, 50, 3000))
    assert not loops(text[:300] + text[:100])
    for period in (1, 3, 20, 45, 400):
        assert loops(text[:500] + text[600 : 600 + period] * max(100 // period, 4) + [999]), period


@pytest.mark.parametrize(
    ("use", "looping", "expected"),
    [
        ([0.05, 0.0, 0.1, 0.3, 0.6, 0.9] + [1.0] * 10, 0.05, []),
        ([0.8] * 6 + [0.1] * 3, 0.0, [(9, "tools_unused", "stopped")]),
        ([0.0] * 12, 0.0, [(10, "tools_unused", "never")]),
        ([0.5] * 5, 0.3, [(3, "invalid_calls", "")]),
    ],
)
def test_a_model_that_stops_calling_tools_or_loops_on_invalid_calls(use, looping, expected):
    history = [
        (step, {"tools/use_share": share, "tools/invalid_loop_share": looping}) for step, share in enumerate(use, 1)
    ]
    findings = replay(history, settings_of("rollout.multi_turn.builtin_tools=calculator")).findings
    assert [(finding.step, finding.kind, finding.subject) for finding in findings] == expected
