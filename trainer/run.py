"""Sets a run up, cheapest check first, then trains and saves."""

from contextlib import ExitStack

from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from trainer.collector import Collector
from trainer.console import Console
from trainer.experience import SynchronousExperience, training_sampling
from trainer.learner import Learner
from trainer.loop import train
from trainer.plan import Findings, check_sharding, describe_devices, describe_plan, total_steps
from trainer.preflight import Inputs, open_inputs
from trainer.recorder import Recorder
from trainer.run_folder import RunFolder
from trainer.stopwatch import Stopwatch
from trainer.validation import Validator
from workers.cluster.connection import connect
from workers.cluster.devices import Devices, choose_devices
from workers.cluster.group import WorkerGroup
from workers.cluster.pool import ResourcePool
from workers.hybrid import HybridWorker
from workers.reward_pool import RewardPool


def run(launch: Launch, console: Console) -> None:
    settings = launch.settings
    inputs = open_inputs(settings)
    with ExitStack() as stack:
        rewards = stack.enter_context(RewardPool(settings.custom_reward_function, settings.reward, console.log.write))
        rewards.check()
        stack.enter_context(connect())
        devices = choose_devices(settings.trainer)
        check_sharding(settings, devices.workers)
        console.say(describe_plan(launch, _findings(inputs, devices)))

        folder = stack.enter_context(RunFolder(settings))
        console.log.attach(folder.log_path)
        if folder.earlier_run:
            console.say(f"The folder held an earlier run, which is now in {folder.earlier_run}.")
        group = stack.enter_context(_start_workers(settings, inputs, devices, console))

        steps, timed = total_steps(settings, len(inputs.training)), Stopwatch()
        sampling = training_sampling(settings, inputs.stop_ids)
        collector = Collector(group, rewards, inputs.codec, settings.trainer.seed, console.warn)
        experience = SynchronousExperience(group, collector, inputs.training, sampling, settings)
        validator = Validator(collector, inputs.validation, sampling, settings.trainer, steps)
        recorder = Recorder(console, folder, inputs.codec, steps, lines="console" in settings.trainer.logger)
        train(
            experience,
            Learner(group, settings, steps, timed),
            validator,
            recorder,
            timed,
            steps,
            devices.workers,
        )

        with folder.writing_final() as target:
            group.call(HybridWorker.export, target)
            inputs.codec.tokenizer.save_pretrained(target)
    recorder.show_answers(validator.answers, settings.trainer.show_answers)
    console.say(f"\nThe trained model is in {folder.final_path}")
    if settings.trainer.closing_note:
        console.say(f"\n{settings.trainer.closing_note.rstrip()}")


def _findings(inputs: Inputs, devices: Devices) -> Findings:
    training, validation = inputs.training, inputs.validation
    return Findings(
        len(training),
        len(validation),
        dropped=training.dropped + validation.dropped,
        truncated=training.truncated + validation.truncated,
        devices=describe_devices(devices.kind, devices.nodes, devices.per_node),
    )


def _start_workers(settings: Settings, inputs: Inputs, devices: Devices, console: Console) -> WorkerGroup:
    console.say("\nStarting the workers and loading the model. A model from the hub is downloaded once.")
    pool = ResourcePool(devices, settings.trainer.ray_wait_register_center_timeout)
    roles = settings.actor_rollout_ref.model_copy(update={"model": inputs.model})
    longest = settings.data.max_prompt_length + settings.data.max_response_length
    group = WorkerGroup(pool, HybridWorker, roles, longest, timeout_seconds=roles.nccl_timeout)
    for note in group.call(HybridWorker.describe):
        console.say(note)
    console.say()
    return group
