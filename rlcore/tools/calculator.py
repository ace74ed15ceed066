"""The built-in tool `calculator`."""

import ast
import operator
from fractions import Fraction

_MAX_CHARACTERS = 500
_MAX_BITS = 4096  # of a numerator or a denominator, which is over 1,200 digits
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def calculator(expression: str) -> str:
    """Evaluates an arithmetic expression.

    Args:
        expression: Such as (12 + 5) * 3.
    """
    text = str(expression).strip()
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"the expression has over {_MAX_CHARACTERS} characters")
    value = _evaluate(ast.parse(text, mode="eval").body)
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"


def _evaluate(node: ast.expr) -> Fraction:
    """Walks the syntax tree. `eval` would run any code that the model writes."""
    match node:
        case ast.Constant(int(number) | float(number)):
            return Fraction(str(number))
        case ast.UnaryOp(ast.UAdd(), operand):
            return _evaluate(operand)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, ast.Pow(), right):
            return _power(_evaluate(left), _evaluate(right))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return Fraction(_OPERATORS[type(operation)](_evaluate(left), _evaluate(right)))
    raise ValueError("only numbers, + - * / // % ** and parentheses are allowed")


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1:
        raise ValueError("an exponent must be a whole number")
    if max(base.numerator.bit_length(), base.denominator.bit_length()) * abs(exponent) > _MAX_BITS:
        raise ValueError("the power is too large")
    return base**exponent.numerator
