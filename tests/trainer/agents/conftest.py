import json
from contextlib import ExitStack

import pytest

from rlcore.data.records import make_row
from rlcore.tools.runner import UserCodeRunner
from rlcore.types import Completion
from tests.support.modeling.tool_models import save_tool_model
from tests.support.settings import settings_of
from trainer.inference import Inference
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.spec import validation_spec
from trainer.setup.preflight import open_inputs
from workers.reward.pool import RewardPool

ROW = make_row("arithmetic", "What is 6 * 7?", "42")


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    return save_tool_model(tmp_path_factory.mktemp("tool_model"))


class ScriptedEngines:
    """Answers a request with the text that `script` gives for the number of assistant turns in its prompt."""

    version = 0

    def __init__(self, tokenizer, script):
        self.tokenizer, self.script, self.requests = tokenizer, script, []

    async def generate(self, groups):
        for request in (request for group in groups for request in group):
            self.requests.append(request)
            turn = self.tokenizer.decode(request.prompt_ids).count("<|im_start|>assistant") - 1
            text = self.script[min(turn, len(self.script) - 1)]
            if isinstance(text, Exception):
                raise text
            whole = self.tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False)
            ids = whole[: request.sampling.max_tokens]
            yield [Completion(request.id, ids, [-1.0] * len(ids), [0] * len(ids), "stop" if ids == whole else "length")]

    def wake(self):
        pass

    def end_episode(self, _):
        pass


@pytest.fixture
def play(tmp_path, tool_model):
    """Runs each row's episode against scripted turns, with the real tools, agents and rewards.

    `files` maps a setting to the source of the file that it names. `play.engines` has the requests.
    """

    def play(script, *overrides, rows=(ROW,), files=None, graded=False):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        given = [
            f"model.path={tool_model}",
            f"data.val_files={tmp_path}/rows.jsonl",
            "data.max_prompt_length=200",
            "data.max_response_length=400",
            "trainer.val_only=true",
            "reward.num_workers=1",
        ]
        for key, source in (files or {}).items():
            path = tmp_path / (key.replace(".", "_") + (".yaml" if key.endswith("config_path") else ".py"))
            path.write_text(source)
            given.append(f"{key}={path}")
        settings = settings_of(*given, *overrides)
        with ExitStack() as stack:
            inputs = play.inputs = open_inputs(settings, stack.enter_context(UserCodeRunner()))
            pool = None
            if graded:
                pool = RewardPool(settings.custom_reward_function, settings.reward, inputs.graders.values(), print)
                stack.enter_context(pool).check()
            play.engines = ScriptedEngines(inputs.chat_tokenizer.tokenizer, script)
            inference = Inference.of(settings, inputs, pool)
            collector = stack.enter_context(inference.on_engines(play.engines, Stopwatch()))
            tasks = {number: inputs.validation[number] for number in range(len(inputs.validation))}
            return collector.collect(tasks, validation_spec(settings, inputs.stop_ids, inputs.agents.roll_out))

    return play
