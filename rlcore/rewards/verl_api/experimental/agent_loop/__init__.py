"""Stands in for `verl.experimental.agent_loop`."""

from rlcore.rewards.verl_api.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

__all__ = ["AgentLoopBase", "AgentLoopOutput"]
