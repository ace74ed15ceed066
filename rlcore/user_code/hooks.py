"""Gives the imports in a user's code their own meaning. Those of libraries pass through unchanged.

A finder on `sys.meta_path` cannot do this alone: it is not told who imports, and it is not asked about a name that
`sys.modules` already has. So `__import__` and `importlib.import_module` are wrapped.
"""

import builtins
import importlib
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rlcore.user_code import folders, verl

_plain_import = builtins.__import__
_plain_import_module = importlib.import_module


def register(entry: str) -> None:
    """Marks a folder, or a `folders.package_entry`, as the user's, here and in the processes that this one starts."""
    _install()
    if not any(isinstance(known, folders.UserPathEntry) and known == entry for known in sys.path):
        sys.path.append(folders.UserPathEntry(entry))


def restore_entry(entry: str) -> folders.UserPathEntry:
    """Runs in a child process, as it unpickles its parent's `sys.path`."""
    _install()
    return folders.UserPathEntry(entry)


def import_for_user(name: str, importer: Mapping[str, Any], names: Sequence[str] = (), level: int = 0) -> ModuleType:
    """The module that `from name import names` reads, in the user's module whose globals are `importer`."""
    return _import_first_match(name, importer, names, level)[1]


@cache
def _install() -> None:
    from rlcore.rewards.math_verify_repair import repair_math_verify  # rlcore.rewards imports this package

    repair_math_verify()
    sys.meta_path[:0] = [folders.UserFolderFinder(), verl.CheckoutFinder()]
    builtins.__import__ = _import_statement
    importlib.import_module = _import_module


def _import_statement(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    # C code, such as pickle's, imports with its caller's globals and a list. A statement gives None or a tuple.
    if isinstance(fromlist, list) or not isinstance(globals, dict) or not _needs_redirecting(name, globals, level):
        return _plain_import(name, globals, locals, fromlist, level)
    top_level, module = _import_first_match(name, globals, fromlist or (), level)
    return module if fromlist else top_level


def _import_module(name: str, package: str | None = None) -> ModuleType:
    importer = sys._getframe(1).f_globals
    if name.startswith(".") or not _needs_redirecting(name, importer, level=0):
        return _plain_import_module(name, package)
    return import_for_user(name, importer)


def _needs_redirecting(name: str, importer: Mapping[str, Any], level: int) -> bool:
    if not folders.is_user_module(importer):
        return False
    home = folders.home_folder(importer)
    if level > 0:
        return home is not None and level > folders.package_depth(importer)
    top_level = name.partition(".")[0]
    if top_level == "verl":
        return not verl.is_installed()
    return home is not None and folders.find_in_folder(home, top_level) is not None


def _import_first_match(
    name: str, importer: Mapping[str, Any], names: Sequence[str], level: int
) -> tuple[ModuleType, ModuleType]:
    """Imports the first meaning of `name` that has all of `names`. Returns its top-level package, and the module."""
    if level > 0:
        packages = _enclosing_packages(Path(importer["__file__"]).parents[level - 1])
        inner = name
    else:
        top_level, _, inner = name.partition(".")
        packages = _meanings(top_level, inner, importer)
    found = []
    for package in packages:
        full_name = f"{package}.{inner}" if inner else package
        try:
            _plain_import(full_name, fromlist=names)
        except ModuleNotFoundError as error:
            if not f"{full_name}.".startswith(f"{error.name}."):
                raise  # the module exists, and one of its own imports failed
            continue
        module = sys.modules[full_name]
        found.append((sys.modules[package], module))
        if not _lacking(module, names):
            break
    written = "." * level + name
    is_complete = bool(found) and not _lacking(found[-1][1], names)
    # A bare `import verl` asks whether all of verl is there.
    if packages[-1].startswith(verl.STAND_IN) and not (is_complete and (inner or names)):
        raise verl.MissingVerlImport(written, _lacking(found[0][1], names) if found else names)
    if not found:
        raise ModuleNotFoundError(f"No module named {written!r}", name=name)
    return found[-1] if is_complete else found[0]  # Python itself then names what the module lacks


def _lacking(module: ModuleType, names: Sequence[str]) -> list[str]:
    """Those of `names` that the module does not have. In a circular import, a submodule is no attribute yet."""
    absent = [name for name in names if name != "*" and not hasattr(module, name)]
    return [name for name in absent if f"{module.__name__}.{name}" not in sys.modules]


def _meanings(top_level: str, inner: str, importer: Mapping[str, Any]) -> list[str]:
    """The modules that a top-level name may stand for in the user's module, the likeliest first."""
    if top_level == "verl":
        return ["verl"] if verl.is_installed() else verl.packages(inner)
    home = folders.home_folder(importer)
    neighbour = folders.find_in_folder(home, top_level) if home else None
    if home is None or neighbour is None:
        return [top_level]
    own_name = folders.module_name(neighbour)
    if own_name == top_level:
        return [top_level]
    return [own_name, top_level] if folders.neighbour_comes_first(top_level, home) else [top_level, own_name]


def _enclosing_packages(folder: Path) -> list[str]:
    """The packages that the dots of a relative import may stand for, in a file that was loaded by its path."""
    checkout = verl.find_checkout()
    if checkout is not None and folder.is_relative_to(checkout):
        return [".".join([package, *folder.relative_to(checkout).parts]) for package in verl.packages()]
    outermost = folder
    while (outermost / "__init__.py").is_file() and (outermost.parent / "__init__.py").is_file():
        outermost = outermost.parent
    return [".".join([folders.module_name(outermost), *folder.relative_to(outermost).parts])]
