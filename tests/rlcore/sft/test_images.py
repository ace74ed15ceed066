"""Demonstrations with images, against transformers' own processor."""

import pytest
from transformers import AutoTokenizer

from rlcore.data.errors import DataError
from tests.rlcore.sft.loading import assistant, load, turns, user
from tests.support.modeling.image_models import data_url, in_parts, picture, plain_chat, save_with_real_template

A, B = picture(1, 12, 8), picture(2, 8, 20)
URLS = [data_url(A), data_url(B)]
MESSAGES = [in_parts("user", None, "One?"), in_parts("assistant", "1"), in_parts("user", "And", None, "?")]
ROW = {"messages": [*MESSAGES, in_parts("assistant", "2")], "images": URLS}


@pytest.fixture
def examples(tmp_path):
    def examples(rows, *overrides, template="qwen3_vl"):
        examples.path = save_with_real_template(tmp_path / "model", template)
        examples.tokenizer = AutoTokenizer.from_pretrained(examples.path)
        return load(tmp_path, examples.tokenizer, f"model.path={examples.path}", *overrides, rows=rows)

    return examples


@pytest.mark.parametrize(("template", "sequences"), [("qwen3_vl", 1), ("smolvlm", 1), ("qwen3_5_nothink", 2)])
def test_each_answer_follows_the_processors_prompt_and_only_answers_are_trained(examples, template, sequences):
    (example,) = examples([ROW], template=template)
    first, second = plain_chat(examples.path, MESSAGES[:1], [A]), plain_chat(examples.path, MESSAGES, [A, B])
    assert [read for read, _ in turns(example)] == [first.ids, second.ids]
    assert [examples.tokenizer.decode(ids, skip_special_tokens=True).strip() for _, ids in turns(example)] == ["1", "2"]
    assert [row.images for row in example] == [first.images, second.images][-sequences:]
    assert [image.file for image in example[-1].images] == [A, B]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "<image>One?"}, {"from": "gpt", "value": "1"}], "image": URLS[0]},
        {"prompt": [user("One?")], "completion": [assistant("1")], "images": URLS[:1]},
        {"prompt": "<image>One?", "completion": "1", "image": URLS[0]},
        {"question": "One?", "answer": 1, "image": URLS[0]},
    ],
)
def test_each_format_takes_an_image(examples, row):
    ((found,),) = examples([row])
    want = plain_chat(examples.path, MESSAGES[:1], [A])
    assert (found.prompt_ids, found.images) == (want.ids, want.images)


def test_truncation_keeps_images_whole_and_untrained(examples):
    ((whole,),) = examples([ROW])
    length = len(whole.prompt_ids + whole.response_ids)
    ((row,),) = examples([ROW], f"data.max_length={length - 9}", "data.truncation=left")
    ids, mask = row.prompt_ids + row.response_ids, [False] * len(row.prompt_ids) + row.loss_mask
    places = [place for image in row.images for place in range(image.start, image.end)]
    pad = examples.tokenizer.convert_tokens_to_ids("<|image_pad|>")
    assert len(ids) == length - 9 and places == [place for place, token in enumerate(ids) if token == pad]
    assert len(places) == 6 + 10 and not any(mask[place] for place in places)
    with pytest.raises(DataError, match=r"row 0 .* an image is never cut"):
        examples([ROW], "data.max_length=20", "data.truncation=right")


def test_the_digest_covers_the_images(examples):
    assert examples([ROW]).digest != examples([ROW | {"images": [data_url(picture(3, 12, 8)), URLS[1]]}]).digest


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a", "image": URLS[0]}, "beside a plain text"),
        ({"messages": [user("a"), in_parts("assistant", None, "b")], "image": URLS[0]}, "role is 'assistant'"),
        ({"messages": [user("<|image_pad|>"), assistant("a")], "image": URLS[0]}, "may stand only for an image"),
        (ROW | {"images": [URLS[0], data_url(B[:-40])]}, "image 2 is damaged"),
    ],
)
def test_a_bad_row_is_named(examples, row, cause):
    with pytest.raises(DataError, match=f"row 1 .*{cause}"):
        examples([ROW, row])
