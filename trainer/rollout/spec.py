"""Says how the episodes of a task are made, in training and in validation."""

from dataclasses import dataclass, replace

from rlcore.algorithms.advantages import ESTIMATORS
from rlcore.pipeline.length_history import LengthHistory
from rlcore.settings.schema import Settings
from rlcore.types import SamplingParams, Task
from trainer.rollout.client import RolloutFunction


@dataclass(frozen=True)
class RolloutSpec:
    rollout: RolloutFunction
    sampling: SamplingParams
    samples: int  # episodes for each task
    purpose: str = "sample"  # each purpose has seeds of its own
    greedy: bool = False  # each task gets one more episode, which is greedy
    lengths: LengthHistory | None = None  # tells the engines how long the responses are likely to be

    def sampling_of_episodes(self, task: Task) -> list[SamplingParams]:
        """The sampling parameters of each episode of the task's group. Any greedy one is last."""
        sampling = replace(self.sampling, expected_lengths=self.lengths.expected(task) if self.lengths else ())
        sampled = [sampling] * self.samples
        if not self.greedy:
            return sampled
        return [*sampled, replace(sampling, temperature=0, top_p=1.0, top_k=-1, replay=False)]


def training_spec(
    settings: Settings,
    stop_ids: frozenset[int],
    rollout_function: RolloutFunction,
    lengths: LengthHistory | None = None,
) -> RolloutSpec:
    rollout = settings.actor_rollout_ref.rollout
    sampling = SamplingParams(
        max_tokens=settings.data.max_response_length,
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        repetition_penalty=rollout.repetition_penalty,
        for_training=True,
        replay=rollout.replays,
        stop_ids=frozenset() if rollout.ignore_eos else stop_ids,
        stop=tuple(rollout.stop),
    )
    has_greedy_baseline = settings.uses_advantages and ESTIMATORS[settings.algorithm.adv_estimator].greedy
    return RolloutSpec(rollout_function, sampling, rollout.n, greedy=has_greedy_baseline, lengths=lengths)


def validation_spec(settings: Settings, stop_ids: frozenset[int], rollout_function: RolloutFunction) -> RolloutSpec:
    rollout = settings.actor_rollout_ref.rollout
    held_out = rollout.val_kwargs
    sampling = SamplingParams(
        max_tokens=settings.validation_tokens,
        temperature=0,
        stop_ids=frozenset() if rollout.ignore_eos else stop_ids,
        stop=tuple(rollout.stop),
    )
    if not held_out.greedy:
        sampling = replace(sampling, temperature=held_out.temperature, top_p=held_out.top_p, top_k=held_out.top_k)
    return RolloutSpec(rollout_function, sampling, held_out.n, purpose="validation")
