"""Short samples from the newest weights, on which the engine's log-probs are compared with the trainer's."""

from collections.abc import Mapping

import torch

from rlcore.batching.batch import Batch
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


async def sample_probe(collector: Collector, tasks: Mapping[int, Task], sampling: SamplingParams) -> Batch:
    """Samples at the temperature of `sampling`, with no truncation or penalty."""
    plain = SamplingParams(min(sampling.max_tokens, _PROBE_TOKENS), sampling.temperature, stop_ids=sampling.stop_ids)
    completions = await collector.sample(tasks, plain, "probe")
    batch = Batch.from_rows(
        prompts=[task.prompt_ids for task in tasks.values()],
        responses=[completion.token_ids for completion in completions],
        groups=list(tasks),
    )
    logprobs = [value for completion in completions for value in completion.logprobs]
    return batch.with_columns(sampler_logprobs=torch.tensor(logprobs))
