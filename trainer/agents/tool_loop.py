"""The built-in agent: the policy calls tools and reads their results, until it answers without a call."""

import asyncio
import json
from dataclasses import dataclass
from itertools import count

from rlcore.chat.format import ChatFormat
from rlcore.settings.schema.agents import MultiTurnSettings
from rlcore.tools.session import ToolSession
from rlcore.tools.toolbox import Toolbox
from trainer.agents.attempt import Attempt
from trainer.endpoint.interface import ChatTurn, Message, TokenLimitReached


@dataclass(frozen=True)
class ToolLoop:
    toolbox: Toolbox
    chat_format: ChatFormat
    settings: MultiTurnSettings

    async def __call__(self, attempt: Attempt) -> None:
        messages = list(attempt.prompt)
        tool_rewards: list[float] = []
        async with self.toolbox.open(attempt.task, messages) as session:
            if session.prompt_suffix:
                messages[-1] = messages[-1] | {"content": messages[-1]["content"] + session.prompt_suffix}
            for turn_number in count(1):
                try:
                    turn = await attempt.policy.chat(messages, session.schemas)
                except TokenLimitReached:
                    if turn_number == 1:
                        raise
                    break  # the last results do not fit, and are left out
                messages.append(turn.message)
                if self._is_last(turn, turn_number):
                    break
                messages += await self._replies(turn, session, attempt, tool_rewards)
            attempt.environment_reward = await session.final_reward()
            if attempt.copies_environment:
                attempt.environment = await session.copy_environment()
            attempt.reward_info = {"tool_rewards": tool_rewards} | session.extra_fields

    def _is_last(self, turn: ChatTurn, turn_number: int) -> bool:
        """As in verl, the limits come first, so the calls of the last turn do not run."""
        most_turns = self.settings.max_assistant_turns
        most_rounds = self.settings.max_user_turns
        if (most_turns and turn_number >= most_turns) or (most_rounds and turn_number > most_rounds):
            return True
        return turn.finish_reason != "stop" or not (turn.message.get("tool_calls") or turn.malformed_calls)

    async def _replies(
        self, turn: ChatTurn, session: ToolSession, attempt: Attempt, tool_rewards: list[float]
    ) -> list[Message]:
        """Runs a turn's calls together, and returns a message for each. Their rewards are added to `tool_rewards`."""
        calls = turn.message.get("tool_calls") or []
        most_calls = self.settings.max_parallel_calls
        functions = [call["function"] for call in calls[:most_calls]]
        results = await asyncio.gather(
            *(session.call(function["name"], json.loads(function["arguments"])) for function in functions)
        )
        tool_rewards += [result.reward for result in results if result.reward is not None]
        attempt.tool_failures.update(result.error for result in results if result.error)
        texts = [result.text for result in results]
        texts += [f"Error: this call did not run, since a turn may have only {most_calls}."] * len(calls[most_calls:])
        replies = [
            {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}
            for call, text in zip(calls, texts, strict=True)
        ]
        if turn.malformed_calls:
            problems = "\n".join(dict.fromkeys(turn.malformed_calls))
            replies.append({"role": self.chat_format.malformed_role, "content": problems})
        return replies
