import shutil
from pathlib import Path

import pytest

from rlcore.data.errors import DataError
from rlcore.errors import UserError, WorkersLost
from tests.support.modeling.chat_templates import template_source
from tests.support.modeling.tool_models import BROKEN_CALL, GOOD_CALL, UNKNOWN_CALL
from tests.support.settings import settings_of
from tests.trainer.agents.conftest import ROW
from trainer.observability.agent_metrics import agent_metrics
from trainer.plan.agents import AgentFacts, agent_warnings

EXAMPLES = Path(__file__).parents[3] / "examples/agents"
MULTIPLY = f"rollout.multi_turn.function_tool_path={EXAMPLES / 'calculator_tool.py'}"
TOOLS = "rollout.multi_turn.function_tool_path"


def replies(episode):
    return [message["content"] for message in episode.agent.messages if message["role"] == "tool"]


def test_the_result_is_masked_and_the_sampled_tokens_are_kept(play):
    (episode,) = play([GOOD_CALL, "It is 42."], MULTIPLY)
    tokenizer = play.inputs.chat_tokenizer.tokenizer
    (row,) = episode.rows
    assert row.prompt_ids == episode.task.prompt_ids and "multiply(a, b)" in tokenizer.decode(row.prompt_ids)
    assert tokenizer.decode(episode.sampled_ids) == f"{GOOD_CALL}<|im_end|>It is 42.<|im_end|>"
    masked = [token for token, is_trained in zip(row.response_ids, row.loss_mask, strict=True) if not is_trained]
    assert tokenizer.decode(masked) == "\n<|im_start|>tool\n42<|im_end|>\n<|im_start|>assistant\n"
    assert (episode.num_turns, episode.finish_reason) == (4, "stop")
    assert len({request.episode for request in play.engines.requests}) == 1


def test_mistakes_go_back_to_the_model_and_are_counted(play):
    (episode,) = play([BROKEN_CALL, UNKNOWN_CALL, GOOD_CALL * 2, "42"], MULTIPLY)
    broken, unknown, result, surplus = replies(episode)
    assert "not valid JSON" in broken and "no tool 'divide'" in unknown and result == "42" and "did not run" in surplus
    metrics = agent_metrics([episode])
    assert (metrics["tool_call_counts/mean"], metrics["tools/invalid_calls"], metrics["tools/use_share"]) == (4, 2, 1)


@pytest.mark.parametrize(
    ("limit", "results"), [("max_assistant_turns=1", 0), ("max_assistant_turns=3", 2), ("max_user_turns=3", 3)]
)
def test_turn_limits_are_verls(play, limit, results):
    (episode,) = play([GOOD_CALL], MULTIPLY, f"rollout.multi_turn.{limit}")
    assert replies(episode) == ["42"] * results and episode.num_turns == 2 * results + 2 and not episode.truncated


@pytest.mark.parametrize("limit", [1, 10, 30, 45])
def test_the_response_limit_covers_tool_results_and_one_that_does_not_fit_is_dropped(play, limit):
    (episode,) = play([GOOD_CALL], MULTIPLY, f"data.max_response_length={limit}")
    (row,) = episode.rows
    assert episode.truncated and limit - 20 < len(row.response_ids) <= limit and row.loss_mask[-1]


def test_a_built_in_reward_reads_the_last_turn_and_not_a_tools_result(play):
    assert [play([GOOD_CALL, last], MULTIPLY, graded=True)[0].grade.score for last in ("", "42")] == [0, 1]


VERL_TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Multiply(BaseTool):
    async def create(self, instance_id=None, **kwargs):
        self.bonus = kwargs["create_kwargs"]["bonus"]
        return "id", ToolResponse()

    async def execute(self, instance_id, parameters, agent_data, **kwargs):
        agent_data.extra_fields["seen"] = parameters["a"]
        return ToolResponse(text=str(parameters["a"] * parameters["b"])), self.bonus, {}
"""
VERL_CONFIG = """
tools:
  - class_name: verl_multiply.Multiply
    config: {type: native}
    tool_schema:
      type: function
      function:
        name: multiply
        description: Multiplies.
        parameters: {type: object, properties: {a: {type: integer}, b: {type: integer}}, required: [a, b]}
"""
REPORTING_REWARD = """
def compute_score(solution_str, extra_info, **_):
    return {"score": sum(extra_info["tool_rewards"]), "turns": extra_info["num_turns"], "text": solution_str,
            "seen": extra_info.get("seen", 0)}
"""


def test_verls_tools_run_for_the_rows_that_name_them_and_their_rewards_reach_the_reward_function(play, tmp_path):
    (tmp_path / "verl_multiply.py").write_text(VERL_TOOL)
    extra_info = {"tools_kwargs": {"multiply": {"create_kwargs": {"bonus": 0.25}}}}
    files = {"rollout.multi_turn.tool_config_path": VERL_CONFIG, "custom_reward_function.path": REPORTING_REWARD}
    rows = [ROW | {"agent_name": "tool_agent", "extra_info": extra_info}, ROW]
    with_tools, without = play([GOOD_CALL, GOOD_CALL, "done"], rows=rows, files=files, graded=True)
    assert (with_tools.grade.score, with_tools.grade.parts) == (0.5, {"turns": 6, "seen": 6})
    assert with_tools.grade.texts["text"].count("tool\n42") == 2 and with_tools.text.endswith("done")
    assert (without.agent, without.grade.score, without.grade.parts["turns"]) == (None, 0, 2)


ENVIRONMENT = """
class Counter:
    def reset(self, **row):
        self.calls = 0
        return " Go."

    def multiply(self, a: int, b: int) -> int:
        '''Multiplies.'''
        self.calls += 1
        return a * b

    def get_reward(self):
        return self.calls / 4
"""


def test_an_environments_reward_stands_alone_or_is_added_to_the_reward_functions(play):
    rows = [ROW, {"prompt": "Count."}]
    files = {"rollout.multi_turn.environment_path": ENVIRONMENT}
    added, alone = play([GOOD_CALL, "42"], rows=rows, files=files, graded=True)
    assert (added.grade.score, added.grade.accuracy, alone.grade.score) == (1.25, 1, 0.25)
    assert alone.agent.messages[0] == {"role": "user", "content": "Count. Go."}


def test_a_blocking_tool_holds_up_no_other_episode(play):
    """No call returns until all eight have begun."""
    tool = "import threading\nall_in = threading.Barrier(8)\nasync def multiply(a: int, b: int):\n"
    tool += "    '''Waits.'''\n    all_in.wait(30)\n    return 'together'\n"
    episodes = play([GOOD_CALL, "done"], rows=[ROW] * 8, files={TOOLS: tool})
    assert [replies(episode) for episode in episodes] == [["together"]] * 8


def test_an_engines_failure_ends_the_step_and_is_not_retried(play):
    with pytest.raises(WorkersLost):
        play([GOOD_CALL, WorkersLost("gone")], MULTIPLY)
    assert len(play.engines.requests) == 2


@pytest.mark.parametrize(
    ("change", "overrides", "words"),
    [
        ({"agent_name": "tool_agnet"}, [MULTIPLY], "row 0.*Did you mean tool_agent"),
        ({"agent_name": "tool_agent"}, [], "row 0.*has no tools"),
        ({"extra_info": {"tools_kwargs": {"multiply": {}, "x": 1}}}, [], "tools_kwargs, but would get one turn"),
        ({"extra_info": {"tool_selection": ["divide"]}}, [MULTIPLY], "row 0.*divide"),
        ({"extra_info": '{"tool_selection": ["square_root"]}'}, [MULTIPLY], "row 0.*extra_info must be a record"),
        ({"tools": [{"type": "function"}]}, [MULTIPLY], "column 'tools'"),
        ({"tools": '[{"name": "add"}]'}, [], "column 'tools'"),
        ({}, [MULTIPLY, "data.max_prompt_length=40", "data.truncation=left"], "tokens with its tools"),
    ],
)
def test_a_row_that_cannot_get_what_it_asks_for_is_refused(play, change, overrides, words):
    with pytest.raises(DataError, match=words):
        play([], *overrides, rows=[ROW | change])


def test_empty_agent_columns_change_nothing(play):
    row = ROW | {"tools": "[]", "agent_name": None, "extra_info": {"tools_kwargs": {"add": None}}}
    assert play(["42"], rows=[row])[0].agent is None


def test_the_plan_warns_of_tools_or_an_agent_that_no_row_uses(play):
    rows = [ROW | {"agent_name": "single_turn_agent"}]
    play(["42"], MULTIPLY, rows=rows, files={"rollout.agent.path": "async def run(task, client): ..."})
    rollout = settings_of(MULTIPLY, "rollout.agent.path=mine.py").actor_rollout_ref.rollout
    warnings = agent_warnings(rollout, AgentFacts(play.inputs.validation.agents, [], None))
    assert [warning.code for warning in warnings] == ["tools_not_offered", "agent_not_used"]
    assert not list(agent_warnings(rollout, AgentFacts({"tool_agent": 1, "own_agent": 1}, [], None)))


def test_the_python_tool_runs_code_in_the_sandbox(play):
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    call = '<tool_call>{"name": "python", "arguments": {"code": "print(6 * 7)"}}</tool_call>'
    (episode,) = play([call, "42"], "rollout.multi_turn.builtin_tools=python")
    assert replies(episode) == ["42"]


def test_a_template_that_ignores_tools_is_refused_with_the_remedy(play, tmp_path, tool_model):
    copy = tmp_path / "model"
    copy.mkdir()
    for file in Path(tool_model).iterdir():
        (copy / file.name).write_bytes(file.read_bytes())
    (copy / "chat_template.jinja").write_text(template_source("smollm2"))
    with pytest.raises(UserError, match=r"(?s)ignores `tools`.*custom_chat_template"):
        play([], MULTIPLY, f"model.path={copy}")


def test_an_environment_whose_reward_raises_fails_even_after_a_truncated_turn(play):
    files = {"rollout.multi_turn.environment_path": ENVIRONMENT.replace("/ 4", "/ 0")}
    (episode,) = play(["7" * 20], "data.max_response_length=5", files=files)
    assert episode.has_failed and "ZeroDivisionError" in episode.grade.error


def test_an_environments_reward_that_would_overflow_in_training_fails(play):
    files = {"rollout.multi_turn.environment_path": ENVIRONMENT.replace("self.calls / 4", "1e300")}
    assert play(["42"], files=files)[0].has_failed


def test_state_in_extra_fields_that_cannot_be_sent_to_the_reward_is_left_out(play, tmp_path, caplog):
    caplog.set_level("INFO")
    state = 'agent_data.extra_fields["lock"] = __import__("multiprocessing").Lock()\n        return ToolResponse(text'
    (tmp_path / "verl_locking.py").write_text(VERL_TOOL.replace("return ToolResponse(text", state))
    files = {"rollout.multi_turn.tool_config_path": VERL_CONFIG.replace("verl_multiply", "verl_locking")}
    row = ROW | {"extra_info": {"tools_kwargs": {"multiply": {"create_kwargs": {"bonus": 0.25}}}}}
    (episode,) = play([GOOD_CALL, "42"], rows=[row], files=files, graded=True)
    assert episode.grade.score == 1 and episode.agent.reward_info == {"tool_rewards": [0.25], "seen": 6}
    assert "extra_fields['lock']" in caplog.text


def test_ignore_eos_is_refused_since_no_turn_would_end(play):
    with pytest.raises(UserError, match="ignore_eos"):
        play(["42"], MULTIPLY, "rollout.ignore_eos=true")
