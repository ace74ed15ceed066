"""The built-in `python` tool."""

import pytest
from transformers.utils import get_json_schema

from rlcore.sandbox import python_tool
from tests.rlcore.sandbox.support import local, needs_bubblewrap


def test_the_tool_has_a_schema():
    schema = get_json_schema(python_tool(local(), 10))["function"]
    assert (schema["name"], schema["parameters"]["required"]) == ("python", ["code"])
    assert schema["parameters"]["properties"]["code"]["type"] == "string"


@needs_bubblewrap
@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("x = 6\nprint('a')\nx * 7", "a\n42"),
        ("```python\nprint(1)\n```", "1"),
        ("```\n'a'\n```\nDone.", "'a'"),
        ("  len('```python')", "9"),
        ("x = 1", "The code printed nothing."),
        ("import os\nos._exit(4)", "Error: the code ended with status 4."),
        (5, "Error: code must be a string, and is int."),
    ],
)
def test_it_shows_what_a_notebook_would(code, result):
    assert python_tool(local(), 10)(code) == result


@needs_bubblewrap
def test_an_error_follows_the_output_and_shows_only_the_codes_lines():
    lines = python_tool(local(), 10)("print('x' * 10**6)\n1 / 0").splitlines()
    assert lines[1] == "... [990,000 characters left out] ..."
    assert [line for line in lines if "File" in line] == ['  File "<code>", line 2, in <module>']
    assert lines[-1] == "ZeroDivisionError: division by zero"


@needs_bubblewrap
def test_a_stopped_program_keeps_its_output():
    result = python_tool(local(), 0.4)("print('begun')\nwhile True: pass")
    assert result == "begun\nError: the code was stopped at its time limit of 0.4 seconds."
