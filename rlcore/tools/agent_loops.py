"""Loads and runs a user's subclasses of verl's `AgentLoopBase`."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.rewards.verl_api.experimental.agent_loop.agent_loop import DictConfigWrap, ToolListWrap
from rlcore.rewards.verl_api.experimental.agent_loop.tool_parser import PARSE_CALLS, ParseCalls
from rlcore.rewards.verl_api.tools.function_tool import FunctionTool
from rlcore.rewards.verl_api.tools.schemas import OpenAIFunctionToolSchema
from rlcore.settings.schema import Settings
from rlcore.tools.class_tools import ClassTool
from rlcore.tools.config_files import import_class, read_config
from rlcore.tools.loop_rows import LoopOutputError, row_of_output
from rlcore.tools.loop_server import Generate, RecordingServer
from rlcore.tools.results import finite_reward
from rlcore.tools.runner import UserCodeRunner
from rlcore.tools.signatures import accepted
from rlcore.tools.toolbox import Toolbox
from rlcore.types import Task, TrainingRow
from rlcore.user_code import describe, verl

_AGENT = "actor_rollout_ref.rollout.agent"
_NO_TOOL_AGENT_LOOP = (
    "verl's ToolAgentLoop cannot be named or subclassed here. For the loop as it is, give the rows the agent_name "
    f"tool_agent. For a changed one, subclass AgentLoopBase, or write your own agent and set {_AGENT}.path."
)


@dataclass(frozen=True)
class LoopResult:
    rows: list[TrainingRow]
    score: float | None  # the loop's `reward_score`
    extra_fields: dict[str, Any]
    num_turns: int  # as the loop counts them, which in verl includes the prompt and the rounds of tool results
    truncated: bool
    num_generations: int  # how often the policy was sampled


@dataclass(frozen=True)
class _Entry:
    loop_class: Any
    options: dict[str, Any]  # the other keys of its entry in the YAML file
    source_files: list[Path]


@dataclass(frozen=True)
class _Surroundings:
    """What all the loops of a run share."""

    arguments: dict[str, Any]  # of their constructors
    runner: UserCodeRunner
    parse_calls: ParseCalls
    on_overridden: Callable[[str], None]
    max_response_length: int


class VerlAgentLoop:
    """One of the user's loop classes. Each episode gets an instance of its own."""

    def __init__(self, entry: _Entry, surroundings: _Surroundings) -> None:
        loop_class = entry.loop_class
        self.source_files = entry.source_files
        self._class = loop_class
        self._options = entry.options
        self._surroundings = surroundings
        self._tokenizer = deepcopy(surroundings.arguments["tokenizer"])  # a call with padding changes its state
        own_classes = [base for base in loop_class.__mro__ if base.__name__ != "AgentLoopBase"]
        if any(base.__name__ == "ToolAgentLoop" and "verl" in base.__module__ for base in loop_class.__mro__):
            raise UserError(f"The agent loop {loop_class.__name__} is not supported. {_NO_TOOL_AGENT_LOOP}")
        try:
            self._takes_messages = list(inspect.signature(loop_class.run).parameters)[1:2] == ["messages"]  # verl 0.5
            if self._takes_messages or any("init_class" in vars(base) for base in own_classes):
                # It is for verl 0.5 or 0.6, and so for transformers 4, where this method gave a list of ids.
                self._tokenizer.apply_chat_template = partial(self._tokenizer.apply_chat_template, return_dict=False)
            self._construct(server=None)  # which also has `init_class` done before episodes overlap
        except (Exception, SystemExit) as error:
            cause = describe(error, inspect.getfile(loop_class))
            raise UserError(f"The agent loop {loop_class.__name__} cannot be constructed: {cause}") from error

    async def run(
        self,
        task: Task,
        sampling_params: Mapping[str, Any],
        generate: Generate,
        max_response_length: int | None = None,
    ) -> LoopResult:
        """Runs one episode. Raises what the loop raises, or `LoopOutputError`.

        `sampling_params` are those that `generate` uses, under verl's names. A response is cut to
        `max_response_length`, which is `data.max_response_length` by default.
        """
        runner = self._surroundings.runner
        server = RecordingServer(generate, sampling_params, self._surroundings.on_overridden, self._takes_messages)
        row = deepcopy(_verl_row(task))
        own_params = deepcopy(dict(sampling_params))
        earlier_parser = PARSE_CALLS.set(self._surroundings.parse_calls)
        try:
            method = (await runner.call(self._construct, server)).run
            if self._takes_messages:
                returned = await runner.call(method, row["raw_prompt"], own_params)
            else:
                returned = await runner.call(partial(method, own_params, **accepted(method, row)))
        finally:
            PARSE_CALLS.reset(earlier_parser)
        try:
            return _result(returned, server, max_response_length or self._surroundings.max_response_length)
        except LoopOutputError as error:
            raise LoopOutputError(f"The output of the agent loop {self._class.__name__} is wrong: {error}") from None

    def _construct(self, server: RecordingServer | None) -> Any:
        with self._surroundings.runner.as_shared_loop():
            options = {name: _as_hydra_passes(value) for name, value in self._options.items()}
            offered = self._surroundings.arguments | {"server_manager": server, "tokenizer": self._tokenizer} | options
            return self._class(**accepted(self._class, offered))


def load_agent_loops(
    path: str | None,
    settings: Settings,
    tokenizer: Any,
    runner: UserCodeRunner,
    *,
    toolbox: Toolbox,
    parse_calls: ParseCalls,
    on_overridden: Callable[[str], None],
) -> dict[str, VerlAgentLoop]:
    """The loops of a YAML file, and those under `@register` in any module that has been imported, by name.

    `tokenizer` is transformers' own. `parse_calls` serves verl's `ToolParser`. `on_overridden` gets the name of each
    sampling parameter that a loop passes in vain, at each call and on any thread.
    """
    listed = _read_entries(absolute(path)) if path else {}
    found = _registered() | listed
    if not found:
        return {}
    config = _verl_config(settings)
    arguments = {
        "trainer_config": DictConfigWrap(config),
        "data_config": DictConfigWrap(config.data),
        "tokenizer": tokenizer,
        "processor": None,
        "dataset_cls": None,
        "hf_model_type": None,
        "tools": ToolListWrap(_verl_tools(toolbox)),
    }
    surroundings = _Surroundings(
        arguments=arguments,
        runner=runner,
        parse_calls=parse_calls,
        on_overridden=on_overridden,
        max_response_length=settings.data.max_response_length,
    )
    return {name: VerlAgentLoop(entry, surroundings) for name, entry in found.items()}


def _read_entries(path: Path) -> dict[str, _Entry]:
    entries = read_config(path, f"{_AGENT}.agent_loop_config_path")
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path} must be a list, whose entries begin with `- name:` and have a `_target_`.")
    loops = {}
    for number, entry in enumerate(entries, start=1):
        where = f"{path}, loop {number}"
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            raise UserError(f"{where} must have a `name`, which is text, and a `_target_`, which is its class.")
        name = entry["name"].strip()
        if name in loops:
            raise UserError(f"{where} has the name {name}, as an earlier one does. Rename or remove one of them.")
        loop_class, files = import_class(entry.pop("_target_", None), path, f"{where}, _target_")
        if not callable(getattr(loop_class, "run", None)):
            raise UserError(f"{where}: {loop_class.__name__} has no method run. Subclass verl's AgentLoopBase.")
        loops[name] = _Entry(loop_class, options=entry, source_files=[path, *files])
    return loops


def _registered() -> dict[str, _Entry]:
    modules = verl.imported_copies("experimental.agent_loop.agent_loop")
    entries = {name: entry["_target_"] for module in modules for name, entry in module._agent_loop_registry.items()}
    # An installed verl registers its own loops, which ours replace.
    own = {name: target for name, target in entries.items() if not target.startswith("verl.")}
    return {name: _Entry(hydra.utils.get_class(target), options={}, source_files=[]) for name, target in own.items()}


def _verl_config(settings: Settings) -> DictConfig:
    """The settings, with the keys that verl derives from others and that loops commonly read."""
    tree = settings.model_dump(mode="json")
    rollout = tree["actor_rollout_ref"]["rollout"]
    rollout["prompt_length"] = settings.data.max_prompt_length
    rollout["response_length"] = settings.data.max_response_length
    rollout["max_model_len"] = settings.longest_sequence
    rollout["mode"] = "async"
    rollout["calculate_log_probs"] = True
    rollout["full_determinism"] = False
    rollout["multi_turn"]["enable"] = True
    rollout["multi_turn"]["interaction_config_path"] = None
    rollout["multi_turn"]["format"] = rollout["multi_turn"]["format"] or "hermes"
    config = OmegaConf.create(_escaped(tree))
    assert isinstance(config, DictConfig)
    return config


def _as_hydra_passes(option: Any) -> Any:
    """A dict or a list becomes a config, in which each part with a `_target_` is constructed."""
    if not isinstance(option, dict | list):
        return option
    config = OmegaConf.create(_escaped(option))
    return hydra.utils.instantiate(config) if "'_target_':" in repr(option) else config


def _escaped(value: Any) -> Any:
    """Keeps OmegaConf from resolving a `${` in text that has been resolved already."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _verl_tools(toolbox: Toolbox) -> list[Any]:
    return [
        tool.instance
        if isinstance(tool, ClassTool)
        else FunctionTool(name, tool.function, OpenAIFunctionToolSchema.model_validate(tool.schema))
        for name, tool in toolbox.tools.items()
    ]


def _verl_row(task: Task) -> dict[str, Any]:
    """The keywords of `run`, as verl's data set makes them."""
    extra_info = task.extra_info if isinstance(task.extra_info, Mapping) else {}
    defaults = {"data_source": task.data_source, "reward_model": {"ground_truth": task.ground_truth}}
    columns = {name: value for name, value in task.columns.items() if name != "agent_name"}
    derived = {
        "raw_prompt": task.messages,
        "extra_info": task.extra_info,
        "index": extra_info.get("index", task.index),
        "tools_kwargs": extra_info.get("tools_kwargs") or {},
        "interaction_kwargs": extra_info.get("interaction_kwargs") or {},
    }
    return defaults | columns | derived


def _result(returned: Any, server: RecordingServer, max_response_length: int) -> LoopResult:
    outputs = returned if isinstance(returned, list) else [returned]
    if not outputs or not all(hasattr(output, "response_mask") for output in outputs):
        raise LoopOutputError(f"run must return an AgentLoopOutput or a list of them, and returned {returned!r:.100}.")
    rows = [row_of_output(output, server.turns, max_response_length) for output in outputs]
    last = outputs[-1]
    return LoopResult(
        rows=[row for row, _ in rows],
        score=None if last.reward_score is None else finite_reward(last.reward_score, "reward_score"),
        extra_fields=dict(last.extra_fields),
        num_turns=last.num_turns or 2 * len(server.turns),
        truncated=rows[-1][1],
        num_generations=len(server.turns),
    )
