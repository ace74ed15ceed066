"""Which rewards get a row's images."""

import pickle
from functools import partial
from unittest import mock

import pytest
from PIL import Image

from rlcore.images.sources import load_image
from rlcore.rewards.arguments import Arguments
from rlcore.rewards.trl_form import TrlArguments
from rlcore.types import Response
from tests.support.modeling.image_models import picture
from tests.support.reward_pools import grade_groups, open_pool, outcomes
from workers.reward import handle

IMAGE = load_image(picture(0, 5, 3), None)
RESPONSE = Response("a", "task", "1", columns={"prompt": [], "image": IMAGE.mark}, images=(IMAGE.unplaced,))


class Judge:
    def __call__(self, completions, **columns):
        return [columns.get(name) for name in ("image", "other")]


@pytest.mark.parametrize(
    ("reward", "asks"),
    [
        (lambda completions, image, **_: None, True),
        (lambda completions, **columns: columns["image"], True),
        (lambda completions, **columns: [columns["image"][n] for n in completions], True),
        (partial(lambda completions, scale, **columns: columns["image"], scale=2), True),
        (Judge(), True),
        (lambda completions, **columns: None, False),
    ],
)
def test_a_reward_in_trls_form_gets_pictures_if_it_names_their_column(reward, asks):
    arguments = TrlArguments(reward, {}, ["image"])
    (given,) = arguments.build([RESPONSE])[1]["image"]
    assert ("image" in arguments.asked_columns) == asks
    assert isinstance(given, Image.Image) and given.size == (5, 3) if asks else given == IMAGE.mark


def test_a_reward_in_verls_form_gets_pictures_by_the_columns_name():
    arguments = Arguments(lambda solution_str, image: None, "reward", "naive", {}, ["image"])
    assert arguments.build([RESPONSE])[1]["image"].size == (5, 3)
    assert not Arguments(lambda solution_str, **_: None, "reward", "naive", {}, ["image"]).asked_columns


@pytest.mark.slow
@pytest.mark.parametrize(("returned", "score"), [("columns['image'][0].width", 5), ("len(columns) > 0", 1)])
def test_a_file_goes_only_to_a_reward_process_that_asks_for_it(tmp_path, returned, score):
    source = f"def compute_score(completions, **columns):\n    return [float({returned})]\n"
    with (
        open_pool(tmp_path, source, columns=["image"]) as pool,
        mock.patch.object(handle, "encode", wraps=handle.encode) as encode,
    ):
        assert outcomes(grade_groups(pool, [RESPONSE])) == [score]
    assert any(IMAGE.file in pickle.dumps(call.args) for call in encode.call_args_list) == ("image" in returned)
