"""A warning for the user, with a code that stays the same when its wording changes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CodedWarning:
    """Pass one to `logger.warning`, or list it in the plan. docs/troubleshooting.md explains every code."""

    code: str
    text: str

    def __str__(self) -> str:
        return f"{self.text} [{self.code}]"
