"""Where the training loop's samples come from."""

from rlcore.data.order import rows_of_step
from rlcore.data.prompts import PromptSet
from rlcore.settings.schema import Settings
from rlcore.types import Sampling, Trajectory
from trainer.collector import Collector
from workers.cluster.group import WorkerGroup
from workers.hybrid import HybridWorker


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
        workers: WorkerGroup,
        collector: Collector,
        prompts: PromptSet,
        sampling: Sampling,
        settings: Settings,
    ) -> None:
        self._workers, self._collector, self._prompts, self._sampling = workers, collector, prompts, sampling
        self._batch_size, self._samples = settings.data.train_batch_size, settings.actor_rollout_ref.rollout.n
        self._order_seed = settings.data_seed

    def epoch_of(self, step: int) -> int:
        """Counting from 0."""
        return (step - 1) // (len(self._prompts) // self._batch_size)

    def take(self, step: int) -> list[Trajectory]:
        """The step's samples. Afterwards the devices are the trainer's, until `publish_weights`."""
        rows = rows_of_step(step, len(self._prompts), self._batch_size, self._order_seed)
        prompts = {position: self._prompts[row] for position, row in enumerate(rows, (step - 1) * len(rows))}
        trajectories = self._collector.collect(prompts, self._samples, self._sampling)
        self._workers.call(HybridWorker.start_training)
        return trajectories

    def publish_weights(self, step: int) -> None:
        """From now on, samples come from the weights after `step`."""
        self._workers.call(HybridWorker.start_generating, step)
