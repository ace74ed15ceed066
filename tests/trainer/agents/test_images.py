"""Episodes of several turns on a task with images, under Qwen3-VL's chat template."""

import pytest

from rlcore.data.records import make_row
from rlcore.errors import UserError
from tests.support.modeling.image_models import data_url, in_parts, picture, plain_chat, save_with_real_template

A, B = picture(1), picture(2)  # they have the same tokens
TEXT_ROW = make_row("arithmetic", "What is it?", "42")
ROW = make_row("arithmetic", "<image>Which?<image>", "42") | {"images": [data_url(A), data_url(B)]}
TOOL = '''
from verl.tools.function_tool import function_tool

@function_tool
def look(text: str) -> str:
    """Looks.

    Args:
        text: For what.
    """
    return "<|image_pad|> and <|video_pad|>"
'''
CALL = '<tool_call>\n{"name": "look", "arguments": {"text": "a"}}\n</tool_call>'
AGENT = """
import re

async def run(task, client):
    first, second = re.findall(r"<image:\\w+>", task["prompt"][0]["content"])
    assert task["images"] == [first, second]
    messages = [{{"role": "user", "content": first}}]
    reply = await client.chat(messages)
    {then}
    return 1.0
"""
LOOP = """
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

class Loop(AgentLoopBase):
    async def run(self, sampling_params, **row):
        pad = self.tokenizer.convert_tokens_to_ids("<|image_pad|>")
        return AgentLoopOutput(prompt_ids=[5], response_ids=[pad], response_mask=[0], metrics={})
"""


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    return save_with_real_template(tmp_path_factory.mktemp("model"), "qwen3_vl")


def test_every_turn_of_the_tool_loop_has_the_images_and_a_tool_can_add_no_placeholder(play, tool_model):
    files = {"rollout.multi_turn.function_tool_path": TOOL}
    (episode,) = play([CALL, "42"], "data.max_prompt_length=1000", rows=[ROW], files=files)
    tools = play.inputs.validation.row(0).tools
    want = plain_chat(tool_model, [in_parts("user", None, "Which?", None)], [A, B], tools=tools)
    (row,) = episode.rows
    assert episode.agent.calls == 1 and row.prompt_ids == want.ids == episode.task.prompt_ids
    assert [request.images for request in play.engines.requests] == [want.images] * 2
    assert row.images == want.images and [image.file for image in row.images] == [A, B]
    assert "<|image_pad|> and <|video_pad|>" in play.engines.tokenizer.decode(row.response_ids)
    assert play.inputs.chat_tokenizer.placeholders.processor.placeholder_ids.isdisjoint(row.response_ids)


def own_agent(play, then):
    (episode,) = play(["a"], rows=[ROW], files={"rollout.agent.path": AGENT.format(then=then)})
    return episode


def test_an_agent_may_show_an_image_in_a_later_turn(play, tool_model):
    (row,) = own_agent(play, "await client.chat([*messages, reply, {'role': 'user', 'content': second}])").rows
    want = plain_chat(tool_model, [in_parts("user", None), in_parts("assistant", "a"), in_parts("user", None)], [A, B])
    assert (row.prompt_ids + row.response_ids)[: len(want.ids)] == want.ids and row.images == want.images
    assert sum(row.loss_mask) == 4


def test_the_same_tokens_with_another_image_start_a_new_row(play):
    then = "await client.chat([{'role': 'user', 'content': second}, reply, {'role': 'user', 'content': 'b'}])"
    first, second = own_agent(play, then).rows
    assert second.prompt_ids[: len(first.prompt_ids)] == first.prompt_ids
    assert [[image.file for image in row.images] for row in (first, second)] == [[A], [B]]


@pytest.mark.parametrize(
    ("content", "cause"), [("'<image:0123456789abcdef>'", "no such image"), ("first * 3", "show 3 images")]
)
def test_an_agent_can_show_only_its_tasks_images(play, content, cause):
    assert cause in own_agent(play, f"await client.chat([{{'role': 'user', 'content': {content}}}])").grade.error


def test_a_verl_loop_gets_no_image_and_may_return_no_placeholder(play, tmp_path):
    (tmp_path / "verl_with_placeholder.py").write_text(LOOP)
    files = {"rollout.agent.agent_loop_config_path": "- {name: own, _target_: verl_with_placeholder.Loop}"}
    with pytest.raises(UserError, match=r"row 0 .* verl agent loops such as 'own'"):
        play(["a"], rows=[ROW | {"agent_name": "own"}], files=files)
    _, of_loop = play(["a"], rows=[ROW, TEXT_ROW | {"agent_name": "own"}], files=files)
    assert "may stand only for an image" in of_loop.grade.error
