"""Reads what the data commands print."""

import re


def printed_warnings(output):
    """The text of each warning by its code, followed by the indented lines under it."""
    found = re.findall(r"^Warning: (.*) \[(\w+)\]\n((?:  .*\n)*)", output, re.MULTILINE)
    assert len(found) == len(re.findall(r"^Warning: ", output, re.MULTILINE)), "a warning has no code"
    return {code: f"{text}\n{details}" for text, code, details in found}
