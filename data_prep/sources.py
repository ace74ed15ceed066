"""Finds a public data set's files, on the Hugging Face hub or on this machine."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download

from data_prep.command import new_parser, output_path, protect
from rlcore.data.files import data_files_among, find_files
from rlcore.data.formats.columns import Columns
from rlcore.errors import UserError, first_line
from rlcore.paths import absolute

_SHARD = re.compile(r"-\d+-of-\d+")


def source_parser(name: str, description: str | None, folder: str | None = None) -> argparse.ArgumentParser:
    parser = new_parser(name, description, folder)
    parser.add_argument(
        "--local_dataset_path",
        metavar="PATH",
        help="read a file, a folder of files or a copy of the hub's repository, and not the hub",
    )
    return parser


@dataclass(frozen=True)
class Source:
    repository: str
    hub_file: str  # it may hold {split}
    splits: tuple[str, ...]
    columns: Columns

    def find(self, options: argparse.Namespace) -> dict[str, list[str]]:
        """Returns the files of each split, downloading them unless `--local_dataset_path` is given."""
        given = options.local_dataset_path
        if given is None:
            return {split: [self._download(split)] for split in self.splits}
        if not given:
            raise UserError("--local_dataset_path is empty. Give a file or a folder, or leave it out.")
        if absolute(given).is_dir():
            found = {split: self._in_folder(absolute(given), split, options) for split in self.splits}
        else:
            found = self._by_split(find_files([given]))
        protect([file for files in found.values() for file in files], options, found)
        return found

    def _download(self, split: str) -> str:
        try:
            return hf_hub_download(self.repository, self.hub_file.format(split=split), repo_type="dataset")
        except Exception as error:  # the hub's client passes on its HTTP library's errors as well as its own
            raise UserError(
                f"Cannot download {self.repository} from the Hugging Face hub: {first_line(error)}\n"
                "Give a copy of it with --local_dataset_path."
            ) from error

    def _by_split(self, files: list[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for file in files:
            splits = [split for split in self.splits if self._may_hold(Path(file), split)]
            if len(splits) != 1:
                raise UserError(
                    f"The name of {file} must say which split it is: {' or '.join(self.splits)}. Rename it."
                )
            found.setdefault(splits[0], []).append(file)
        return found

    def _in_folder(self, folder: Path, split: str, options: argparse.Namespace) -> list[str]:
        copy = folder / self.hub_file.format(split=split)
        if copy.is_file():
            return [str(copy)]
        files = [file for file in data_files_among(folder.glob("*")) if self._may_hold(file, split)]
        files = [file for file in files if file != output_path(options, split)] or files  # skip earlier output
        files = [file for file in files if file.stem == split] or files  # train, and not train_socratic
        if not files:
            raise UserError(
                f"{folder} has neither {copy.relative_to(folder)} nor a data file such as {split}.jsonl. "
                "Correct --local_dataset_path."
            )
        if len({_SHARD.sub("", file.name) for file in files}) > 1:
            raise UserError(
                f"{folder} has several files that could be the {split} split: {', '.join(f.name for f in files)}.\n"
                "Give one with --local_dataset_path, or a quoted glob for several."
            )
        return [str(file) for file in files]

    def _may_hold(self, file: Path, split: str) -> bool:
        return len(self.splits) == 1 or split in re.split("[^a-z]+", file.stem.lower())
