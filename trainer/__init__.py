"""The driver: the commands, the run and the loop. `train`, `sft`, `evaluate` and `generate` are the Python API."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.api.functions import evaluate, generate, sft, train

__all__ = ["evaluate", "generate", "sft", "train"]


class _Package(ModuleType):
    """Three of the functions share their names with command modules. As attributes, the names mean the functions."""

    def __getattr__(self, name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from trainer.api import functions

        return getattr(functions, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in __all__ and isinstance(value, ModuleType)):  # importing a submodule sets it here
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


sys.modules[__name__].__class__ = _Package
