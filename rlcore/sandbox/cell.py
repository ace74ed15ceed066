"""Runs code as a notebook runs a cell. The text of this file is sent to the sandbox, with a call of `run_cell`."""

import ast
import linecache
import sys
import types

_FILE = "<code>"


def run_cell(source: str) -> None:
    """Prints the value of a last bare expression. A traceback shows only the code's own lines."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # a program that is stopped loses no output
    linecache.cache[_FILE] = (len(source), None, source.splitlines(keepends=True), _FILE)
    module = types.ModuleType("__main__")
    sys.modules["__cell__"] = sys.modules["__main__"]  # keeps this module alive
    sys.modules["__main__"] = module
    try:
        tree = ast.parse(source, _FILE)
        last = tree.body[-1] if tree.body and not source.rstrip().endswith(";") else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        exec(compile(tree, _FILE, "exec"), vars(module))
        if isinstance(last, ast.Expr):
            sys.displayhook(eval(compile(ast.Expression(last.value), _FILE, "eval"), vars(module)))
    except Exception as error:
        import traceback

        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != _FILE:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)
