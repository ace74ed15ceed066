"""An agent on OpenAI's client, with a calculator of its own. It needs `pip install openai`.

    rollout.agent.path=examples/agents/openai_agent.py

Only the base URL and the key come from rlcore, which records every turn that the agent asks for.
"""

import json
import operator
from typing import Any

from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionFunctionToolParam

MAX_TURNS = 4
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
CALCULATOR: ChatCompletionFunctionToolParam = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Adds, subtracts, multiplies or divides two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "number"},
                "operation": {"type": "string", "enum": list(OPERATIONS)},
                "b": {"type": "number"},
            },
            "required": ["a", "operation", "b"],
        },
    },
}


def call_tool(name: str, arguments: str) -> str:
    """A mistake gets a message and not an exception, so that the model can try again."""
    if name != "calculator":
        return "Error: the only tool is calculator."
    try:
        match json.loads(arguments):
            case {"a": int(a) | float(a), "operation": str(operation), "b": int(b) | float(b)} if (
                operation in OPERATIONS
            ):
                return str(OPERATIONS[operation](a, b))
    except (ValueError, ArithmeticError) as error:
        return f"Error: {error}."
    return "Error: give the numbers a and b, and one of the operations + - * /."


async def run(task: dict[str, Any], client: Any) -> None:
    """Returns None, so the reward function scores the conversation."""
    messages = list(task["prompt"])
    async with AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as openai:
        for _ in range(MAX_TURNS):
            completion = await openai.chat.completions.create(model="policy", messages=messages, tools=[CALCULATOR])
            choice = completion.choices[0]
            if choice.finish_reason != "tool_calls":
                return
            message = choice.message.model_dump()
            messages.append(message)
            for call in message["tool_calls"]:
                result = call_tool(call["function"]["name"], call["function"]["arguments"])
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
