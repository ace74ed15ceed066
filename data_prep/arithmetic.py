"""Writes sums and differences as training data. With no options, it is the quickstart's."""

import argparse

from data_prep.command import Splits, new_parser, run
from data_prep.outputs import Split
from rlcore.data.built_in.arithmetic import make_splits


def _splits(options: argparse.Namespace) -> Splits:
    splits = make_splits(options.largest, options.test_size, options.seed)
    return {name: Split(rows, inputs=[f"builtin:arithmetic/{name}"]) for name, rows in splits.items()}


def main() -> None:
    parser = new_parser("arithmetic", __doc__)
    parser.add_argument("--largest", type=int, default=49, help="the largest number (default: %(default)s)")
    parser.add_argument("--test_size", type=int, default=128, help="held-out rows (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="picks the held-out rows (default: %(default)s)")
    run(parser, _splits)


if __name__ == "__main__":
    main()
