"""Finds the imports from verl that would fail only once training is under way, such as those inside functions."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from rlcore.errors import UserError
from rlcore.user_code import hooks, sources, verl
from rlcore.user_code.sources import SourceFile

_IMPORT_ERRORS = re.compile(r"\b(ImportError|ModuleNotFoundError)\b")
_ALL_ERRORS = re.compile(r"\b(Base)?Exception\b")

_Problem = tuple[Path, int, verl.MissingVerlImport]  # with its file and line


def check_verl_imports(location: str, module: ModuleType, kind: str) -> None:
    """Raises UserError if the loaded module, or one of the user's that it needs, has an import that we lack."""
    entry = sources.entry_files(location)[-1:]
    problems = [problem for source in entry for problem in _Search(module).in_file(source)]
    if problems:
        lines = [f"  {error.statement} (line {line} of {path})" for path, line, error in problems]
        remedy = problems[0][2].remedy
        raise UserError("\n".join([f"The {kind} {location} has imports that are not available:", *lines, remedy]))


class _Search:
    """Tries each import from verl that the code has no way around, and follows those of the user's other modules."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._checkout = verl.find_checkout()
        self._visited: set[Path] = set()

    def in_file(self, source: SourceFile) -> list[_Problem]:
        if source.path in self._visited:
            return []
        self._visited.add(source.path)
        return list(self._in_nodes(sources.parse(source.path).body, source, in_function=False))

    def _in_nodes(self, nodes: Iterable[ast.AST], source: SourceFile, in_function: bool) -> Iterator[_Problem]:
        for node in nodes:
            match node:
                case ast.Import() | ast.ImportFrom():
                    yield from self._in_import(node, source)
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    yield from self._in_nodes(node.body, source, in_function=True)
                case ast.If() if not in_function:
                    pass  # such as `if TYPE_CHECKING` and `if __name__ == "__main__"`. Running the file settles it
                case ast.With() if any(_IMPORT_ERRORS.search(ast.unparse(item)) for item in node.items):
                    pass  # contextlib.suppress(ImportError)
                case ast.Try() if any(_recovers(handler, in_function) for handler in node.handlers):
                    fails = list(self._in_nodes(node.body, source, in_function))
                    taken = node.handlers if fails else node.orelse
                    yield from self._in_nodes([*taken, *node.finalbody], source, in_function)
                case ast.stmt() | ast.ExceptHandler() | ast.match_case():
                    yield from self._in_nodes(ast.iter_child_nodes(node), source, in_function)

    def _in_import(self, statement: ast.Import | ast.ImportFrom, source: SourceFile) -> Iterator[_Problem]:
        for name, names, level in sources.imported_modules(statement):
            is_from_verl = self._is_in_checkout(source) if level else name.partition(".")[0] == "verl"
            if not is_from_verl or verl.is_installed():
                continue
            try:
                hooks.import_for_user(name, vars(self._module), names, level)
            except verl.MissingVerlImport as error:
                yield source.path, statement.lineno, error
            except ImportError:
                pass  # a checkout's module needs a library, perhaps for a data source that this run does not have
        for imported in sources.imported_files(statement, source):
            if not self._is_in_checkout(imported):  # verl's own files import much that a reward never reaches
                yield from self.in_file(imported)

    def _is_in_checkout(self, source: SourceFile) -> bool:
        return self._checkout is not None and source.path.is_relative_to(self._checkout)


def _recovers(handler: ast.ExceptHandler, in_function: bool) -> bool:
    """Whether an `except` is a way around a failed import.

    In a function, one that catches everything is not: it usually returns 0, and every grade would be 0 unnoticed.
    """
    if isinstance(handler.body[-1], ast.Raise):
        return False
    caught = ast.unparse(handler.type) if handler.type else "BaseException"
    return bool(_IMPORT_ERRORS.search(caught)) or (not in_function and bool(_ALL_ERRORS.search(caught)))
