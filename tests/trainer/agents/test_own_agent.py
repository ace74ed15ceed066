from pathlib import Path

import pytest

from rlcore.errors import UserError, WorkersLost
from rlcore.rewards.grades import NoGrades
from tests.support.tool_models import GOOD_CALL
from tests.trainer.agents.conftest import ROW
from trainer.agents.token_budget import MOST_SEQUENCES_AN_EPISODE, TokenBudget

EXAMPLES = Path(__file__).parents[3] / "examples/agents"


def agent(*lines, header=""):
    body = "".join(f"    {line}\n" for line in lines)
    return {"rollout.agent.path": f"import asyncio, time\n{header}\nasync def run(task, client):\n{body}"}


ASK = "reply = await client.chat(task['prompt'])"


def codes(caplog):
    return [record.msg.code for record in caplog.records if record.levelname == "WARNING"]


def test_an_agent_gives_a_number_a_dict_or_leaves_it_to_the_reward(play):
    files = agent(ASK, "return task['result']")
    rows = [ROW | {"result": result} for result in (0.5, {"score": 2, "part": 3}, None, "the answer")]
    number, record, left, text = (episode.grade for episode in play(["42"], rows=rows, files=files, graded=True))
    assert (number.score, record.score, record.parts, left.score) == (0.5, 2, {"part": 3}, 1)
    assert "'the answer', not a finite number" in text.error


def test_an_agent_that_scores_needs_no_ground_truth_and_one_that_does_not_is_told(play):
    rows = [{"prompt": "Hello"}]
    assert play(["hi"], rows=rows, files=agent(ASK, "return 1"), graded=True)[0].grade.score == 1
    with pytest.raises(NoGrades, match="returned no score"):
        play(["hi"], rows=rows, files=agent(ASK), graded=True)


def test_the_task_has_the_system_prompt_and_a_rewritten_history_starts_a_row(play):
    files = agent(
        ASK,
        "assert task['prompt'][0]['content'] == 'Be brief.'",
        "await client.chat([*task['prompt'], reply, {'role': 'user', 'content': 'More.'}])",
        "await client.chat([{'role': 'user', 'content': 'A summary.'}], max_tokens=1)",
    )
    (episode,) = play(["one", "two"], "data.system_prompt='Be brief.'", files=files)
    decode = play.inputs.chat_tokenizer.tokenizer.decode
    assert len(episode.rows) == 2 and not episode.agent.retried
    assert decode(episode.sampled_ids) == "one<|im_end|>two<|im_end|>o"


def test_a_crash_is_tried_again_with_the_same_seeds_and_a_second_one_is_a_failed_grade(play, caplog):
    files = agent(
        ASK,
        "tries[task['crashes']] += 1",
        "if tries[task['crashes']] <= task['crashes']: raise SystemExit('broken')",
        "return 1",
        header="import collections\ntries = collections.Counter()",
    )
    episodes = play(["42"], rows=[ROW | {"crashes": crashes} for crashes in range(3)], files=files, graded=True)
    assert [(e.agent.retried, e.agent.failed, e.grade.score) for e in episodes] == [(0, 0, 1), (1, 0, 1), (1, 1, 0)]
    assert "broken" in episodes[2].grade.error and all(episode.num_turns == 2 for episode in episodes)
    assert len(play.engines.requests) == 5 and len({request.seed for request in play.engines.requests}) == 3
    assert codes(caplog) == ["episode_failed"]


@pytest.mark.parametrize(
    ("hang", "seconds"),
    [
        ("await asyncio.sleep(600)", 1),
        ("time.sleep(600)", 1),
        # Code that computes keeps the shared loop for 5 s before it counts as blocking.
        pytest.param("sum(1 for _ in iter(int, 1))", 15, marks=pytest.mark.slow),
    ],
)
def test_a_late_episode_fails_alone_even_before_its_first_turn(play, hang, seconds):
    files = agent(f"if task['hangs']: {hang}", ASK, "return 1")
    rows = [ROW | {"hangs": True}, ROW | {"hangs": False}]
    late, prompt = play(["42"], f"rollout.agent.timeout_seconds={seconds}", rows=rows, files=files, graded=True)
    assert f"timeout_seconds={seconds}" in late.grade.error and not late.sampled_ids and late.text == ""
    assert prompt.grade.score == 1


def test_running_out_of_tokens_is_truncation_and_not_a_crash(play):
    files = agent("messages = task['prompt']", "while True: messages += [await client.chat(messages), messages[0]]")
    (episode,) = play(["42"], "data.max_response_length=60", files=files, graded=True)
    assert episode.truncated and not episode.agent.retried and episode.grade.error is None
    assert 30 < len(episode.rows[0].response_ids) <= 60


def test_an_agent_cannot_swallow_the_loss_of_an_engine(play):
    with pytest.raises(WorkersLost):
        play([WorkersLost("gone")], files=agent(f"try: {ASK}", "except Exception: return 1"))


def test_a_bad_argument_is_the_agents_error_and_never_reaches_an_engine(play):
    files = agent(
        "for keywords in [{'max_tokens': 0}, {'stop': ['']}, {'tools': 'x'}]:",
        "    try: await client.chat(task['prompt'], **keywords)",
        "    except ValueError: continue",
        "    return 0",
        "return 1",
    )
    assert play([], files=files)[0].grade.score == 1 and not play.engines.requests


def test_a_blocking_openai_client_works_and_an_off_policy_parameter_is_reported_once(play, caplog):
    files = agent(
        "openai = OpenAI(base_url=client.base_url, api_key=client.api_key)",
        "reply = openai.chat.completions.create(model='any', messages=task['prompt'], temperature=0.3)",
        "return float(reply.choices[0].message.content)",
        header="from openai import OpenAI",
    )
    assert [episode.grade.score for episode in play(["42"], rows=[ROW] * 3, files=files)] == [42] * 3
    assert {request.sampling.temperature for request in play.engines.requests} == {0}
    assert codes(caplog) == ["parameter_overridden"]


def test_the_example_openai_agent_stays_in_one_row(play):
    call = '<tool_call>{"arguments":{"a":6,"operation":"*","b":7},"name":"calculator"}</tool_call>'
    (episode,) = play([call, "42"], f"rollout.agent.path={EXAMPLES / 'openai_agent.py'}", graded=True)
    assert [message["content"] for message in episode.agent.messages[2:]] == ["42", "42"]
    assert len(episode.rows) == 1 and (episode.grade.score, episode.agent.calls) == (1, 1)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("async def rum(task, client): ...", "Did you mean rum"),
        ("def run(task): ...", "two arguments"),
        ("1 / 0", "line 1"),
    ],
)
def test_a_bad_agent_file_is_refused(play, source, words):
    with pytest.raises(UserError, match=words):
        play([], files={"rollout.agent.path": source})


VERL_LOOP = """
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.experimental.agent_loop.tool_parser import ToolParser

class Twice(AgentLoopBase):
    async def run(self, sampling_params, **row):
        prompt = await self.apply_chat_template(row["raw_prompt"])
        first = await self.server_manager.generate("a", prompt_ids=prompt, sampling_params=sampling_params)
        _, calls = await ToolParser.get_tool_parser("hermes", self.tokenizer).extract_tool_calls(first.token_ids)
        note = self.tokenizer.encode("<|im_start|>assistant")
        context = prompt + first.token_ids + note
        second = await self.server_manager.generate("a", prompt_ids=context, sampling_params=sampling_params)
        return AgentLoopOutput(
            prompt_ids=prompt, response_ids=first.token_ids + note + second.token_ids, metrics={}, num_turns=4,
            response_mask=[1] * len(first.token_ids) + [0] * len(note) + [1] * len(second.token_ids),
            extra_fields={"called": calls[0].name},
        )
"""


def test_a_verl_agent_loop_makes_an_episode(play, tmp_path):
    (tmp_path / "verl_twice.py").write_text(VERL_LOOP)
    files = {"rollout.agent.agent_loop_config_path": "- {name: twice, _target_: verl_twice.Twice}"}
    (episode,) = play([GOOD_CALL, "42"], rows=[ROW | {"agent_name": "twice"}], files=files, graded=True)
    assert (episode.grade.score, episode.num_turns, episode.agent.reward_info) == (1, 4, {"called": "multiply"})
    assert play.inputs.chat_tokenizer.tokenizer.decode(episode.sampled_ids) == f"{GOOD_CALL}<|im_end|>42<|im_end|>"


def test_all_rows_of_an_episode_together_are_bounded_and_what_they_share_counts_once():
    distinct, sharing = TokenBudget(50, 100, False), TokenBudget(50, 100, False)
    for number in range(MOST_SEQUENCES_AN_EPISODE):
        distinct.spend([number] * 90, [7])
        sharing.spend([9] * 89 + [number], [7])
    assert distinct.room([8] * 90) < 1 and sharing.room([9] * 89 + [8]) == 10
