import asyncio
import json

import pytest

from tests.trainer.endpoint.scripted import (
    ANSWER,
    QUESTION,
    TOOL,
    TURNS,
    call,
    in_event_loop,
    openai,
    post,
    serving,
    turn,
)


@pytest.mark.parametrize("streamed", [False, True])
@in_event_loop
async def test_a_turn_that_is_sent_back_is_the_message_that_was_sampled(streamed):
    async with serving(*[step for sampled in TURNS for step in (sampled, ANSWER, ANSWER)]) as served:
        completions = served.client.chat.completions
        for sampled in TURNS:
            if streamed:
                async with completions.stream(model="any", messages=QUESTION) as stream:
                    completion = await stream.get_final_completion()
            else:
                completion = await completions.create(model="any", messages=QUESTION)
            (choice,) = completion.choices
            assert choice.finish_reason == ("tool_calls" if "tool_calls" in sampled.message else "stop")
            for message in (choice.message, choice.message.model_dump()):
                await completions.create(model="any", messages=[*QUESTION, message])
                assert served.calls[-1].messages == [*QUESTION, sampled.message]


@in_event_loop
async def test_the_arguments_reach_the_chat():
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    worked_call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 2}}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "ann"},
        {"role": "assistant", "tool_calls": [worked_call]},
        {"role": "tool", "content": "4", "tool_call_id": "call_1"},
    ]
    async with serving() as served:
        create = served.client.chat.completions.create
        await create(model="any", messages=messages, tools=[TOOL], stop="END", max_tokens=9, max_completion_tokens=7)
        await create(model="any", messages=QUESTION, tools=[], stop=["a", "b"], max_tokens=9)
        await create(model="any", messages=QUESTION)
    first = served.calls[0]
    assert first.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One.\nTwo.", "name": "ann"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"type": "function", "function": {"name": "multiply", "arguments": '{"a": 2}'}}],
        },
        messages[3],
    ]
    assert json.dumps(first.tools) == json.dumps([TOOL])  # the order of the keys is part of the prompt
    assert [(each.max_tokens, each.stop) for each in served.calls] == [(7, ["END"]), (9, ["a", "b"]), (None, [])]
    assert served.calls[1].tools is None
    assert served.overridden == []


@in_event_loop
async def test_the_synchronous_client_gets_several_choices_and_their_usage():
    def use(served):
        with openai.OpenAI(base_url=served.base_url, api_key=served.api_key) as client:
            assert [model.id for model in client.models.list()] == ["policy"]
            arguments = {"model": "gpt-4o", "messages": QUESTION, "n": 2}
            whole = client.chat.completions.create(**arguments)
            with client.chat.completions.stream(**arguments, stream_options={"include_usage": True}) as stream:
                # Its get_final_completion raises for any choice that was cut off.
                return whole, stream.until_done().current_completion_snapshot

    script = [turn("a"), turn("b", "length", tool_calls=[call("call_1")])]
    async with serving(*script, *script) as served:
        for completion in await asyncio.to_thread(use, served):
            choices = [(choice.message.content, choice.finish_reason) for choice in completion.choices]
            assert choices == [("a", "stop"), ("b", "length")]
            assert completion.model == "gpt-4o"
            usage = completion.usage
            assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (11, 10, 21)


@in_event_loop
async def test_a_stream_has_no_chunk_of_usage_unless_it_is_asked_for():
    async with serving() as served:
        stream = await served.client.chat.completions.create(model="any", messages=QUESTION, stream=True)
        chunks = [chunk async for chunk in stream]
    assert [chunk.choices[0].delta.content for chunk in chunks] == [None, "42", None]
    assert [chunk.usage for chunk in chunks] == [None] * 3


@in_event_loop
async def test_a_request_that_cannot_be_used_gets_a_400_that_names_the_field():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    cases = [
        ({"messages": None}, "messages must have at least one"),
        ({"messages": "hello"}, "messages must be an array"),
        ({"messages": ["hello"]}, "messages[0] must be an object"),
        ({"messages": [{"role": ["user"], "content": ""}]}, "messages[0].role must be one of"),
        ({"messages": [{"role": "user"}]}, "messages[0].content must be a string"),
        ({"messages": [{"role": "user", "content": [image]}]}, "reads only text"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function must be"),
        ({"tools": [{"type": "custom"}]}, "Hosted and custom tools"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name must be a string"),
        ({"functions": [TOOL["function"]]}, "Use tools"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"modalities": ["audio"]}, "writes only text"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"max_tokens": True}, "max_tokens must be an integer"),
        ({"n": 17}, "n must be at most 16"),
        ({"stop": [1]}, "stop must be a string"),
        ({"stop": ""}, "none may be empty"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stream": "yes"}, "stream must be true or false"),
        ({"seed": 1, "temperature": "hot"}, "temperature must be a number"),
    ]
    async with serving() as served:
        for fields, expected in cases:
            status, reply = await post(served, json={"messages": QUESTION, **fields})
            assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
            assert expected in reply["error"]["message"]
    assert served.calls == served.overridden == []
