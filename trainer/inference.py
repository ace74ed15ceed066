"""Inference: engines, rollout functions and optional rewards. It needs no trainer and no run folder."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from rlcore.data.responses import ResponseReader
from rlcore.settings.schema import Settings
from rlcore.settings.schema.reward import RewardSettings
from trainer.agents.agents import Agents
from trainer.background import background_loop
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.collector import Collector, Grading
from trainer.rollout.engines import Engines
from trainer.rollout.reward_model import RewardModel, RewardReader
from trainer.setup.preflight import Inputs
from trainer.setup.worker_groups import WorkerGroupStarter
from workers.reward.pool import RewardPool
from workers.roles.weight_sources import StoredWeights, TrainedWeights
from workers.roles.worker import inference_worker


@contextmanager
def open_rewards(
    settings: Settings, graders: Collection[str], columns: Collection[str], log: Callable[[str], object]
) -> Iterator[RewardPool]:
    """Starts the reward processes, and waits until they have loaded the reward."""
    custom = settings.custom_reward_function
    plugins = settings.trainer.plugins
    with RewardPool(custom, settings.reward, graders=graders, log=log, plugins=plugins, columns=columns) as pool:
        pool.check()
        yield pool


@dataclass(frozen=True)
class Inference:
    """Makes the `Collector` that turns tasks into episodes, on a trainer's engines or on engines of its own."""

    reader: ResponseReader
    agents: Agents
    seed: int
    max_model_len: int | None
    rewards: RewardPool | None  # without it, episodes are not graded
    reward_settings: RewardSettings
    reward_reader: RewardReader | None  # if there is a reward model
    total_steps: int = 0  # of the run, if there is one

    @classmethod
    def of(cls, settings: Settings, inputs: Inputs, rewards: RewardPool | None, total_steps: int = 0) -> Self:
        return cls(
            reader=ResponseReader(inputs.chat_tokenizer, inputs.stop_ids | inputs.agents.stop_ids),
            agents=inputs.agents,
            seed=settings.sampling_seed,
            max_model_len=settings.actor_rollout_ref.rollout.max_model_len,
            rewards=rewards,
            reward_settings=settings.reward,
            reward_reader=inputs.reward_reader,
            total_steps=total_steps,
        )

    @contextmanager
    def on_engines(self, engines: Engines, timed: Stopwatch) -> Iterator[Collector]:
        """Yields a collector on `engines`. The caller starts them and publishes their weights."""
        grading = None
        if self.rewards:
            reader = self.reward_reader
            reward_model = RewardModel(engines, reader, self.reward_settings, timed) if reader else None
            grading = Grading(self.rewards, reward_model, self.reward_settings.failure_score, self.total_steps)
        copies_environments = bool(self.rewards and self.rewards.needs.environments)
        with background_loop() as events, self.agents.serving(events, copies_environments):
            yield Collector(
                engines=engines,
                events=events,
                reader=self.reader,
                grading=grading,
                seed=self.seed,
                max_model_len=self.max_model_len,
            )

    @contextmanager
    def alone(
        self, starter: WorkerGroupStarter, trained: TrainedWeights | None, timed: Stopwatch
    ) -> Iterator[tuple[Collector, int]]:
        """Starts engines with weights from the disk. Yields their collector, and the training step of the weights."""
        with starter.shared(inference_worker, trained) as groups:
            step = groups.workers.call(StoredWeights.step_of_weights)
            assert groups.engines
            groups.engines.publish_weights(step)
            with self.on_engines(groups.engines, timed) as collector:
                yield collector, step
