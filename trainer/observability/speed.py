"""Measures a step's throughput, and compares its time with the roofline: the least time that the hardware allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch

from rlcore import roofline
from rlcore.batching.batch import starts_new_prompt
from rlcore.batching.content import content_ids
from rlcore.batching.packing import shared_prefix
from rlcore.settings.schema.roles import ActorSettings, CriticSettings
from rlcore.types import Episode, Metrics
from trainer.rollout.step_episodes import StepEpisodes


@dataclass(frozen=True)
class Speedometer:
    rates: roofline.Rates
    models: dict[str, roofline.ModelCost]  # by the role that is trained
    updates: dict[str, ActorSettings | CriticSettings]  # by role
    training_workers: int
    workers: int  # all workers, including those that only generate
    engine_devices: int | None  # of one engine. None if a step's samples are partly generated during earlier steps

    def measure(self, samples: StepEpisodes, metrics: Metrics) -> Metrics:
        """Returns the step's speed metrics. `metrics` must already have the step's timings."""
        seconds = {
            name.removeprefix("timing_s/"): value for name, value in metrics.items() if name.startswith("timing_s/")
        }
        generated = sum(len(episode.sampled_ids) for episode in samples.trained)
        total = generated + sum(len(episode.task.prompt_ids) for episode in samples.trained)
        tokens = {"gen": generated, **dict.fromkeys(["ref", "values", "update_critic", "update_actor"], total)}
        speeds = {"perf/time_per_step": seconds["step"], "perf/throughput": total / seconds["step"] / self.workers}
        for phase, token_count in tokens.items():
            if phase in seconds and token_count:
                speeds[f"timing_per_token_ms/{phase}"] = 1000 * seconds[phase] / token_count
        if samples.trained:
            speeds |= self._roofline_metrics(samples, seconds, metrics)
        return speeds

    def _roofline_metrics(self, samples: StepEpisodes, seconds: Metrics, metrics: Metrics) -> Metrics:
        rates = self.rates
        devices = self.training_workers
        actor = self.models["actor"]
        work = _work(samples.trained)
        rooflines = Metrics()
        shares = Metrics()
        for phase, role in {"old_log_prob": "actor", "ref": "actor", "values": "critic"}.items():
            if phase in seconds:
                rooflines[phase] = roofline.scoring_roofline(work, self.models[role], rates, devices)
        for role, role_settings in self.updates.items():
            phase = f"update_{role}"
            epochs = role_settings.ppo_epochs
            mini_batch_size = role_settings.ppo_mini_batch_size
            if phase in seconds and epochs and mini_batch_size:
                model = self.models[role]
                updates = epochs * math.ceil(len(work.prompts) / mini_batch_size)
                flops = epochs * roofline.update_flops(work, model, metrics.get(f"{role}/backward_share", 1))
                rooflines[phase] = roofline.update_roofline(flops, updates, model, rates, devices)
                shares[f"perf/mfu/{role}"] = flops / devices / rates.flops / seconds[phase]
        if self.engine_devices:
            rooflines["gen"] = roofline.generation_roofline(
                _work([*samples.trained, *samples.greedy], sampled_only=True),
                actor,
                rates,
                devices,
                self.engine_devices,
            )
            rooflines["update_weights"] = roofline.sync_roofline(actor, rates, devices)
            rooflines["step"] = sum(rooflines.values())
            shares["perf/floor_share"] = rooflines["step"] / seconds["step"]
        return shares | {f"perf/floor_s/{phase}": value for phase, value in rooflines.items()}


def _work(episodes: Sequence[Episode], sampled_only: bool = False) -> roofline.Work:
    """Describes the episodes' tokens for the roofline. Consecutive episodes with the same prompt count it once.

    An episode counts as its first prompt and one response. That leaves out the prompts of its other rows, so it is a
    lower bound. With `sampled_only`, tool results are left out too, since they are not decoded.
    """
    first_rows = (episode.rows[0] for episode in episodes)
    prompts = [
        content_ids(np.array(row.prompt_ids), row.images).tolist() if row.images else row.prompt_ids
        for row in first_rows
    ]
    is_new_prompt = starts_new_prompt(prompts, groups=[episode.group for episode in episodes])
    prefix = shared_prefix([torch.tensor(prompt) for prompt in compress(prompts, is_new_prompt)])
    if sampled_only:
        lengths = [max(len(episode.sampled_ids), 1) for episode in episodes]
    else:
        lengths = [sum(len(row.response_ids) for row in episode.rows) for episode in episodes]
    return roofline.Work(
        groups=np.cumsum(is_new_prompt) - 1,
        prompt_lengths=np.array([len(prompt) for prompt in prompts]),
        lengths=np.array(lengths),
        shared_prefix_tokens=len(prefix),
    )
