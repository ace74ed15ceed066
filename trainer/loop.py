"""The training loop."""

import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Generic

from rlcore.checkpoint import Progress
from rlcore.errors import EnginesLost, WorkersLost
from rlcore.types import Metrics
from trainer.checkpoints.saver import Saver
from trainer.evaluation.best_model import BestModel
from trainer.health.monitor import Collapsed, Monitor, RollBack
from trainer.health.stall import Stalled
from trainer.methods.interface import Samples, StepParts
from trainer.observability.profiler import Profiler
from trainer.observability.recorder import Recorder
from trainer.observability.stopwatch import Stopwatch
from trainer.signals import Signals


@dataclass
class Loop(Generic[Samples]):
    """Runs the training steps: take samples, update, publish the weights, and then validate and save if due."""

    parts: StepParts[Samples]
    best: BestModel
    saver: Saver
    recorder: Recorder
    monitor: Monitor
    signals: Signals
    timed: Stopwatch
    total_steps: int
    validation_steps: Container[int]
    profiled: Profiler
    write_final_model: Callable[[], None]
    progress: Progress  # as of the last completed update. This is what a signal or an error saves
    _completed_optimizer_steps: int = field(default=0, init=False)  # the learner's count at that moment

    def train(self) -> None:
        """Trains to the last step and writes the final model.

        On an early end it saves the last completed step if it can.
        """
        try:
            self._train()
        except KeyboardInterrupt:
            if self.signals.received and not self.signals.urgent:
                self.saver.save_before_exit(self.progress)
            raise
        except (Collapsed, Stalled, EnginesLost):
            self.saver.save_before_exit(self.progress)
            raise
        except (RollBack, WorkersLost):  # new workers will resume from an earlier checkpoint
            raise
        except Exception:
            is_mid_update = self.parts.learner.optimizer_steps > self._completed_optimizer_steps
            self.saver.save_after_error(self.progress, is_mid_update)
            raise

    def _train(self) -> None:
        self.parts.source.publish_weights(self.progress.step)
        with self.recorder.console.progress(self.total_steps, self.progress.step) as bar:
            if self.progress.unvalidated is not None:
                self._finish_step()
            while self.progress.step < self.total_steps:
                self._step(self.progress.step + 1)
                self._finish_step(bar.advance)
        self.saver.wait()
        self.write_final_model()

    def _step(self, step: int) -> None:
        """Takes one step's samples, updates the models on them, and publishes the new weights."""
        cpu_seconds = time.process_time()
        with self.profiled(step), self.timed("step"):
            with self.timed("gen"), self.signals.safe_point():
                samples = self.parts.source.take()
            metrics = self.monitor.begin_step()
            metrics |= self.parts.observer.before_update(samples)
            metrics |= self.parts.learner.learn(step, samples)
            metrics["training/global_step"] = step
            self._complete_update(step, metrics)  # so that a later error does not lose this update
            with self.timed("update_weights"):
                metrics |= self.parts.source.publish_weights(step)
        with self.timed("write_samples"):
            self.parts.observer.record(step, samples)
        metrics |= self.timed.take()
        metrics["perf/driver_cpu_s"] = time.process_time() - cpu_seconds
        metrics |= self.parts.observer.speed(samples, metrics)
        self._complete_update(step, metrics)

    def _complete_update(self, step: int, metrics: Metrics) -> None:
        """Records that the step's update is done, so that a checkpoint from now on includes it."""
        self.progress = Progress(
            step=step,
            rollbacks=self.monitor.rollbacks,
            unvalidated=metrics,
            **self.parts.learner.state(),
            **self.parts.source.place(),
        )
        self._completed_optimizer_steps = self.parts.learner.optimizer_steps

    def _finish_step(self, time_left: Callable[[], str] = str) -> None:
        """Validates if due, logs the metrics, runs the health checks, and saves a checkpoint if due."""
        step = self.progress.step
        metrics = Metrics(self.progress.unvalidated or {})
        if step in self.validation_steps:
            with self.signals.safe_point():
                validation = self.parts.validate(step)
            self.best.offer(validation)
            metrics |= validation.metrics
        finished = self.progress.model_copy(update={"unvalidated": None})
        stop_reason = None
        with self.saver.saving_if_due(finished, is_last=step == self.total_steps):
            for phase, seconds in self.timed.take().items():
                metrics[phase] = metrics.get(phase, 0) + seconds
            if metrics:
                self.recorder.record_metrics(step, metrics, time_left())
                health = self.monitor.watch(step, metrics)
                if health.new_findings:
                    self.recorder.record_findings(self.monitor.findings, health.new_findings)
                stop_reason = health.stop_reason
            self.progress = finished
        if stop_reason:
            raise stop_reason
        if step in self.validation_steps:
            self.recorder.write_report()
