"""A notebook cell that is run again gives the same digest, unless its code or a value that it uses was edited."""

import sys

import pytest

from rlcore.user_code.code_digest import code_digest
from rlcore.user_code.provided import pickle_code, providing

IMPORTS = "import argparse, dataclasses, functools, pathlib, re, numpy, pydantic\n"
GRADER = "class Grader:\n def __init__(self, limit): self.limit = limit\n"
EDITED = {
    "constant": "def reward(): return EDIT",
    "global": "limit = EDIT\ndef reward(): return [limit for _ in 'ab']",
    "keyword default": "def reward(*, limit=EDIT): return limit",
    "partial": "reward = functools.partial(lambda limit: limit, limit=EDIT)",
    "neighbouring numbers": "pair = [(1, 23), (12, 3)][EDIT - 1]\ndef reward(): return pair",
    "pattern": "pattern = re.compile('aEDIT')\ndef reward(): return pattern",
    "path": "path = pathlib.Path('aEDIT')\ndef reward(): return path",
    "array": "weights = numpy.array([EDIT])\ndef reward(): return weights",
    "namespace": "options = argparse.Namespace(limit=EDIT)\ndef reward(): return options.limit",
    "dataclass": "@dataclasses.dataclass(slots=True)\nclass C:\n limit: int\nc = C(EDIT)\nreward = lambda: c.limit",
    "pydantic model": "class C(pydantic.BaseModel):\n limit: int\nc = C(limit=EDIT)\nreward = lambda: c.limit",
    "cached helper": "@functools.cache\ndef helper(): return EDIT\ndef reward(): return helper()",
    "callable object": GRADER + " def __call__(self): return self.limit\nreward = Grader(EDIT)",
    "method's object": GRADER + " def grade(self): return self.limit\nreward = Grader(EDIT).grade",
    "other method": GRADER + " def a(self): return EDIT\n def b(self): return self.a()\nreward = Grader(0).b",
    "static method": GRADER + " @staticmethod\n def a(): return EDIT\n def __call__(self): ...\nreward = Grader(0)",
}


def defined_by(source):
    namespace = {"__name__": "__main__"}
    exec(compile(IMPORTS + source, "cell", "exec", dont_inherit=True), namespace)
    return namespace["reward"]


def digest_of(function, with_state=True):
    with providing({"python://reward": {"reward": function}}):
        return code_digest("python://reward", with_state)


@pytest.mark.parametrize("source", EDITED.values(), ids=EDITED)
def test_an_edit_changes_the_digest_and_running_the_cell_again_does_not(source):
    first, again, edited = (defined_by(source.replace("EDIT", number)) for number in "112")
    assert digest_of(first) == digest_of(again) != digest_of(edited)


def test_copying_a_reward_to_its_processes_does_not_change_its_digest():
    reward = defined_by(EDITED["callable object"].replace("EDIT", "1"))
    before = digest_of(reward)
    with providing({"python://reward": {"reward": reward}}):
        pickle_code("python://reward")
    assert digest_of(reward) == before


def test_a_variable_that_only_shares_its_name_with_an_attribute_does_not_count():
    source = "split = {!r}\ndef reward(text): return text.split()"
    assert digest_of(defined_by(source.format("train"))) == digest_of(defined_by(source.format("test")))


def test_the_state_that_a_tool_keeps_does_not_count():
    source = "calls = 0\nlog = []\ndef reward():\n global calls\n calls += 1\n log.append(calls)"
    tool = defined_by(source)
    before = digest_of(tool, with_state=False)
    tool()
    assert digest_of(tool, with_state=False) == before


@pytest.mark.parametrize(
    "use", ["import grading\nreward = lambda: grading.grade()", "from grading import grade\nreward = lambda: grade()"]
)
def test_a_function_from_another_module_of_the_users_counts(tmp_path, monkeypatch, use):
    digests = set()
    for number in "12":
        (tmp_path / number).mkdir()
        (tmp_path / number / "grading.py").write_text(f"def grade(): return {number}")
        monkeypatch.syspath_prepend(tmp_path / number)
        digests.add(digest_of(defined_by(use)))
        del sys.modules["grading"]
    assert len(digests) == 2
