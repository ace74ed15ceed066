"""Shows data as a run would see it: prompts, token lengths, duplicates, overlap, and the reward on its answers."""

import argparse
import signal
import sys
from collections.abc import Iterator
from itertools import islice

from data_prep.command import whole_number
from data_prep.inspection import report
from data_prep.inspection.fingerprints import fingerprint
from data_prep.inspection.launch import read_settings
from data_prep.inspection.own_answers import OwnAnswers
from data_prep.inspection.survey import Survey
from data_prep.terminal import ArgumentParser, reporting_errors, say
from rlcore.coded_warning import CodedWarning
from rlcore.data.files import find_files
from rlcore.data.rows import read_rows
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import UserError
from rlcore.images.store import with_image_sizes
from rlcore.settings.overrides import is_override
from rlcore.settings.schema import Settings


def inspect(settings: Settings, options: argparse.Namespace) -> Iterator[str]:
    data = settings.data
    training = find_files(data.train_files)
    validation = find_files(data.val_files, held_out=True)
    if not training and not validation:
        raise UserError("Give a data file, or data.train_files=FILE.")
    columns: set[str] = set()
    if settings.custom_reward_function.path or settings.trainer.plugins:
        columns = {name for row in read_rows([*training, *validation], data) for name in row.columns}
    answers = OwnAnswers(settings, columns)
    chat_tokenizer = _open_chat_tokenizer(settings)
    unused = chat_tokenizer.unused_template_options() if chat_tokenizer else []
    if unused:
        warning = CodedWarning(
            "unused_template_kwargs",
            f"data.apply_chat_template_kwargs sets {unused[0]}, which this model's chat template does not read.",
        )
        yield f"Warning: {warning}\n"
    held_out = {fingerprint(row.question) for row in read_rows(validation, data)}
    for title, files, others in (("Data", training, held_out), ("Validation data", validation, set())):
        if not files:
            continue
        listing = ", ".join(files[:3])
        if len(files) > 3:
            listing += f" and {len(files) - 3:,} more"
        yield f"== {title}: {listing}"
        for row in with_image_sizes(islice(read_rows(files, data), options.show)):
            yield from report.prompt(row, chat_tokenizer, data)
        survey = Survey(data, chat_tokenizer, answers, options.check)
        survey.read(with_image_sizes(islice(read_rows(files, data), options.max_rows)), others, _show_progress)
        if not survey.sources:
            raise UserError(f"No row was read from {', '.join(files)}.")
        if survey.sources.total() == options.max_rows:
            yield f"\nStopped at --max_rows {options.max_rows}."
        yield from report.sources(survey, answers)
        yield from report.images(survey)
        yield from report.lengths(survey, data)
        yield from report.prompts(survey, bool(others))
        yield from report.own_answers(survey, answers)
        yield ""


def _open_chat_tokenizer(settings: Settings) -> ChatTokenizer | None:
    model = settings.actor_rollout_ref.model
    if not (model.path or model.tokenizer_path):
        return None
    from rlcore.pretrained import open_tokenizer  # transformers takes seconds to import

    return ChatTokenizer(open_tokenizer(model), settings.data, model)


def _show_progress(rows: int) -> None:
    if sys.stderr.isatty() and rows > 10_000:
        print(f"{rows:,} rows read", end="\r", file=sys.stderr)


def main() -> None:
    parser = ArgumentParser(prog="python -m data_prep.inspect", description=__doc__)
    add = parser.add_argument
    add("inputs", nargs="*", metavar="FILE|KEY=VALUE", help="data files, folders or globs, and the trainer's settings")
    add("--config-name", default="ppo_trainer", metavar="RECIPE", help="start from a built-in recipe's settings")
    add("--model", help="a folder or a name on the hub. No weights are opened")
    add("--val_files", action="append", metavar="FILE", help="validation data; give the flag again for more")
    add("--max_prompt_length", metavar="TOKENS", help="as data.max_prompt_length")
    add("--show", type=whole_number, default=1, metavar="N", help="prompts to print (default: %(default)s)")
    add("--check", type=whole_number, default=1000, metavar="N", help="own answers to try (default: %(default)s)")
    add("--max_rows", type=whole_number, metavar="N", help="read only the first rows (default: all)")
    options = parser.parse_intermixed_args()
    flags = {
        "data.train_files": [text for text in options.inputs if not is_override(text)] or None,
        "data.val_files": options.val_files,
        "data.max_prompt_length": options.max_prompt_length,
        "actor_rollout_ref.model.path": options.model,
    }
    with reporting_errors():
        settings = read_settings(options.config_name, list(filter(is_override, options.inputs)), flags)
        for line in inspect(settings, options):
            say(line)


if __name__ == "__main__":
    # End quietly under `| head`, and on Ctrl-C, which the scorer would take for a failed grade.
    for number in (signal.SIGPIPE, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    main()
