"""Reads the Markdown pages of the repository."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_blocks(page, language):
    """The text of each fenced block in that language, in the order of the page."""
    return [text for found, text in CODE_BLOCK.findall(page.read_text()) if found == language]
