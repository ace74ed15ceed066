"""Writes pictures of circles to count as training data. With no options, it is the data of quickstart_images."""

import argparse

from data_prep.command import Splits, new_parser, run
from data_prep.outputs import Split
from rlcore.data.built_in.shapes import make_splits


def _splits(options: argparse.Namespace) -> Splits:
    splits = make_splits(options.shuffle_pictures)
    return {name: Split(rows, inputs=[f"builtin:shapes/{name}"]) for name, rows in splits.items()}


def main() -> None:
    parser = new_parser("shapes", __doc__)
    parser.add_argument("--shuffle_pictures", action="store_true", help="give each row a random row's picture")
    run(parser, _splits)


if __name__ == "__main__":
    main()
