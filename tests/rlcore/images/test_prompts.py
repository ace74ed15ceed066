"""From each way of storing images to a task, which must have what transformers' own processor gives."""

import csv
import io
import json
import os
import tracemalloc

import datasets
import pytest
import torch
from PIL import Image

from rlcore.data.files import find_files
from rlcore.data.prompts import PromptSet
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import UserError
from rlcore.pretrained import open_tokenizer
from rlcore.settings.schema.data import DataSettings
from rlcore.settings.schema.roles import ModelSettings
from rlcore.user_code.provided import SCHEME, providing
from tests.data_prep.files import save
from tests.support.modeling.image_models import (
    data_url,
    in_parts,
    picture,
    plain_chat,
    plain_prompt,
    save_with_real_template,
)

A, B = picture(1, 12, 8), picture(2, 8, 20)
IMAGE = {"type": "image"}


def user(*content):
    if len(content) == 1 and isinstance(content[0], str):
        return [{"role": "user", "content": content[0]}]
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return [{"role": "user", "content": parts}]


def open_prompts(path, location, **settings):
    data, model = DataSettings(**settings), ModelSettings(path=path)
    chat_tokenizer = ChatTokenizer(open_tokenizer(model), data, model)
    prompts = PromptSet(find_files([str(location)]), chat_tokenizer, data)
    if chat_tokenizer.placeholders:
        prompts.refuse_stray_placeholders(chat_tokenizer.placeholders)
    return prompts


@pytest.fixture
def load(models, tmp_path):
    (tmp_path / "a.png").write_bytes(A)
    (tmp_path / "b c.png").write_bytes(B)

    def load(*rows, ending="jsonl", model="qwen3_vl", **settings):
        return open_prompts(models[model], save(tmp_path / f"rows.{ending}", list(rows)), **settings)

    return load


def assert_is(task, path, text, files, **options):
    want = plain_prompt(path, text, files, **options)
    assert task.prompt_ids == want.ids and task.images == want.images
    assert [image.file for image in task.images] == files
    json.dumps([task.columns, task.messages, task.question])  # so they hold no file


TWO = user("x<image>y<image>z")
LAYOUTS = {
    "bytes": ("parquet", {"prompt": TWO, "images": [A, B]}),
    "records": ("parquet", {"prompt": TWO, "images": [{"bytes": A, "path": "lost.png"}, {"path": "b c.png"}]}),
    "verl's records": ("jsonl", {"prompt": TWO, "images": [{"image": "a.png"}, {"image": "file://b%20c.png"}]}),
    "paths and URLs": ("jsonl", {"prompt": TWO, "Images": ["a.png", data_url(B)]}),
    "a plain string": ("jsonl", {"prompt": "x<image>y<image>z", "pictures": ["a.png", "b c.png"]}),
    "open parts": ("parquet", {"prompt": user("x", IMAGE, "y", IMAGE | {"index": 1}, "z"), "images": [A, B]}),
    "filled parts": ("parquet", {"prompt": user("x", IMAGE | {"image": A}, "y", IMAGE | {"path": "b c.png"}, "z")}),
    "OpenAI's part and an open one": (
        "jsonl",
        {
            "prompt": user("x", {"type": "image_url", "image_url": {"url": data_url(A)}}, "y", IMAGE, "z"),
            "image": "b c.png",
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_processors_tokens(load, models, layout):
    ending, row = LAYOUTS[layout]
    prompts = load(row, ending=ending, image_key="pictures")
    assert_is(prompts[0], models["qwen3_vl"], "u:x<image>y<image>z a:", [A, B])


@pytest.mark.parametrize(
    ("model", "options"), [("qwen2_5_vl", {"size": {"shortest_edge": 16, "longest_edge": 64}}), ("idefics3", {})]
)
def test_rows_with_and_without_images_mix(load, models, model, options):
    rows = [
        {"prompt": user("q"), "images": []},
        {"prompt": TWO, "images": [A, A]},
        {"prompt": user("q"), "images": [B]},
    ]
    prompts = load(*rows, ending="parquet", model=model, mm_processor_kwargs=options)
    for task, text, files in zip(prompts, ["q", "x<image>y<image>z", "<image>q"], [[], [A, A], [B]], strict=True):
        assert_is(task, models[model], f"u:{text} a:", files, **options)
    lengths = [image.end - image.start for task in prompts for image in task.images]
    counts = prompts.image_counts
    assert (counts.rows, counts.tokens, counts.most_tokens, counts.most_in_row) == (2, sum(lengths), max(lengths), 2)


@pytest.mark.parametrize("template", ["qwen2_5_vl", "qwen3_vl", "qwen3_5_think", "idefics3", "smolvlm"])
def test_a_published_template_gets_images_as_parts(tmp_path, template):
    path = save_with_real_template(tmp_path / "model", template)
    stored = [{"role": "system", "content": "Be brief."}, *user("<image>And\n<image> this?")]
    row = {"prompt": stored, "images": [data_url(A), data_url(B)]}
    (task,) = open_prompts(path, save(tmp_path / "rows.jsonl", [row]))
    want = plain_chat(path, [in_parts("system", "Be brief."), in_parts("user", None, "And\n", None, " this?")], [A, B])
    assert (task.prompt_ids, task.images) == (want.ids, want.images)


def test_a_csv_cell_has_a_path_or_a_list(load, models, tmp_path):
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([["prompt", "images"], ["q", "a.png"], ["q", '["a.png", "b c.png"]']])
    first, second = open_prompts(models["qwen3_vl"], tmp_path / "rows.csv")
    assert_is(first, models["qwen3_vl"], "u:<image>q a:", [A])
    assert_is(second, models["qwen3_vl"], "u:<image><image>q a:", [A, B])


def test_data_in_memory_may_hold_pillow_images(models):
    path, opened = models["qwen3_vl"], Image.open(io.BytesIO(A))
    features = datasets.Features({"prompt": datasets.Value("string"), "images": datasets.List(datasets.Image())})
    dataset = datasets.Dataset.from_list([{"prompt": "q", "images": [{"bytes": A, "path": None}]}], features)
    with providing({f"{SCHEME}list": [{"prompt": "q", "image": opened}], f"{SCHEME}dataset": dataset}):
        (of_list,), (of_dataset,) = (open_prompts(path, f"{SCHEME}{name}") for name in ("list", "dataset"))
    assert_is(of_dataset, path, "u:<image>q a:", [A])
    assert isinstance(dataset[0]["images"][0], Image.Image)  # the user's own object still decodes
    assert of_list.prompt_ids == of_dataset.prompt_ids
    assert Image.open(io.BytesIO(of_list.images[0].file)).tobytes() == opened.tobytes()


def test_a_tensor_is_refused_as_an_image(models):
    with (
        providing({f"{SCHEME}list": [{"prompt": "q", "image": torch.zeros(3, 8, 8)}]}),
        pytest.raises(UserError, match=r"(?s)row 0 .*must be a path"),
    ):
        open_prompts(models["qwen3_vl"], f"{SCHEME}list")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": TWO, "images": ["a.png"]}, "place for 2 of the row's images, and the image column has 1"),
        ({"prompt": user("<image>"), "images": ["a.png"] * 2}, "place for 1 .* has 2"),
        ({"prompt": user(IMAGE, "q")}, "place for 1 .* has 0"),
        ({"prompt": user("<image>q"), "images": []}, "the row has no image"),
        ({"prompt": user("<image:0123456789abcdef>")}, "the row has no image"),
        ({"prompt": user("<image:0123456789abcdef>"), "image": "a.png"}, "no such image"),
        ({"prompt": user("a<|image_pad|>")}, r"token <\|image_pad\|>"),
        ({"prompt": user("<|image_pad|>"), "image": "a.png"}, r"token <\|image_pad\|>"),
        ({"prompt": user("<|video_pad|>"), "image": "a.png"}, r"token <\|video_pad\|>"),
        ({"image": data_url(A[:-40])}, "image 1 is damaged"),
        ({"image": "rows.jsonl"}, r"image 1, .*rows\.jsonl, is damaged"),
        ({"images": ["a.png", "lost.png"]}, "image 2 in the column 'images' is missing"),
        ({"images": ["a.png", None]}, "image 2 in the column 'images' is None"),
        ({"image": "."}, "is missing"),
        ({"image": "x" * 5000}, "is missing"),
        ({"image": 7}, "must be a path"),
        ({"image": "data:image/png;base64,@"}, "not valid base64"),
        ({"image": "https://name:secret@example.invalid/a.png"}, "at https://example.invalid, and nothing is down"),
        ({"image": {"image": "a.png", "max_pixels": 99}}, "max_pixels=99.*mm_processor_kwargs"),
        ({"image": data_url(picture(0, 900, 2))}, "aspect ratio"),
        ({"image": "a.png", "images": ["a.png"]}, "columns 'image' and 'images'"),
        ({"image": "lost.png", "images": ["a.png"]}, "columns 'image' and 'images'"),
        ({"image": data_url(A).partition(",")[2]}, "is bare base64"),
        ({"prompt": user(IMAGE | {"index": 1}, IMAGE), "images": ["a.png"] * 2}, "index=1"),
        ({"prompt": [{"role": "assistant", "content": "<image>"}, *user("q")], "image": "a.png"}, "role is 'assis"),
        ({"videos": ["a.mp4"]}, "videos and audio are not supported"),
        ({"prompt": user({"type": "input_audio", "input_audio": {}}, "q")}, "videos and audio are not supported"),
    ],
)
def test_a_bad_row_is_named(load, row, cause):
    with pytest.raises(UserError, match=rf"rows\.jsonl, row 1 .*{cause}"):
        load({"prompt": "q", "image": "a.png"}, {"prompt": "q"} | row)


def test_settings_that_do_not_fit_the_model_are_refused(load, models, tmp_path):
    row = {"prompt": "q", "image": "a.png"}
    assert load(row, image_patch_size=2)[0].images
    with pytest.raises(UserError, match="image_patch_size is 14"):
        load(row, image_patch_size=14)
    with pytest.raises(UserError, match="for 0 of the 1 images"):
        load(row, apply_chat_template_kwargs={"chat_template": "{{ messages[0].content }}"})


def test_without_images_the_tag_and_the_placeholder_are_text(load):
    prompts = load({"prompt": user("<image><|image_pad|>"), "images": []})
    assert not prompts[0].images and prompts.first_empty_slot.row == 0


@pytest.mark.parametrize("side", ["left", "middle", "right"])
@pytest.mark.parametrize("model", ["qwen3_vl", "idefics3"])
def test_truncation_removes_only_text(load, side, model):
    row = {"prompt": user("cdefgh<image>ijklmn<image>opqrst"), "images": ["a.png", "b c.png"]}
    (whole,) = load(row, model=model)
    limit = len(whole.prompt_ids) - 14
    (task,) = load(row, model=model, max_prompt_length=limit, truncation=side)
    assert len(task.prompt_ids) == limit
    for before, after in zip(whole.images, task.images, strict=True):
        assert task.prompt_ids[after.start - 1 : after.end + 1] == whole.prompt_ids[before.start - 1 : before.end + 1]
    assert (task.prompt_ids[:2] == whole.prompt_ids[:2]) == (side != "left")
    assert (task.prompt_ids[-2:] == whole.prompt_ids[-2:]) == (side != "right")


def test_a_prompts_length_counts_its_images(load):
    rows = [{"prompt": "q", "image": "b c.png"}, {"prompt": "q", "image": "a.png"}]
    longer, shorter = (len(task.prompt_ids) for task in load(*rows))
    kept = load(*rows, max_prompt_length=shorter, filter_overlong_prompts=True)
    assert kept.kept.tolist() == [1] and kept.image_counts.images == 1
    with pytest.raises(UserError, match=f"row 0 .* has {longer} tokens, 10 of them for images"):
        load(*rows, max_prompt_length=shorter)
    with pytest.raises(UserError, match=r"row 0 .* an image is never cut"):
        load(*rows, max_prompt_length=12, truncation="left")


def test_the_digest_follows_an_images_content_and_not_its_place(load, tmp_path):
    prompts = load({"prompt": "q", "image": "a.png"})
    assert load({"prompt": "q", "image": data_url(A)}).digest == prompts.digest
    (tmp_path / "a.png").write_bytes(picture(3, 12, 8))
    assert load({"prompt": "q", "image": "a.png"}).digest != prompts.digest
    with pytest.raises(UserError, match=r"row 0 .* has changed since the data was read"):
        prompts[0]


@pytest.mark.parametrize("is_embedded", [True, False])
def test_the_images_are_never_all_in_memory(load, models, tmp_path, is_embedded):
    files = [A + os.urandom(200_000) for _ in range(300)]  # a decoder ignores what follows the picture
    for number, file in enumerate(files):
        (tmp_path / f"{number}.png").write_bytes(file)
    images = files if is_embedded else [f"{number}.png" for number in range(len(files))]
    path = save(tmp_path / "many.parquet", [{"prompt": "q", "image": image} for image in images])
    load({"prompt": "q", "image": "a.png"})  # imports what the measured call needs
    tracemalloc.start()
    try:
        assert open_prompts(models["qwen3_vl"], path)[299].images[0].file == files[-1]
        assert tracemalloc.get_traced_memory()[1] < sum(map(len, files)) / 4
    finally:
        tracemalloc.stop()
