"""The training loop."""

from collections.abc import Container

from rlcore.types import Metrics
from trainer.experience import SynchronousExperience
from trainer.learner import Learner
from trainer.metrics import sample_metrics, speed_metrics
from trainer.recorder import Recorder
from trainer.stopwatch import Stopwatch
from trainer.validation import BestModel, Validator


def train(
    experience: SynchronousExperience,
    learner: Learner,
    validator: Validator,
    best: BestModel,
    recorder: Recorder,
    timed: Stopwatch,
    total_steps: int,
    validation_steps: Container[int],
    workers: int,
) -> None:
    def validate(step: int) -> Metrics:
        metrics = validator.validate(step)
        best.offer(step, metrics)
        return metrics

    experience.publish_weights(0)
    if 0 in validation_steps:
        recorder.record_metrics(0, validate(0) | timed.take())

    with recorder.console.progress(total_steps) as progress:
        for step in range(1, total_steps + 1):
            with timed("step"):
                with timed("gen"):
                    samples = experience.take()
                metrics = sample_metrics(samples) | learner.learn(step, samples)
                with timed("update_weights"):
                    metrics |= experience.publish_weights(step)
            recorder.record_samples(step, samples.trained)

            if step in validation_steps:
                metrics |= validate(step)
            timings = timed.take()
            metrics |= timings | speed_metrics(samples.trained, timings, workers) | {"training/global_step": step}
            recorder.record_metrics(step, metrics, progress.advance())
