"""Runs a model over a data set with no trainer, for an evaluation or a generation."""

import logging
from collections.abc import Callable, Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rlcore.coded_warning import CodedWarning
from rlcore.errors import RunFailed, WorkersLost
from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import MODEL, ROLLOUT
from rlcore.tools.runner import UserCodeRunner
from rlcore.types import Group
from trainer.checkpoints.input_digests import identify_inputs, model_digest
from trainer.checkpoints.resume import KEYS_THAT_AFFECT_REWARDS, flat_settings
from trainer.evaluation.heartbeat import Heartbeat
from trainer.evaluation.inherited import CODE_FILES
from trainer.inference import Inference, open_rewards
from trainer.observability.console import Console
from trainer.observability.stopwatch import Stopwatch
from trainer.plan.engine import check_engine_span, check_heads
from trainer.plan.facts import gather_facts
from trainer.plan.inference import InferenceLaunch, describe_inference_plan
from trainer.rollout.spec import validation_spec
from trainer.setup.models import exporting_checkpoints
from trainer.setup.plugins import open_plugins
from trainer.setup.preflight import open_inputs
from trainer.setup.restarts import Restarts
from trainer.setup.worker_groups import WorkerGroupStarter
from workers.cluster.devices import choose_devices

logger = logging.getLogger(__name__)

_KEYS_THAT_AFFECT_RESULTS = (
    *KEYS_THAT_AFFECT_REWARDS,
    *("trainer.seed", "data.truncation", f"{MODEL}.override_config", f"{MODEL}.fp32_output_layer"),
    *(f"{ROLLOUT}.{name}" for name in ("seed", "dtype", "ignore_eos")),
)
_DEADLINES = (f"{ROLLOUT}.agent.timeout_seconds", f"{ROLLOUT}.multi_turn.tool_timeout_seconds")
# Finished groups wait for earlier ones, so more are started than the engines can hold.
_STARTED_OVER_RUNNING = 4


def settings_that_affect_results(settings: Settings) -> dict[str, Any]:
    """By dotted key. Deadlines are left out, and so are the paths of code, whose content is compared."""
    return {
        key: value
        for key, value in flat_settings(settings).items()
        if key.startswith(_KEYS_THAT_AFFECT_RESULTS) and key not in CODE_FILES and key not in _DEADLINES
    }


class Sampler:
    """Has opened the model's tokenizer, the data, the tools and any reward. They stay open as long as `stack`."""

    def __init__(self, launch: InferenceLaunch, console: Console, stack: ExitStack, grades: bool) -> None:
        settings = launch.settings
        self._launch = launch
        self._console = console
        self._grades = grades
        open_plugins(settings)
        inputs = open_inputs(settings, stack.enter_context(UserCodeRunner()), grades)
        self.inputs = inputs
        self.prompts = inputs.validation
        self.samples = settings.actor_rollout_ref.rollout.val_kwargs.n
        rewards = None
        if grades:
            graders = inputs.graders.values()
            rewards = stack.enter_context(open_rewards(settings, graders, self.prompts.column_names, console.log.write))
        self.inference = Inference.of(settings, inputs, rewards)
        self.identity: dict[str, Any] = {
            "the model": model_digest(str(inputs.roles.policy.model.path)),
            "the data": [self.prompts.digest, self.prompts.column_digests, dict(self.prompts.data_sources)],
            **identify_inputs(settings, inputs, reward_columns=()).inputs,
            **settings_that_affect_results(settings),
        }

    def sample(
        self, output: Path, first_row: Callable[[], int], connect: Callable[[], object], on_start: Callable[[int], None]
    ) -> Generator[Group, None, None]:
        """Yields the prompts' groups in order. Workers that die are replaced, and go on from `first_row()`.

        Once the workers are ready, `on_start` gets the number of prompts that they answer at the same time.
        """
        settings = self._launch.settings
        rollout = settings.actor_rollout_ref.rollout
        inputs = self.inputs
        rewards = self.inference.rewards
        connect()
        devices = choose_devices(settings.trainer)
        check_engine_span(rollout, devices.workers)
        check_heads(rollout, devices.per_node, inputs.config)
        facts = gather_facts(settings, inputs, devices, reads_ground_truth=bool(rewards and rewards.needs.ground_truth))
        self._console.say(describe_inference_plan(self._launch, output, self._grades, facts))

        heartbeat = Heartbeat(inputs.agents.roll_out)
        spec = validation_spec(settings, inputs.stop_ids, heartbeat.roll_out)
        running = max(rollout.max_num_seqs * devices.workers // self.samples, 1)
        restarts = Restarts(settings.trainer.max_restarts)
        scratch = output / ".model" if output.is_dir() else output.with_name(f".{output.name}.model")
        with exporting_checkpoints(inputs.roles, scratch) as roles:
            wait_seconds = settings.trainer.ray_wait_register_center_timeout
            starter = WorkerGroupStarter(roles, devices, wait_seconds, None, restarts, self._console.log)
            while True:
                try:
                    with self.inference.alone(starter, None, Stopwatch()) as (collector, _):
                        on_start(running)
                        tasks = ((row, self.prompts[row]) for row in range(first_row(), len(self.prompts)))
                        yield from heartbeat.watching(collector.stream(tasks, spec, _STARTED_OVER_RUNNING * running))
                    return
                except WorkersLost as loss:
                    restart = restarts.take()
                    if not restart:
                        raise RunFailed(
                            f"{loss}\ntrainer.max_restarts={restarts.most} allows no more restarts."
                        ) from loss
                    logger.warning(CodedWarning("workers_restarted", f"{loss}\n{restart}."))
