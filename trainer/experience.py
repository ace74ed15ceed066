"""Where the training loop's samples come from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean

from rlcore.algorithms.advantages import ESTIMATORS
from rlcore.algorithms.selection import shape_reward
from rlcore.batch import Batch
from rlcore.checkpoint import Progress
from rlcore.data.order import epoch_size, row_at
from rlcore.data.prompts import PromptSet
from rlcore.settings.schema import Settings
from rlcore.types import Metrics, Prompt, Sampling, Trajectory
from trainer.agreement import PROBE_PROMPTS, draw_probe
from trainer.collector import Collector, Draw
from trainer.engines import Engines
from trainer.group_filter import GroupFilter


@dataclass(frozen=True)
class Samples:
    """A step's, with the rewards that training uses."""

    trained: list[Trajectory]  # whole groups, in the order of their prompts
    greedy: list[Trajectory] = field(default_factory=list)  # one for each of those groups, or none
    metrics: Metrics = field(default_factory=dict)  # of how they were chosen
    probe: Batch | None = None  # stands in for them where the sampler's log-probs are compared with the trainer's


def training_sampling(settings: Settings, stop_ids: frozenset[int]) -> Sampling:
    rollout = settings.actor_rollout_ref.rollout
    return Sampling(
        max_tokens=settings.data.max_response_length,
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        repetition_penalty=rollout.repetition_penalty,
        stop_ids=frozenset() if rollout.ignore_eos else stop_ids,
    )


class SynchronousExperience:
    """Each step's samples come from the newest weights, on the devices that then train on them."""

    def __init__(
        self,
        engines: Engines,
        collector: Collector,
        prompts: PromptSet,
        sampling: Sampling,
        settings: Settings,
        warn: Callable[[str], None],
        start: Progress,
    ) -> None:
        self._engines, self._collector, self._prompts = engines, collector, prompts
        self._settings, self._batch_size, self._warn = settings, settings.data.train_batch_size, warn
        greedy = ESTIMATORS[settings.algorithm.adv_estimator].greedy
        self._draw = Draw(sampling, settings.actor_rollout_ref.rollout.n, greedy=greedy)
        self._filter = GroupFilter(collector, self._prompt_at, settings)
        # A resumed run may have another batch size, and so another size of epoch.
        self._epoch_size = epoch_size(len(prompts), self._batch_size)
        self.position = start.epoch * self._epoch_size + min(start.place, self._epoch_size)  # of the next prompt

    @property
    def place(self) -> tuple[int, int]:
        """The next prompt's epoch, and its place in that."""
        return divmod(self.position, self._epoch_size)

    def take(self) -> Samples:
        """The next step's samples. Afterwards the devices are the trainer's, until `publish_weights`."""
        redraw, probe = self._settings.algorithm.redraw, self._probe()
        for attempt in range(redraw.attempts):
            draw = replace(self._draw, purpose=f"redraw {attempt}") if attempt else self._draw
            trajectories, drawn, metrics = self._attempt(draw)
            if any(t.grade.accuracy >= redraw.good_accuracy and not t.greedy for t in trajectories):
                break
        if redraw.attempts > 1:
            metrics["training/redraws"] = attempt
        self.position += drawn
        metrics["training/epoch"] = (self.position - 1) // self._epoch_size
        self._engines.sleep()
        shaped = [shape_reward(trajectory, self._settings) for trajectory in trajectories]
        return Samples([t for t in shaped if not t.greedy], [t for t in shaped if t.greedy], metrics, probe)

    def publish_weights(self, step: int) -> Metrics:
        return self._engines.publish_weights(step)

    def _probe(self) -> Batch | None:
        if self._settings.actor_rollout_ref.rollout.exact_logprobs:
            return None
        positions = range(self.position, self.position + PROBE_PROMPTS)
        return draw_probe(self._collector, {at: self._prompt_at(at) for at in positions}, self._draw.sampling)

    def _attempt(self, draw: Draw) -> tuple[list[Trajectory], int, Metrics]:
        """With the number of prompts that it used up."""
        if not self._settings.algorithm.filter_groups.enable:
            positions = range(self.position, self.position + self._batch_size)
            return self._collector.collect({at: self._prompt_at(at) for at in positions}, draw), len(positions), {}
        found = self._filter.draw(self.position, draw)
        kept = len({t.group for t in found.kept})
        if kept < self._batch_size and self._settings.algorithm.filter_groups.max_num_gen_batches > 1:
            self._warn(
                f"only {kept:,} of {found.drawn:,} groups did not tie, so this step has fewer than "
                f"{self._batch_size:,} prompts. algorithm.filter_groups.max_num_gen_batches limits the draws."
            )
        metrics = {"filter_groups/drawn": found.drawn, "filter_groups/dropped_share": 1 - kept / found.drawn}
        # Among the kept groups the mean score stays near the middle, however good the model gets.
        graded = [t.grade.score for t in [*found.kept, *found.dropped] if not (t.greedy or t.grade.error)]
        metrics |= {"filter_groups/score_mean": fmean(graded)} if graded else {}
        return self._collector.finish(found.kept) if kept else [], found.drawn, metrics

    def _prompt_at(self, position: int) -> Prompt:
        return self._prompts[row_at(position, len(self._prompts), self._batch_size, self._settings.data_seed)]
