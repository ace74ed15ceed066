"""Grades a model's answers to some data: mean@k, pass@k and majority vote, with standard errors."""

from rlcore.paths import absolute
from trainer.api.jobs import start_evaluation
from trainer.command_line import exit_on_error_or_interrupt, inference_parser, split_arguments
from trainer.evaluation.requests import evaluation_request
from trainer.process import as_command


def main() -> None:
    parser = inference_parser("evaluate", "MODEL DATA... --output DIR", __doc__)
    parser.add_argument(
        "--output", required=True, type=absolute, metavar="DIR", help="gets metrics.json and samples.jsonl"
    )
    parser.add_argument(
        "--compare", metavar="BASELINE", help="another model, or an earlier evaluation's folder, for a paired test"
    )
    parser.add_argument(
        "--responses",
        metavar="PATH",
        help="in place of MODEL and DATA: grade an earlier evaluation's folder, or a file with a column `responses`",
    )
    options = parser.parse_intermixed_args()
    with exit_on_error_or_interrupt():
        paths, values = split_arguments(options.arguments)
        request = evaluation_request(
            model=paths[0] if paths else None,
            data=paths[1:],
            output=options.output,
            n=options.n,
            values=values,
            compare=options.compare,
            responses=options.responses,
            overwrite=options.overwrite,
        )
        start_evaluation(request, as_command)


if __name__ == "__main__":
    main()
