"""The detectors that can find a collapse. Each is a pure function that checks the last step of the curves."""

import math
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ACTOR
from trainer.health.curves import HELD_OUT, HELD_OUT_ERROR, REPEATING, SCORE, TRUNCATED, Curve, Curves
from trainer.health.finding import Finding

_LEAST_RISE = {REPEATING: 0.15, TRUNCATED: 0.25}
_WINDOWS = (2, 8)  # in steps. The longer window is for small batches
_STANDARD_ERRORS = 3
_NEARLY_ALL = 0.9
_STEPS_TO_JUDGE = 20
_LOWER_THE_RATE = f"Lower {ACTOR}.optim.lr"


@dataclass(frozen=True)
class _Rise:
    now: float
    since: str


def repetition(curves: Curves, settings: Settings) -> Iterator[Finding]:
    """Detects a rise in the share of answers that end in a loop."""
    if rise := _rise(curves, REPEATING, settings):
        cause = _cause_of_runaway(curves, settings, "repeating itself")
        text = f"{rise.now:.0%} of the answers end in a loop, up from {rise.since}. {cause}"
        yield _collapse(curves, "repetition", text)


def truncation(curves: Curves, settings: Settings) -> Iterator[Finding]:
    """Detects a rise in the share of truncated answers, or a share that has been near 100% from the start."""
    limit = settings.data.max_response_length
    curve = curves.now(TRUNCATED)
    if rise := _rise(curves, TRUNCATED, settings):
        text = (
            f"{rise.now:.0%} of the answers are truncated at {limit:,} tokens, up from {rise.since}. "
            f"{_cause_of_runaway(curves, settings, 'running on')} If the long answers are good, raise "
            "data.max_response_length."
        )
        yield _collapse(curves, "truncation", text)
    elif curve and len(curve.values) == _STEPS_TO_JUDGE and min(curve.values) >= _NEARLY_ALL:
        is_harmless = reward_has_risen(curves) or settings.actor_rollout_ref.rollout.ignore_eos
        if not is_harmless:
            text = (
                f"{fmean(curve.values):.0%} of the answers in the first {_STEPS_TO_JUDGE} steps were truncated at "
                f"{limit:,} tokens, and the reward has not risen. Likely the limit is too low for the task, or the "
                "model never writes a stop token. Raise data.max_response_length, or use a model that has a chat "
                "format."
            )
            yield Finding(step=curves.step, kind="truncation", message=text)


def validation_drop(curves: Curves, _: Settings) -> Iterator[Finding]:
    """Detects a held-out reward that has fallen from its best by more than noise explains."""
    if not (curve := curves.now(HELD_OUT)):
        return
    errors = curves.by_name[HELD_OUT_ERROR].values
    best = curve.highest
    now = curve.values[-1]
    error = max(errors[curve.peak], errors[-1])  # the larger of the two, since a score of 0 has no standard error
    best_step = curve.steps[curve.peak]
    # The best of many similar validations is partly luck, so the margin grows with their number.
    # The other two bounds below keep a tiny drop from counting when the standard error is near 0.
    near_best = sum(best - value <= 3 * error for value in curve.values[max(curve.peak - 100, 0) : curve.peak + 100])
    margin = error * (2 * math.sqrt(2) + math.sqrt(2 * math.log(near_best)))
    if best - now > max(margin, 0.2 * (best - curve.values[0]), 0.02 * abs(best)):
        if _training_reward_has_held(curves, best_step):
            cause = (
                "The training reward has not fallen, so the model likely fits the training prompts, or a gap in their "
                f"reward. Read the rollouts, add prompts, or set {ACTOR}.use_kl_loss=true."
            )
        else:
            cause = f"The updates are likely too large or too noisy. {_LOWER_THE_RATE}, or raise data.train_batch_size."
        text = (
            f"the held-out reward fell from {best:.3f} at step {best_step} to {now:.3f}, where each has a "
            f"standard error of up to {error:.3f}. {cause}"
        )
        yield _collapse(curves, "validation_drop", text, subject=f"the best of step {best_step}")


def healthy_steps(curves: Curves) -> dict[str, int]:
    """For each kind of collapse, the last step whose weights showed no sign of it."""
    shares = {"repetition": REPEATING, "truncation": TRUNCATED}
    steps = {kind: _last_healthy_step(curves, name) for kind, name in shares.items() if name in curves.by_name}
    if held_out := curves.by_name.get(HELD_OUT):
        steps["validation_drop"] = held_out.steps[held_out.peak]
    return steps


def reward_has_risen(curves: Curves) -> bool:
    """Whether the mean reward has risen since the start by more than 5% of the range of individual rewards."""
    if not (score := curves.by_name.get(SCORE)):
        return False
    lowest, highest = reward_range(curves)
    return fmean(score.values[-5:]) - fmean(score.first_values) > (highest - lowest) / 20


def reward_range(curves: Curves) -> tuple[float, float]:
    low, high = (curves.by_name.get(f"critic/score/{end}") or curves.by_name[SCORE] for end in ("min", "max"))
    return low.lowest, high.highest


def _training_reward_has_held(curves: Curves, since: int) -> bool:
    if not (score := curves.by_name.get(SCORE)):
        return False
    then = score.values[: max(bisect(score.steps, since), 1)][-3:]
    lowest, highest = reward_range(curves)
    return fmean(score.values[-3:]) >= fmean(then) - (highest - lowest) / 20


def _collapse(curves: Curves, kind: str, message: str, subject: str = "") -> Finding:
    return Finding(step=curves.step, kind=kind, message=message, collapse=True, subject=subject)


def _rise(curves: Curves, name: str, settings: Settings) -> _Rise | None:
    """Describes the rise of the share `name` over its baseline, or returns None if it is small or within noise."""
    if not (curve := curves.now(name)) or curve.highest - curve.lowest < _LEAST_RISE[name]:
        return None
    first_values = curve.first_values
    # A prompt's samples are alike, so they count as two at most.
    independent_samples = settings.data.train_batch_size * min(settings.actor_rollout_ref.rollout.n, 2)
    for window in _WINDOWS:
        if len(first_values) + window > len(curve.values):
            continue
        start = _baseline(curve, name)
        now = fmean(curve.values[-window:])
        pooled = (start * len(first_values) + now * window) / (len(first_values) + window)
        pooled = min(max(pooled, 0), 1)
        error = math.sqrt(pooled * (1 - pooled) * (1 / len(first_values) + 1 / window) / independent_samples)
        if now - start >= max(_LEAST_RISE[name], _STANDARD_ERRORS * error):
            is_start = start == fmean(first_values)
            return _Rise(now, f"{start:.0%} at the start" if is_start else f"{curve.lowest_window_mean:.0%} earlier")
    return None


def _baseline(curve: Curve, name: str) -> float:
    """Returns the share that a rise is measured from, which is normally the mean at the run's start.

    A share that starts above 50% has little room to rise, so its baseline follows the lowest level that it has reached.
    """
    start = fmean(curve.first_values)
    return start if start <= 0.5 else min(start, curve.lowest_window_mean + _LEAST_RISE[name])


def _last_healthy_step(curves: Curves, name: str) -> int:
    """Returns the last step whose weights kept the share `name` near its baseline.

    A step's samples come from the weights of the step before, or from older ones in a pipelined run.
    """
    curve: Curve = curves.by_name[name]
    threshold = _baseline(curve, name) + _LEAST_RISE[name] / 3
    index = len(curve.values) - 1
    while index and max(curve.values[max(index - 1, 0) : index + 1]) > threshold:
        index -= 1
    lag = curves.by_name.get("pipeline/lag_max")
    return max(curve.steps[index] - 1 - (int(lag.highest) if lag else 0), 0)


def _cause_of_runaway(curves: Curves, settings: Settings, behaviour: str) -> str:
    score = curves.by_name.get(SCORE)
    if settings.algorithm.cut_off.mask:
        return (
            "Truncated answers are masked, so no gradient pushes against them. Set algorithm.cut_off.mask=false, and "
            f"algorithm.cut_off.zero_reward=true. If it continues, lower {ACTOR}.optim.lr."
        )
    if score and reward_has_risen(curves) and fmean(score.values[-2:]) >= fmean(score.values[-10:]):
        return (
            f"The reward is rising too, so it likely pays for {behaviour}, or does not mind it. Check it on such an "
            "answer, and set algorithm.cut_off.zero_reward=true or reward.overlong_buffer.enable=true."
        )
    return f"The updates have likely damaged the model. {_LOWER_THE_RATE}, or set {ACTOR}.use_kl_loss=true."
