"""Metrics of the episodes of tool loops and agents, under verl's and TRL's names where they have one."""

from collections.abc import Sequence
from statistics import fmean

from rlcore.types import Episode, Metrics
from trainer.health.curves import INVALID_CALL_LOOPS, TOOL_USE

_INVALID_CALLS_OF_A_LOOP = 3


def agent_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Returns nothing if every episode is a single turn. Those count only towards `num_turns`."""
    records = [episode.agent for episode in episodes if episode.agent]
    if not records:
        return {}
    series: dict[str, Sequence[float]] = {
        "num_turns": [episode.num_turns for episode in episodes],
        "tool_call_counts": [record.calls for record in records],
        "timing_s/agent_loop/generate_sequences": [record.generation_seconds for record in records],
        "timing_s/agent_loop/tool_calls": [record.tool_seconds for record in records],
    }
    metrics = Metrics()
    for name, values in series.items():
        metrics |= {f"{name}/mean": fmean(values), f"{name}/max": max(values), f"{name}/min": min(values)}
    failures = {
        "tools/invalid_calls": sum(record.invalid_calls for record in records),
        "tools/errors": sum(record.tool_errors for record in records),
        "tools/timeouts": sum(record.tool_timeouts for record in records),
    }
    calls = sum(record.calls for record in records)
    return {
        **metrics,
        **failures,
        "tools/call_frequency": calls / len(records),
        "tools/failure_frequency": sum(failures.values()) / max(calls, 1),
        TOOL_USE: fmean(record.calls > record.invalid_calls for record in records),
        INVALID_CALL_LOOPS: fmean(record.invalid_calls >= _INVALID_CALLS_OF_A_LOOP for record in records),
        "agent/retried_episodes": sum(record.retried for record in records),
        "agent/failed_episodes": sum(record.failed for record in records),
    }
