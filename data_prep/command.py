"""What the data commands share."""

import argparse
from collections.abc import Callable
from typing import Any

from rlcore.data.files import write_splits
from rlcore.errors import exit_on_user_error


def run(
    parser: argparse.ArgumentParser, name: str, make_splits: Callable[[argparse.Namespace], dict[str, Any]]
) -> None:
    parser.add_argument(
        "--local_save_dir",
        "--local_dir",
        default=f"~/data/{name}",
        metavar="FOLDER",
        help="where train.parquet and test.parquet go (default: %(default)s)",
    )
    arguments = parser.parse_args()
    with exit_on_user_error():
        for path, rows in write_splits(arguments.local_save_dir, make_splits(arguments)).items():
            print(f"{path}: {rows:,} rows")
