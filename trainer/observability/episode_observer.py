"""Measures and records the episodes of each training step."""

from dataclasses import dataclass

from rlcore.types import Metrics
from trainer.health.monitor import Monitor
from trainer.observability.metrics import health_metrics, sample_metrics
from trainer.observability.recorder import Recorder
from trainer.observability.speed import Speedometer
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.step_episodes import StepEpisodes


@dataclass(frozen=True)
class EpisodeObserver:
    """The `SampleObserver` of reinforcement learning."""

    recorder: Recorder
    monitor: Monitor
    speedometer: Speedometer
    timed: Stopwatch
    compares_within_groups: bool  # whether the advantage estimator does

    def before_update(self, samples: StepEpisodes) -> Metrics:
        self.monitor.examples = samples.reported
        with self.timed("health"):
            metrics = health_metrics(samples, self.compares_within_groups)
        return metrics | sample_metrics(samples)

    def record(self, step: int, samples: StepEpisodes) -> None:
        self.recorder.record_samples(step, samples.reported)

    def speed(self, samples: StepEpisodes, metrics: Metrics) -> Metrics:
        return self.speedometer.measure(samples, metrics)
