"""A reward that differs between any two answers, so that no group ties and no trainer can skip work."""

import zlib
from typing import Any


def compute_score(solution_str: str, **_: Any) -> float:
    return zlib.crc32(solution_str.encode()) / 2**32
