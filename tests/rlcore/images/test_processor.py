import random

import pytest
import torch

from rlcore.errors import UserError
from rlcore.images.decoding import BadImage
from rlcore.images.processor import ImageProcessor
from rlcore.settings.schema.roles import ModelSettings
from tests.support.modeling.image_models import picture, plain_prompt
from tests.support.modeling.models import open_plain, save_model
from tests.support.modeling.vision_models import VISION_ARCHITECTURES


@pytest.mark.parametrize("architecture", VISION_ARCHITECTURES)
def test_the_tower_gives_one_embedding_for_each_placeholder(models, architecture):
    path, file = models[architecture], picture(0, 21, 9)
    processor, model = ImageProcessor(ModelSettings(path=path), {}), open_plain(path)
    features = model.get_image_features(**processor.pixel_inputs(file)).pooler_output
    count = sum(part.reshape(-1, part.shape[-1]).shape[0] for part in features)
    assert count == processor.tokens(21, 9).count(processor.image_token_id)
    prompt = plain_prompt(path, "a<image>b<image>", [file, picture(1)])
    assert model(**prompt.forward_arguments([5, 6])).logits.shape[1] == len(prompt.ids) + 2


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("qwen2_5_vl", {}),
        ("qwen3_vl", {"max_pixels": 900}),
        ("qwen3_5", {"size": {"shortest_edge": 200, "longest_edge": 500}}),
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 20}}),
        ("idefics3", {"do_resize": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_tokens_and_pixels_are_those_of_the_models_processor(models, architecture, options):
    processor, rng = ImageProcessor(ModelSettings(path=models[architecture]), options), random.Random(0)
    for seed in range(25):
        width, height = rng.randint(2, 40), rng.randint(2, 40)
        file = picture(seed, width, height)
        plain = plain_prompt(models[architecture], "<image>", [file], **options)
        assert list(processor.tokens(width, height)) == plain.ids[plain.images[0].start : plain.images[0].end]
        for name, values in processor.pixel_inputs(file).items():
            assert torch.equal(values, plain.processed[name])


@pytest.mark.parametrize(
    ("architecture", "options", "cause"),
    [
        ("qwen3_vl", {"max_pixel": 9}, "Did you mean max_pixels"),
        ("qwen3_vl", {"max_pixels": "many"}, "positive whole numbers"),
        ("qwen3_vl", {"size": 5}, "size must be a mapping"),
        ("qwen3_vl", {"patch_size": 4}, "vision tower needs 2"),
        ("qwen3_vl", {"do_normalize": "yes"}, "do_normalize"),
        ("idefics3", {"max_pixels": 9}, "max_pixels is not an option"),
        ("idefics3", {"image_seq_len": 9}, "vision tower needs 4"),
    ],
)
def test_an_option_that_cannot_work_is_refused(models, architecture, options, cause):
    with pytest.raises(UserError, match=cause):
        ImageProcessor(ModelSettings(path=models[architecture]), options)


def test_a_model_that_takes_no_images_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="is a llama model"):
        ImageProcessor(ModelSettings(path=save_model(tmp_path)), {})


def test_a_shape_that_the_processor_refuses_is_a_bad_image(models):
    with pytest.raises(BadImage, match="aspect ratio"):
        ImageProcessor(ModelSettings(path=models["qwen3_vl"]), {}).tokens(1000, 2)
