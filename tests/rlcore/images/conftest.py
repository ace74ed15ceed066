import pytest

from tests.support.modeling.image_models import save_image_model
from tests.support.modeling.vision_models import VISION_ARCHITECTURES


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {name: save_image_model(tmp_path_factory.mktemp(name), name) for name in VISION_ARCHITECTURES}
