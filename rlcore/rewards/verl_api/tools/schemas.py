"""Stands in for `verl.tools.schemas`."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict


class _JsonSchema(BaseModel):
    """Keeps the rest of JSON Schema, such as an array's `items`, which verl leaves out of the prompt."""

    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_JsonSchema):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_JsonSchema):
    type: str
    properties: dict[str, OpenAIFunctionPropertySchema]
    required: list[str] = []


class OpenAIFunctionSchema(BaseModel):
    name: str
    description: str
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema(type="object", properties={})
    strict: bool = False


class OpenAIFunctionToolSchema(BaseModel):
    type: str
    function: OpenAIFunctionSchema


class OpenAIFunctionParsedSchema(BaseModel):
    name: str
    arguments: str  # as JSON


class OpenAIFunctionCallSchema(BaseModel):
    name: str
    arguments: dict[str, Any]

    @classmethod
    def from_openai_function_parsed_schema(cls, parsed_schema: OpenAIFunctionParsedSchema) -> tuple[Self, bool]:
        """Also returns whether the arguments were no JSON object, in which case the call has none."""
        try:
            return cls(name=parsed_schema.name, arguments=json.loads(parsed_schema.arguments)), False
        except ValueError:
            return cls(name=parsed_schema.name, arguments={}), True


class OpenAIFunctionToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: OpenAIFunctionCallSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)
