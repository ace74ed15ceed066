"""Which tokens are trained under real chat templates, and what the model reads before them."""

import pytest

from rlcore.data.errors import DataError
from tests.rlcore.sft.loading import assistant, call, load, texts, tokenizer_of, turns, user
from tests.support.modeling.chat_templates import TOOLS, byte_tokenizer, family_tokenizer, template_source

CHAT = [
    {"role": "system", "content": "Be brief."},
    user("What is 6 x 7?"),
    assistant("42."),
    user("Why?"),
    assistant("Six sevens."),
]
RESULT = {"role": "tool", "content": "42"}
WITH_CALL = [
    user("What is 6 x 7?"),
    assistant("", tool_calls=[call("multiply", a=6, b=7)]),
    RESULT,
    assistant("42."),
    user("Thanks."),
    assistant("Welcome."),
]
QWEN_CALL = '<tool_call>\n{"name": "multiply", "arguments": {"a": 6, "b": 7}}\n</tool_call>'
LLAMA_CALL = '{"name": "multiply", "parameters": {"a": 6, "b": 7}}'
NO_THOUGHT = "<think>\n\n</think>\n\n"
END = "<|im_end|>"


@pytest.fixture
def check(tmp_path):
    """Checks that the trained tokens are `answers`, and that each follows the prompt that transformers gives."""

    def check(template, messages, answers, *overrides, tools=None, columns=None, **options):
        tokenizer = tokenizer_of(template)
        row = {"messages": messages, "tools": tools, **(columns or {})}
        examples = load(tmp_path, tokenizer, "data.max_length=4096", *overrides, rows=[row])
        numbers = [
            n for n, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight", 1)
        ]
        prompts = [
            tokenizer.apply_chat_template(messages[:n], tools, add_generation_prompt=True, return_dict=False, **options)
            for n in numbers
        ]
        assert [written for _, written in texts(examples[0], tokenizer)] == answers
        answer_ids = [tokenizer.encode(answer, add_special_tokens=False) for answer in answers]
        assert turns(examples[0]) == list(zip(prompts, answer_ids, strict=True))
        return examples

    return check


@pytest.mark.parametrize(
    ("template", "opening", "stop", "sequences"),
    [
        ("qwen2_5", "", END, 1),
        ("qwen3", NO_THOUGHT, END, 2),
        ("llama3_1", "", "<|eot_id|>", 1),
        ("smollm2", "", END, 1),
    ],
)
def test_each_answer_and_its_stop_token_are_trained(check, template, opening, stop, sequences):
    examples = check(template, CHAT, [f"{opening}42.{stop}", f"{opening}Six sevens.{stop}"])
    assert len(examples[0]) == sequences


@pytest.mark.parametrize(
    ("template", "answers", "sequences"),
    [
        ("qwen2_5", [f"{text}{END}" for text in (QWEN_CALL, "42.", "Welcome.")], 1),
        ("qwen3", [f"{NO_THOUGHT}{text}{END}" for text in (QWEN_CALL, "42.", "Welcome.")], 3),
        ("llama3_1", [f"{text}<|eot_id|>" for text in (LLAMA_CALL, "42.", "Welcome.")], 1),
    ],
)
def test_calls_are_trained_and_their_results_are_not(check, template, answers, sequences):
    examples = check(template, WITH_CALL, answers, tools=TOOLS)
    assert len(examples[0]) == sequences
    assert examples.with_unshown_text.count == 0


def test_parallel_calls_and_the_text_beside_them_are_trained(check):
    messages = [user("Twice?"), assistant("Yes.", tool_calls=[call("multiply", a=6, b=7)] * 2), RESULT, RESULT, CHAT[2]]
    check("qwen2_5", messages, [f"Yes.\n{QWEN_CALL}\n{QWEN_CALL}{END}", f"42.{END}"], tools=TOOLS)


@pytest.mark.parametrize(
    "thinking",
    [
        lambda thought, text, **fields: assistant(text, reasoning_content=thought, **fields),
        lambda thought, text, **fields: assistant(f"<think>\n{thought}\n</think>\n\n{text}", **fields),
    ],
    ids=["in a field", "in the content"],
)
def test_qwen3_trains_every_thought_and_reads_none_from_before_the_last_question(check, thinking):
    first = thinking("Use it.", "", tool_calls=[call("multiply", a=6, b=7)])
    messages = [user("6 x 7?"), first, RESULT, thinking("Got it.", "42."), user("Thanks."), thinking("Done.", "Bye.")]
    pairs = [("Use it.", QWEN_CALL), ("Got it.", "42."), ("Done.", "Bye.")]
    answers = [f"<think>\n{thought}\n</think>\n\n{text}{END}" for thought, text in pairs]
    examples = check("qwen3", messages, answers, tools=TOOLS)
    assert len(examples[0]) == 2
    assert "<think>" not in texts(examples[0], tokenizer_of("qwen3"))[2][0]


@pytest.mark.parametrize(
    ("overrides", "columns"),
    [
        ((), {"enable_thinking": False}),
        ((), {"chat_template_kwargs": {"enable_thinking": False}}),
        (("data.enable_thinking_default=false",), {}),
        (("data.apply_chat_template_kwargs.enable_thinking=false",), {}),
        (("data.enable_thinking_default=true", "data.enable_thinking_key=thinks"), {"thinks": "False"}),
    ],
)
def test_with_thinking_off_the_empty_block_belongs_to_the_prompt(check, overrides, columns):
    check("qwen3", CHAT, [f"42.{END}", f"Six sevens.{END}"], *overrides, columns=columns, enable_thinking=False)


def test_a_template_that_opens_the_thinking_trains_the_rest_of_it(check):
    messages = [user("6 x 7?"), assistant("42.", reasoning_content="Easy.")]
    check("qwen3_5_think", messages, [f"Easy.\n</think>\n\n42.{END}"])


def test_a_template_that_opens_the_thinking_and_drops_it_from_the_answer_still_trains_it(tmp_path):
    end = "<\uff5cend\u2581of\u2581sentence\uff5c>"
    roles = ["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"]
    tokenizer = byte_tokenizer(template_source("deepseek_r1_distill"), ["<s>", end], [*roles, "<think>"], bos="<s>")
    rows = [{"messages": [user("6 x 7?"), assistant("<think>\nEasy.\n</think>\n\n42.")]}]
    assert texts(load(tmp_path, tokenizer, rows=rows)[0], tokenizer) == [
        (f"<s>{roles[0]}6 x 7?{roles[1]}<think>\n", f"Easy.\n</think>\n\n42.{end}")
    ]


def test_a_message_of_weight_zero_is_only_context(check):
    check("qwen2_5", [*CHAT[:2], assistant("41.", weight=0), *CHAT[3:]], [f"Six sevens.{END}"])


@pytest.mark.parametrize(
    ("template", "message", "answer"),
    [
        ("qwen2_5", assistant("42.", reasoning_content="Easy."), f"42.{END}"),
        ("llama3_1", assistant("Let me see.", tool_calls=[call("multiply", a=6, b=7)]), f"{LLAMA_CALL}<|eot_id|>"),
    ],
)
def test_text_that_the_template_leaves_out_is_counted(check, template, message, answer):
    assert check(template, [user("6 x 7?"), message], [answer], tools=TOOLS).with_unshown_text.count == 1


def test_an_answer_teaches_a_special_token_of_the_users_own(tmp_path):
    tokenizer = family_tokenizer("qwen2_5")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<SEG>"]})
    ((_, written),) = turns(load(tmp_path, tokenizer, rows=[{"messages": [user("Where?"), assistant("A<SEG>")]}])[0])
    assert tokenizer.convert_ids_to_tokens(written) == ["A", "<SEG>", END]


@pytest.mark.parametrize(("content", "trained"), [(f"Write {END} last.", f"Write {END} last."), (f"42.{END}\n", "42.")])
def test_an_answer_that_spells_the_stop_token_has_just_one(tmp_path, content, trained):
    tokenizer = tokenizer_of("qwen2_5")
    ((_, written),) = turns(load(tmp_path, tokenizer, rows=[{"messages": [user("How?"), assistant(content)]}])[0])
    assert tokenizer.decode(written) == trained + END
    assert written.count(tokenizer.eos_token_id) == 1


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("smollm2", {"messages": CHAT, "tools": TOOLS}, "leaves out its tools"),
        ("smollm2", {"messages": WITH_CALL}, "tool_calls"),
        ("qwen2_5", {"messages": CHAT[:2]}, "no assistant message"),
        ("qwen2_5", {"messages": [user("?"), assistant(" ")]}, "is empty"),
        ("qwen2_5", {"messages": [user("?"), assistant("A", weight=0.5)]}, "0 or 1"),
        ("qwen2_5", {"messages": [user("?"), assistant("A", loss_mask=0)]}, "weight=0"),
        (
            "qwen3",
            {"messages": [user("?"), assistant("A", reasoning_content="Hm.")], "enable_thinking": False},
            "enable_thinking",
        ),
    ],
)
def test_a_conversation_that_cannot_be_trained_as_written_is_refused(tmp_path, template, row, cause):
    with pytest.raises(DataError, match=rf"(?s)rows\.jsonl.*{cause}"):
        load(tmp_path, tokenizer_of(template), rows=[row])
