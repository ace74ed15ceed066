"""Opens data through the `datasets` library: a data set on the Hugging Face hub, or a folder from `save_to_disk`."""

import re
from pathlib import Path
from typing import Any

from rlcore.data.errors import DataError
from rlcore.errors import first_line
from rlcore.paths import absolute

SCHEME = "hub://"
_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[^:/]+))??(?::(?P<split>\w*))?", re.ASCII)
_USUAL_FOLDERS = ("data", "dataset", "datasets")
_HELD_OUT_SPLITS = ("validation", "test")


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form OWNER/NAME[:CONFIG][:SPLIT], and cannot be meant as a path on this machine."""
    if name.startswith(SCHEME):
        return True
    owner = name.partition("/")[0]
    return bool(_NAME.fullmatch(name)) and owner not in _USUAL_FOLDERS and not absolute(owner).exists()


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def locate_on_hub(name: str, held_out: bool) -> str:
    """Downloads a data set, and returns its location with the split spelled out."""
    repository, config, split = _parts(name)
    splits = _load(repository, config)
    if not split:
        wanted = _HELD_OUT_SPLITS if held_out else ("train",)
        split = next((each for each in wanted if each in splits), "")
    if split not in splits:
        problem = f"no split {split!r}" if split else f"no split for {'evaluation' if held_out else 'training'}"
        prefix = ":".join(filter(None, [repository, config]))
        raise DataError(
            f"{prefix} has {problem}. Its splits are {', '.join(splits)}. "
            f"Name one, as in {prefix}:{next(iter(splits))}."
        )
    return SCHEME + ":".join(filter(None, [repository, config, split]))


def open_dataset(location: str) -> Any:
    """Takes a location from `locate_on_hub`, or a folder."""
    import datasets  # imported late, since that takes a second

    if location.startswith(SCHEME):
        repository, config, split = _parts(location)
        return _load(repository, config)[split]
    if (Path(location) / "dataset_dict.json").is_file():
        raise DataError(f"{location} holds several splits. Name the folder of one, such as {location}/train.")
    try:
        return datasets.load_from_disk(location)
    except Exception as error:  # the library passes on the errors of Arrow and of JSON
        raise DataError(f"{location} cannot be read as a saved data set: {first_line(error)}") from error


def _parts(name: str) -> tuple[str, str | None, str]:
    match = _NAME.fullmatch(name.removeprefix(SCHEME))
    if not match:
        raise DataError(
            f"{name} is not a data set's name. Write OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT."
        )
    return match["repository"], match["config"], match["split"] or ""


def _load(repository: str, config: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset(repository, config)
    except Exception as error:  # the hub's client passes on its HTTP library's errors as well as its own
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise DataError(
            f"There is no data at {absolute(repository)}, and the Hugging Face hub does not give the data set "
            f"{repository}: {cause}\nA data set with several configs is named as OWNER/NAME:CONFIG:SPLIT."
        ) from error
