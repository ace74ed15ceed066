"""Validates a launch's keys and values, and turns them into typed settings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError, first_line
from rlcore.secrets.detection import REDACTED
from rlcore.secrets.redaction import redact
from rlcore.settings.contradictions import contradictions
from rlcore.settings.dialects import NO_DIALECT, Dialect
from rlcore.settings.idle import idle_settings, unused_sections
from rlcore.settings.keys import (
    KeyPath,
    canonical_path,
    defaults,
    dotted_values,
    is_dict_entry,
    is_section,
    leaves_of,
    nest_keys,
    nest_paths,
    respell,
    schema_fields,
    suggest_key,
)
from rlcore.settings.limits import check_tree_size, exceeded_limit
from rlcore.settings.meanings import changed_meanings
from rlcore.settings.schema import Settings
from rlcore.settings.secrets import holds_marker, redacted_value, remember_secrets_in
from rlcore.settings.verl_keys import (
    NARROWER_CHOICES,
    NO_EFFECT,
    NOT_SUPPORTED,
    look_up,
)

_ESTIMATOR = ("algorithm", "adv_estimator")
_LOSS_MODE = ("actor_rollout_ref", "actor", "policy_loss", "loss_mode")
_BYPASS_MODE = ("algorithm", "rollout_correction", "bypass_mode")
_DISTILLS = ("distillation", "enabled")
_USES_TASK_REWARDS = ("distillation", "distillation_loss", "use_task_rewards")
_NULL_IS_A_VALUE = ("trainer.rollout_data_dir", "data.image_key")
_MOST_ERRORS = 50
_LONGEST_SHOWN_VALUE = 200


@dataclass(frozen=True)
class Launch:
    """The validated settings of a launch, and what to tell the user about them."""

    settings: Settings
    no_effect: dict[str, str]  # keys that were given and do nothing, each with the reason
    warnings: list[CodedWarning]  # about keys that may not do what the user expects


@dataclass(frozen=True)
class _BadValue:
    """A known key with a value that cannot be used. It is an error only if the launch would read that key."""

    key: str  # in the schema's spelling
    spellings: list[str]  # the names under which the launch gave it
    message: str


def parse_launch(given: Mapping[Any, Any], overridden: Sequence[str] = (), dialect: Dialect = NO_DIALECT) -> Launch:
    """Validates `given`, a tree of keys whose values may hold `${...}`. One `UserError` lists all the errors.

    `overridden` has the command line's keys in order. If a setting is given under two names, the later one wins.
    """
    check_tree_size(given)
    remember_secrets_in(given)
    keys = _Keys(given, overridden, dialect)
    settings = keys.validate()

    unused = unused_sections(settings)
    placeholders: dict[str, str] = {}
    value_errors = []
    for bad in keys.bad_values:
        reason = next((why for section, why in unused.items() if f"{bad.key}.".startswith(f"{section}.")), None)
        if reason and not keys.is_switch(bad.key):
            placeholders |= dict.fromkeys(bad.spellings, reason)
        else:
            value_errors.append(bad.message)
    # A bad value has been replaced by its default, which could contradict the rest where the user's would not.
    errors = list(dict.fromkeys([*keys.key_errors, *(value_errors or contradictions(settings, keys.stated.values()))]))
    if len(errors) > _MOST_ERRORS:
        errors[_MOST_ERRORS:] = [f"There are {len(errors) - _MOST_ERRORS:,} more errors."]
    if errors:
        raise UserError(redact("\n".join([*errors, "docs/settings.md lists every setting."])))
    warnings = [*keys.conflicts, *changed_meanings(settings, keys.inert, keys.stated.values())]
    return Launch(settings, keys.no_effect | placeholders | idle_settings(settings, keys.stated), warnings)


class _Keys:
    """Classifies a launch's keys as supported, without effect, or invalid."""

    def __init__(self, given: Mapping[Any, Any], overridden: Sequence[str], dialect: Dialect) -> None:
        self._dialect = dialect
        self.no_effect: dict[str, str] = {}
        self.inert: dict[str, Any] = {}  # the values of the keys with no effect
        self.stated: dict[str, str] = {}  # settings that the launch names or changes, by the spelling that it used
        self.key_errors: list[str] = []  # a message for each key that does not exist
        self.bad_values: list[_BadValue] = []
        self.conflicts: list[CodedWarning] = []
        self._order = {key: place for place, key in enumerate(overridden)}
        own_defaults = dialect.defaults_for(dotted_values(given))
        self._defaults = dict(leaves_of(defaults())) | dict(leaves_of(nest_keys(own_defaults)))
        self._spellings: dict[KeyPath, dict[str, Any]] = defaultdict(dict)

        leaves = {path: value for path, value in self._defaults.items() if value is not None}
        leaves |= {path: value for path, value in leaves_of(given) if not _means_default(path, value)}
        try:
            self._tree = OmegaConf.create(nest_paths(leaves))
        except OmegaConfBaseException as error:  # such as an unclosed ${
            raise UserError(redact(f"{error.full_key}: {first_line(error)}")) from None
        self._given = {path for path, _ in leaves_of(given)}
        for path, value in leaves.items():
            self._classify(path, value)
        self.acting = {path: self._choose(path, values) for path, values in self._spellings.items()}
        if _ESTIMATOR not in self.acting and ("critic", "model", "path") in self.acting:
            self.acting[_ESTIMATOR] = "gae"
        if self.acting.get(_LOSS_MODE) == "bypass_mode":  # verl's name for the default loss in that mode
            self.acting[_LOSS_MODE] = "vanilla"
            self.acting[_BYPASS_MODE] = True
        distills_alone = self.acting.get(_DISTILLS) and self.acting.get(_USES_TASK_REWARDS) is False
        if distills_alone and "reward.required" not in self.stated:
            self.acting["reward", "required"] = False
        remember_secrets_in(nest_paths(self.acting))  # now that every ${...} has its value

    def validate(self) -> Settings:
        """Returns the settings. Each invalid value is added to `bad_values`, and replaced by its default."""
        for path, value in list(self.acting.items()):
            if holds_marker(value):
                self._reject(path, _describe_marker(".".join(path)))
        try:
            Settings.model_validate(nest_paths(self.acting))
        except ValidationError as error:
            for detail in error.errors():
                self._reject(tuple(map(str, detail["loc"])), _describe(detail))
        typed = Settings.model_validate(nest_paths(self.acting))
        for key in schema_fields():
            value = reduce(getattr, key.split("."), typed)
            if limit := exceeded_limit(key, value):
                message = f"{key}={_shown(key, value)} is over the limit of {limit:,}. Lower it."
                self._reject(tuple(key.split(".")), message)
        return Settings.model_validate(nest_paths(self.acting))

    def is_switch(self, key: str) -> bool:
        """Whether `key` turns its own section on, so that a bad value there leaves it unknown what was meant."""
        if key == "critic.model.path":
            return _ESTIMATOR not in self._spellings
        return key.endswith((".enable", ".enabled"))

    def _reject(self, place: KeyPath, message: str) -> None:
        """Drops the values at `place`, which may be a dict of them or lie inside one, such as an item of a list."""
        paths = [path for path in self._spellings if path[: len(place)] == place[: len(path)]]
        for path in paths:
            self.acting.pop(path, None)
        spellings = [spelling for path in paths for spelling in self._spellings[path] if spelling in self.stated]
        key = ".".join(place)
        for spelling in spellings:  # the user should find the key that they wrote
            if respell(tuple(spelling.split(".")), self._dialect.spellings) == place:
                message = message.replace(key, spelling, 1)
                break
        self.bad_values.append(_BadValue(key, spellings, message))

    def _classify(self, path: KeyPath, value: Any) -> None:
        given_key = ".".join(path)
        if switch := self._dialect.switches.get((given_key, str(value))):
            self._spellings[tuple(switch.split("."))][given_key] = True
            return
        is_given = path in self._given  # and not a default, which has the schema's spelling
        canonical = canonical_path(self._in_schema_spelling(path) if is_given else path)
        key = ".".join(canonical)
        if is_given and (reason := self._reason_for_no_effect(key)):
            self.no_effect[given_key] = reason
            if self._defaults.get(canonical) is not None:
                self._spellings[canonical][key] = self._defaults[canonical]
        elif path[-1] == "_target_" and not is_dict_entry(canonical):
            self.no_effect[given_key] = "it names a class of verl's"
        elif refusal := look_up(NOT_SUPPORTED, key):
            value = self._resolve(path, value)
            if value not in (None, *refusal.accepted):
                remedy = f", or set it to {refusal.accepted[0]}" if refusal.accepted else ""
                message = f"{given_key}={_shown(key, value)} is not supported: {refusal.reason}. Leave it out{remedy}."
                self.bad_values.append(_BadValue(key, [given_key], message))
        elif reason := look_up(NO_EFFECT, key):
            if value is not None:
                self.inert[key] = self._resolve(path, value, quietly=True)
                self.no_effect[given_key] = reason
        elif key in schema_fields() or is_dict_entry(canonical):
            default = self._defaults.get(canonical)
            is_default = value == default  # a default may hold a ${...} too
            value = self._resolve(path, value)
            if value is not None or key in _NULL_IS_A_VALUE or is_dict_entry(canonical):
                self._spellings[canonical][given_key] = value
                if given_key in self._order or not (is_default or value == default) or canonical != path:
                    self.stated[given_key] = key
        elif not is_section(key):
            self.key_errors.append(f"{given_key} is not a setting.{self._in_dialect(suggest_key(key), given_key, key)}")
        elif value == f"${{{key}}}" and canonical != path:
            return  # verl needs a copy of the section under its other name
        elif self._resolve(path, value) not in (None, {}):
            message = f"{given_key} is a section, so it takes keys and not the value {_shown(key, value)}."
            self.bad_values.append(_BadValue(key, [given_key], message))

    def _in_schema_spelling(self, path: KeyPath) -> KeyPath:
        """Applies the dialect's spellings, except in a file that has the schema's keys, such as a run's config.yaml."""
        respelled = respell(path, self._dialect.spellings)
        key = ".".join(path)
        are_two_settings = key in schema_fields() and key not in self._order and respelled in self._given
        return path if are_two_settings else respelled

    def _reason_for_no_effect(self, key: str) -> str | None:
        """Why the command does not read `key`. A key that does not exist is an error, even in an unread section."""
        unread = self._dialect.no_effect
        if key in unread:
            return unread[key]
        if key not in schema_fields() and not is_dict_entry(tuple(key.split("."))):
            return None
        return next((reason for section, reason in unread.items() if key.startswith(f"{section}.")), None)

    def _in_dialect(self, suggestion: str, given_key: str, key: str) -> str:
        """Spells the section in a suggestion as the user did, such as `optim` for `actor_rollout_ref.actor.optim`."""
        section = given_key.rpartition(".")[0]
        if section not in self._dialect.spellings:
            return suggestion
        return suggestion.replace(key.rpartition(".")[0], section)

    def _resolve(self, path: KeyPath, value: Any, quietly: bool = False) -> Any:
        """Returns `value` with each `${...}` resolved. On failure it returns None, and records why unless `quietly`."""
        if "${" not in str(value) and value != "???":
            return value
        node: Any = self._tree
        try:
            for name in path:
                node = node[name]
            return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        except OmegaConfBaseException as error:
            if not quietly:
                given_key = ".".join(path)
                cause = "??? stands for a value that is yet to be given." if value == "???" else first_line(error)
                self.bad_values.append(_BadValue(".".join(canonical_path(path)), [given_key], f"{given_key}: {cause}"))
            return None

    def _choose(self, path: KeyPath, values: dict[str, Any]) -> Any:
        """Picks among a setting's aliases: the last on the command line, or else one that a file has changed."""
        default = self._defaults.get(path)
        chosen = max(values, key=lambda key: (self._order.get(key, -1), values[key] != default))
        shown = _shown(chosen, values[chosen]) if len(values) > 1 else ""
        self.conflicts += [
            CodedWarning(
                "conflicting_aliases",
                f"{key}={_shown(key, value)} and {chosen}={shown} are two names for one setting. The run uses {shown}.",
            )
            for key, value in values.items()
            if value != values[chosen] and (value != default or key in self._order)
        ]
        return values[chosen]


def _means_default(path: KeyPath, value: Any) -> bool:
    key = ".".join(path)
    return value is None and key not in _NULL_IS_A_VALUE and (key in schema_fields() or is_section(key))


def _describe(detail: Mapping[str, Any]) -> str:
    """Turns one of pydantic's error details into a message."""
    key = ".".join(map(str, detail["loc"]))
    requirement = detail["msg"].replace("Input should", "it must").removeprefix("Value error, ")
    reason = f" {NARROWER_CHOICES[key]}." if key in NARROWER_CHOICES else ""
    return f"{key}={_shown(key, detail['input'])}: {requirement}.{reason}"


def _describe_marker(key: str) -> str:
    return (
        f"{key} holds {REDACTED}, which a run folder stores in the place of a secret. "
        f"Give its value again, as in '{key}=${{oc.env:MY_KEY}}'."
    )


def _shown(key: str, value: Any) -> str:
    """Formats `value` for a message: shortened, and with secrets redacted."""
    text = str(redacted_value(key, value))
    return text if len(text) <= _LONGEST_SHOWN_VALUE else f"{text[:_LONGEST_SHOWN_VALUE]}..."
