"""Short samples from the newest weights, on which the engine's log-probs are compared with the trainer's."""

from collections.abc import Mapping
from dataclasses import replace

from rlcore.batching.batch import Batch
from rlcore.turns import Turn, training_rows
from rlcore.types import SamplingParams, Task
from trainer.rollout.collector import Collector

PROBE_TASKS = 8
_PROBE_TOKENS = 32
# Under lag the trainer may have to wait for a probe, so after the first few only some steps have one.
_FIRST_PROBES = 3
_STEPS_BETWEEN_PROBES = 20


class ProbeSchedule:
    """A step's own samples serve for the comparison, unless they lag or the engine's log-probs include truncation."""

    def __init__(self, lags: bool, exact_logprobs: bool) -> None:
        self._lags = lags
        self._exact_logprobs = exact_logprobs
        self._probes = 0
        self._last_version = 0

    def claim(self, version: int) -> bool:
        """Returns whether the weights of `version` get a probe, and counts it if so."""
        if not self._lags:
            return not self._exact_logprobs
        if self._probes >= _FIRST_PROBES and version < self._last_version + _STEPS_BETWEEN_PROBES:
            return False
        self._probes += 1
        self._last_version = version
        return True


async def sample_probe(
    collector: Collector, tasks: Mapping[int, Task], sampling: SamplingParams, exact_logprobs: bool
) -> Batch:
    """Samples as training does. Without `exact_logprobs` it leaves out truncation and the penalty."""
    sampling = replace(sampling, max_tokens=min(sampling.max_tokens, _PROBE_TOKENS), stop=(), for_training=False)
    if not exact_logprobs:
        sampling = replace(sampling, top_p=1.0, top_k=-1, repetition_penalty=1.0, replay=False)
    completions = await collector.sample(tasks, sampling, "probe")
    turns = [
        Turn(task.prompt_ids, completion, task.images)
        for task, completion in zip(tasks.values(), completions, strict=True)
    ]
    rows = [training_rows([turn])[0] for turn in turns]
    batch = Batch.from_training_rows([[row] for row in rows], groups=list(tasks))
    return batch.with_replay(rows, sampling.repetition_penalty) if sampling.replay else batch
