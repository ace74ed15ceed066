"""Reads verl's YAML files that list tools and agent loops, and imports the classes that they name."""

import inspect
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlcore.errors import UserError, suggest
from rlcore.settings.secrets import remember_secrets_in
from rlcore.user_code import import_module_near, source_files


def read_config(path: Path, key: str) -> Any:
    """The file's lists and dicts, with `${...}` resolved. `key` is the setting that names the file."""
    if not path.is_file():
        raise UserError(f"There is no file at {path}. Correct {key}.")
    try:
        with path.open("rb") as file:
            content = OmegaConf.to_container(OmegaConf.load(file), resolve=True, throw_on_missing=True)
    except (OSError, ValueError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read {path}, which {key} names, as YAML in UTF-8: {error}") from error
    remember_secrets_in(content)  # a tool's error may quote its key
    return content


def import_class(dotted_name: Any, config_file: Path, where: str) -> tuple[type, list[Path]]:
    """The class `MODULE.CLASS`, and the user's files that it needs. `where` is the entry that names it.

    The module may be in the working folder, beside the YAML file, or on the import path.
    """
    parts = dotted_name.strip().split(".") if isinstance(dotted_name, str) else []
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise UserError(f"{where} must name a class as MODULE.CLASS, such as my_file.MyClass, and is {dotted_name!r}.")
    module_name = ".".join(parts[:-1])
    try:
        module, location = import_module_near(module_name, [Path.cwd(), config_file.parent], "module")
    except UserError as error:
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and f"{module_name}.".startswith(f"{cause.name}."):
            raise UserError(
                f"{where}: there is no module {module_name}. "
                f"Put its file in the working folder or beside {config_file.name}, or its folder on PYTHONPATH."
            ) from cause
        raise UserError(f"{where}: {error}") from cause
    found = getattr(module, parts[-1], None)
    if not inspect.isclass(found):
        classes = [name for name, value in vars(module).items() if inspect.isclass(value)]
        raise UserError(f"{where}: {module_name} has no class {parts[-1]}.{suggest(parts[-1], classes)}")
    return found, source_files(location)
