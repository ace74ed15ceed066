"""A run's agents, and the rollout function that gives each task to its own."""

import asyncio
import logging
import pickle
import traceback
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rlcore.chat.format import ChatFormat
from rlcore.coded_warning import CodedWarning
from rlcore.data.tokenize import ChatTokenizer
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.rewards.grades import failed, grade_from
from rlcore.sandbox import open_sandbox, python_tool
from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.tools.agent_loops import load_agent_loops
from rlcore.tools.calculator import calculator
from rlcore.tools.loop_rows import LoopOutputError
from rlcore.tools.runner import UserCodeRunner
from rlcore.tools.toolbox import Toolbox
from rlcore.types import SINGLE_TURN, TOOL_AGENT, UNGRADED, AgentRecord, Episode, FinishReason, Grade, Task
from rlcore.user_code import describe, source_files
from trainer.agents.attempt import Attempt, EpisodeTimeout
from trainer.agents.own_agent import OwnAgent
from trainer.agents.policy import Policy
from trainer.agents.token_budget import TokenBudget
from trainer.agents.tool_loop import ToolLoop
from trainer.agents.verl_loop import VerlLoopAgent
from trainer.rollout.client import EpisodeClient, single_turn

logger = logging.getLogger(__name__)

OWN_AGENT = "own_agent"
_PYTHON_SECONDS = 10  # that a program of the python tool may run
# Further episodes start as these end. With no bound, their deadlines would pass while they queue for the driver's CPU.
_MOST_EPISODES_AT_ONCE = 4096
_MOST_WARNINGS = 100  # a client can make up names of parameters without end

Agent = Callable[[Attempt], Coroutine[Any, Any, None]]


class Agents:
    """Loads the user's tools, environments, agent and agent loops. Most runs have none, and take single turns."""

    def __init__(
        self, settings: Settings, chat_tokenizer: ChatTokenizer, runner: UserCodeRunner, vocabulary_size: int
    ) -> None:
        rollout = settings.actor_rollout_ref.rollout
        self._rollout = rollout
        self._reward = settings.reward
        self._has_custom_reward = bool(settings.custom_reward_function.path)
        self._longest_sequence = settings.longest_sequence
        self._chat_tokenizer = chat_tokenizer
        self._vocabulary_size = vocabulary_size
        self._warned: set[str] = set()
        self._by_name: dict[str, Agent] = {}
        self._is_closed = False

        self.toolbox = Toolbox.load(rollout.multi_turn, runner, _built_in_tools(settings))
        self.source_files: list[Path] = list(self.toolbox.source_files)
        if self.toolbox:
            self._by_name[TOOL_AGENT] = ToolLoop(self.toolbox, self.chat_format, rollout.multi_turn)
        self._own_agent = None
        if rollout.agent.path:
            self._own_agent = OwnAgent(rollout.agent.path, rollout.agent.name, runner, self._report_overridden)
            self._by_name[OWN_AGENT] = self._own_agent
            self.source_files += source_files(rollout.agent.path)
        loops = load_agent_loops(
            path=rollout.agent.agent_loop_config_path,
            settings=settings,
            tokenizer=chat_tokenizer.tokenizer,
            runner=runner,
            toolbox=self.toolbox,
            parse_calls=self._parse_calls,
            on_overridden=self._report_overridden,
        )
        for name, loop in loops.items():
            self._by_name[name] = VerlLoopAgent(loop, vocabulary_size, self._longest_sequence, chat_tokenizer)
            self.source_files += loop.source_files

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self._chat_tokenizer, self._rollout.multi_turn.format)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([SINGLE_TURN, *self._by_name]))

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an agent's turn, beside the model's own."""
        return self.chat_format.stop_ids if self._by_name else frozenset()

    def columns_read(self, columns: Collection[str]) -> list[str]:
        """Returns those of the data's `columns` on which episodes may depend."""
        return sorted(columns) if self._by_name else []

    def may_score(self, agent: str) -> bool:
        """Whether an episode of `agent` may bring a score of its own, and so need no reward function."""
        if isinstance(self._by_name.get(agent), ToolLoop):
            return self.toolbox.gives_reward
        return agent in self._by_name

    def takes_images(self, agent: str) -> bool:
        """A verl loop tokenises its prompts itself, with no processor."""
        return not isinstance(self._by_name.get(agent), VerlLoopAgent)

    def has_reward_function(self, data_source: str, ground_truth: Any) -> bool:
        if self._has_custom_reward or not self._reward.needs_accuracy:
            return True
        name = grader_name(data_source, self._reward)
        return name is not None and (ground_truth is not None or name not in GRADERS)

    @contextmanager
    def serving(self, events: asyncio.AbstractEventLoop, copies_environments: bool = False) -> Iterator[None]:
        """Episodes may run on `events` inside this block. `copies_environments` is for a reward that reads them."""
        self._copies_environments = copies_environments
        self._is_closed = False
        self._admission = asyncio.Semaphore(_MOST_EPISODES_AT_ONCE)
        with self._own_agent.serving(events) if self._own_agent else nullcontext():
            try:
                yield
            finally:
                self._is_closed = True

    async def roll_out(self, task: Task, client: EpisodeClient) -> Episode:
        """The run's rollout function. An episode that crashes or is late is tried once more, and then fails."""
        if task.agent not in self._by_name:
            return await single_turn(task, client)
        async with self._admission:
            attempt, failure = await self._attempt(task, client)
            retried = failure is not None
            if retried:
                client.restart()
                attempt, failure = await self._attempt(task, client)
        if not (failure or client.has_turns):
            self._warn_of_no_turn()
        attempt.reward_info = self._picklable(attempt.reward_info)
        episode = replace(client.episode(), agent=_record(attempt, retried, has_failed=failure is not None))
        if result := attempt.loop_result:
            finish_reason: FinishReason = "length" if result.truncated else "stop"
            episode = replace(episode, rows=result.rows, num_turns=result.num_turns, finish_reason=finish_reason)
        if attempt.policy.is_out_of_tokens:
            episode = replace(episode, finish_reason="length")
        return replace(episode, grade=failed(failure) if failure else self._own_grade(attempt))

    async def _attempt(self, task: Task, client: EpisodeClient) -> tuple[Attempt, str | None]:
        """Returns the attempt, and why it failed if it did."""
        agent = self._by_name[task.agent]
        prompt = deepcopy(self._chat_tokenizer.with_system_prompt(task.messages))
        policy = Policy(
            client=client,
            chat_format=self.chat_format,
            budget=TokenBudget(client.sampling.max_tokens, self._longest_sequence, isinstance(agent, ToolLoop)),
            prompt=prompt,
            vocabulary_size=self._vocabulary_size,
        )
        attempt = Attempt(task, prompt, policy, self._copies_environments)
        timeout_seconds = self._rollout.agent.timeout_seconds
        failure = None
        try:
            await attempt.run(agent, timeout_seconds)
        except EpisodeTimeout:
            failure = f"the episode ran past {ROLLOUT}.agent.timeout_seconds={timeout_seconds:g}"
            self._warn_of_failure("timeout", failure)
        except Exception as error:
            if self._is_closed:  # the run is ending, and has taken the agent's endpoint away
                raise asyncio.CancelledError from None
            # Agents raise all sorts of errors when a turn is cut short. That episode is truncated, and not broken.
            # The tool loop raises none, and a cut explains no wrong output of a verl loop.
            was_cut = client.has_turns and (policy.is_out_of_tokens or policy.last_turn_used_all_room)
            is_truncated = was_cut and not isinstance(agent, ToolLoop) and not isinstance(error, LoopOutputError)
            if not (is_truncated or policy.fatal_error):
                failure = f"the episode raised {describe(error, self._file_of(error))}"
                self._warn_of_failure(type(error).__name__, failure, error)
        if policy.fatal_error:
            raise policy.fatal_error
        return attempt, failure

    def _own_grade(self, attempt: Attempt) -> Grade:
        """Returns `UNGRADED` where the reward function is to score the episode."""
        task = attempt.task
        if attempt.grade:
            return attempt.grade
        if self.has_reward_function(task.data_source, task.ground_truth):
            return UNGRADED
        if attempt.environment_reward is not None:
            return grade_from(attempt.environment_reward)
        if attempt.policy.is_out_of_tokens or attempt.policy.last_turn_used_all_room:
            return failed("the episode ran out of tokens before the agent gave its score")
        return failed(
            "the agent returned no score, and its row has no reward function. Return a number, or set "
            "custom_reward_function.path"
        )

    def _picklable(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields that can go to a reward process. Tools also keep state there, such as a connection."""
        kept = {}
        for name, value in list(fields.items()):
            try:
                pickle.dumps({name: value})
            except Exception as error:  # an object's own methods can raise anything
                if self._is_first(f"field {name}"):
                    logger.info(f"The reward does not get extra_fields[{name!r}]: pickle raised {describe(error)}")
            else:
                kept[name] = value
        return kept

    def _parse_calls(
        self, _: str, token_ids: list[int], tools: list[dict[str, Any]]
    ) -> tuple[str, list[tuple[str, dict[str, Any]]]]:
        """Serves verl's `ToolParser`. The chat template decides the format, whichever the loop asks for."""
        parsed = self.chat_format.parse_ids(token_ids, tools)
        return parsed.content, [(call.name, call.arguments) for call in parsed.calls]

    def _file_of(self, error: Exception) -> str | None:
        """Returns the innermost of the user's files that the error passed through."""
        own = set(map(str, self.source_files))
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own]
        return files[-1] if files else None

    def _warn_of_failure(self, kind: str, failure: str, error: Exception | None = None) -> None:
        if self._is_first(f"failure {kind}"):
            if error:
                traceback.print_exception(error)  # to log.txt
            text = (
                f"{failure}\nSuch an episode is tried once more, and then counts as a failed grade. Further failures "
                "of this kind are only counted, in agent/retried_episodes and agent/failed_episodes."
            )
            logger.warning(CodedWarning("episode_failed", text))

    def _warn_of_no_turn(self) -> None:
        if self._is_first("no turn"):
            text = (
                "an episode ended without a turn of the model, so it has nothing to train on. Check that the agent "
                "awaits client.chat, or gives client.base_url and client.api_key to its OpenAI client."
            )
            logger.warning(CodedWarning("agent_not_used", text))

    def _report_overridden(self, parameter: str) -> None:
        if self._is_first(f"parameter {parameter}"):
            text = f"the agent sets {parameter}, which has no effect. Training needs the run's own way of sampling."
            logger.warning(CodedWarning("parameter_overridden", text))

    def _is_first(self, topic: str) -> bool:
        is_first = topic not in self._warned and len(self._warned) < _MOST_WARNINGS
        if is_first:
            self._warned.add(topic)
        return is_first


def _record(attempt: Attempt, retried: bool, has_failed: bool) -> AgentRecord:
    policy = attempt.policy
    failures = attempt.tool_failures
    return AgentRecord(
        messages=policy.messages,
        calls=policy.calls + policy.malformed_calls,
        invalid_calls=policy.malformed_calls + failures["unknown_tool"] + failures["bad_arguments"],
        tool_errors=failures["exception"],
        tool_timeouts=failures["timeout"],
        tool_seconds=max(attempt.seconds - policy.seconds_waited, 0.0),
        generation_seconds=policy.seconds_waited,
        reward_info=attempt.reward_info,
        environment_reward=attempt.environment_reward,
        environment=attempt.environment,
        gave_score=attempt.grade is not None,
        retried=retried,
        failed=has_failed,
    )


def _built_in_tools(settings: Settings) -> Sequence[Callable[..., Any]]:
    multi_turn = settings.actor_rollout_ref.rollout.multi_turn
    tools: list[Callable[..., Any]] = []
    if "calculator" in multi_turn.builtin_tools:
        tools.append(calculator)
    if "python" in multi_turn.builtin_tools:
        sandbox = open_sandbox(settings.reward.sandbox_fusion)
        sandbox.check()
        tools.append(python_tool(sandbox, min(_PYTHON_SECONDS, multi_turn.tool_timeout_seconds / 2)))
    return tools
