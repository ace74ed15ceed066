"""Stands in for `verl.tools.base_tool`."""

import uuid
from typing import Any

from rlcore.rewards.verl_api.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from rlcore.rewards.verl_api.utils.rollout_trace import rollout_trace_op

__all__ = ["BaseTool", "OpenAIFunctionToolSchema", "ToolResponse", "rollout_trace_op"]


class BaseTool:
    """A tool with a life cycle: `create`, `execute` and `release`. One object serves all episodes."""

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None = None) -> None:
        self.config = config
        schema = tool_schema or self.get_openai_tool_schema()
        if schema is None:
            raise ValueError("it has no schema. Add tool_schema to its entry, or define get_openai_tool_schema")
        self.tool_schema = schema
        self.name = schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return getattr(self, "tool_schema", None)

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> Any:
        """Returns a `ToolResponse`, a reward and a dict of metrics."""
        raise NotImplementedError(f"{type(self).__name__} does not define execute")

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        """Frees what `create` made."""
