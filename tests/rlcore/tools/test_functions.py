import asyncio
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from rlcore.data.errors import DataError
from rlcore.errors import UserError
from rlcore.secrets.redaction import remember_secrets
from rlcore.tools.calculator import calculator
from rlcore.tools.results import truncate
from tests.rlcore.tools.conftest import play, task_of
from tests.support.user_files import REPOSITORY

PLAIN = """
    from __future__ import annotations
    import sys, threading
    from os.path import join
    from typing import Literal

    def repeat(text: str, times: int = 2, case: Literal["upper", "lower"] = "lower"):
        "Repeats a text."
        return getattr(text * times, case)()

    async def pair(timeout: float):
        return (timeout, 5)

    def fail(message: str):
        raise KeyError(message)

    def leave():
        sys.exit(1)

    def hang():
        threading.Event().wait(5)

    def picture():
        return [{"type": "image", "image": None}]

    def _helper(anything): ...
"""
DECORATED = """
    from verl.tools.function_tool import function_tool
    from verl.tools.schemas import ToolResponse
    import more_tools

    @function_tool("renamed")
    def original(x: int):
        return {"é": x}, 0.5

    @function_tool(schema={"type": "function", "function": {"name": "given", "description": "As given."}})
    async def given(**anything):
        return ToolResponse(text="text"), float(anything["reward"])

    def helper(anything): ...
"""
MORE = """
    from verl.tools.function_tool import function_tool

    @function_tool
    def imported():
        return "here"
"""


def names(schemas):
    return [schema["function"]["name"] for schema in schemas]


def test_a_run_with_no_tools_has_an_empty_toolbox(load):
    toolbox = load({})
    assert not toolbox and not toolbox.gives_reward and toolbox.schemas_for({}, {}) == []


def test_a_documented_function_has_the_schema_that_transformers_gives(load):
    def search(words: list[str], order: Literal["new", "best"], site: str = "any", limit: int | None = None):
        """Searches the web.

        It may be slow.

        Args:
            words: What to look for,
                in any order.
            order: Which come first.
            site: Where. (choices: ["any", "news"])
            limit: The most results.
        """

    assert load({}, [search]).schemas_for({}, {}) == [get_json_schema(search)]


def test_a_file_offers_its_own_public_functions_even_if_their_docstrings_are_incomplete(load):
    schemas = load({"mine.py": PLAIN}, function_tool_path="mine.py").schemas_for({}, {})
    assert names(schemas) == ["repeat", "pair", "fail", "leave", "hang", "picture"]
    properties = {
        "text": {"type": "string"},
        "times": {"type": "integer"},
        "case": {"type": "string", "enum": ["upper", "lower"]},
    }
    parameters = {"type": "object", "properties": properties, "required": ["text"]}
    assert schemas[0]["function"] == {"name": "repeat", "description": "Repeats a text.", "parameters": parameters}


@pytest.mark.parametrize(
    ("name", "arguments", "error", "text"),
    [
        ("repeat", {"text": "a", "times": "3"}, None, "aaa"),
        ("repeat", {"text": "\ud800", "times": 1}, None, "?"),
        ("pair", {"timeout": 0}, None, "(0, 5)"),
        ("repeats", {}, "unknown_tool", "no tool 'repeats'. The tools are: repeat, pair"),
        ("_helper", {"anything": 1}, "unknown_tool", "no tool"),
        ("repeat", {}, "bad_arguments", "'text'"),
        ("repeat", {"text": "a", "count": 2}, "bad_arguments", "'count'"),
        ("repeat", {"text": "a", "times": "many"}, "bad_arguments", "'times' must be of type integer"),
        ("repeat", ["a"], "bad_arguments", "JSON object"),
        ("fail", {"message": "gone"}, "exception", "fail raised KeyError: 'gone'"),
        ("leave", {}, "exception", "SystemExit(1)"),
        ("picture", {}, "exception", "only text"),
    ],
)
def test_each_outcome_of_a_call_is_text_for_the_model(load, name, arguments, error, text):
    (result,), reward, _ = play(load({"mine.py": PLAIN}, function_tool_path="mine.py"), (name, arguments))
    assert (result.error, result.reward, reward) == (error, None, None)
    assert text in result.text if error else text == result.text


def test_a_call_that_hangs_times_out(load):
    (result,), _, _ = play(
        load({"mine.py": PLAIN}, function_tool_path="mine.py", tool_timeout_seconds=0.05), ("hang", {})
    )
    assert (result.error, result.text) == ("timeout", "Error: hang did not finish within 0.05 seconds.")


def test_an_error_has_no_secret_and_is_logged_once_with_its_traceback(load, caplog):
    secret = "Zq81xLw0Pn37TbVy55Kd"
    remember_secrets([secret])
    toolbox = load({"mine.py": PLAIN}, function_tool_path="mine.py", max_tool_response_length=40)
    results, _, _ = play(toolbox, *[("fail", {"message": f"{'x' * 50} {secret} abcdefgh"})] * 3)
    assert "...(truncated)..." in results[0].text and secret[-6:] not in results[0].text + caplog.text
    assert caplog.text.count("the tool fail failed") == 1 and "raise KeyError(message)" in caplog.text


@pytest.mark.parametrize(
    ("limit", "side", "expected"),
    [
        (8, "left", "abcdefgh"),
        (3, "left", "(truncated)...fgh"),
        (3, "right", "abc...(truncated)"),
        (5, "middle", "ab...(truncated)...gh"),
        (1, "middle", "...(truncated)..."),
    ],
)
def test_a_long_result_is_cut_by_characters(limit, side, expected):
    assert truncate("abcdefgh", limit, side) == expected


def test_verls_decorator_chooses_the_tools_and_lets_them_give_rewards(load, user):
    for _ in range(2):  # the second time, more_tools has been imported already
        toolbox = load({"mine.py": DECORATED, "more_tools.py": MORE}, function_tool_path="mine.py")
        assert names(toolbox.schemas_for({}, {})) == ["given", "imported", "renamed"]
    assert toolbox.source_files == [user.root / "mine.py", user.root / "more_tools.py"]
    calls = [("renamed", {"x": 1}), ("given", {"reward": 2}), ("imported", {}), ("given", {"reward": "nan"})]
    results, _, _ = play(toolbox, *calls)
    assert [(result.text, result.reward) for result in results[:3]] == [('{"é": 1}', 0.5), ("text", 2), ("here", 0)]
    assert results[3].error == "exception" and "finite" in results[3].text


def test_a_row_selects_its_tools(load):
    toolbox = load({"mine.py": PLAIN}, function_tool_path="mine.py")
    extra_info = {"tool_selection": ["pair", "repeat"], "tools_kwargs": {"of_another_row": None}}
    (result,), _, session = play(toolbox, ("leave", {}), task=task_of(extra_info))
    assert names(session.schemas) == ["pair", "repeat"] and result.error == "unknown_tool"


@pytest.mark.parametrize(
    ("extra_info", "message"),
    [
        ({"tool_selection": ["repeats"]}, "tool_selection names the tool 'repeats'.*Did you mean repeat"),
        ({"tool_selection": 3}, "must be a list"),
        ({"tools_kwargs": {"other": {}}}, "tools_kwargs names the tool 'other'"),
        ({"tools_kwargs": "repeat"}, "tools_kwargs must be a record"),
        ({"tools_kwargs": {"repeat": {"create_kwargs": "x"}}}, "repeat.create_kwargs must be a record"),
    ],
)
def test_a_row_that_asks_for_other_tools_is_refused(load, extra_info, message):
    with pytest.raises(DataError, match=message):
        load({"mine.py": PLAIN}, function_tool_path="mine.py").schemas_for({}, extra_info)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "defines no public function"),
        ("def add(a, b): ...", "(?s)tool add.*missing a type hint.*underscore"),
        ("def add(a: 'Missing'): ...", "tool add.*Missing"),
        ("def add(a: int, /): ...", "remove the /"),
        ("def sleep(): ...", "Two tools have the name sleep"),
        ("import not_installed", "does not load.*not_installed.*line 1"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(load, source, message):
    async def sleep(seconds: float):
        await asyncio.sleep(seconds)

    with pytest.raises(UserError, match=message):
        load({"mine.py": source}, [sleep], function_tool_path="mine.py")


def test_the_example_tool_and_the_calculator_compute_and_run_no_code(load):
    toolbox = load({}, [calculator], function_tool_path=REPOSITORY / "examples/agents/calculator_tool.py")
    expressions = ["987654321 * 123456789", "-(0.1 + 0.2) / 3", "2 ** 10 % 7", "abs(1)", "9 ** 9 ** 9", "1 / 0"]
    calls = [("multiply", {"a": 4821, "b": "977"})] + [("calculator", {"expression": text}) for text in expressions]
    results, _, _ = play(toolbox, *calls)
    assert [result.text for result in results[:4]] == [str(4821 * 977), str(987654321 * 123456789), "-0.1", "2"]
    assert [result.error for result in results[4:]] == ["exception"] * 3
