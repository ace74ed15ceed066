"""Writes a model's responses to a file of prompts. The output has the input's columns and a list `responses`."""

from rlcore.paths import absolute
from trainer.api.jobs import start_generation
from trainer.command_line import exit_on_error_or_interrupt, inference_parser, split_arguments
from trainer.evaluation.requests import generation_request
from trainer.process import as_command


def main() -> None:
    parser = inference_parser("generate", "MODEL DATA... --output FILE", __doc__)
    parser.add_argument("--output", required=True, type=absolute, metavar="FILE", help="ends in .jsonl or .parquet")
    options = parser.parse_intermixed_args()
    with exit_on_error_or_interrupt():
        paths, values = split_arguments(options.arguments)
        request = generation_request(
            model=paths[0] if paths else None,
            data=paths[1:],
            output=options.output,
            n=options.n,
            values=values,
            overwrite=options.overwrite,
        )
        start_generation(request, as_command)


if __name__ == "__main__":
    main()
