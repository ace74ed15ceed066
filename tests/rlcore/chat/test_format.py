"""Which format a template has, which templates are refused, and how each format's calls are read."""

import json
import subprocess
import sys

import pytest

from rlcore.chat.conversation import Conversation
from rlcore.chat.names import check_format_name
from rlcore.chat.parsing.calls import MAX_CALLS
from rlcore.errors import UserError
from tests.rlcore.chat.scripted import Scripted, result, user
from tests.support.modeling.chat_templates import (
    COMPACT_TEMPLATE,
    TOOLS,
    chat_format,
    family_tokenizer,
    format_for,
    tool_schema,
)

ASK = [user("What is 6 times 7?")]
CALL = '<tool_call>{"name": "multiply", "arguments": {"a": 6}}</tool_call>'
GLM_CALL = "\n<think></think>\n<tool_call>multiply\n<arg_key>a</arg_key>\n<arg_value>6</arg_value>\n</tool_call>"
GLM_RESPONSES = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"close": ["<|user|>", "<|observation|>"], "content": "text"},
        "tool_calls": {
            "open_pattern": r"<tool_call>(?P<name>\w+)",
            "close": "</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<arg_key>(?P<key>\w+)</arg_key>\n<arg_value>(?P<value>[^<]*)<"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
HERMES_RESPONSES = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"close": "<|im_end|>", "content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"function": "{content}"},
        },
    },
}


def with_responses(name, response_template, format=None):
    tokenizer = family_tokenizer(name)
    tokenizer.response_template = response_template
    return format_for(tokenizer, format)


def calls_of(reply):
    functions = [call["function"] for call in reply.message.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.mark.parametrize(
    ("template", "name", "stops"),
    [
        ("qwen2_5", "hermes", {"<|im_end|>"}),
        ("qwen3", "hermes", {"<|im_end|>"}),
        ("compact", "hermes", {"<|im_end|>"}),
        ("qwen3_coder", "qwen3_coder", {"<|im_end|>"}),
        ("qwen3_5_think", "qwen3_coder", {"<|im_end|>"}),
        ("llama3_1", "llama3", {"<|eot_id|>", "<|eom_id|>"}),
        ("gptoss", "gpt-oss", {"<|return|>", "<|call|>"}),
    ],
)
def test_the_format_and_the_stop_tokens_come_from_the_template(template, name, stops):
    found = chat_format(template)
    found.check_tools(TOOLS)
    assert found.name == name
    assert set(found.chat_tokenizer.tokenizer.convert_ids_to_tokens(list(found.stop_ids))) == stops


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{%- if tools %}", "{%- if false %}", "ignores `tools`"),
        ("in tools %}", "in tools[:1] %}", "leaves out the tool 'search'"),
        ("in messages %}", "in messages if message.role != 'tool' %}", "drops messages with the role `tool`"),
        ("message.tool_calls or []", "[]", "drops or refuses `tool_calls`"),
        ("<tool_call>", "CALL ", "none of the formats"),
    ],
)
def test_a_template_that_cannot_do_tools_is_refused_with_the_remedy(old, new, cause):
    found = chat_format("compact", chat_template=COMPACT_TEMPLATE.replace(old, new))
    found.check_tools([])
    with pytest.raises(UserError, match=f"(?s){cause}.*custom_chat_template"):
        found.check_tools(TOOLS)


def test_an_agent_cannot_bring_tools_to_a_template_that_ignores_them():
    with pytest.raises(UserError, match="ignores `tools`"):
        Conversation(chat_format("smollm2")).prompt_ids(ASK, TOOLS)


@pytest.mark.parametrize(
    ("template", "responses", "format", "cause"),
    [
        ("qwen3_coder", None, "hermes", "in the format qwen3_coder"),
        ("qwen2_5", HERMES_RESPONSES, "glm", "in the format hermes"),
        ("glm4moe", GLM_RESPONSES, "hermes", "in another format"),
        ("glm4moe", None, "glm", "no `response_template`"),
        ("glm4moe", HERMES_RESPONSES, None, "no `response_template`"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(template, responses, format, cause):
    with pytest.raises(UserError, match=cause):
        with_responses(template, responses, format).check_tools(TOOLS)


def test_a_formats_name_is_checked_without_transformers():
    with pytest.raises(UserError, match="Did you mean gpt-oss"):
        check_format_name("gptoss")
    code = "import sys, rlcore.chat.names; assert not {'transformers', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("template", "text", "content", "calls", "malformed"),
    [
        ("qwen2_5", f"One\n{CALL}\n{CALL} two", "One\ntwo", [("multiply", {"a": 6})] * 2, 0),
        ("qwen2_5", CALL.removesuffix("</tool_call>"), None, [("multiply", {"a": 6})], 0),
        ("qwen2_5", '<tool_call>{"name": "f", "arguments": {"s": "</tool_call>\n"}}</tool_call>', None, [("f", {"s": "</tool_call>\n"})], 0),  # noqa: E501
        ("qwen2_5", r'<tool_call>{"name": "f", "arguments": "{\"s\": \"\\ud800\"}"}', None, [("f", {"s": "\ufffd"})], 0),  # noqa: E501
        ("qwen2_5", '<tool_call>{"name": </tool_call>' + CALL, '<tool_call>{"name": </tool_call>', [("multiply", {"a": 6})], 1),  # noqa: E501
        ("qwen2_5", "<think>a</think> b", ..., [], 0),
        ("qwen2_5", "<tool_call>[]</tool_call><tool_call>{}</tool_call>", ..., [], 2),
        ("qwen2_5", '<tool_call>{"name": "f", "a": 6}</tool_call>', ..., [], 1),
        ("qwen2_5", CALL.replace("6", "NaN"), ..., [], 1),
        ("qwen2_5", CALL.replace("6", "[" * 70 + "]" * 70), ..., [], 1),
        ("qwen3", f"<think>{CALL}</think>\n\nNo.", "No.", [], 0),
        ("qwen3_5_think", "Hm.\n</think>\n\nYes.", "Yes.", [], 0),
        ("qwen3_coder", "<tool_call>\n<function=search>\n<parameter=query>\nhalf", ..., [], 1),
        ("qwen3_coder", "<function=f>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>", ..., [], 1),
        ("llama3_1", '{"name": "Ada", "age": 36}', ..., [], 0),
        ("llama3_1", '{"name": "search", "parameters": {', ..., [], 1),
        ("llama3_1", '{"name": "search", "parameters": {}}; {"name": "search", "parameters": {}}', ..., [], 1),
        ("llama3_1", "<|python_tag|>print(1)", "print(1)", [], 1),
        ("gptoss", "<|channel|>commentary to=functions.f<|message|>{x", "commentary to=functions.f{x", [], 1),
        ("gptoss", "<|channel|>final<|message|>Send to=me", "Send to=me", [], 0),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_calls_are_read_and_what_is_no_call_stays_in_the_content(template, text, content, calls, malformed):
    reply = Scripted(chat_format(template)).say(ASK, text, "length")
    assert reply.message["content"] == (text if content is ... else content)
    assert calls_of(reply) == calls
    assert len(reply.malformed) == malformed


def test_qwen3_coders_arguments_get_the_types_of_the_schema():
    types = {"s": "string", "i": "integer", "n": "number", "b": "boolean", "o": "object", "z": ["array", "null"]}
    arguments = {"s": " 007\n", "i": 7, "n": 0.5, "b": True, "o": {"k": [1]}, "z": None, "bad": "seven", "t": "true"}
    episode = Scripted(chat_format("qwen3_coder"), tools=[tool_schema("f", **types, bad="integer", t="string")])
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    text = episode.template([*ASK, message], prompt=False).removeprefix(episode.template(ASK)).rstrip()
    assert episode.say(ASK, text).message["tool_calls"][0]["function"]["arguments"] == json.dumps(arguments)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen2_5", CALL),
        ("qwen3_coder", "<tool_call><function=search></function></tool_call>"),
        ("llama3_1", '{"name": "search", "parameters": {}}'),
        ("gptoss", " to=functions.search<|message|>{}"),
    ],
)
def test_without_tools_nothing_is_a_call(template, text):
    reply = Scripted(chat_format(template), tools=None).say(ASK, text)
    assert reply.message == {"role": "assistant", "content": text.replace("<|message|>", "")}
    assert not reply.malformed


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder", "llama3_1", "gptoss"])
@pytest.mark.parametrize(
    "piece", ['<tool_call>{"a":"', "<function=f><parameter=a>", '{"name":[', "<|channel|> to=f<|end|>", " ", "9", "["]
)
def test_long_repetitive_text_is_read_without_an_error(template, piece):
    parsed = chat_format(template).parse("", "<tool_call>" * (piece in "9[") + piece * 5000, "", TOOLS)
    assert not parsed.calls
    assert parsed.content.count(piece.replace("<|channel|>", "").replace("<|end|>", "").strip()) >= 5000
    assert len(parsed.problems) <= MAX_CALLS + 1


def test_gpt_oss_may_write_reasoning_and_a_note_before_a_call():
    episode = Scripted(chat_format("gptoss"))
    parts = ["analysis<|message|>Hm.", "commentary<|message|>Wait.", "commentary to=functions.search<|message|>{}"]
    reply = episode.say(ASK, "<|end|><|start|>assistant".join("<|channel|>" + part for part in parts) + "<|call|>")
    assert (reply.message["reasoning_content"], reply.message["content"]) == ("Hm.", "Wait.")
    assert "<|channel|>analysis<|message|>Hm.\nWait.<|end|>" in episode.context([*ASK, reply.message, result(reply)])


@pytest.mark.parametrize("format", [None, "glm"])
def test_the_tokenizers_parser_reads_another_format_whose_stop_token_opens_the_next_turn(format):
    found = with_responses("glm4moe", GLM_RESPONSES, format)
    assert found.name == "response_template"
    assert set(found.chat_tokenizer.tokenizer.convert_ids_to_tokens(list(found.stop_ids))) == {
        "<|user|>",
        "<|observation|>",
    }
    for ending, rows in [("<|observation|>", 1), ("<|user|>", 2)]:
        episode = Scripted(found)
        reply = episode.say(ASK, GLM_CALL + ending)
        assert calls_of(reply) == [("multiply", {"a": 6})]
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": "multiply", "arguments": {"a": 6}}]}
        assert episode.context([*ASK, reply.message, result(reply)]) == episode.template([*ASK, call, result(reply)])
        assert episode.rows == rows


def test_half_a_call_is_not_taken_from_the_tokenizers_parser():
    reply = Scripted(with_responses("glm4moe", GLM_RESPONSES)).say(ASK, "<tool_call>multiply\n<arg_key>a", "length")
    assert (reply.message["content"], calls_of(reply)) == ("<tool_call>multiply\n<arg_key>a", [])
    assert len(reply.malformed) == 1


def test_one_broken_call_does_not_cost_the_others_with_the_tokenizers_parser():
    found = with_responses("qwen2_5", HERMES_RESPONSES)
    assert found.name == "response_template"
    reply = Scripted(found).say(ASK, CALL + "<tool_call>{</tool_call><|im_end|>")
    assert (calls_of(reply), len(reply.malformed)) == ([("multiply", {"a": 6})], 1)


@pytest.mark.parametrize(
    ("template", "text", "rows"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\n<tool_call>{</tool_call><|im_end|>", 1),
        ("llama3_1", '{"name": "search", "parameters": {<|eom_id|>', 1),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.f<|message|>{<|call|>", 2),
    ],
)
def test_the_model_can_be_told_of_a_malformed_call(template, text, rows):
    episode = Scripted(chat_format(template))
    reply = episode.say(ASK, text)
    error = {"role": chat_format(template).malformed_role, "content": reply.malformed[0]}
    assert "a tool call could not be read" in episode.context([*ASK, reply.message, error])
    assert episode.rows == rows
