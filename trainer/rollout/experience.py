"""Where the training loop's samples come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from rlcore.algorithms.advantages import ESTIMATORS
from rlcore.algorithms.selection import shape_reward
from rlcore.batching.batch import Batch
from rlcore.rewards.failures import ungraded_sources
from rlcore.settings.schema import Settings
from rlcore.types import Metrics, SamplingParams, Trajectory
from trainer.rollout.collector import Collector, RolloutSpec
from trainer.rollout.engines import Engines
from trainer.rollout.group_filter import GroupFilter
from trainer.rollout.prompt_source import PromptSource
from trainer.update.agreement import PROBE_PROMPTS, draw_probe


@dataclass(frozen=True)
class Samples:
    """A step's, with the rewards that training uses."""

    trained: list[Trajectory]  # whole groups, in the order of their prompts
    greedy: list[Trajectory] = field(default_factory=list)  # one for each of those groups, or none
    metrics: Metrics = field(default_factory=dict)  # of how they were chosen
    probe: Batch | None = None  # stands in for them where the sampler's log-probs are compared with the trainer's
    ungraded: list[Trajectory] = field(default_factory=list)  # of data sources whose every grade failed

    @classmethod
    def of(cls, graded: Sequence[Trajectory], settings: Settings, metrics: Metrics, probe: Batch | None) -> Self:
        shaped = [shape_reward(trajectory, settings) for trajectory in graded]
        failed_sources = ungraded_sources(graded)
        usable = [t for t in shaped if t.prompt.data_source not in failed_sources]
        return cls(
            trained=[t for t in usable if not t.greedy],
            greedy=[t for t in usable if t.greedy],
            metrics=metrics,
            probe=probe,
            ungraded=[t for t in shaped if t.prompt.data_source in failed_sources and not t.greedy],
        )

    @property
    def reported(self) -> list[Trajectory]:
        """The samples that the step's metrics and its file describe, whether or not they are trained on."""
        return [*self.trained, *self.ungraded]


class Experience(Protocol):
    def take(self) -> Samples:
        """The next step's samples. Afterwards the trainer has its devices, until `publish_weights`."""

    def publish_weights(self, step: int) -> Metrics:
        """Offers the engines the weights after `step`."""

    def place(self) -> dict[str, Any]:
        """In the data, as of the last `take`: some fields of `Progress`."""


def training_spec(settings: Settings, stop_ids: frozenset[int]) -> RolloutSpec:
    rollout = settings.actor_rollout_ref.rollout
    sampling = SamplingParams(
        max_tokens=settings.data.max_response_length,
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        repetition_penalty=rollout.repetition_penalty,
        stop_ids=frozenset() if rollout.ignore_eos else stop_ids,
    )
    return RolloutSpec(sampling, rollout.n, greedy=ESTIMATORS[settings.algorithm.adv_estimator].greedy)


class SynchronousExperience:
    """Each step's samples come from the newest weights, on the devices that then train on them."""

    def __init__(
        self,
        engines: Engines,
        collector: Collector,
        prompts: PromptSource,
        draw: RolloutSpec,
        settings: Settings,
        warn: Callable[[str], None],
    ) -> None:
        self._engines, self._collector, self._prompts, self._draw = engines, collector, prompts, draw
        self._settings, self._filter = settings, GroupFilter(collector, prompts, settings, warn)

    def take(self) -> Samples:
        redraw, probe = self._settings.algorithm.redraw, self._probe()
        for attempt in range(redraw.attempts):
            draw = replace(self._draw, purpose=f"redraw {attempt}") if attempt else self._draw
            trajectories, drawn, metrics = self._attempt(draw)
            if any(t.grade.accuracy >= redraw.good_accuracy and not t.greedy for t in trajectories):
                break
        if redraw.attempts > 1:
            metrics["training/redraws"] = attempt
        self._prompts.advance(drawn)
        self._engines.sleep()
        return Samples.of(trajectories, self._settings, metrics | {"training/epoch": self._prompts.epoch}, probe)

    def publish_weights(self, step: int) -> Metrics:
        return self._engines.publish_weights(step)

    def place(self) -> dict[str, Any]:
        return self._prompts.place()

    def _probe(self) -> Batch | None:
        if self._settings.actor_rollout_ref.rollout.exact_logprobs:
            return None
        return self._collector.run(draw_probe(self._collector, self._prompts.peek(PROBE_PROMPTS), self._draw.sampling))

    def _attempt(self, draw: RolloutSpec) -> tuple[list[Trajectory], int, Metrics]:
        """With the number of prompts that it used up."""
        if not self._settings.algorithm.filter_groups.enable:
            prompts = self._prompts.peek(self._settings.data.train_batch_size)
            return self._collector.collect(prompts, draw), len(prompts), {}
        tally = self._filter.draw(draw)
        return self._collector.finish(tally.kept) if tally.kept else [], tally.drawn, tally.report()
