"""Finds the files that make up a user's reward or plugin, by reading their imports. Nothing is run."""

import ast
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlcore.paths import absolute
from rlcore.user_code import folders, verl
from rlcore.user_code.provided import is_provided

# These import all the rest of verl, which is no part of a reward.
_LEFT_OUT = ("verl/__init__.py", "verl/utils/__init__.py")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    root: Path  # the folder in which its absolute imports find the user's other modules
    package: str | None = None  # the one package there that is the user's, where the rest are libraries


def package_of_location(location: str) -> str | None:
    """The module's name if the location is `pkg://MODULE`."""
    return location.removeprefix("pkg://").replace("/", ".") if location.startswith("pkg://") else None


def file_of_location(location: str) -> Path | None:
    """The file that a path or `pkg://MODULE` names. None if there is no such module."""
    sources = entry_files(location)
    return sources[-1].path if sources else None


def source_files(location: str) -> list[Path]:
    """The user's file, then every module of the user's that it imports anywhere, directly or through others.

    A file that is missing is left out, and one that does not parse is listed without its imports.
    """
    pending = entry_files(location)
    found: dict[Path, None] = {}
    while pending:
        source = pending.pop()
        if source.path in found or not os.path.isfile(source.path) or any(map(source.path.match, _LEFT_OUT)):
            continue
        found[source.path] = None
        for node in ast.walk(parse(source.path)):
            match node:
                case ast.Import() | ast.ImportFrom():
                    pending.extend(imported_files(node, source))
                case ast.Call(
                    ast.Name("import_module") | ast.Attribute(attr="import_module"), [ast.Constant(str(name))]
                ):
                    pending.extend(imported_files(ast.Import([ast.alias(name)]), source))
    return list(found)


def entry_files(location: str) -> list[SourceFile]:
    """The file that a location names, after the `__init__.py` of each package that `pkg://` imports on the way."""
    if is_provided(location):
        return []
    package = package_of_location(location)
    if package is None:
        path = absolute(location.removeprefix("file://"))
        return [SourceFile(path, root=path.parent)]
    parts = package.split(".")
    root = _root_of(parts[0])
    if root is None:
        return []
    only_package = parts[0] if folders.is_library_file(str(root)) else None
    return [SourceFile(path, root, only_package) for path in _files_along(root, parts)]


def parse(path: Path) -> ast.Module:
    """A file's syntax tree, which is empty if the file cannot be read or parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):  # running the file gives them
            return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module(body=[], type_ignores=[])


def imported_modules(statement: ast.Import | ast.ImportFrom) -> list[tuple[str, list[str], int]]:
    """For each module of the statement: its name, the names taken from it, and the number of leading dots."""
    if isinstance(statement, ast.Import):
        return [(alias.name, [], 0) for alias in statement.names]
    return [(statement.module or "", [alias.name for alias in statement.names], statement.level)]


def imported_files(statement: ast.Import | ast.ImportFrom, importer: SourceFile) -> list[SourceFile]:
    """The user's files that an import statement runs."""
    files = []
    for module, names, level in imported_modules(statement):
        parts = module.split(".") if module else []
        if level > len(importer.path.parents) or not (level or parts):
            continue
        folder = importer.path.parents[level - 1] if level else _user_folder_with(parts[0], names, importer)
        if folder is None:
            continue
        paths = [folder / "__init__.py"] if level else []
        paths += _files_along(folder, parts)
        for name in names:
            paths += _files_along(folder, [*parts, name])
        root = importer.root if level else folder
        files += [SourceFile(path, root, importer.package) for path in paths]
    return files


def _user_folder_with(name: str, taken: Sequence[str], importer: SourceFile) -> Path | None:
    """The folder that holds the top-level module `name`, if it is the user's. `taken` is what is imported from it."""
    if importer.package is not None:
        return importer.root if name == importer.package else None
    if name == "verl":
        checkout = verl.find_checkout(near=[importer.root])
        return checkout.parent if checkout and not folders.is_library_file(str(checkout)) else None
    if name == "rlcore":
        return None
    neighbour = folders.find_in_folder(importer.root, name)
    # A neighbour that an installed package outranks is still imported for names that the package lacks.
    if neighbour and (folders.neighbour_comes_first(name, importer.root) or _defines_any(neighbour, taken)):
        return importer.root
    # The project that the file is in, which is commonly the working folder, or put on the path by the file itself.
    if name in folders.GENERIC_NAMES or folders.installed_spec(name) is None:
        for folder in importer.root.parents[:2]:
            if folders.find_in_folder(folder, name):
                return folder
    root = _root_of(name)
    if root is None or folders.is_library_file(str(root)) or root == Path(__file__).parents[2]:
        return None
    return root


def _defines_any(module: Path, names: Sequence[str]) -> bool:
    """Whether a module's file, or a package's folder, has a function, class, variable or submodule of these names."""
    defined = set()
    for node in ast.walk(parse(module / "__init__.py" if module.is_dir() else module)):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
    return any(name in defined or folders.find_in_folder(module, name) for name in names)


def _root_of(name: str) -> Path | None:
    """The folder from which the top-level module `name` would be imported."""
    spec = folders.installed_spec(name) if name.isidentifier() else None
    if spec is None:
        return next((folder for folder in folders.user_folders() if folders.find_in_folder(folder, name)), None)
    if spec.submodule_search_locations:
        return absolute(next(iter(spec.submodule_search_locations))).parent
    return absolute(spec.origin).parent if spec.origin and spec.has_location else None


def _files_along(folder: Path, parts: Sequence[str]) -> list[Path]:
    """The files that importing the dotted name `parts` from `folder` runs, the outermost first."""
    files: list[Path] = []
    for part in parts:
        found = folders.find_in_folder(folder, part)
        if found is None:
            break
        if not found.is_dir():
            return [*files, found]
        folder = found
        files.append(folder / "__init__.py")
    return files
