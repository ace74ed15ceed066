"""Carries an environment's attributes from the driver to a reward process, where TRL would pass the instance."""

import inspect
import pickle
from contextlib import suppress
from typing import Any

import cloudpickle

Attributes = dict[str, bytes | None]  # None for an attribute that could not be copied


def copy_attributes(environment: object) -> Attributes:
    """Pickles each attribute and property. Methods, and objects such as connections, are left behind."""
    attributes: Attributes = {}
    for name in dir(environment):
        if not name.startswith("__"):
            attributes[name] = None
            with suppress(Exception):  # a property, or an object's own way to be pickled, can raise anything
                value = getattr(environment, name)
                if not inspect.ismethod(value):
                    attributes[name] = cloudpickle.dumps(value)
    return attributes


class EnvironmentCopy:
    """Has the attributes that an environment had at the end of its episode."""

    def __init__(self, attributes: Attributes) -> None:
        self.__attributes = attributes

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_EnvironmentCopy")) or name not in self.__attributes:
            raise AttributeError(f"the environment has no attribute {name!r}")
        pickled = self.__attributes[name]
        if pickled is None:  # not an AttributeError, which `getattr` with a default would hide
            raise TypeError(
                f"a reward gets a copy of the environment's data, and {name} is a method or cannot be copied. "
                "Use it in the environment's get_reward"
            )
        return pickle.loads(pickled)
