"""What `verl` means in a user's code: the installed package, or else a checkout's files and our own stand-ins."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from rlcore.user_code import folders

STAND_IN = "rlcore.rewards.verl_api"
CHECKOUT = "verl_checkout"  # the name under which the files of a checkout are imported
_STAND_IN_FOLDER = Path(__file__).parents[1] / "rewards" / "verl_api"
# These connect a tool or an agent loop to the trainer, and a checkout's own would connect it to verl's.
_TRAINER_INTERFACES = (
    "experimental.agent_loop",
    "experimental.agent_loop.agent_loop",
    "experimental.agent_loop.tool_agent_loop",
    "experimental.agent_loop.tool_parser",
    "experimental.agent_loop.utils",
    "tools.base_tool",
    "tools.function_tool",
    "tools.schemas",
    "tools.tool_registry",
    "tools.utils.tool_registry",
    "utils.profiler",
    "utils.rollout_trace",
    "workers.rollout.replica",
)


class MissingVerlImport(ModuleNotFoundError):
    """An import from verl that nothing here provides. To the user's `except`, verl is simply not installed."""

    def __init__(self, module: str, names: Sequence[str] = ()) -> None:
        self.statement = f"`from {module} import {', '.join(names)}`" if names else f"`import {module}`"
        files = (_STAND_IN_FOLDER / "utils" / "reward_score").iterdir()
        provided = sorted(file.stem for file in files if not file.name.startswith("_"))
        self.remedy = (
            "verl is not installed, and rlcore stands in only for the base classes of tools and agent loops, "
            "and for these parts of verl.utils.reward_score: "
            f"default_compute_score, {', '.join(provided)}.\n"
            "Remove the import if your code does not need it. Otherwise copy that code into a file beside yours and "
            "import it from there, put the checkout that has it on PYTHONPATH, or install verl. "
            "rlcore.plugins registers estimators and losses."
        )
        super().__init__(f"{self.statement} is not available. {self.remedy}", name="verl")
        self.args = (module, names)  # so that it can be pickled out of a child process


def is_installed() -> bool:
    """Whether there is a real verl to import. A checkout on the path counts if its dependencies are there too."""
    if "verl" in sys.modules and getattr(sys.modules["verl"], "__spec__", None) is None:
        return True  # the user's code has put its own substitute there
    spec = importlib.util.find_spec("verl")
    if spec is None or spec.origin is None:  # a mere folder of that name is not the package
        return False
    return "verl" in sys.modules or folders.is_library_file(spec.origin) or _can_be_imported(spec.origin)


@cache
def _can_be_imported(origin: str) -> bool:
    """Tries the verl whose `__init__.py` is `origin`, once."""
    try:
        importlib.__import__("verl")
    except Exception:  # a dependency that is missing or has another version can raise anything
        return False
    return True


def packages(module: str = "") -> list[str]:
    """The packages to import `verl.MODULE` from where verl is not installed, the preferred one first."""
    return [CHECKOUT, STAND_IN] if module not in _TRAINER_INTERFACES and find_checkout() else [STAND_IN]


def imported_copies(module: str) -> list[ModuleType]:
    """Those of the installed `verl.MODULE` and its stand-in that have been imported."""
    names = [f"verl.{module}", f"{STAND_IN}.{module}"]
    return [sys.modules[name] for name in names if name in sys.modules]


def find_checkout(near: Sequence[Path] = ()) -> Path | None:
    """The `verl` folder of a checkout that holds a user's folder or one of `near`, or that is on the import path."""
    enclosing = [parent for folder in [*near, *folders.user_folders()] for parent in [folder, *folder.parents]]
    for folder in [*enclosing, *folders.import_path()]:
        if os.path.isdir(folder / "verl" / "utils" / "reward_score"):
            return folder / "verl"
    return None


class CheckoutFinder:
    """Finds a checkout's modules, and our stand-ins for those that it lacks.

    The `__init__.py` of `verl` and of `verl.utils` are not run. They import the whole trainer, which a reward
    does not need.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top_level, *parts = name.split(".")
        checkout = find_checkout() if top_level == CHECKOUT else None
        if checkout is None:
            return None
        places = [checkout.joinpath(*parts), _STAND_IN_FOLDER.joinpath(*parts)]
        if parts in ([], ["utils"]):
            return folders.empty_package_spec(name, places)
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.submodule_search_locations is not None:
            spec.submodule_search_locations = [str(place) for place in places]
        return spec
