"""The training loop."""

from trainer.experience import SynchronousExperience
from trainer.learner import Learner
from trainer.metrics import sample_metrics
from trainer.recorder import Recorder
from trainer.stopwatch import Stopwatch
from trainer.validation import Validator


def train(
    experience: SynchronousExperience,
    learner: Learner,
    validator: Validator,
    recorder: Recorder,
    timed: Stopwatch,
    total_steps: int,
    workers: int,
) -> None:
    experience.publish_weights(0)
    if validator.is_due(0):
        with timed("testing"):
            metrics = validator.validate(0)
        recorder.record_metrics(0, metrics | timed.take())

    with recorder.console.progress(total_steps) as progress:
        for step in range(1, total_steps + 1):
            with timed("step"):
                with timed("gen"):
                    trajectories = experience.take(step)
                metrics = sample_metrics(trajectories) | learner.learn(step, trajectories)
                with timed("update_weights"):
                    experience.publish_weights(step)
            recorder.record_samples(step, trajectories)

            if validator.is_due(step):
                with timed("testing"):
                    metrics |= validator.validate(step)
            metrics |= timed.take()
            metrics["perf/throughput"] = metrics["perf/total_num_tokens"] / metrics["timing_s/step"] / workers
            recorder.record_metrics(step, metrics, progress.advance())
