"""Finds the function that scores a run: the user's own, or the reward of each row's data source."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from rlcore.errors import UserError, suggest
from rlcore.rewards import numeric

RewardFunction = Callable[..., Any]
ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

BY_DATA_SOURCE = {"openai/gsm8k": numeric.gsm8k, "arithmetic": numeric.last_number}


def score_by_data_source(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any) -> float:
    return BY_DATA_SOURCE[data_source](solution_str, ground_truth)


def require_rewards_for(data_sources: Iterable[str]) -> None:
    if unknown := sorted(set(data_sources) - set(BY_DATA_SOURCE)):
        raise UserError(
            f"There is no built-in reward for the data source {', '.join(map(repr, unknown[:5]))}; "
            f"there is one for {' and '.join(BY_DATA_SOURCE)}.\n"
            "Set custom_reward_function.path to a file that defines compute_score."
        )


def load_reward_function(path: Path, name: str) -> RewardFunction:
    """Runs the user's file, which may import the modules beside it."""
    if not path.is_file():
        raise UserError(f"There is no reward file at {path}. Correct custom_reward_function.path.")
    sys.path.insert(0, str(path.parent))
    # Under its own name, the file's functions can be sent to processes that it starts.
    loader = SourceFileLoader("custom_reward" if path.stem in sys.modules else path.stem, str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise UserError(
            f"{path} has no function {name}.{suggest(name, functions)} Correct custom_reward_function.name."
        )
    try:
        inspect.signature(functions[name]).bind(**dict.fromkeys(ARGUMENTS))
    except TypeError as error:
        raise UserError(
            f"{name} in {path} cannot be called as a reward: {error}.\nDefine it as {name}({', '.join(ARGUMENTS)})."
        ) from error
    return functions[name]
