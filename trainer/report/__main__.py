"""Writes a run's report, or one that compares several runs."""

import argparse
from pathlib import Path

from rlcore.errors import UserError, exit_on_user_error
from rlcore.paths import absolute
from trainer.observability.console import Console
from trainer.report.page import MOST_RUNS, REPORT, write_report
from trainer.report.record import read_runs
from trainer.report.verdict import comparison, verdict


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.report", description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=absolute, help="a run folder")
    parser.add_argument("-o", "--output", type=absolute, help=f"default: {REPORT} in the run, or here for several")
    options = parser.parse_args()
    with exit_on_user_error():
        folders: list[Path] = list(dict.fromkeys(options.runs))
        if len(folders) > MOST_RUNS:
            raise UserError(f"A report compares up to {MOST_RUNS} runs, and these are {len(folders)}.")
        target = options.output or (folders[0] / REPORT if len(folders) == 1 else absolute(REPORT))
        if target.exists() and target.suffix not in (".html", ".htm"):
            raise UserError(f"{target} exists, and is not an HTML file. Give --output a name that ends in .html.")
        runs = read_runs(folders)
        console = Console()
        write_report(runs, target)
        for text in filter(None, [comparison(runs), *(f"{run.name}: {verdict(run)}" for run in runs)]):
            console.say(text)
        console.say(f"The report is in {target}")


if __name__ == "__main__":
    main()
