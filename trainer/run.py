"""Sets a run up, cheapest check first. Then it trains and saves, or only validates."""

from contextlib import ExitStack
from pathlib import Path

from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from trainer.collector import Collector
from trainer.console import Console
from trainer.engines import Engines
from trainer.experience import SynchronousExperience, training_sampling
from trainer.findings import gather_findings
from trainer.learner import Learner
from trainer.loop import train
from trainer.plan import check_sharding, describe_plan, plan_rows, total_steps
from trainer.plan_engine import check_heads
from trainer.plugins import open_plugins
from trainer.preflight import Inputs, open_inputs
from trainer.recorder import Recorder
from trainer.reward_model import RewardModel
from trainer.run_folder import RunFolder
from trainer.stopwatch import Stopwatch
from trainer.tracking import Tracking
from trainer.unbuilt import refuse_unbuilt
from trainer.validation import BestModel, Validator, validation_draw, validation_steps
from workers.cluster.connection import connect
from workers.cluster.devices import Devices, choose_devices
from workers.cluster.group import WorkerGroup
from workers.cluster.pool import ResourcePool
from workers.hybrid import HybridWorker
from workers.reward_pool import RewardPool
from workers.rollout.worker import RolloutWorker, ValidationWorker


def run(launch: Launch, console: Console) -> None:
    settings, trainer = launch.settings, launch.settings.trainer
    open_plugins(settings)
    inputs = open_inputs(settings)
    steps, timed = total_steps(settings, len(inputs.training)), Stopwatch()
    refuse_unbuilt(settings, steps)
    with ExitStack() as stack:
        rewards = RewardPool(
            settings.custom_reward_function,
            settings.reward,
            inputs.graders.values(),
            console.log.write,
            trainer.plugins,
        )
        stack.enter_context(rewards).check()
        stack.enter_context(connect())
        devices = choose_devices(trainer)
        check_sharding(settings, devices.workers)
        check_heads(settings.actor_rollout_ref.rollout, devices.per_node, inputs.config)
        console.say(describe_plan(launch, gather_findings(settings, inputs, devices)))

        folder = stack.enter_context(RunFolder(settings))
        console.log.attach(folder.log_path)
        if folder.earlier_run:
            console.say(f"The folder held an earlier run, which is now in {folder.earlier_run}.")
        tracking = stack.enter_context(Tracking(settings, folder.path, console))
        group = stack.enter_context(_start_workers(settings, inputs, devices, console))

        recorder = Recorder(console, folder, tracking, inputs.codec, trainer, steps)
        engines = Engines(group)
        judge = RewardModel(engines, inputs.reward_reader, settings.reward, timed) if inputs.reward_reader else None
        collector = Collector(engines, rewards, inputs.codec, trainer.seed, console.warn, judge)
        sampling = training_sampling(settings, inputs.stop_ids)
        validator = Validator(
            collector, inputs.validation, validation_draw(settings, sampling.stop_ids), recorder, timed
        )

        def save(target: Path) -> None:
            group.call(HybridWorker.export, target)
            inputs.codec.tokenizer.save_pretrained(target)

        best = BestModel(folder, save, trainer)
        if trainer.val_only:
            engines.wake()
            recorder.record_metrics(0, validator.validate(0) | timed.take())
        else:
            experience = SynchronousExperience(engines, collector, inputs.training, sampling, settings, console.warn)
            learner, due = Learner(group, settings, steps, timed), validation_steps(settings, steps)
            train(experience, learner, validator, best, recorder, timed, steps, due, devices.workers)
            with folder.writing_model("final") as target:
                save(target)
    recorder.show_answers()
    console.say(_closing_words(settings, folder.path, best))


def _start_workers(settings: Settings, inputs: Inputs, devices: Devices, console: Console) -> WorkerGroup:
    console.say("\nStarting the workers and loading the model. A model from the hub is downloaded once.")
    pool = ResourcePool(devices, settings.trainer.ray_wait_register_center_timeout)
    worker = ValidationWorker if settings.trainer.val_only else HybridWorker
    group = WorkerGroup(pool, worker, inputs.roles, timeout_seconds=settings.actor_rollout_ref.nccl_timeout)
    console.say("\n".join(["Plan, on the devices", *plan_rows(group.call(RolloutWorker.describe)), ""]))
    return group


def _closing_words(settings: Settings, folder: Path, best: BestModel) -> str:
    if settings.trainer.val_only:
        return f"\nThe figures are in {folder / 'metrics.jsonl'}"
    lines = [f"\nThe trained model is in {folder / 'final'}"]
    if settings.actor_rollout_ref.model.uses_lora:
        lines.append(f"Its adapter alone is in {folder / 'final/lora_adapter'}")
    if best.step is not None:
        lines.append(f"The best on held-out data, with {best.reward:.3f} at step {best.step}, is in {folder / 'best'}")
    if settings.trainer.closing_note:
        lines.append(f"\n{settings.trainer.closing_note.rstrip()}")
    return "\n".join(lines)
