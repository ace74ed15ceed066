"""Reads the tests from a ground truth in one of verl's formats."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlcore.rewards.built_in.verdict import BadGroundTruth
from rlcore.rewards.code.assertions import Assertions, rewrite_assertions
from rlcore.rewards.code.runner import canonical

SCORED_CASES = 10  # verl's score depends on the first ten alone


@dataclass(frozen=True)
class Case:
    """One test. A program passes if it meets each of the expectations that are set."""

    stdin: str  # for a function, its arguments as JSON, one on each line
    stdout: str | None = None
    function: str | None = None
    results: frozenset[str] = frozenset()  # the function's right results, in canonical form
    assertions: Assertions | None = None


class _Unusable(Exception):
    """The message says what is wrong with the ground truth."""


def read_cases(ground_truth: Any) -> list[Case]:
    """Returns the tests that are scored. Raises BadGroundTruth if one of them cannot be run."""
    try:
        return _read_cases(ground_truth)
    except _Unusable as problem:
        raise BadGroundTruth(ground_truth, f"a set of tests ({problem})") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise BadGroundTruth(ground_truth, f"a set of tests in JSON ({error})") from None


def _read_cases(ground_truth: Any) -> list[Case]:
    record = json.loads(ground_truth) if isinstance(ground_truth, str) else ground_truth
    if not isinstance(record, Mapping):
        raise _Unusable("it needs `inputs` and `outputs`, or `assert_case`")
    # A table gives every record every key, so an empty value counts as a missing key.
    lists = {key: record[key] for key in ("inputs", "outputs", "assert_case") if record.get(key) not in (None, [])}
    if "assert_case" not in lists and len(lists) < 2:
        raise _Unusable("it needs at least one test, in `inputs` and `outputs` or in `assert_case`")
    for key, value in lists.items():
        if not isinstance(value, list | tuple):
            raise _Unusable(f"`{key}` is not a list")
    if len({len(value) for value in lists.values()}) > 1:
        raise _Unusable(", ".join(f"`{key}` has {len(value)} items" for key, value in lists.items()))
    function = record.get("fn_name") or None
    if function is not None and not (isinstance(function, str) and function.isidentifier()):
        raise _Unusable("`fn_name` is not the name of a function")
    cases = []
    for number, values in enumerate(zip(*(value[:SCORED_CASES] for value in lists.values()), strict=True), start=1):
        fields = dict(zip(lists, values, strict=True))
        try:
            cases.append(_read_case(fields.get("inputs"), fields.get("outputs"), fields.get("assert_case"), function))
        except _Unusable as problem:
            raise _Unusable(f"test {number} {problem}") from None
    return cases


def _read_case(given: Any, expected: Any, assert_case: Any, function: str | None) -> Case:
    assertions = _assertions(assert_case)
    if expected is None and assertions:
        return Case("" if function else _text(given), assertions=assertions)
    if function:
        return Case(_arguments(given), function=function, results=_right_results(expected), assertions=assertions)
    if expected is None:
        raise _Unusable("has neither an output nor an assertion")
    return Case(_text(given), stdout=_text(expected), assertions=assertions)


def _assertions(source: Any) -> Assertions | None:
    if source is not None and not isinstance(source, str):
        raise _Unusable("has an `assert_case` that is not text")
    try:
        return rewrite_assertions(source) if source and source.strip() else None
    except (SyntaxError, MemoryError) as error:  # the parser raises the second for code that is nested too deeply
        raise _Unusable(f"has an `assert_case` that is not Python: {error}") from None


def _text(value: Any) -> str:
    """APPS and TACO give some inputs and outputs as lists of lines."""
    lines = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise _Unusable("has an input or output that is not text, and there is no `fn_name`")
    return "\n".join(map(str, lines))


def _arguments(given: Any) -> str:
    """verl has a line of JSON for each argument, and APPS and TACO have a list of the arguments."""
    if isinstance(given, str):
        try:
            given = [json.loads(line) for line in given.split("\n") if line.strip()]
        except ValueError:
            raise _Unusable("has an input that is not one JSON value on each line") from None
    if not isinstance(given, list | tuple):
        raise _Unusable("has an input that is neither text nor a list of arguments")
    return "\n".join(map(json.dumps, given))


def _right_results(expected: Any) -> frozenset[str]:
    """Text stands for the JSON value that it spells, and for itself. APPS wraps a result in a list of one item."""
    values = [json.loads(json.dumps(expected))]
    if isinstance(expected, str):
        with suppress(ValueError):
            values.append(json.loads(expected))
    values += [value[0] for value in values if isinstance(value, list) and len(value) == 1]
    return frozenset(map(canonical, values))
