"""Runs a user's Python file, and words what goes wrong in it."""

import ast
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from rlcore.errors import UserError
from rlcore.paths import absolute

_IMPORT_ERRORS = re.compile("ImportError|ModuleNotFoundError")
_INSTEAD_OF_VERL = (
    "verl is not installed. Import from rlcore.rewards in its place: default_compute_score, gsm8k_score for "
    "gsm8k.compute_score, math_score for the maths modules' compute_score, countdown_score and last_boxed. "
    "rlcore.plugins registers estimators and losses."
)


def load_module(location: str, kind: str, key: str) -> ModuleType:
    """`location` is a file or `pkg://MODULE`, as the setting `key` gives it. `kind` is what errors call it."""
    packaged = location.startswith("pkg://")
    file = location if packaged else str(absolute(location.removeprefix("file://")))
    try:
        if packaged:
            return importlib.import_module(location.removeprefix("pkg://").replace("/", "."))
        path = Path(file)
        if not path.is_file():
            raise UserError(f"There is no {kind} at {path}. Correct {key}.")
        if (line := next(_verl_imports(ast.parse(path.read_bytes(), path)), None)) and not _has_verl():
            raise UserError(f"The {kind} {path} imports verl on line {line}.\n{_INSTEAD_OF_VERL}")
        return _run(path)
    except UserError:
        raise
    except BaseException as error:  # the user's file can raise anything, or call sys.exit
        raise UserError(f"The {kind} {file} does not load: {describe(error, file)}") from error


def describe(error: BaseException, file: str | None = None) -> str:
    """With the line of the user's `file` that raised it."""
    cause = "it needs more than reward.memory_limit_mb" if isinstance(error, MemoryError) else str(error)[:500]
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f" (line {lines[-1]} of {file})" if lines else ""
    lacks_verl = isinstance(error, ModuleNotFoundError) and error.name == "verl"
    return f"{type(error).__name__}: {cause}{place}" + f"\n{_INSTEAD_OF_VERL}" * lacks_verl


def _run(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    # Under its own name, the file's functions can be sent to processes that it starts.
    name = path.parent.name if path.stem == "__init__" else path.stem
    while name in sys.modules:
        name += "_"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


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
