"""The detectors whose findings may be a collapse. Each is a pure function that judges the curves' last step."""

import math
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ACTOR
from trainer.health.curves import CUT_OFF, HELD_OUT, HELD_OUT_ERROR, REPEATING, SCORE, Curve, Curves
from trainer.health.finding import Finding

_LEAST_RISE = {REPEATING: 0.15, CUT_OFF: 0.25}
_WINDOWS, _STANDARD_ERRORS = (2, 8), 3  # the longer window is for small batches
_NEARLY_ALL, _LONG = 0.9, 20
_LOWER_THE_RATE = f"Lower {ACTOR}.optim.lr"


@dataclass(frozen=True)
class _Rise:
    now: float
    since: str


def repetition(curves: Curves, settings: Settings) -> Iterator[Finding]:
    if rise := _rise(curves, REPEATING, settings):
        cause = _cause_of_runaway(curves, settings, "repeating itself")
        text = f"{rise.now:.0%} of the answers end in a loop, up from {rise.since}. {cause}"
        yield _collapse(curves, "repetition", text)


def truncation(curves: Curves, settings: Settings) -> Iterator[Finding]:
    limit, curve = settings.data.max_response_length, curves.now(CUT_OFF)
    if rise := _rise(curves, CUT_OFF, settings):
        text = (
            f"{rise.now:.0%} of the answers are cut off at {limit:,} tokens, up from {rise.since}. "
            f"{_cause_of_runaway(curves, settings, 'running on')} If the long answers are sound, raise "
            "data.max_response_length."
        )
        yield _collapse(curves, "truncation", text)
    elif curve and len(curve.values) == _LONG and min(curve.values) >= _NEARLY_ALL:
        is_harmless = reward_has_risen(curves) or settings.actor_rollout_ref.rollout.ignore_eos
        if not is_harmless:
            text = (
                f"{fmean(curve.values):.0%} of the answers in the first {_LONG} steps were cut off at {limit:,} "
                "tokens, and the reward has not risen. Likely the limit is too low for the task, or the model never "
                "writes a stop token. Raise data.max_response_length, or use a model that has a chat format."
            )
            yield Finding(step=curves.step, kind="truncation", message=text)


def validation_drop(curves: Curves, _: Settings) -> Iterator[Finding]:
    if not (curve := curves.now(HELD_OUT)):
        return
    errors, best, now = curves.by_name[HELD_OUT_ERROR].values, curve.highest, curve.values[-1]
    error, best_step = max(errors[curve.peak], errors[-1]), curve.steps[curve.peak]  # a score of 0 has no error
    # The best of many like validations is a lucky one. And with an error near 0, a trifle would count.
    rivals = sum(best - value <= 3 * error for value in curve.values[max(curve.peak - 100, 0) : curve.peak + 100])
    margin = error * (2 * math.sqrt(2) + math.sqrt(2 * math.log(rivals)))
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


def sound_steps(curves: Curves) -> dict[str, int]:
    """For each kind of collapse, the last step whose weights showed no sign of it."""
    shares = {"repetition": REPEATING, "truncation": CUT_OFF}
    steps = {kind: _share_sound_until(curves, name) for kind, name in shares.items() if name in curves.by_name}
    return steps | ({"validation_drop": curve.steps[curve.peak]} if (curve := curves.by_name.get(HELD_OUT)) else {})


def reward_has_risen(curves: Curves) -> bool:
    """By a twentieth of the range of single rewards."""
    if not (score := curves.by_name.get(SCORE)):
        return False
    lowest, highest = reward_range(curves)
    return fmean(score.values[-5:]) - fmean(score.opening) > (highest - lowest) / 20


def reward_range(curves: Curves) -> tuple[float, float]:
    low, high = (curves.by_name.get(f"critic/score/{end}") or curves.by_name[SCORE] for end in ("min", "max"))
    return low.lowest, high.highest


def _training_reward_has_held(curves: Curves, since: int) -> bool:
    if not (score := curves.by_name.get(SCORE)):
        return False
    then, (lowest, highest) = score.values[: max(bisect(score.steps, since), 1)][-3:], reward_range(curves)
    return fmean(score.values[-3:]) >= fmean(then) - (highest - lowest) / 20


def _collapse(curves: Curves, kind: str, message: str, subject: str = "") -> Finding:
    return Finding(step=curves.step, kind=kind, message=message, collapse=True, subject=subject)


def _rise(curves: Curves, name: str, settings: Settings) -> _Rise | None:
    if not (curve := curves.now(name)) or curve.highest - curve.lowest < _LEAST_RISE[name]:
        return None
    opening = curve.opening
    # A prompt's samples are alike, so they count as two at most.
    draws = settings.data.train_batch_size * min(settings.actor_rollout_ref.rollout.n, 2)
    for window in (window for window in _WINDOWS if len(opening) + window <= len(curve.values)):
        start, now = _baseline(curve, name), fmean(curve.values[-window:])
        pooled = min(max((start * len(opening) + now * window) / (len(opening) + window), 0), 1)
        error = math.sqrt(pooled * (1 - pooled) * (1 / len(opening) + 1 / window) / draws)
        if now - start >= max(_LEAST_RISE[name], _STANDARD_ERRORS * error):
            is_start = start == fmean(opening)
            return _Rise(now, f"{start:.0%} at the start" if is_start else f"{curve.lowest_stretch:.0%} earlier")
    return None


def _baseline(curve: Curve, name: str) -> float:
    """The run's start. One that began with a high share could never pass that, and goes by how low it has been."""
    start = fmean(curve.opening)
    return start if start <= 0.5 else min(start, curve.lowest_stretch + _LEAST_RISE[name])


def _share_sound_until(curves: Curves, name: str) -> int:
    """A step's samples come from the weights of the step before."""
    curve: Curve = curves.by_name[name]
    calm, place = _baseline(curve, name) + _LEAST_RISE[name] / 3, len(curve.values) - 1
    while place and max(curve.values[max(place - 1, 0) : place + 1]) > calm:
        place -= 1
    lag = curves.by_name.get("pipeline/lag_max")
    return max(curve.steps[place] - 1 - (int(lag.highest) if lag else 0), 0)


def _cause_of_runaway(curves: Curves, settings: Settings, doing: str) -> str:
    score = curves.by_name.get(SCORE)
    if settings.algorithm.cut_off.mask:
        return (
            "Cut-off answers are masked, so no gradient pushes against them. Set algorithm.cut_off.mask=false, and "
            f"algorithm.cut_off.zero_reward=true. If it goes on, lower {ACTOR}.optim.lr."
        )
    if score and reward_has_risen(curves) and fmean(score.values[-2:]) >= fmean(score.values[-10:]):
        return (
            f"The reward is rising too, so it likely pays for {doing}, or does not mind it. Check it on such an "
            "answer, and set algorithm.cut_off.zero_reward=true or reward.overlong_buffer.enable=true."
        )
    return f"The updates have likely damaged the model. {_LOWER_THE_RATE}, or set {ACTOR}.use_kl_loss=true."
