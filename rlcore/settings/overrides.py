"""Makes `key=`, `+key=` and `++key=` mean the same to Hydra, so that the schema alone judges keys."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlcore.errors import UserError, first_line


def force_overrides(overrides: list[str]) -> list[str]:
    """Hydra's own keys and deletions stay as they are."""
    parser, forced = OverridesParser.create(), []
    for text in overrides:
        try:
            override = parser.parse_overrides([text])[0]
        except HydraException as error:
            raise UserError(
                f"Cannot read the argument {text!r}: {first_line(error)}\n"
                "Write key=value with no spaces around '='. Quote other characters: \"key='a (b)'\"."
            ) from error
        as_is = override.is_delete() or override.is_hydra_override()
        forced.append(text if as_is else "++" + text.lstrip("+"))
    return forced
