"""Stands in for `verl.tools.utils.tool_registry`, which is where verl had it until 0.7."""

from rlcore.rewards.verl_api.tools.tool_registry import initialize_tools_from_config

__all__ = ["initialize_tools_from_config"]
