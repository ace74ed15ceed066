"""Rewrites a test's assertions, so that as few expected values as possible go into the sandbox."""

import ast
import warnings
from dataclasses import dataclass

from rlcore.rewards.code.runner import canonical


@dataclass(frozen=True)
class Assertions:
    source: str  # for the sandbox
    reports: frozenset[str]  # what `source` reports if the program is right


def rewrite_assertions(source: str) -> Assertions:
    """Raises SyntaxError, ValueError or RecursionError if `source` is not Python. None of it is run.

    `assert f(1) == 2` becomes `__report__(0, f(1))`, where it is certain to be reached. The other assertions stay,
    with the operands of their comparisons guarded against objects that claim to equal anything.
    """
    with warnings.catch_warnings(action="ignore"):  # of invalid escapes, which Python accepts
        tree = ast.parse(source)
    reports: list[str] = []
    for body in _bodies_that_always_run(tree):
        for place, statement in enumerate(body):
            if sides := _expression_and_expected(statement):
                expression, expected = sides
                body[place] = ast.Expr(_call("__report__", ast.Constant(len(reports)), expression))
                reports.append(f"{len(reports)} {expected}")
    return Assertions(ast.unparse(_GuardOperands().visit(tree)), frozenset(reports))


def _bodies_that_always_run(tree: ast.Module) -> list[list[ast.stmt]]:
    """The top level, and each function that it calls outright, as in HumanEval's `check(f)`."""
    calls = [node.value for node in tree.body if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)]
    called = {call.func.id for call in calls if isinstance(call.func, ast.Name)}
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name in called}
    bodies = [tree.body]
    for function in functions.values():
        if not any(isinstance(node, ast.Return | ast.Yield) for node in ast.walk(function)):
            bodies.append(function.body)
    return bodies


def _expression_and_expected(statement: ast.stmt) -> tuple[ast.expr, str] | None:
    match statement:
        case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])):
            for expression, literal in ((left, right), (right, left)):
                try:
                    return expression, canonical(ast.literal_eval(literal))
                except (ValueError, TypeError):
                    continue
    return None


class _GuardOperands(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if not any(isinstance(operator, ast.Is | ast.IsNot) for operator in node.ops):
            node.left = _guarded(node.left)
            node.comparators = [_guarded(operand) for operand in node.comparators]
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Name(id="abs"), args=[ast.BinOp(op=ast.Sub()) as difference]):
                difference.left = _guarded(difference.left)
                difference.right = _guarded(difference.right)
            case ast.Call(func=ast.Attribute(attr=method)) if method.startswith("assert") and "Equal" in method:
                node.args = [each if isinstance(each, ast.Starred) else _guarded(each) for each in node.args]
        return node


def _guarded(operand: ast.expr) -> ast.expr:
    return _call("__guarded__", operand)


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
