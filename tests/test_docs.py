"""The links, the warning codes and the opening examples of the manual."""

import ast
import os
import re
import shlex
import subprocess
import sys

import pytest

import trainer
from rlcore.settings.keys import schema_fields
from tests.support.docs import CODE_BLOCK, ROOT, code_blocks

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# These pages do not open with a launch. The tutorial has a test of its own.
WITHOUT_A_LAUNCH = {"architecture", "benchmarks", "data-prep", "memory", "plugins", "settings", "tutorial"}
IN_PYTHON = {"coming-from-trl", "python-api"}
GUIDES = [page for page in sorted(ROOT.glob("docs/*.md")) if page.stem not in WITHOUT_A_LAUNCH | IN_PYTHON]
LAUNCH = re.compile(r"python -m trainer\.(main|sft|evaluate|generate) ")
PACKAGES = ["rlcore", "workers", "trainer", "data_prep"]
WARNING_TABLE = re.compile(r"^\| Code \|.*\n\|[-|]+\n((?:\|.*\n)+)", re.MULTILINE)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """GitHub's anchor for each heading: lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Will it `fit`?\n[a](#will-it-fit) [b](gone.md) [c](page.md#comment)\n```bash\n# comment\n```\n")
    assert broken_links(page) == ["gone.md", "page.md#comment"]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def codes_in_the_source():
    codes = set()
    for file in (file for package in PACKAGES for file in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("CodedWarning"):
                code = node.args[0] if node.args else None
                assert isinstance(code, ast.Constant), f"{file}:{node.lineno} must give its code first, as a literal"
                codes.add(code.value)
    return codes


def test_the_warning_tables_list_exactly_the_codes_in_the_source():
    """A warning table is one whose first column is headed `Code`."""
    documented = set()
    for table in WARNING_TABLE.findall(prose(ROOT / "docs/troubleshooting.md")):
        codes = [row.split("|")[1].strip(" `") for row in table.splitlines()]
        assert len(codes) == len(set(codes))
        documented.update(codes)
    assert documented and documented == codes_in_the_source()
    assert [code for code in documented if not re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+)*", code)] == []


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_opens_with_a_launch_that_passes_a_dry_run(page, tmp_path):
    example = code_blocks(page, "bash")[0]
    assert example in page.read_text().split("\n## ")[0]
    lines = example.replace("\\\n", " ").splitlines()
    launch = next(line for line in lines if LAUNCH.match(line))
    command = [sys.executable, *shlex.split(launch)[1:], "trainer.dry_run=true"]
    exported = dict(re.findall(r"^export (\w+)=(\S+)$", example, re.MULTILINE))
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | exported, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", sorted(IN_PYTHON))
def test_a_guide_to_python_opens_with_a_call_that_passes_a_dry_run(name, tmp_path, monkeypatch):
    train = trainer.train

    def dry_run(model, train_data, reward, output_dir, settings):
        return train(model, train_data, reward, output_dir, settings | {"trainer.dry_run": True})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(trainer), "train", dry_run)
    defined = {}
    exec(code_blocks(ROOT / f"docs/{name}.md", "python")[0], defined)
    assert defined["result"].folder.parent == tmp_path / "checkpoints"


def test_the_keys_that_trls_settings_map_to_exist():
    table = prose(ROOT / "docs/coming-from-trl.md").split("## `GRPOConfig`")[1]
    keys = re.findall(r"`((?:actor|rollout|model|data|trainer|algorithm|reward)\.[\w.]*\w)", table)
    known = {key.removeprefix("actor_rollout_ref.") for key in schema_fields()}
    assert len(keys) > 40 and set(keys) <= known
