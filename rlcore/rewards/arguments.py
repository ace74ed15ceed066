"""Works out from a reward function's signature which values it gets, and builds the arguments of each call."""

import inspect
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from rlcore.errors import suggest
from rlcore.images.marks import mark_of, marks_in_cell
from rlcore.types import Response

VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_MAX_COLUMNS_SHOWN = 50


class SignatureMismatch(Exception):
    """The function cannot be called as a reward. The message has the cause and the remedy."""


def check_list_of_results(returned: Any, count: int, who: str) -> None:
    if isinstance(returned, dict | str) or not hasattr(returned, "__len__") or len(returned) != count:
        raise TypeError(f"{who} needs a list of {count} results, and got {reprlib.repr(returned)}")


def column_with_pictures(response: Response, name: str) -> Any:
    """A column of the response's row. That of its images has Pillow images, as it does in TRL."""
    cell = response.columns.get(name)
    if not (response.images and marks_in_cell(cell)):
        return cell
    from rlcore.images.decoding import decode_image  # other rewards need neither Pillow nor numpy

    files = {mark_of(image.digest): image.file for image in response.images}
    pictures = [decode_image(files[mark]) for mark in marks_in_cell(cell)]
    return pictures if isinstance(cell, list) else pictures[0]


@dataclass(frozen=True)
class _Source:
    """Where an argument comes from: one of `VERL_ARGUMENTS`, or a column of the row."""

    name: str
    is_column: bool = False

    def read(self, response: Response, further_info: Mapping[str, Any]) -> Any:
        """Returns a copy, so that what one call does to its arguments reaches no other call.

        `further_info` has further entries for `extra_info`.
        """
        if self.is_column:
            return deepcopy(column_with_pictures(response, self.name))
        if self.name == "extra_info":
            # What verl adds for a single-turn rollout, in which it counts the prompt as a turn.
            added = {"num_turns": 2, "rollout_reward_scores": {}, "turn_scores": [], "tool_rewards": []}
            own = deepcopy(response.extra_info)
            return own | {key: value for key, value in added.items() if own.get(key) is None} | dict(further_info)
        return response.text if self.name == "solution_str" else deepcopy(getattr(response, self.name))


class Arguments:
    """The arguments of one reward function under one of verl's reward managers."""

    takes_environments = False

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        manager: str,
        options: Mapping[str, Any],
        columns: Collection[str],
        experiment_name: str | None = None,
    ) -> None:
        """`options` is the function's `reward_kwargs`, and `columns` has the column names of the data."""
        self._function_name = name
        self._manager = manager
        self._further_info = {"experiment_name": experiment_name} if manager == "gdpo" else {}
        self._options = dict(options)
        self._columns = {"prompt", *columns} - set(VERL_ARGUMENTS)
        suffix = "s" if manager == "batch" else ""
        self._verl_sources = {argument + suffix: _Source(argument) for argument in VERL_ARGUMENTS}
        self._signature = inspect.signature(function)
        self._positional: list[_Source] = []
        self._keywords: dict[str, _Source] = {}
        self._assign_sources()
        self._check()

    @property
    def used_columns(self) -> set[str]:
        return {source.name for source in (*self._positional, *self._keywords.values()) if source.is_column}

    @property
    def asked_columns(self) -> set[str]:
        return self.used_columns

    @property
    def takes_lists(self) -> bool:
        return self._manager == "batch"

    @property
    def takes_ground_truth(self) -> bool:
        return _Source("ground_truth") in (*self._positional, *self._keywords.values())

    def build(self, responses: Sequence[Response]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments of one call. Only the `batch` manager takes several responses."""

        def value_of(source: _Source) -> Any:
            values = [source.read(response, self._further_info) for response in responses]
            return values if self._manager == "batch" else values[0]

        positional = [value_of(source) for source in self._positional]
        keywords = {name: value_of(source) for name, source in self._keywords.items()}
        return positional, keywords | deepcopy(self._options)

    def results(self, returned: Any, count: int, keywords: Mapping[str, Any]) -> list[Any]:
        """Each response's result, from what a call with `count` responses has returned."""
        if not self.takes_lists:
            return [returned[0] if self._manager == "prime" and isinstance(returned, list | tuple) else returned]
        check_list_of_results(returned, count, "the batch manager")
        return list(returned)

    def _assign_sources(self) -> None:
        for position, parameter in enumerate(self._signature.parameters.values()):
            follows_positional = position == len(self._positional)
            if parameter.kind is Parameter.VAR_POSITIONAL:
                if self._manager == "prime" and follows_positional:
                    self._positional += list(self._verl_sources.values())[position:]
            elif parameter.kind is Parameter.VAR_KEYWORD:
                given = {*self._positional, *self._keywords.values()}
                self._keywords |= {name: source for name, source in self._verl_sources.items() if source not in given}
            elif parameter.name not in self._options:
                self._assign_source(parameter, position, follows_positional)

    def _assign_source(self, parameter: Parameter, position: int, follows_positional: bool) -> None:
        source = self._source_by_name(parameter)
        is_positional = parameter.kind is Parameter.POSITIONAL_ONLY
        if self._manager == "prime" and parameter.kind in _POSITIONAL_KINDS:
            source = self._source_under_prime(source, position)
            is_positional = True
        if source is None:
            if parameter.name == "reward_model_tokenizer" and parameter.default is Parameter.empty:
                self._options[parameter.name] = None  # verl has one only for a judge that it hosts itself
        elif is_positional and follows_positional:
            self._positional.append(source)
        else:
            self._keywords[parameter.name] = source

    def _source_by_name(self, parameter: Parameter) -> _Source | None:
        if parameter.name in self._verl_sources:
            return self._verl_sources[parameter.name]
        if parameter.default is not Parameter.empty:
            return None
        if parameter.name in self._columns:
            return _Source(parameter.name, is_column=True)
        singular = parameter.name.removesuffix("s")
        return _Source(singular, is_column=True) if self._manager == "batch" and singular in self._columns else None

    def _source_under_prime(self, by_name: _Source | None, position: int) -> _Source | None:
        """`prime` passes verl's arguments by position, so a function may have its own names for them."""
        names = list(self._signature.parameters)
        uses_verl_names = "solution_str" in names
        if position >= len(VERL_ARGUMENTS) or VERL_ARGUMENTS[position] in names:
            return by_name
        if uses_verl_names and names.index("solution_str") != VERL_ARGUMENTS.index("solution_str"):
            return by_name
        by_position = _Source(VERL_ARGUMENTS[position])
        if by_name is None:
            return by_position
        # In `f(task, completion, reference)`, a column that happens to be called `task` is not what is meant.
        is_coincidence = by_name.is_column and by_name.name != "prompt" and not uses_verl_names and position < 3
        return by_position if is_coincidence else by_name

    def _check(self) -> None:
        parameters = self._signature.parameters
        filled = {*list(parameters)[: len(self._positional)], *self._keywords, *self._options}
        for name, parameter in parameters.items():
            if name not in filled and parameter.default is Parameter.empty and parameter.kind not in _VARIADIC_KINDS:
                raise SignatureMismatch(f"nothing fills its parameter {name!r}.\n{self._remedy_for_unfilled(name)}")
        if parameters and not (self._positional or self._keywords or self._options):
            raise SignatureMismatch(f"it takes none of a reward's arguments.\n{self._usual_definition()}")
        try:
            self._signature.bind(*self._positional, **(self._keywords | self._options))
        except TypeError as error:
            raise SignatureMismatch(f"{error}.\n{self._usual_definition()}") from None

    def _remedy_for_unfilled(self, name: str) -> str:
        if self._manager != "batch" and "solution_strs" in self._signature.parameters:
            return "It takes lists, so set reward.reward_manager.name=batch."
        if name == "reward_router_address":
            return (
                "verl passes the address of a judge that it hosts, and rlcore hosts none. Serve the judge yourself, "
                "and set custom_reward_function.reward_kwargs.reward_router_address=HOST:PORT."
            )
        shown = ", ".join(repr(column) for column in sorted(self._columns)[:_MAX_COLUMNS_SHOWN])
        return (
            f"{self._usual_definition()} It may leave any of those out, and add a value from "
            f"custom_reward_function.reward_kwargs or one of the data's columns: {shown}."
            f"{suggest(name, [*self._verl_sources, *self._columns])}"
        )

    def _usual_definition(self) -> str:
        return f"Define it as {self._function_name}({', '.join([*self._verl_sources, *self._options])})."
