"""Rules for the source files of the installed packages."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = ("rlcore", "workers", "trainer", "data_prep")


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_source_file_imports_unittest_mock():
    def imports_mock(path):
        return any(name.startswith("unittest.mock") for name in imported_names(path))

    sources = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    assert sources and imports_mock(ROOT / "tests/support/workers.py")
    assert [path for path in sources if imports_mock(path)] == []
