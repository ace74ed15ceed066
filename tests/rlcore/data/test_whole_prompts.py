"""All that a row says reaches the model or the reward, or the row is refused."""

import hashlib
import json
import re

import pytest

from rlcore.data import prompts
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import UserError
from tests.data_prep.files import save
from tests.rlcore.data.test_data import open_prompts, texts
from tests.support.modeling.models import CHAT_TEMPLATE, make_tokenizer


def template(content="m.content", roles=("system", "user", "assistant")):
    """Like many real templates, it has a branch for the roles that it knows, and none for others."""
    turn = f"{{% if m.role in {list(roles)} %}}{{{{ m.role[0] }}}}:{{{{ {content} }}}} {{% endif %}}"
    return f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}a:{{% endif %}}"


def chat(*turns):
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


HI = chat("user", "hi")


@pytest.fixture(params=["jsonl", "parquet"])
def load(request, tmp_path):
    def load(*rows, chat_template=None, **settings):
        records = [{"prompt": HI, "ground_truth": "1"} | row for row in rows]
        tokenizer = make_tokenizer(chat_template=chat_template or template())
        return open_prompts([save(tmp_path / f"a.{request.param}", records)], tokenizer, **settings)

    return load


@pytest.mark.parametrize(
    "prompt",
    [
        chat("human", "a", "gpt", "c", "human", "de"),
        chat("User", "a", "ASSISTANT", "c", "Human:", "de"),
        [{"from": "human", "value": "a"}, {"from": "gpt", "value": "c"}, {"from": "human", "value": "de"}],
        [
            {"role": role, "content": [{"type": "text", "text": letter, "image": None} for letter in text]}
            for role, text in [("user", "a"), ("assistant", "c"), ("user", "de")]
        ],
    ],
    ids=["human and gpt", "capitals", "ShareGPT", "content parts"],
)
def test_other_ways_to_store_messages_give_the_same_prompt(load, prompt):
    loaded = load({"prompt": prompt})
    assert texts(loaded) == ["u:a a:c u:de a:"]
    assert loaded[0].columns["prompt"] == chat("user", "a", "assistant", "c", "user", "de")


CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}


@pytest.mark.parametrize(
    ("chat_template", "prompt", "words"),
    [
        (template(), chat("question", "hi"), "whose role is 'question'"),
        (template(), chat("user", "hi", "tool", "hi"), "whose role is 'tool'"),
        (template(roles=["user"]), chat("system", "u", "user", "hi"), "whose role is 'system'"),
        ("{{ messages[-1].content }}", chat("user", "hi", "assistant", "hi", "user", "hi"), "leaves out the message"),
        (template("m.content.split('</think>')[-1]"), chat("user", "is </think> a tag"), "leaves out part of"),
        (template("m.content[:40]"), chat("user", "word " * 19), "leaves out part of"),
        (template(), [*HI, CALL, *HI], "ignores the field 'tool_calls'"),
        (template(), chat("user", "hi", "assistant", "so"), "ends in an assistant message"),
    ],
)
def test_a_message_that_the_model_would_not_get_is_refused_in_any_row(load, monkeypatch, chat_template, prompt, words):
    monkeypatch.setattr(prompts, "ALWAYS_TOKENISED", 1)
    with pytest.raises(UserError, match=f"row 3 .*{words}"):
        load({}, {}, {"prompt": chat("user", "a good row too")}, {"prompt": prompt}, chat_template=chat_template)


def test_a_system_prompt_that_the_template_drops_is_refused(load):
    with pytest.raises(UserError, match=r"leaves out the system message of data\.system_prompt"):
        load({"prompt": "hi"}, chat_template=template(roles=["user"]), system_prompt="be brief")


@pytest.mark.parametrize(
    "content",
    [
        "m.content | trim",
        "m.content | tojson",
        "m.content.replace('/no_think', '')",
        "m.content.split('</think>')[-1] if m.role == 'assistant' else m.content",
    ],
)
def test_a_template_may_trim_quote_and_strip_earlier_thinking(load, content):
    prompt = chat("user", ' a "b"\nc /no_think ', "assistant", "<think>hm</think>\n\nso", "user", "why <think>?")
    prompt[0] |= {"name": "ann", "id": "7"}
    assert len(load({"prompt": prompt}, chat_template=template(content))) == 1


def test_tool_calls_that_the_template_shows_are_kept(load):
    shows_calls = template("m.tool_calls[0].name if m.tool_calls else m.content")
    assert texts(load({"prompt": [*HI, CALL, *HI]}, chat_template=shows_calls)) == ["u:hi a:add u:hi a:"]


def test_rows_of_one_kind_are_not_all_rendered(load, monkeypatch):
    monkeypatch.setattr(prompts, "ALWAYS_TOKENISED", 1)
    render = ChatTokenizer.render
    rendered = set()
    monkeypatch.setattr(ChatTokenizer, "render", lambda self, row: rendered.add(row.place.row) or render(self, row))
    load(*({"prompt": chat("user", f"sum {number}")} for number in range(100, 400)))
    assert rendered == {0}


def test_the_model_continues_a_last_assistant_message_when_asked(load):
    rows = [{"prompt": chat("user", "hi", "assistant", "so")}, {}]
    options = {"continue_final_message": True}
    assert texts(load(*rows, chat_template=CHAT_TEMPLATE, apply_chat_template_kwargs=options)) == [
        "u:hi a:so",
        "u:hi a:",
    ]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"image": "a.png"}, "column 'image'"),
        ({"Image": {"path": "a.png"}}, "column 'image'"),
        ({"audio": "a.wav"}, "column 'audio'"),
        ({"pictures": ["a.png"]}, "column 'pictures'"),
        ({"clips": ["a.mp4"]}, "column 'clips'"),
        ({"prompt": chat("user", [{"type": "image_url", "image_url": "a.png"}])}, "image 1 in the prompt"),
        ({"prompt": chat("user", [{"type": "video", "video": "a.mp4"}])}, "content part {'type': 'video'"),
        ({"image_url": "a.png"}, "column 'image_url'"),
        ({"prompt": [HI[0] | {"images": ["a.png"]}]}, "field 'images'"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "column 'chat_template_kwargs'"),
        ({"system": "Linux"}, "column 'system'"),
        ({"system": "Be brief.", "prompt": chat("system", "Be long.", "user", "hi")}, "column 'system'"),
    ],
)
def test_a_column_that_cannot_be_used_is_refused_by_name(load, row, words):
    with pytest.raises(UserError, match=f"row 0 .*{re.escape(words)}"):
        load(row, image_key="pictures", video_key="clips")


def test_such_columns_may_be_empty(load):
    row = {"image": {"bytes": None, "path": None}, "images": [], "tools": "[]", "system": "", "video": None}
    row |= {"agent_name": "single_turn_agent", "extra_info": {"tools_kwargs": {"add": None}}}
    assert texts(load(row)) == ["u:hi a:"]


@pytest.mark.parametrize("prompt", ["hi", HI, chat("system", "be brief.", "user", "hi")])
@pytest.mark.parametrize("column", ["system", "system_prompt"])
def test_a_system_column_becomes_the_system_message(load, column, prompt):
    assert texts(load({column: "be brief.", "prompt": prompt}, system_prompt="other")) == ["s:be brief. u:hi a:"]


def test_a_prompt_has_all_of_its_rows_columns(tmp_path):
    first = {"question": "a", "answer": "1", "rubric": {"points": [1, 2]}, "reward_model": {"style": "model"}}
    second = {"question": HI, "ground_truth": 0}
    loaded = open_prompts([save(tmp_path / "a.jsonl", [first, second])], prompt_key="question")
    assert [prompt.columns for prompt in loaded] == [first | {"prompt": "a"}, second | {"prompt": HI}]
    assert loaded.column_names == {"prompt", *first, *second}
    assert [prompt.ground_truth for prompt in loaded] == [None, 0]
    assert loaded.rows_without_ground_truth == 1


def test_each_further_column_has_a_digest_of_its_own(load):
    def rows(*rubrics):
        return [{"rubric": rubric, "level": 3, "data_source": "x", "extra_info": {"n": 1}} for rubric in rubrics]

    loaded = load(*rows("a", None))
    assert list(loaded.column_digests) == ["level", "rubric"]
    assert load(*rows("a", None)).column_digests == loaded.column_digests
    for changed in (load(*rows("b", None)), load(*rows(None, "a"))):
        assert changed.column_digests["rubric"] != loaded.column_digests["rubric"]
        assert changed.column_digests["level"] == loaded.column_digests["level"]
        assert changed.digest == loaded.digest


def test_the_digest_is_the_one_that_released_checkpoints_store(load):
    row = json.dumps([HI, "1", {"n": 1}], sort_keys=True).encode()
    assert load({"extra_info": {"n": 1}, "level": 3}).digest == hashlib.sha256(row + bytes(8)).hexdigest()


def test_a_stored_image_is_refused_under_any_column_name(load):
    with pytest.raises(UserError, match="media file in the column 'decoded'"):
        load({"decoded": [{"bytes": None, "path": "a.png"}]})
