"""Calls a reward function in TRL's form: `f(prompts, completions, **columns) -> list[float | None]`."""

import inspect
import math
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from inspect import Parameter
from statistics import fmean
from typing import Any

from rlcore.errors import suggest
from rlcore.rewards.arguments import SignatureMismatch, check_list_of_results, column_with_pictures
from rlcore.rewards.environment_copy import EnvironmentCopy
from rlcore.types import NOT_APPLICABLE, Response, ResponseDetails

_OWN_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_metric",
    "log_extra",
    "environments",
)
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_MAX_COLUMNS_SHOWN = 50


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class of this name that a reward can get."""

    global_step: int  # the steps that the sampling weights have been trained for
    max_steps: int


def has_trl_form(function: Callable[..., Any]) -> bool:
    names = inspect.signature(function).parameters.keys()
    if not names.isdisjoint(["solution_str", "solution_strs"]):
        return False
    if not names.isdisjoint(["completions", "completion_ids", "environments"]):
        return True
    # verl's `batch` manager has a list `prompts` too.
    return "prompts" in names and names.isdisjoint(["data_sources", "ground_truths", "extra_infos"])


class TrlArguments:
    """Each argument is a list with an entry for each response, apart from `trainer_state` and the two loggers."""

    takes_lists = True
    takes_ground_truth = False  # a column of that name is passed as any other is

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any], columns: Collection[str]) -> None:
        """`options` is the function's `reward_kwargs`, and `columns` has the column names of the data."""
        signature = inspect.signature(function)
        parameters = signature.parameters
        self._options = dict(options)
        columns = set(columns) - {"prompt"}
        offered = {*_OWN_ARGUMENTS, *columns} - self._options.keys()
        takes_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
        self._names = offered if takes_all else offered & parameters.keys()
        self._named = set(parameters)
        self.used_columns = {"prompt", *(self._names - set(_OWN_ARGUMENTS))}
        constants = _strings_in_code(function)
        # Nearly every such reward has **kwargs, and few of them want the images.
        self.asked_columns = self.used_columns & {*parameters, *constants}
        self.takes_environments = "environments" in parameters or (takes_all and "environments" in constants)

        for name, parameter in parameters.items():
            is_required = parameter.default is Parameter.empty and parameter.kind not in _VARIADIC_KINDS
            if is_required and name not in self._names and name not in self._options:
                shown = ", ".join(map(repr, sorted(columns)[:_MAX_COLUMNS_SHOWN])) or "none"
                raise SignatureMismatch(
                    f"nothing fills its parameter {name!r}.{suggest(name, offered)}\nA reward in TRL's form gets "
                    f"{', '.join(_OWN_ARGUMENTS)}, and the data's other columns, which are: {shown}."
                )
        try:
            signature.bind(**dict.fromkeys([*self._names, *self._options]))
        except TypeError as error:
            raise SignatureMismatch(f"{error}.\nA reward in TRL's form is called by keyword.") from None

    def build(self, responses: Sequence[Response]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments of one call."""
        details = [response.details or ResponseDetails() for response in responses]
        values: dict[str, Any] = {
            name: [response.columns.get(name) for response in responses] for name in self.used_columns
        }
        values |= {
            name: [column_with_pictures(response, name) for response in responses] for name in self.asked_columns
        }
        values["prompts"] = values["prompt"]
        values["completions"] = list(map(_completion, responses, details))
        values["trainer_state"] = TrainerState(details[0].steps_done, details[0].total_steps)
        if all(each.token_ids is not None for each in details):
            values["completion_ids"] = [each.token_ids for each in details]
        if any(each.environment is not None for each in details):
            values["environments"] = [EnvironmentCopy(each.environment or {}) for each in details]
        keywords = deepcopy({name: value for name, value in values.items() if name in self._names} | self._options)
        log = _CallLog(len(responses))
        loggers = {"log_metric": log.metric, "log_extra": log.extra}
        keywords |= {name: logger for name, logger in loggers.items() if name in self._names}
        if "completion_ids" in self._named - keywords.keys():
            keywords["completion_ids"] = [_UnknownIds()] * len(responses)
        return [], keywords

    def results(self, returned: Any, count: int, keywords: Mapping[str, Any]) -> list[Any]:
        """Each response's result, with what the call has logged through the loggers among its `keywords`."""
        check_list_of_results(returned, count, "a reward in TRL's form")
        logger = keywords.get("log_metric") or keywords.get("log_extra")
        log = getattr(logger, "__self__", _CallLog(count))
        results: list[Any] = []
        for number, result in enumerate(returned):
            if _does_not_apply(result):
                results.append(NOT_APPLICABLE)
            elif logged := log.of_response(number):
                results.append(
                    logged | (dict(result) if isinstance(result, Mapping) else {"score": result, "acc": result})
                )
            else:
                results.append(result)
        return results


class _CallLog:
    """Collects what one call logs. A metric counts for each of the call's responses."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}

    def metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(name, []).append(float(value))

    def extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != self._count:
            raise ValueError(f"log_extra needs a value for each of {self._count} completions: {reprlib.repr(values)}")
        self._columns[column] = list(values)

    def of_response(self, number: int) -> dict[str, Any]:
        extras = {name: values[number] for name, values in self._columns.items() if values[number] is not None}
        texts = {name: value if isinstance(value, int | float) else str(value) for name, value in extras.items()}
        return {name: fmean(values) for name, values in self._metrics.items()} | texts


class _UnknownIds:
    """Stands for the ids of a response that was saved as text. Many rewards name that argument and never read it."""

    def _refuse(self, *_: object) -> Any:
        raise TypeError("these saved responses have only their text, so there are no completion_ids")

    __len__ = __iter__ = __getitem__ = _refuse


def _strings_in_code(function: Any) -> set[str]:
    function = inspect.unwrap(getattr(function, "func", function))  # a partial has its function there
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return _strings_among(code.co_consts if code else ())


def _strings_among(constants: Sequence[Any]) -> set[str]:
    """The strings in a function's code, with those of its tuples and its inner functions."""
    strings = {constant for constant in constants if isinstance(constant, str)}
    for constant in constants:
        inner = getattr(constant, "co_consts", constant)
        if isinstance(inner, tuple):
            strings |= _strings_among(inner)
    return strings


def _completion(response: Response, details: ResponseDetails) -> str | list[dict[str, Any]]:
    if details.messages is not None:
        return details.messages
    if isinstance(response.columns.get("prompt"), str):
        return response.text
    return [{"role": "assistant", "content": response.text}]


def _does_not_apply(result: Any) -> bool:
    """TRL turns None into NaN, so the two mean the same."""
    try:
        return result is None or (not isinstance(result, str) and math.isnan(result))
    except (TypeError, ValueError, OverflowError):
        return False
