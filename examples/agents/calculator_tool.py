"""A tool for the model. Each public function of the file is one.

Use it with `actor_rollout_ref.rollout.multi_turn.function_tool_path=examples/agents/calculator_tool.py`.
"""

import math


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    if not (isinstance(a, int) and isinstance(b, int)):  # the model can write anything, and Python repeats a list
        raise TypeError("a and b must be whole numbers")
    return a * b


def square_root(number: float) -> float:
    """Returns the square root of a number.

    Args:
        number: A number of 0 or more.
    """
    return math.sqrt(number)  # an error becomes a message, which the model reads
