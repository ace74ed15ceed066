"""The detectors that only warn, and the list of all detectors. Each checks the last step of the curves."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean, median

from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ACTOR, MODEL, ROLLOUT
from rlcore.types import History
from trainer.health.collapse import repetition, reward_has_risen, reward_range, truncation, validation_drop
from trainer.health.curves import (
    CHANGED,
    HELD_OUT,
    HELD_OUT_LOSS,
    LENGTH,
    SCORE,
    TIED,
    TRUNCATED,
    Curve,
    Curves,
    comparable,
)
from trainer.health.failed_grades import failed_grades
from trainer.health.finding import Finding
from trainer.health.tool_use import invalid_calls, tools_unused

_DEAD_STEPS = 20
_TIED_STEPS = 10
_NEARLY_ALL = 0.95
_DIAGNOSTIC_PARTS = ("wrong_format", "overlong_reward", "reward_model_truncated")  # normally 0


def dead_reward(curves: Curves, settings: Settings) -> Iterator[Finding]:
    """Detects a reward, or a component of it, that has been constant for many steps."""
    if not settings.uses_advantages:
        return
    if (score := curves.now(SCORE)) and _is_dead(score):
        text = f"the reward has been {score.values[-1]:g} for {_DEAD_STEPS} steps, so nothing is learned."
        yield _finding(curves, "dead_reward", f"{text} {_why_no_reward(curves)}")
    for name, curve in curves.parts.items():
        # `acc` is a copy of the score, or of `accuracy`, unless the reward function gives its own.
        is_copy = name == "acc" and (
            "accuracy" in curves.parts or curve.values[-1] == curves.latest.get("critic/score/mean")
        )
        if curve.steps[-1] == curves.step and _is_dead(curve) and name not in _DIAGNOSTIC_PARTS and not is_copy:
            text = f"the reward's part {name!r} has been {curve.values[-1]:g} for {_DEAD_STEPS} steps."
            cause = "Likely every answer passes it. Make it stricter, or take it out of reward.weights."
            if curve.values[-1] <= 0:
                cause = (
                    "Likely no answer has the form that it looks for, or the chat template writes the start of that "
                    "form into the prompt. Try it on the sample, and ask for the form in data.system_prompt."
                )
            yield _finding(curves, "dead_reward", f"{text} {cause}", subject=name)


def no_signal(curves: Curves, _: Settings) -> Iterator[Finding]:
    """Detects that nearly all groups tie, so that they give no gradient."""
    curve = curves.now("filter_groups/dropped_share", TIED)
    if not curve or len(curve.values) < _TIED_STEPS:
        return
    share = fmean(curve.values[-_TIED_STEPS:])
    if share < _NEARLY_ALL:
        return
    score = curves.by_name.get(SCORE)
    if score and _is_mastered(curves):
        return
    cause = _why_no_reward(curves)
    if score and (mean := fmean(score.values[-_TIED_STEPS:])) > 0:
        cause = (
            f"The mean reward is {mean:.3g}. The prompts are too easy, the reward ignores the answer, or the samples "
            f"are all alike. Use harder prompts, or raise {ROLLOUT}.temperature or {ROLLOUT}.n."
        )
    text = f"in {share:.0%} of the last {_TIED_STEPS} steps' groups all samples have one reward, and give no gradient."
    yield _finding(curves, "no_signal", f"{text} {cause}")


def entropy(curves: Curves, _: Settings) -> Iterator[Finding]:
    """Detects an entropy collapse or explosion."""
    curve = curves.now("actor/token_entropy", "actor/entropy")
    if not curve or len(curve.values) < 5:
        return
    start = fmean(curve.first_values)
    now = fmean(curve.values[-3:])
    change = f"the entropy of a token has gone from {start:.3g} at the start to {now:.3g}."
    if now < min(start / 20, 0.05) and not _is_mastered(curves):
        yield _finding(
            curves,
            "entropy",
            f"{change} The model has stopped exploring, with reward still to gain. Lower {ACTOR}.optim.lr, "
            f"or set {ACTOR}.clip_ratio_high=0.28 or {ACTOR}.entropy_coeff=0.001.",
            subject="collapse",
        )
    if now > max(1.5 * start, start + 0.6):
        yield _finding(
            curves,
            "entropy",
            f"{change} The model is drifting towards random text, likely by too large an entropy bonus or too large "
            f"updates. Lower {ACTOR}.entropy_coeff or {ACTOR}.optim.lr.",
            subject="explosion",
        )


def kl_spike(curves: Curves, settings: Settings) -> Iterator[Finding]:
    """Detects a KL divergence far above that of the recent steps."""
    candidates = ("actor/kl_loss", "actor/reward_kl_penalty", "actor/ppo_kl")
    name = next((metric for metric in candidates if curves.now(metric)), None)
    if not name:
        return
    curve = curves.by_name[name]
    if len(curve.values) < 2:
        return
    is_sum = name == "actor/kl_loss" and settings.actor_rollout_ref.actor.loss_agg_mode.endswith("sum")
    tokens = max(curves.latest.get(LENGTH, 1), 1) if is_sum else 1
    # It starts from 0, so at first only a very large one is a spike.
    threshold = (0.1 if len(curve.values) > 5 else 2) * tokens
    now = abs(curve.values[-1])
    before = max(map(abs, curve.values[-21:-1]))
    if now > threshold and now > 5 * before:
        yield _finding(
            curves,
            "kl_spike",
            f"{name} jumped to {now:.3g}, from at most {before:.3g} in the steps before. An update moved the model "
            f"far. Lower {ACTOR}.optim.lr or {ACTOR}.ppo_epochs, or raise {ACTOR}.ppo_mini_batch_size.",
        )


def grad_spike(curves: Curves, settings: Settings) -> Iterator[Finding]:
    """Detects a gradient that is not finite, or whose norm is far above the recent ones."""
    remedy = (
        "The likely cause is a reward far from the others, or a token that the model found all but impossible. Check "
        f"critic/score/max and the step's rollouts, and lower {ACTOR}.grad_clip or {ACTOR}.optim.lr if it returns."
    )
    prefix = "actor"
    if settings.sft.enable:
        prefix = "train"
        remedy = "The likely cause is a damaged example, or too high a learning rate. Lower optim.lr if it returns."
    if curves.latest.get(f"{prefix}/skipped_updates"):
        yield _finding(curves, "grad_spike", f"a gradient was not finite, and its update was skipped. {remedy}")
    elif (curve := curves.now(f"{prefix}/grad_norm")) and curve.values[-1] > 3 * max(curve.values[-101:-1], default=0):
        usual = [value for value in curve.values[-21:-1] if value]  # a step whose groups all tie has none
        if len(usual) >= 5 and (now := curve.values[-1]) > 10 * median(usual):
            text = f"the gradient's norm is {now:.3g}, where {median(usual):.3g} is usual."
            yield _finding(curves, "grad_spike", f"{text} {remedy}")


def engine_mismatch(curves: Curves, settings: Settings) -> Iterator[Finding]:
    """Detects a gap between the engine's and the trainer's log-probs that rounding does not explain."""
    roles = settings.actor_rollout_ref
    name = "pipeline/probe_logprobs_diff_mean" if settings.lags else "training/rollout_logprobs_diff_mean"
    if not (curve := curves.now(name)):
        return
    gap = curve.values[-1]
    float32 = roles.rollout.dtype == roles.actor.fsdp_config.dtype == "float32"
    if gap > 0.1 or (gap > 1e-3 and (float32 or gap > 10 * max(curve.first_values))):
        remedy = f"Set {MODEL}.fp32_output_layer=true"
        if not settings.correction.rollout_is:
            remedy += ", or algorithm.rollout_correction.rollout_is=token"
        yield _finding(
            curves,
            "engine_mismatch",
            f"the engine's log-probs differ from the trainer's by {gap:.3g} on average, and did by "
            f"{curve.values[0]:.3g} at the start. That is more than rounding usually gives, so the gradient is biased. "
            f"The engine computes in too coarse a type, or has old weights. {remedy}.",
        )


def overfitting(curves: Curves, _: Settings) -> Iterator[Finding]:
    """Detects a validation loss that has risen clearly above its lowest, in supervised fine-tuning."""
    curve = curves.now(HELD_OUT_LOSS)
    if not curve or curve.values[-1] < max(1.1 * curve.lowest, curve.lowest + 0.02):
        return
    step = curve.steps[curve.values.index(curve.lowest)]
    yield _finding(
        curves,
        "overfitting",
        f"the held-out loss rose from {curve.lowest:.3f} at step {step} to {curve.values[-1]:.3f}. If train/loss still "
        "falls, the model is learning the examples by heart: use best/, train for fewer epochs, or add data. "
        "If train/loss has risen too, lower optim.lr.",
    )


DETECTORS: tuple[Callable[[Curves, Settings], Iterator[Finding]], ...] = (
    failed_grades,
    dead_reward,
    no_signal,
    entropy,
    kl_spike,
    grad_spike,
    engine_mismatch,
    repetition,
    truncation,
    validation_drop,
    overfitting,
    tools_unused,
    invalid_calls,
)


def detect(curves: Curves, settings: Settings) -> list[Finding]:
    """Returns every finding that applies at the last step, including those that were reported before."""
    return [finding for detector in DETECTORS for finding in detector(curves, settings)]


@dataclass(frozen=True)
class Replay:
    curves: Curves
    findings: list[Finding]  # each at the step where it first held
    standing: set[str]  # the kinds of collapse that still held when last judged


def replay(history: History, settings: Settings) -> Replay:
    """Runs the detectors over a finished history, step by step, as the monitor would have."""
    curves = Curves()
    first: dict[tuple[str, str, bool], Finding] = {}
    standing: set[str] = set()
    for step, metrics in history:
        curves = Curves() if CHANGED in metrics else curves
        curves.add(step, metrics)
        found = detect(curves, settings)
        first = {finding.topic: finding for finding in found} | first
        unjudged = set() if curves.now(HELD_OUT) else standing & {"validation_drop"}
        standing = unjudged | {finding.kind for finding in found if finding.collapse}
    all_curves = curves if len(comparable(history)) == len(history) else Curves(history)
    return Replay(all_curves, sorted(first.values(), key=lambda finding: finding.step), standing)


def _finding(curves: Curves, kind: str, message: str, subject: str = "") -> Finding:
    return Finding(step=curves.step, kind=kind, message=message, subject=subject)


def _is_dead(curve: Curve) -> bool:
    """Whether a reward has been constant for many steps, other than by rising to its maximum and staying there."""
    last = curve.values[-1]
    is_flat = all(math.isclose(value, last) for value in reversed(curve.values[-_DEAD_STEPS:]))
    is_learned = math.isclose(last, curve.highest) and not math.isclose(last, curve.lowest)
    return len(curve.values) >= _DEAD_STEPS and is_flat and not is_learned


def _is_mastered(curves: Curves) -> bool:
    """Whether the reward has risen to near its maximum, in which case ties and low entropy are expected."""
    if not reward_has_risen(curves):
        return False
    lowest, highest = reward_range(curves)
    return fmean(curves.by_name[SCORE].values[-3:]) >= highest - (highest - lowest) / 10


def _why_no_reward(curves: Curves) -> str:
    if (share := curves.latest.get(TRUNCATED, 0)) > 0.5:
        return f"{share:.0%} of the answers are truncated, likely before their result. Raise data.max_response_length."
    if (share := curves.latest.get("reward/wrong_format/mean", 0)) > 0.5:
        return f"The reward finds no answer in {share:.0%} of the samples. Ask for its format in data.system_prompt."
    return (
        "Likely the reward does not find the answers, or the prompts are too hard. Try it on the sample, and check "
        "custom_reward_function.path and the data with python -m data_prep.inspect."
    )
