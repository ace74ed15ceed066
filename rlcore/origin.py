"""Reads and writes origin.json, which records the training step and starting model of an exported model."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from rlcore.errors import UserError, first_line, writing_files

ORIGIN_FILE = "origin.json"


class Origin(BaseModel):
    step: int
    starting_model: str  # the fingerprint of the weights that the run started from

    def write(self, model_folder: Path) -> None:
        with writing_files(model_folder / ORIGIN_FILE):
            (model_folder / ORIGIN_FILE).write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, model_folder: Path) -> Self | None:
        """Returns None if the folder has no such file, as those of the first release do not."""
        path = model_folder / ORIGIN_FILE
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}. Restore or remove it.") from error
