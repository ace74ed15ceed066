"""Public data from other repositories. It is kept beside the checkout, and not in it."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "shared/data"


def shared_data(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return FOLDER / name
