import asyncio
import json

import pytest

from tests.trainer.endpoint.scripted import (
    ANSWER,
    QUESTION,
    SCHEMA,
    TOOL,
    TURNS,
    in_event_loop,
    openai,
    post,
    serving,
    turn,
)


@pytest.mark.parametrize("streamed", [False, True])
@in_event_loop
async def test_the_items_of_a_turn_merge_into_the_message_that_was_sampled(streamed):
    async with serving(*TURNS, ANSWER) as served:
        items = list(QUESTION)
        expected = list(QUESTION)
        for sampled in TURNS:
            if streamed:
                async with served.client.responses.stream(model="any", input=items) as stream:
                    response = await stream.get_final_response()
            else:
                response = await served.client.responses.create(model="any", input=items)
            items += response.output
            expected.append(sampled.message)
            for call in sampled.message.get("tool_calls", []):
                items.append({"type": "function_call_output", "call_id": call["id"], "output": "42"})
                expected.append({"role": "tool", "tool_call_id": call["id"], "content": "42"})
            if sampled.message["content"] is None and "tool_calls" not in sampled.message:
                items += QUESTION
                expected += QUESTION
        await served.client.responses.create(model="any", input=items)
    assert served.calls[-1].messages == expected


@in_event_loop
async def test_the_arguments_reach_the_chat_from_the_synchronous_client():
    tool = {"parameters": SCHEMA, "strict": None, "type": "function", "description": "Multiplies.", "name": "multiply"}

    def use(served):
        with openai.OpenAI(base_url=served.base_url, api_key=served.api_key) as client:
            return client.responses.create(
                model="any", instructions="Be brief.", input="Hello.", tools=[tool], max_output_tokens=5
            )

    async with serving(turn("Hel", "length")) as served:
        response = await asyncio.to_thread(use, served)
    (call,) = served.calls
    assert call.messages == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello."}]
    assert json.dumps(call.tools) == json.dumps([TOOL])
    assert call.max_tokens == 5
    assert (response.output_text, response.status) == ("Hel", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.usage.input_tokens, response.usage.output_tokens, response.usage.total_tokens) == (11, 5, 16)


@in_event_loop
async def test_the_deltas_of_a_stream_hold_the_whole_turn():
    message = TURNS[-1].message
    async with serving(TURNS[-1]) as served:
        events = [event async for event in await served.client.responses.create(model="any", input="Hi", stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [(event.type, event.output_index, event.delta) for event in events if event.type.endswith(".delta")] == [
        ("response.reasoning_text.delta", 0, message["reasoning_content"]),
        ("response.output_text.delta", 1, message["content"]),
        ("response.function_call_arguments.delta", 2, message["tool_calls"][0]["function"]["arguments"]),
        ("response.function_call_arguments.delta", 3, message["tool_calls"][1]["function"]["arguments"]),
    ]


@in_event_loop
async def test_what_needs_state_or_more_than_text_gets_a_400_with_the_remedy():
    image = [{"type": "input_image", "image_url": "data:image/png;base64,"}]
    cases = [
        ({"previous_response_id": "resp_1"}, "send the whole conversation"),
        ({"conversation": "conv_1"}, "send the whole conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "as instructions"),
        ({"background": True}, "background is not supported"),
        ({"tools": [{"type": "web_search"}]}, "Hosted and custom tools"),
        ({"input": [{"role": "user", "content": image}]}, "reads only text"),
        ({"input": [{"type": "function_call_output", "call_id": "1", "output": image}]}, "reads only text"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "Send only message"),
        ({"input": [{"type": "reasoning", "summary": [], "encrypted_content": "abc"}]}, "Leave it out"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]}, "input[0].call_id must be"),
        ({"input": []}, "at least one message"),
        ({"reasoning": "high"}, "reasoning must be an object"),
    ]
    async with serving() as served:
        for fields, expected in cases:
            status, reply = await post(served, "/responses", json={"input": "Hi", **fields})
            assert status == 400
            assert expected in reply["error"]["message"]
    assert served.calls == []
