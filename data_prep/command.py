"""The flags and the output step that all commands that write data share."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from data_prep.outputs import Split, write_outputs
from data_prep.terminal import ArgumentParser, counted, reporting_errors, say
from rlcore.errors import UserError
from rlcore.paths import absolute

Record = dict[str, Any]
Splits = dict[str, Split]


def new_parser(name: str, description: str | None, folder: str | None = None) -> argparse.ArgumentParser:
    """Returns a parser with the shared flags.

    The default output is ~/data/`folder`, or ~/data/`name`. `{flag}` in `folder` is replaced by that flag's value.
    """
    parser = ArgumentParser(prog=f"python -m data_prep.{name}", description=description)
    parser.set_defaults(default_folder=f"~/data/{folder or name}")
    parser.add_argument(
        "--local_save_dir",
        "--local_dir",
        metavar="FOLDER",
        help=f"where the parquet files go (default: {parser.get_default('default_folder')})",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files there that were made from other data")
    parser.add_argument("--hdfs_dir", help=argparse.SUPPRESS)
    return parser


def run(parser: argparse.ArgumentParser, make_splits: Callable[[argparse.Namespace], Splits]) -> Splits:
    options = parser.parse_args()
    with reporting_errors():
        if options.hdfs_dir:
            raise UserError("--hdfs_dir is not supported. Leave it out, and copy the files to HDFS afterwards.")
        if options.local_save_dir == "" or "://" in (options.local_save_dir or ""):
            raise UserError(f"--local_save_dir must be a folder on this machine, and is {options.local_save_dir!r}.")
        splits = make_splits(options)
        outputs = {output_path(options, name): split for name, split in splits.items()}
        write_outputs(outputs, overwrite=options.overwrite)
        for path, split in outputs.items():
            say(f"{path}: {counted(len(split.rows), 'row')}")
    for name in {"train", "test"} - splits.keys():
        if output_path(options, name).exists():
            say(f"{output_path(options, name)} was there already, and is unchanged.")
    return splits


def output_path(options: argparse.Namespace, split: str) -> Path:
    return _folder(options) / f"{split}.parquet"


def protect(inputs: Iterable[str], options: argparse.Namespace, splits: Iterable[str]) -> None:
    """Refuses to write over an input, under any of its names."""
    outputs = {output_path(options, split).resolve() for split in splits}
    for file in inputs:
        if Path(file).resolve() in outputs:
            raise UserError(f"{file} is an input, and would be overwritten. Choose another --local_save_dir.")


def whole_number(text: str) -> int:
    """Parses a flag's value as a non-negative integer."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 0 or more")
    return int(text)


def _folder(options: argparse.Namespace) -> Path:
    return absolute(options.local_save_dir or options.default_folder.format_map(vars(options)))
