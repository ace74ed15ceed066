"""Whole agents, which are given only the endpoint's address and a key."""

import runpy
from pathlib import Path

import pytest

from tests.trainer.endpoint.scripted import ANSWER, QUESTION, TURNS, call, in_event_loop, serving, turn

EXAMPLE = Path(__file__).parents[3] / "examples/agents/openai_agent.py"


@in_event_loop
async def test_the_example_uses_its_calculator_and_reports_mistakes_to_the_model():
    calls = [
        call("0", "calculator", '{"a": 1234, "operation": "*", "b": 5678}'),
        call("1", "calculator", '{"a": 1, "operation": "/", "b": 0}'),
        call("2", "calculator", '{"a": "6", "operation": "*", "b": 7}'),
        call("3", "calculator", "{"),
        call("4", "search", "{}"),
    ]
    first = turn(None, reasoning_content="Hmm.", tool_calls=calls)
    task = {"prompt": list(QUESTION)}
    async with serving(first, ANSWER) as served:
        assert await runpy.run_path(str(EXAMPLE))["run"](task, served) is None
    _, second = served.calls
    assert second.messages[:3] == [
        *QUESTION,
        first.message,
        {"role": "tool", "tool_call_id": "0", "content": "7006652"},
    ]
    assert [message["content"][:6] for message in second.messages[3:]] == ["Error:"] * 4
    assert task == {"prompt": QUESTION}
    assert served.overridden == []


@pytest.fixture
def agents():
    agents = pytest.importorskip("agents", minversion="0.30")  # SGLang allows only a much older one
    agents.set_tracing_disabled(True)
    return agents


async def run_agent(agents, served, api, streamed):
    @agents.function_tool
    def multiply(a: int, b: int) -> int:
        """Multiplies."""
        return a * b

    agent = agents.Agent(name="solver", instructions="Be brief.", tools=[multiply])
    provider = agents.OpenAIProvider(base_url=served.base_url, api_key=served.api_key, use_responses=api == "responses")
    config = agents.RunConfig(model_provider=provider)
    if not streamed:
        return await agents.Runner.run(agent, QUESTION, run_config=config)
    result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
    async for _ in result.stream_events():
        pass
    return result


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["responses", "chat_completions"])
@in_event_loop
async def test_openai_agents_runs_its_tools_and_sends_each_turn_back(agents, api, streamed):
    script = [
        turn(None, tool_calls=[call("call_a")]),
        turn("", tool_calls=[call("call_b")]),
        turn("Once more.\n", tool_calls=[call("call_c")]),
        TURNS[-1],
    ]
    async with serving(*script, ANSWER) as served:
        result = await run_agent(agents, served, api, streamed)
    assert result.final_output == "42"
    assert result.context_wrapper.usage.requests == 5

    expected = [{"role": "system", "content": "Be brief."}, *QUESTION]
    for sampled in script:
        message = dict(sampled.message)
        if api == "chat_completions":  # in this mode openai-agents drops reasoning and empty text
            message.pop("reasoning_content", None)
            message["content"] = message["content"] or None
        expected.append(message)
        expected += [{"role": "tool", "tool_call_id": each["id"], "content": "42"} for each in message["tool_calls"]]
    assert served.calls[-1].messages == expected
    assert list(served.calls[-1].tools[0]["function"]) == ["name", "description", "parameters", "strict"]
    assert "tools.strict" in served.overridden


@pytest.mark.parametrize("streamed", [False, True])
@in_event_loop
async def test_openai_agents_takes_an_empty_answer_and_raises_for_one_that_was_cut_off(agents, streamed):
    async with serving(turn(None), turn("Forty", "length")) as served:
        assert (await run_agent(agents, served, "responses", streamed)).final_output == ""
        with pytest.raises(agents.ModelBehaviorError, match="incomplete"):
            await run_agent(agents, served, "responses", streamed)
    assert len(served.calls) == 2
