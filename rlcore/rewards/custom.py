"""Loads a user's reward function, and calls it as verl's managers do."""

import ast
import asyncio
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from rlcore.errors import UserError, suggest
from rlcore.paths import absolute
from rlcore.settings.schema import CustomRewardSettings, RewardSettings
from rlcore.types import Response

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_IMPORT_ERRORS = re.compile("ImportError|ModuleNotFoundError")
_INSTEAD_OF_VERL = (
    "verl is not installed. Import from rlcore.rewards in its place: default_compute_score, gsm8k_score for "
    "gsm8k.compute_score, math_score for the maths modules' compute_score, countdown_score and last_boxed."
)


class CustomReward:
    def __init__(self, custom: CustomRewardSettings, settings: RewardSettings) -> None:
        """Runs the user's file. Raises UserError if it does not load, or the function cannot be called."""
        assert custom.path is not None
        self._manager = settings.reward_manager.name
        self._options = (settings.reward_kwargs if self._manager == "batch" else {}) | custom.reward_kwargs
        self._event_loop = asyncio.Runner()  # one for the life of the process, so a reward file can keep its clients
        self._file = str(absolute(custom.path.removeprefix("file://")))
        try:
            module = self._load(custom.path)
        except UserError:
            raise
        except BaseException as error:  # the user's file can raise anything, or call sys.exit
            raise UserError(f"The reward file {self._file} does not load: {self.describe(error)}") from error
        functions = {key: value for key, value in vars(module).items() if callable(value)}
        if custom.name not in functions:
            raise UserError(
                f"{self._file} has no function {custom.name}.{suggest(custom.name, functions)} "
                "Correct custom_reward_function.name."
            )
        self._function = functions[custom.name]
        self._names = self._fit_signature(custom.name)
        if "math_verify" in sys.modules:
            importlib.import_module("rlcore.rewards.maths")  # which repairs the parser for the file too

    def __call__(self, responses: Sequence[Response]) -> list[Any]:
        """What the function returned for each."""
        rows = [(r.data_source, r.text, r.ground_truth, r.extra_info) for r in responses]
        if self._manager != "batch":
            return [self._call(row) for row in rows]
        results = self._call([list(column) for column in zip(*rows, strict=True)])
        if isinstance(results, dict | str) or not hasattr(results, "__len__") or len(results) != len(rows):
            raise TypeError(f"the batch manager needs a list of {len(rows)} results, and got {str(results)[:100]}")
        return list(results)

    def describe(self, error: BaseException) -> str:
        """With the line of the user's file that raised it."""
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self._file]
        place = f" (line {lines[-1]} of {self._file})" if lines else ""
        lacks_verl = isinstance(error, ModuleNotFoundError) and error.name == "verl"
        return describe(error) + place + f"\n{_INSTEAD_OF_VERL}" * lacks_verl

    def _call(self, values: Sequence[Any]) -> Any:
        positional, keywords = self._arguments(self._names, values)
        result = self._function(*positional, **keywords)
        result = self._event_loop.run(result) if inspect.iscoroutine(result) else result
        return result[0] if self._manager == "prime" and isinstance(result, list | tuple) else result

    def _arguments(self, names: Sequence[str], values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if self._manager == "prime":
            return values[: len(names)], self._options
        return (), dict(zip(names, values, strict=False)) | self._options

    def _fit_signature(self, name: str) -> list[str]:
        """The arguments to give. Early verl gave no `extra_info`, so a function may lack it."""
        names = [argument + "s" * (self._manager == "batch") for argument in _ARGUMENTS]
        signature, faults = inspect.signature(self._function), []
        for given in (names, names[:-1]):
            positional, keywords = self._arguments(given, given)
            try:
                signature.bind(*positional, **keywords)
                return given
            except TypeError as error:
                faults.append(error)
        remedy = f"Define it as {name}({', '.join([*names, *self._options])})."
        if self._manager != "batch" and "solution_strs" in signature.parameters:
            remedy = "It takes lists, so set reward.reward_manager.name=batch."
        raise UserError(f"{name} in {self._file} cannot be called as a reward: {faults[0]}.\n{remedy}")

    def _load(self, location: str) -> ModuleType:
        if location.startswith("pkg://"):
            self._file = location
            module = importlib.import_module(location.removeprefix("pkg://").replace("/", "."))
            self._file = module.__file__ or location
            return module
        path = Path(self._file)
        if not path.is_file():
            raise UserError(f"There is no reward file at {path}. Correct custom_reward_function.path.")
        if (line := next(_verl_imports(ast.parse(path.read_bytes(), path)), None)) and not _has_verl():
            raise UserError(f"The reward file {path} imports verl on line {line}.\n{_INSTEAD_OF_VERL}")
        sys.path.insert(0, str(path.parent))
        # Under its own name, the file's functions can be sent to processes that it starts.
        name = path.parent.name if path.stem == "__init__" else path.stem
        loader = SourceFileLoader("custom_reward" if name in sys.modules else name, str(path))
        spec = importlib.util.spec_from_loader(loader.name, loader)
        assert spec is not None
        module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module


def describe(error: BaseException) -> str:
    cause = "it needs more than reward.memory_limit_mb" if isinstance(error, MemoryError) else str(error)[:500]
    return f"{type(error).__name__}: {cause}"


def _has_verl() -> bool:
    spec = importlib.util.find_spec("verl")
    return spec is not None and spec.origin is not None  # a checkout's folder of that name is not the package


def _verl_imports(node: ast.AST) -> Iterator[int]:
    """Their lines, inside functions too, where they would fail only once the run is under way.

    One in a `try` that names ImportError is left out, unless the way round it imports verl too.
    """
    match node:
        case ast.Try() if any(_IMPORT_ERRORS.search(ast.unparse(h.type)) for h in node.handlers if h.type):
            if any(line for statement in node.body for line in _verl_imports(statement)):
                yield from (line for handler in node.handlers for line in _verl_imports(handler))
            return
        case ast.Import() if any(alias.name.partition(".")[0] == "verl" for alias in node.names):
            yield node.lineno
        case ast.ImportFrom(str(module), level=0) if module.partition(".")[0] == "verl":
            yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from _verl_imports(child)
