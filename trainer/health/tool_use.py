"""The detectors of runs with tools."""

from collections.abc import Iterator
from statistics import fmean

from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ROLLOUT
from trainer.health.curves import INVALID_CALL_LOOPS, TOOL_USE, Curves
from trainer.health.finding import Finding

_WINDOW = 3  # steps, over which a share is averaged
_UNUSED_STEPS = 10
_LEAST_EARLIER_USE = 0.1
_MOST_LOOPING = 0.1


def tools_unused(curves: Curves, settings: Settings) -> Iterator[Finding]:
    """Detects a model that has stopped calling its tools, or that never began."""
    curve = curves.now(TOOL_USE)
    if not curve or len(curve.values) <= _WINDOW:
        return
    now = fmean(curve.values[-_WINDOW:])
    around_peak = curve.values[max(curve.peak - 1, 0) : curve.peak + 2]
    earlier = fmean(around_peak)
    has_tools = settings.actor_rollout_ref.rollout.multi_turn.has_tools  # a user's own agent may have none
    if earlier >= _LEAST_EARLIER_USE and now < earlier / 5:
        message = (
            f"the model has stopped calling its tools: {now:.0%} of the episodes have a valid call, and {earlier:.0%} "
            f"did around step {curve.steps[curve.peak]}. Likely the calls fail or use up data.max_response_length, or "
            "the reward is as easy to get without them. Check tools/failure_frequency and the truncated share."
        )
        yield Finding(step=curves.step, kind="tools_unused", subject="stopped", message=message)
    elif len(curve.values) >= _UNUSED_STEPS and curve.highest == 0 and has_tools:
        message = (
            f"no episode has had a valid tool call in {len(curve.values)} steps, so the model cannot learn to use its "
            "tools. Put a worked example in the prompt, or start from a model that was trained for tools."
        )
        yield Finding(step=curves.step, kind="tools_unused", subject="never", message=message)


def invalid_calls(curves: Curves, _: Settings) -> Iterator[Finding]:
    """Detects a model that makes one invalid call after another."""
    curve = curves.now(INVALID_CALL_LOOPS)
    if curve and len(curve.values) >= _WINDOW and (share := fmean(curve.values[-_WINDOW:])) > _MOST_LOOPING:
        message = (
            f"in {share:.0%} of the episodes the model loops on calls that cannot be parsed, name no tool or have the "
            "wrong arguments. Check that the tools' descriptions match their parameters, put a worked example in the "
            f"prompt, and limit the waste with {ROLLOUT}.multi_turn.max_assistant_turns."
        )
        yield Finding(step=curves.step, kind="invalid_calls", message=message)
