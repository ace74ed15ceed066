"""Writes GSM8K (Cobbe et al. 2021, MIT licence) as training data, from the hub or from local files."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from data_prep.command import run
from rlcore.data.files import read_table
from rlcore.data.rows import make_row
from rlcore.errors import UserError, first_line
from rlcore.paths import absolute

DATA_SOURCE = "openai/gsm8k"
HUB_FILE = "main/{split}-00000-of-00001.parquet"
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


def find_file(folder: str | None, split: str) -> Path:
    hub_file = HUB_FILE.format(split=split)
    if folder is None:
        try:
            return Path(hf_hub_download(DATA_SOURCE, hub_file, repo_type="dataset"))
        except Exception as error:  # the hub's client passes on its HTTP library's errors as well as its own
            raise UserError(
                f"Cannot download {DATA_SOURCE} from the Hugging Face hub: {first_line(error)}\n"
                "Give a folder that has train.jsonl and test.jsonl with --local_dataset_path."
            ) from error
    names = [f"{split}.jsonl", hub_file]
    for name in names:
        if (path := absolute(folder) / name).is_file():
            return path
    raise UserError(f"{absolute(folder)} has neither {' nor '.join(names)}. Correct --local_dataset_path.")


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record, after the words that locate it."""
    if path.suffix == ".parquet":
        yield from ((f"{path}, row {row}", record) for row, record in enumerate(read_table(str(path)).to_pylist()))
        return
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{path}, line {number} is not JSON ({error.msg}). Each line must hold one whole record."
                ) from error


def convert(path: Path, split: str) -> list[dict[str, Any]]:
    rows = []
    for index, (place, record) in enumerate(read_records(path)):
        match record:
            case {"question": str(question), "answer": str(answer)} if question.strip():
                _, marker, final = answer.rpartition("####")
            case _:
                raise UserError(f"{place} must have a 'question' and an 'answer', both text.")
        if not marker or not final.strip():
            raise UserError(f"{place}: the answer must end with '#### NUMBER'.")
        prompt, truth = f"{question} {INSTRUCTION}", final.strip().replace(",", "")
        rows.append(make_row(DATA_SOURCE, prompt, truth, split=split, index=index, answer=answer, question=question))
    if not rows:
        raise UserError(f"{path} has no records.")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m data_prep.gsm8k", description=__doc__)
    parser.add_argument(
        "--local_dataset_path",
        metavar="FOLDER",
        help="read train.jsonl and test.jsonl, or a copy of the hub's repository, from here",
    )
    run(
        parser,
        "gsm8k",
        lambda options: {
            split: convert(find_file(options.local_dataset_path, split), split) for split in ("train", "test")
        },
    )


if __name__ == "__main__":
    main()
