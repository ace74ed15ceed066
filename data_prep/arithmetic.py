"""Writes sums and differences as training data. With no options, it is the quickstart's."""

from data_prep.command import new_parser, run
from rlcore.data.arithmetic import make_splits


def main() -> None:
    parser = new_parser("arithmetic", __doc__)
    parser.add_argument("--largest", type=int, default=49, help="the largest number (default: %(default)s)")
    parser.add_argument("--test_size", type=int, default=128, help="held-out rows (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="picks the held-out rows (default: %(default)s)")
    run(parser, lambda options: make_splits(options.largest, options.test_size, options.seed))


if __name__ == "__main__":
    main()
