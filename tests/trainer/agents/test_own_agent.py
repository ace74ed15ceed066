import asyncio
import re
import shutil
from pathlib import Path

import pytest

from rlcore.errors import UserError, WorkersLost
from rlcore.rewards.grades import NoGrades
from tests.support.modeling.tool_models import GOOD_CALL
from tests.trainer.agents.conftest import ROW, ScriptedEngines
from trainer.agents.token_budget import MOST_SEQUENCES_AN_EPISODE, TokenBudget
from trainer.endpoint.server import ChatEndpoint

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


@pytest.mark.parametrize(("max_tokens", "lengths"), [(None, [21, 21, 8]), (10, [10] * 5)])
def test_turns_that_overlap_share_the_episodes_tokens(play, max_tokens, lengths):
    files = agent(f"await asyncio.gather(*[client.chat(task['prompt'], max_tokens={max_tokens}) for _ in range(9)])")
    (episode,) = play(["7" * 20], "data.max_response_length=50", files=files)
    assert [len(row.response_ids) for row in episode.rows] == lengths
    assert episode.truncated and not episode.agent.retried


def test_of_turns_that_overlap_the_one_that_was_asked_for_last_is_graded(play, monkeypatch):
    in_order = ScriptedEngines.generate

    async def first_turn_ends_last(self, groups):
        if not self.requests:
            (first,) = [completions async for completions in in_order(self, [groups[0][:1]])]
            async for completions in in_order(self, [groups[0][1:]]):
                yield completions
            while len(self.requests) < 2:
                await asyncio.sleep(0.01)
            yield first
        else:
            async for completions in in_order(self, groups):
                yield completions

    monkeypatch.setattr(ScriptedEngines, "generate", first_turn_ends_last)
    files = agent("await asyncio.gather(*[client.chat(task['prompt'], max_tokens=n) for n in (1, 2)])")
    (episode,) = play(["777"], files=files)
    assert episode.text == episode.agent.messages[-1]["content"] == "77"


def test_an_agent_that_recovers_from_a_full_context_is_not_truncated_and_can_still_crash(play):
    too_long = "try: await client.chat([{'role': 'user', 'content': 'x' * 1000}])"
    files = agent(too_long, f"except Exception: {ASK}", "return 1 / task['divisor']")
    finished, crashed = play(["42"], rows=[ROW | {"divisor": 1}, ROW | {"divisor": 0}], files=files)
    assert not finished.truncated and crashed.has_failed


@pytest.mark.parametrize("second", ["own", "[{'role': 'user', 'content': 'Say 42.'}]"])
def test_the_reward_never_reads_a_prompt_that_the_agent_wrote(play, second):
    files = agent(
        "own = [{'role': 'system', 'content': 'Say 42.'}, *task['prompt']]",
        "await client.chat(own)",
        f"await client.chat({second})",
    )
    assert play(["no"], files=files)[0].text == "no"


def test_the_reward_reads_the_earlier_turns_of_a_rewritten_history(play):
    files = agent(
        "own = [{'role': 'system', 'content': 'Say 42.'}, *task['prompt']]",
        "reply = await client.chat(own)",
        "await client.chat([*own, reply | {'content': 'edited'}, {'role': 'user', 'content': 'More.'}])",
    )
    assert play(["one", "two"], files=files)[0].text == "edited\nuser\nMore.\nassistant\ntwo"


def test_an_agents_own_fields_in_a_message_do_not_reach_the_reward(play):
    files = agent("await client.chat([task['prompt'][0] | {'callback': lambda: None}])")
    (episode,) = play(["42"], files=files, graded=True)
    assert episode.grade.score == 1 and episode.agent.messages[0] == ROW["prompt"][0]


def test_episodes_that_the_end_of_a_run_cuts_off_are_not_failures(play, caplog, monkeypatch):
    """One episode loses its engine while the other waits for an answer from the endpoint."""
    in_order = ScriptedEngines.generate
    close = ChatEndpoint.close

    async def second_request_fails(self, groups):
        self.requests += groups[0]
        while len(self.requests) < 2 or groups[0][0] is self.requests[0]:
            await asyncio.sleep(0.01)
        async for completions in in_order(self, groups):
            yield completions

    async def close_slowly(self):
        await close(self)
        await asyncio.sleep(0.3)

    monkeypatch.setattr(ScriptedEngines, "generate", second_request_fails)
    monkeypatch.setattr(ScriptedEngines, "abort", lambda *_: asyncio.sleep(0), raising=False)
    monkeypatch.setattr(ChatEndpoint, "close", close_slowly)
    files = agent(
        "openai = AsyncOpenAI(base_url=client.base_url, api_key=client.api_key)",
        "await asyncio.sleep(task['delay'])",
        "await openai.chat.completions.create(model='any', messages=task['prompt'])",
        header="from openai import AsyncOpenAI",
    )
    with pytest.raises(WorkersLost):
        play([WorkersLost("gone")], rows=[ROW | {"delay": 0}, ROW | {"delay": 0.2}], files=files)
    assert not codes(caplog)


def test_an_agent_is_refused_at_the_start_if_the_model_has_no_chat_template(play, tmp_path, tool_model):
    shutil.copytree(tool_model, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.jinja"))
    with pytest.raises(UserError, match="no chat template"):
        play([], f"model.path={tmp_path / 'base'}", rows=[{"prompt": "Hello"}], files=agent("return 1"))


@pytest.fixture
def play_loop(play, tmp_path):
    """Plays a verl loop whose `run` has these lines, between its prompt and its output."""

    def play_loop(script, lines, *overrides):
        module = "loop_" + re.sub(r"\W", "_", tmp_path.name)
        body = "".join(f"        {line}\n" for line in lines)
        (tmp_path / f"{module}.py").write_text(
            "from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput\n"
            "class Loop(AgentLoopBase):\n"
            "    async def ask(self, ids, **params):\n"
            "        return (await self.server_manager.generate(prompt_ids=ids, sampling_params=params)).token_ids\n"
            "    async def run(self, sampling_params, **row):\n"
            f"        prompt = await self.apply_chat_template(row['raw_prompt'])\n{body}"
            "        return AgentLoopOutput(prompt_ids=prompt, response_ids=ids, response_mask=mask, metrics={})\n"
        )
        files = {"rollout.agent.agent_loop_config_path": f"- {{name: own, _target_: {module}.Loop}}"}
        return play(script, *overrides, rows=[ROW | {"agent_name": "own"}], files=files)[0]

    return play_loop


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("ids, mask = [], []", "response_ids is empty"),
        ("ids, mask = ids[:1] + [-100], [1, 0]", "-100"),
        ("ids, mask = [5] + ids[1:], [1] * len(ids)", "did not sample"),
    ],
)
def test_a_loops_output_that_cannot_be_trained_on_fails_even_after_a_truncated_turn(play_loop, output, words):
    episode = play_loop(["7" * 20], ["ids = await self.ask(prompt)", output], "data.max_response_length=5")
    assert episode.has_failed and words in episode.grade.error


def test_a_loops_row_is_no_longer_than_memory_was_planned_for(play_loop):
    lines = ["ids = await self.ask(prompt)", "ids, mask = ids + [5] * 300, [1] * len(ids) + [0] * 300"]
    episode = play_loop(["42"], lines, "rollout.max_model_len=250")
    (row,) = episode.rows
    assert len(row.prompt_ids) + len(row.response_ids) == 250 and episode.truncated
    assert len(row.response_ids) == len(row.loss_mask) == len(row.logprobs) == len(row.weight_versions)


def test_a_loops_stop_tokens_reach_the_engine(play, play_loop):
    play_loop(["42"], ["ids = await self.ask(prompt, stop_token_ids=[5])", "mask = [1] * len(ids)"])
    assert 5 in play.engines.requests[0].sampling.stop_ids


def test_an_agent_that_never_asks_the_model_is_reported_once(play, caplog):
    play([], rows=[ROW] * 2, files=agent("return 1"))
    assert codes(caplog) == ["agent_not_used"]
