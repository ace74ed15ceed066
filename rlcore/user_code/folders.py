"""Which code is the user's, and the names under which its modules are imported.

A module beside a user's file keeps its plain name unless something else has that name. It then gets a unique name,
such as `utils__3fa9c2d1e07b`, and `hooks` points the user's `import utils` at that.
"""

import hashlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

# Names that say nothing about a library. Some distributions, rlcore among them, install such a top-level package,
# but a user who has a file of that name beside the reward means that file.
GENERIC_NAMES = frozenset(
    {"config", "data_prep", "trainer", "workers"}
    | {"app", "base", "benchmarks", "common", "configs", "constants", "core", "data", "docs", "eval", "evaluation"}
    | {"examples", "grader", "helper", "helpers", "lib", "main", "metrics", "model", "models", "prompts", "recipe"}
    | {"reward", "rewards", "scripts", "settings", "src", "tasks", "test", "tests", "tools", "util", "utils"}
)
_UNIQUE_NAME = re.compile(r"(\w*__[0-9a-f]{12})_*")
_STANDARD_LIBRARY = Path(os.__file__).parent
# Taken once, since code checkers set functions of `os` to None before they run a program, which may import.
_WORKING_FOLDER = Path.cwd()
_list_folder = os.listdir


class UserPathEntry(str):
    """An entry of `sys.path` that marks a folder or a package as the user's.

    multiprocessing pickles `sys.path` for each process that it spawns, ahead of the function to run. Unpickling this
    entry installs the import hooks there, so the user's modules import in the child as they do here.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        from rlcore.user_code.hooks import restore_entry  # that module imports this one

        return restore_entry, (str(self),)


def package_entry(name: str) -> str:
    """The `sys.path` entry for a top-level package that was given as `pkg://`. It names no folder."""
    return f"<user package {name}>"


def user_folders() -> list[Path]:
    """The folders of the files that have been loaded."""
    return [Path(entry) for entry in sys.path if isinstance(entry, UserPathEntry) and os.path.isabs(entry)]


def import_path() -> list[Path]:
    """`sys.path`, with each entry absolute."""
    return [_WORKING_FOLDER / entry for entry in sys.path if isinstance(entry, str)]


@cache
def is_library_file(file: str) -> bool:
    """Whether the file belongs to the standard library or to an installed distribution."""
    path = Path(file)
    return "site-packages" in path.parts or "dist-packages" in path.parts or path.is_relative_to(_STANDARD_LIBRARY)


def is_user_module(module_globals: Mapping[str, Any]) -> bool:
    """Whether a module is no library's, or is a library's that the user gave as a reward or a plugin."""
    file = module_globals.get("__file__")
    if not isinstance(file, str):
        return False
    top_level = str(module_globals.get("__name__")).partition(".")[0]
    if top_level == "rlcore":
        return False
    if not is_library_file(file) or package_entry(top_level) in sys.path:
        return True
    return any(isinstance(entry, UserPathEntry) and entry == os.path.dirname(file) for entry in sys.path)


def package_depth(module_globals: Mapping[str, Any]) -> int:
    """How many packages enclose a module: the most dots that a relative import in it can ordinarily have."""
    package = module_globals.get("__package__")
    return len(package.split(".")) if package else 0


def home_folder(module_globals: Mapping[str, Any]) -> Path | None:
    """The user's folder that a module was imported from, in which its own imports look for neighbours."""
    if "__file__" not in module_globals:
        return None
    enclosing = Path(module_globals["__file__"]).parents[: package_depth(module_globals) + 1]
    known = user_folders()
    return next((folder for folder in reversed(enclosing) if folder in known), None)


def find_in_folder(folder: Path, name: str) -> Path | None:
    """The package's folder or the module's file that `import name` would find in `folder`."""
    package = folder / name
    file = folder / f"{name}.py"
    if os.path.isfile(file) and not os.path.isfile(package / "__init__.py"):
        return file
    return package if os.path.isdir(package) else None


def installed_spec(name: str, without: Sequence[Path] = ()) -> ModuleSpec | None:
    """What `import name` would find if neither the user's folders nor those of `without` were on the path."""
    excluded = {_real_path(folder) for folder in [*user_folders(), *without] if not is_library_file(str(folder))}
    search_path = [str(folder) for folder in import_path() if _real_path(folder) not in excluded]
    for finder in sys.meta_path:
        if isinstance(finder, UserFolderFinder):
            continue
        spec = finder.find_spec(name, search_path if finder is PathFinder else None)
        if spec is not None:
            return spec
    return None


def neighbour_comes_first(name: str, folder: Path) -> bool:
    """Whether `import name`, in a file of `folder`, means the module of that name beside it."""
    if name in GENERIC_NAMES:
        return True
    installed = installed_spec(name, without=[folder, _WORKING_FOLDER])
    if installed is None:
        return name != "rlcore"
    # A mere folder on the path counts as a package only if a distribution put it there.
    return installed.loader is None and not any(map(is_library_file, installed.submodule_search_locations or ()))


def module_name(path: Path) -> str:
    """The name under which a user's file or package folder is imported: its own, unless that means something else."""
    name = path.name.removesuffix(".py")
    if not name.isidentifier() or unique_name(path) in sys.modules:
        return unique_name(path)
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    else:
        spec = installed_spec(name) or PathFinder.find_spec(name)
    if spec is None:
        return unique_name(path)
    places = spec.submodule_search_locations or [spec.origin or ""]
    return name if [_real_path(place) for place in places] == [_real_path(path)] else unique_name(path)


def unique_name(path: Path) -> str:
    """A module name for a file or a package folder that no other has, and that is the same in every process."""
    readable = re.sub(r"\W", "_", path.name.removesuffix(".py"))
    return f"{readable}__{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"


def has_unique_name(module: str) -> bool:
    """Whether the module, or the package that it is in, is named by `unique_name`."""
    return _UNIQUE_NAME.fullmatch(module.partition(".")[0]) is not None


def spec_for(name: str, path: Path) -> ModuleSpec:
    """How to import a file of any suffix, or a folder with or without an `__init__.py`, under `name`."""
    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file():
        return empty_package_spec(name, [path])
    spec = spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert spec is not None
    return spec


def empty_package_spec(name: str, folders: Sequence[Path]) -> ModuleSpec:
    """A package that runs no code of its own, and has the modules of `folders`."""
    spec = ModuleSpec(name, loader=None, is_package=True)
    spec.submodule_search_locations = [str(folder) for folder in folders]
    return spec


@cache
def _real_path(path: str | Path) -> Path:
    """Cached, since an import inside a reward function comes here for every grade."""
    return (_WORKING_FOLDER / path).resolve()


class UserFolderFinder:
    """Finds modules by their unique names, and lets an installed package win over a file in a user's folder.

    It does so wherever that folder is on `sys.path`: it is first if it is the working folder, or if the user's
    file puts it there.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is not None:
            return None
        unique = _UNIQUE_NAME.fullmatch(name)
        for folder in user_folders():
            if unique and os.path.isdir(folder):
                for candidate in [*map(folder.joinpath, _list_folder(folder)), folder, *folder.parents]:
                    if unique_name(candidate) == unique[1]:
                        return spec_for(name, candidate)
            elif find_in_folder(folder, name):
                return installed_spec(name)
        return None
