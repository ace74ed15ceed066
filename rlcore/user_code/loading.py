"""Runs a user's Python file, and words what goes wrong in it."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from rlcore.errors import UserError
from rlcore.user_code import folders, hooks, verl
from rlcore.user_code.provided import is_provided, provided_module
from rlcore.user_code.sources import file_of_location, package_of_location
from rlcore.user_code.verl_check import check_verl_imports


def load_module(location: str, kind: str, key: str) -> ModuleType:
    """Runs a file or imports `pkg://MODULE`, as the setting `key` gives it. `kind` is what errors call it."""
    if is_provided(location):
        return provided_module(location)
    package = package_of_location(location)
    path = file_of_location(location)
    if package is None and (path is None or not path.is_file()):
        raise UserError(f"There is no {kind} at {path}. Correct {key}.")
    with _loading(kind, location if package is not None else path, path):
        if package is not None:
            module = _import_package(package)
        else:
            assert path is not None
            module = _run_file(path)
        check_verl_imports(location, module, kind)
    return module


def import_module_near(name: str, folders_to_try: Sequence[Path], kind: str) -> tuple[ModuleType, str]:
    """Imports a dotted name from the first folder that has it, or else from the import path.

    Also returns the module's location, for `source_files`.
    """
    for folder in folders_to_try:
        place = folder.joinpath(*name.split("."))
        files = [file for file in (place / "__init__.py", place.with_suffix(".py")) if file.is_file()]
        if files and name.partition(".")[0] != "verl":
            with _loading(kind, files[0], files[0]):
                hooks.register(str(folder))
                module = hooks.import_for_user(name, importer={"__file__": str(folder / "importer.py")})
                check_verl_imports(str(files[0]), module, kind)
            return module, str(files[0])
    return load_module(f"pkg://{name}", kind, key=name), f"pkg://{name}"


@contextmanager
def _loading(kind: str, shown: object, file: Path | None) -> Iterator[None]:
    importlib.invalidate_caches()  # the files may be newer than this process
    try:
        yield
    except UserError:
        raise
    except BaseException as error:  # the user's file can raise anything, or call sys.exit
        raise UserError(f"The {kind} {shown} does not load: {describe(error, str(file))}") from error


def describe(error: BaseException, file: str | None = None) -> str:
    """An exception's type and message, with the line of the user's `file` that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == file]
    place = f" (line {lines[-1]} of {file})" if lines else ""
    if isinstance(error, verl.MissingVerlImport):
        return f"ImportError: {error.statement} is not available{place}\n{error.remedy}"
    try:
        cause = "it needs more than reward.memory_limit_mb" if isinstance(error, MemoryError) else str(error)[:500]
    except Exception:  # the user's class has a `__str__` that raises
        cause = "its message cannot be shown"
    return f"{type(error).__name__}: {cause}{place}"


def _import_package(name: str) -> ModuleType:
    top_level = name.partition(".")[0]
    hooks.register(folders.package_entry(top_level))
    spec = importlib.util.find_spec(top_level)
    if top_level != "verl" and spec is not None and spec.origin and not folders.is_library_file(spec.origin):
        file = Path(spec.origin)
        hooks.register(str(file.parents[1] if spec.submodule_search_locations else file.parent))
    return hooks.import_for_user(name, importer={})


def _run_file(path: Path) -> ModuleType:
    """Runs the file under a name by which a child process can import it, so that its functions can be pickled."""
    hooks.register(str(path.parent))
    place = path.parent if path.name == "__init__.py" else path
    name = folders.module_name(place)
    if name in sys.modules:  # it has run before, as a plugin for example, and that run's functions keep their name
        name = folders.unique_name(place)
    while name in sys.modules:
        name += "_"
    spec = folders.spec_for(name, path)
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
