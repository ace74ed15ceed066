"""Reads data that is in memory: a list of dicts, a pandas DataFrame or a `datasets.Dataset`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from rlcore.data.errors import DataError
from rlcore.data.formats.columns import require_distinct
from rlcore.data.formats.nesting import MAX_DEPTH, too_deep
from rlcore.images.decoding import BadImage, encode_image

_FORMS = "a path, a hub name, a list of dicts, a pandas DataFrame or a datasets.Dataset"


def records_of(data: Any, name: str) -> Iterator[Any]:
    """Yields the rows as plain Python values. `name` is what errors call the data."""
    pandas = sys.modules.get("pandas")  # a caller that has such an object has imported its library
    datasets = sys.modules.get("datasets")
    rows: Any
    if pandas and isinstance(data, pandas.DataFrame):
        columns = list(map(str, data.columns))
        require_distinct(name, columns)
        rows = (dict(zip(columns, row, strict=True)) for row in data.itertuples(index=False, name=None))
    elif datasets and isinstance(data, datasets.Dataset):
        at_once = 4 if _media_features(data.features) else 256
        rows = (row for batch in _transformed(data).iter(at_once) for row in _rows_of_batch(batch))
    elif datasets and isinstance(data, datasets.DatasetDict):
        raise DataError(f"{name} has the splits {', '.join(map(str, data))}. Give one of them, as in data['train'].")
    elif isinstance(data, Sequence) and not isinstance(data, bytes):
        rows = data
    else:
        raise DataError(f"{name} must be {_FORMS}, and is a {type(data).__name__}.")
    for number, row in enumerate(rows):
        yield _plain(row, f"{name}, row {number}", depth=0)


def _transformed(dataset: Any) -> Any:
    """Keeps a transform of the user's, and drops a format such as torch's, which only changes the types.

    Without a transform, images come as they are stored. The library would decode them, and download any at a URL.
    """
    if dataset.format["type"] == "custom":
        return dataset
    copy = dataset.with_format(None)
    for feature in _media_features(copy.info.features):
        feature.decode = False
    return copy


def _media_features(feature: Any) -> list[Any]:
    if isinstance(feature, dict | list):
        inner = feature.values() if isinstance(feature, dict) else feature
        return [found for each in inner for found in _media_features(each)]
    if hasattr(feature, "feature"):
        return _media_features(feature.feature)
    return [feature] if type(feature).__name__ in ("Image", "Audio", "Video") else []


def _rows_of_batch(batch: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def _plain(value: Any, where: str, depth: int) -> Any:
    """Copies a value, with lists for arrays, and None for each of the ways in which pandas marks an empty cell."""
    if depth > MAX_DEPTH:
        raise too_deep(where)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Image.Image):
        try:
            return {"bytes": encode_image(value), "path": None}
        except BadImage as error:
            raise DataError(f"{where}: an image {error}.") from None
    if isinstance(value, Mapping):
        others = [name for name in value if not isinstance(name, str)]
        if others and (depth == 0 or len(others) < len(value)):  # a cell may be a dict with numbers for all its keys
            raise DataError(f"{where} has the key {others[0]!r} among its names. Make it a string.")
        return {name: _plain(entry, where, depth + 1) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry, where, depth + 1) for entry in value]
    is_missing = type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value)
    return None if is_missing else value
