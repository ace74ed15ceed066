import pytest

from rlcore.types import SamplingParams
from tests.trainer.endpoint.scripted import QUESTION, SAMPLING, TOOL, in_event_loop, serving
from trainer.endpoint import chat_completions, responses
from trainer.endpoint.overrides import overridden_parameters


def overridden(sampling=SAMPLING, **fields):
    return overridden_parameters(chat_completions.parse({"messages": QUESTION, **fields}), sampling)


@pytest.mark.parametrize(
    ("name", "same", "different"),
    [
        ("temperature", 0.7, 1),
        ("top_p", 1, 0.9),
        ("top_k", 0, 20),
        ("min_p", 0.0, 0.1),
        ("repetition_penalty", 1.0, 1.1),
        ("frequency_penalty", 0, 0.5),
        ("presence_penalty", 0, -0.5),
        ("logit_bias", {}, {"5": 100}),
        ("seed", None, 0),
        ("response_format", {"type": "text"}, {"type": "json_object"}),
        ("tool_choice", "auto", "required"),
        ("tool_choice", "auto", "none"),
        ("tool_choice", "auto", {"type": "function", "function": {"name": "multiply"}}),
        ("parallel_tool_calls", True, False),
        ("chat_template_kwargs", {}, {"enable_thinking": False}),
        ("reasoning_effort", None, "low"),
        ("logprobs", False, True),
        ("guided_regex", None, "[0-9]+"),
    ],
)
def test_a_parameter_is_reported_only_if_it_asks_for_something_else(name, same, different):
    assert overridden(tools=[TOOL], **{name: same}) == []
    assert overridden(tools=[TOOL], **{name: different}) == [name]


def test_the_comparison_is_with_the_episodes_own_sampling():
    truncated = SamplingParams(max_tokens=8, top_p=0.9, top_k=20)
    assert overridden(truncated, temperature=1, top_p=0.9, top_k=20) == []
    assert overridden(truncated, top_p=1, top_k=-1) == ["top_p", "top_k"]
    greedy = SamplingParams(max_tokens=8, temperature=0)
    assert overridden(greedy, temperature=0, top_p=0.5, seed=1, presence_penalty=1) == ["presence_penalty"]


def test_harmless_parameters_are_not_reported():
    assert overridden(user="ann", store=True, metadata={"a": "b"}, tool_choice="none", parallel_tool_calls=False) == []


def test_the_nested_parameters_of_the_responses_api_are_reported():
    body = {
        "input": "Hi",
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"format": {"type": "json_schema"}, "verbosity": "medium"},
        "tools": [{"type": "function", "name": "multiply", "strict": True}],
        "truncation": "auto",
    }
    names = overridden_parameters(responses.parse(body), SAMPLING)
    assert sorted(names) == ["reasoning.effort", "text.format", "tools.strict", "truncation"]


@in_event_loop
async def test_the_request_is_answered_and_the_callback_gets_the_name():
    async with serving() as served:
        completion = await served.client.chat.completions.create(
            model="any", messages=QUESTION, tools=[TOOL], tool_choice="none", temperature=0.7
        )
    assert completion.choices[0].message.content == "42"
    assert served.calls[0].tools == [TOOL]
    assert served.overridden == ["tool_choice"]
