"""Supervised fine-tuning as a training method: the data's own answers are its source, and cross-entropy its loss."""

from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlcore.algorithms.supervised import CrossEntropy
from rlcore.batching.batch import Batch
from rlcore.checkpoint import Identity, Progress
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import UserError
from rlcore.images.placeholders import image_use
from rlcore.pretrained import open_tokenizer
from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from rlcore.sft.encoding import DemonstrationEncoder
from rlcore.sft.examples import Example, ExampleSet
from rlcore.types import Metrics
from trainer.checkpoints.input_digests import policy_digests
from trainer.evaluation.best_model import HeldOutScore, Validation
from trainer.health.curves import HELD_OUT_LOSS
from trainer.methods.interface import RunServices, StepParts
from trainer.observability.stopwatch import Stopwatch
from trainer.plan.describe import describe_devices, total_steps
from trainer.plan.supervised import SupervisedFacts, describe_supervised_plan
from trainer.rollout.task_source import TaskSource
from trainer.setup.models import context_length, locate_models, own_stop_ids
from trainer.setup.preflight import find_data
from trainer.setup.worker_groups import WorkerGroups, WorkerGroupStarter
from trainer.update.updater import Updater
from workers.cluster.devices import Devices
from workers.cluster.group import WorkerGroup
from workers.roles.trainer import Trainer

_VALIDATED_AT_ONCE = 1024  # examples


class SupervisedFineTuning:
    """The `TrainingMethod` of `trainer.sft`. It starts no engine."""

    def __init__(self, settings: Settings) -> None:
        """Reads and tokenises the data."""
        data = settings.data
        if not data.train_files:
            raise UserError("Set data.train_files to a data file.")
        training_files, validation_files = find_data(data, trains=True)
        roles, config = locate_models(settings)
        model = roles.policy.model
        self.chat_tokenizer = ChatTokenizer(open_tokenizer(model), data, model)
        stop_ids = own_stop_ids(model, config, self.chat_tokenizer.tokenizer)
        encoder = DemonstrationEncoder(self.chat_tokenizer, stop_ids)
        load = partial(
            ExampleSet,
            chat_tokenizer=self.chat_tokenizer,
            encoder=encoder,
            data=data,
            settings=settings.sft,
            seed=settings.data_seed,
        )
        self._validation = load(validation_files, max_samples=data.val_max_samples)  # first, since it is the smaller
        if data.val_files and not len(self._validation):
            raise UserError(f"The validation data has {_size(self._validation)}. Add rows, or unset data.val_files.")
        self._training = load(training_files, max_samples=data.train_max_samples)
        if len(self._training) < data.train_batch_size:
            raise UserError(
                f"data.train_batch_size is {data.train_batch_size}, but the training data has {_size(self._training)}."
                "\nLower the batch size, or add rows."
            )
        if placeholders := self.chat_tokenizer.placeholders:
            for examples in (self._training, self._validation):
                examples.refuse_stray_placeholders(placeholders)
            use = image_use(data.mm_processor_kwargs, self._training.image_counts, self._validation.image_counts)
            roles = replace(roles, images=use)
        # A base model's config often lacks the token with which its chat template ends a turn.
        self._new_stop_ids = sorted(encoder.turn_end_ids - stop_ids)
        longest = max(self._training.longest, self._validation.longest)
        text_config = config.get_text_config(decoder=True)
        largest_id = max(self._training.largest_id, self._validation.largest_id)
        if largest_id >= text_config.vocab_size:
            token = self.chat_tokenizer.tokenizer.convert_ids_to_tokens(largest_id)
            raise UserError(
                f"The data has the token {token!r}, whose id is {largest_id:,}, but the model has only "
                f"{text_config.vocab_size:,} embeddings.\n"
                "After adding tokens, call resize_token_embeddings and save the model."
            )
        positions = context_length(text_config)
        if 0 < positions < longest:
            raise UserError(
                f"The model has {positions} positions, but the data has a sequence of {longest} tokens. "
                f"Set data.max_length={positions} with data.truncation, or use a longer-context model."
            )
        self.settings = _with_epochs_as_steps(settings, len(self._training) // data.train_batch_size)
        self.roles = replace(roles, longest_sequence=longest)
        self.total_steps = total_steps(settings, len(self._training))
        self.identity = Identity(
            training_data=self._training.digest,
            validation_data=self._validation.digest,
            models={},
            inputs=policy_digests(roles, self.chat_tokenizer),
        )

    def plan(self, launch: Launch, devices: Devices) -> str:
        facts = SupervisedFacts(
            training=self._training,
            validation=self._validation,
            devices=describe_devices(devices.kind, devices.nodes, devices.per_node),
            chat_template=self.chat_tokenizer.template,
            unused_template_options=self.chat_tokenizer.unused_template_options(),
            images=(self._training.image_counts, self._validation.image_counts) if self.roles.images else None,
        )
        return describe_supervised_plan(launch, facts)

    def start_workers(
        self, starter: WorkerGroupStarter, validation_steps: Container[int]
    ) -> AbstractContextManager[WorkerGroups]:
        return starter.training_alone()

    @contextmanager
    def open_parts(
        self, services: RunServices, groups: WorkerGroups, start: Progress, timed: Stopwatch
    ) -> Iterator[StepParts[Batch]]:
        settings = self.settings
        workers = groups.workers
        if self._new_stop_ids:
            workers.call(Trainer.add_stop_tokens, self._new_stop_ids)
        batch_size = settings.data.train_batch_size
        actor = settings.actor_rollout_ref.actor
        one_update = actor.model_copy(update={"ppo_mini_batch_size": batch_size, "ppo_epochs": 1, "shuffle": False})
        learner = _Learner(
            updater=Updater(workers, "actor", one_update, settings.trainer.seed, self.total_steps),
            objective=CrossEntropy(actor.loss_agg_mode, actor.loss_scale_factor or settings.sft.max_length),
            timed=timed,
        )
        source = _Source(TaskSource(self._training, batch_size, settings.data_seed, start), batch_size, workers)
        yield StepParts(
            source, learner, _Observer(source, workers.devices.workers), partial(self._validate, workers, timed)
        )

    def _validate(self, workers: WorkerGroup, timed: Stopwatch, step: int) -> Validation:
        """Measures the mean loss over all the trained tokens of the validation data."""
        examples = self._validation
        objective = CrossEntropy("token-sum")
        total = 0.0
        with timed("testing"):
            for first in range(0, len(examples), _VALIDATED_AT_ONCE):
                rows = range(first, min(first + _VALIDATED_AT_ONCE, len(examples)))
                batch = objective.prepare(_batch_of([examples[row] for row in rows]), seed=0)
                total += workers.call(Trainer.forward, batch, objective)["train/loss"]
        loss = total / examples.trained_tokens
        return Validation({HELD_OUT_LOSS: loss}, HeldOutScore.of_cost(step, "loss", loss))


class _Source:
    def __init__(self, examples: TaskSource[Example], batch_size: int, workers: WorkerGroup) -> None:
        self.examples = examples
        self._batch_size = batch_size
        self._workers = workers

    def take(self) -> Batch:
        return _batch_of(list(self.examples.take(self._batch_size).values()))

    def publish_weights(self, step: int) -> Metrics:
        return Metrics(self._workers.call(Trainer.end_step, step))

    def place(self) -> dict[str, Any]:
        return self.examples.place()


@dataclass(frozen=True)
class _Learner:
    updater: Updater
    objective: CrossEntropy
    timed: Stopwatch

    @property
    def optimizer_steps(self) -> int:
        return self.updater.optimizer_steps

    def learn(self, step: int, samples: Batch) -> Metrics:
        with self.timed("update_actor"):
            metrics = self.updater.update(samples, range(samples.episode_count), self.objective, step)
        del metrics["actor/backward_share"]
        return {name.replace("actor/", "train/"): value for name, value in metrics.items()}

    def state(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class _Observer:
    source: _Source
    workers: int

    def before_update(self, samples: Batch) -> Metrics:
        return {
            "train/global_tokens": len(samples.token_ids),
            "train/trained_tokens": int(samples.loss_mask.sum()),
            "training/epoch": self.source.examples.epoch,
        }

    def record(self, step: int, samples: Batch) -> None:
        """The samples are in the data already, so none is written."""

    def speed(self, samples: Batch, metrics: Metrics) -> Metrics:
        seconds = metrics["timing_s/step"]
        return {"perf/time_per_step": seconds, "perf/throughput": len(samples.token_ids) / seconds / self.workers}


def _batch_of(examples: Sequence[Example]) -> Batch:
    return Batch.from_training_rows(examples, groups=range(len(examples)))


def _with_epochs_as_steps(settings: Settings, steps_per_epoch: int) -> Settings:
    each_epoch = {"test_freq": settings.sft.validate_each_epoch, "save_freq": settings.sft.save_each_epoch}
    changes: dict[str, Any] = {name: steps_per_epoch for name, is_on in each_epoch.items() if is_on}
    no_samples = {"rollout_data_dir": None, "validation_data_dir": None}
    return settings.model_copy(update={"trainer": settings.trainer.model_copy(update=changes | no_samples)})


def _size(examples: ExampleSet) -> str:
    text = f"{len(examples)} rows"
    if examples.dropped.count:
        text += f", after {examples.dropped.count} over data.max_length were dropped"
    if examples.emptied.count:
        text += f", since truncation to data.max_length leaves nothing to train on in {examples.emptied.count} others"
    return text
