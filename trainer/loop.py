"""The training loop."""

import logging
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from rlcore.checkpoint import Progress
from rlcore.errors import EnginesLost, WorkersLost
from rlcore.types import Metrics
from trainer.checkpoints.saver import Saver
from trainer.evaluation.validation import BestModel, Validator
from trainer.health.monitor import Collapsed, Monitor, RollBack
from trainer.health.stall import Stalled
from trainer.observability.metrics import sample_metrics
from trainer.observability.profiler import Profiler
from trainer.observability.recorder import Recorder
from trainer.observability.speed import Speedometer
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.buffer import RolloutBuffer
from trainer.signals import Signals
from trainer.update.learner import Learner
from workers.roles.rollout import OUT_OF_MEMORY_METRIC

logger = logging.getLogger(__name__)


@dataclass
class Loop:
    buffer: RolloutBuffer
    learner: Learner
    validator: Validator
    best: BestModel
    saver: Saver
    recorder: Recorder
    monitor: Monitor
    signals: Signals
    timed: Stopwatch
    total_steps: int
    validation_steps: Container[int]
    speed: Speedometer
    profiled: Profiler
    write_final_model: Callable[[], None]
    progress: Progress  # as of the last completed update, and so what a signal or an error saves
    _completed_optimizer_steps: int = field(default=0, init=False)  # the learner's count at that moment
    _generation_errors: float = field(default=0, init=False)

    def train(self) -> None:
        """Trains to the last step and writes the model. Any other ending saves the last completed step if it can."""
        try:
            self._train()
        except KeyboardInterrupt:
            if self.signals.received and not self.signals.urgent:
                self.saver.save_before_exit(self.progress)
            raise
        except (Collapsed, Stalled, EnginesLost):
            self.saver.save_before_exit(self.progress)
            raise
        except (RollBack, WorkersLost):  # new workers go on from an earlier checkpoint
            raise
        except Exception:
            is_mid_update = self.learner.optimizer_steps > self._completed_optimizer_steps
            self.saver.save_after_error(self.progress, is_mid_update)
            raise

    def _train(self) -> None:
        self.buffer.publish_weights(self.progress.step)
        with self.recorder.console.progress(self.total_steps, self.progress.step) as bar:
            if self.progress.unvalidated is not None:
                self._close_step()
            while self.progress.step < self.total_steps:
                self._step(self.progress.step + 1)
                self._close_step(bar.advance)
        self.saver.wait()
        self.write_final_model()

    def _step(self, step: int) -> None:
        cpu_seconds = time.process_time()
        with self.profiled(step), self.timed("step"):
            with self.timed("gen"), self.signals.safe_point():
                episodes = self.buffer.take()
            with self.timed("health"):
                metrics = self.monitor.measure(episodes)
            metrics |= sample_metrics(episodes) | self.learner.learn(step, episodes) | {"training/global_step": step}
            self._complete_update(step, metrics)  # an error from here on does not cost this step
            with self.timed("update_weights"):
                metrics |= self.buffer.publish_weights(step)
        self._warn_if_generation_shrank(metrics)
        with self.timed("write_samples"):
            self.recorder.record_samples(step, episodes.reported)
        metrics |= self.timed.take() | {"perf/driver_cpu_s": time.process_time() - cpu_seconds}
        metrics |= self.speed.measure(episodes, metrics)
        self._complete_update(step, metrics)

    def _complete_update(self, step: int, metrics: Metrics) -> None:
        self.progress = Progress(
            step=step,
            kl_coefficient=self.learner.kl_coefficient,
            rollbacks=self.monitor.rollbacks,
            unvalidated=metrics,
            **self.buffer.place(),
        )
        self._completed_optimizer_steps = self.learner.optimizer_steps

    def _warn_if_generation_shrank(self, metrics: Metrics) -> None:
        if (errors := metrics.get(OUT_OF_MEMORY_METRIC, 0)) > self._generation_errors:
            self._generation_errors = errors
            logger.warning(
                "generation ran out of memory, and goes on with a smaller batch or cache. No sample is lost or "
                "changed. log.txt has the new limits."
            )

    def _close_step(self, time_left: Callable[[], str] = str) -> None:
        """Validates, logs, looks for trouble and saves."""
        step, metrics = self.progress.step, Metrics(self.progress.unvalidated or {})
        if step in self.validation_steps:
            with self.signals.safe_point():
                held_out = self.validator.validate(step)
            self.best.offer(step, held_out)
            metrics |= held_out
        closed = self.progress.model_copy(update={"unvalidated": None})
        ending = None
        with self.saver.saving_if_due(closed, is_last=step == self.total_steps):
            for phase, seconds in self.timed.take().items():
                metrics[phase] = metrics.get(phase, 0) + seconds
            if metrics:
                self.recorder.record_metrics(step, metrics, time_left())
                ending = self.monitor.watch(step, metrics)
            self.progress = closed
        if ending:
            raise ending
        if step in self.validation_steps:
            self.recorder.write_report()
