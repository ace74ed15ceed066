"""Loading a user's file: what its imports mean, here and in the processes that it starts."""

import importlib
import pickle
import sys

import pytest
from ray import cloudpickle

from rlcore import user_code
from rlcore.errors import UserError
from rlcore.rewards.registered import load_plugins
from tests.support.user_files import user_files  # noqa: F401


def test_a_file_can_be_named_as_a_url_or_a_module_and_import_what_is_beside_it(user):
    user.write({"beside.py": "SCORE = 2", "my_reward.py": "from beside import SCORE"})
    for location in (f"file://{user.root}/my_reward.py", "pkg://my_reward"):
        assert user.load(location).SCORE == 2
        del sys.modules["my_reward"]


def test_a_file_named_as_a_standard_module_does_not_replace_it(user):
    user.write({"math.py": "import math\nSCORE = math.sqrt(4)"})
    assert user.load("math.py").SCORE == 2


@pytest.mark.parametrize("first_line", ["", "import os, sys; sys.path.insert(0, os.path.dirname(__file__))"])
def test_a_neighbour_hides_neither_a_package_nor_the_standard_library(user, first_line):
    sys.modules.pop("colorsys", None)
    user.install({"checker/__init__.py": "import checker_core\nWHO = checker_core.WHO", "checker_core.py": "WHO = 1"})
    user.write({f"mine/{name}.py": "raise SystemExit" for name in ("checker", "checker_core", "colorsys", "rlcore")})
    source = f"{first_line}\nimport colorsys, rlcore.errors\ndef who():\n    from checker import WHO\n    return WHO"
    user.write({"mine/my_reward.py": source})
    reward = user.load("mine/my_reward.py")
    assert reward.who() == 1 and reward.colorsys.rgb_to_hls(0, 0, 0) == (0, 0, 0)


def test_a_file_named_as_a_package_imports_that_package(user):
    user.install({"checker.py": "WHO = 'package'"})
    user.write({"mine/checker.py": "from checker import WHO\ndef score(): pass"})
    reward = user.load("mine/checker.py")
    assert reward.WHO == "package" and not hasattr(importlib.import_module("checker"), "score")
    assert pickle.loads(pickle.dumps(reward.score)) is reward.score


def test_a_neighbour_gives_the_names_that_the_package_of_its_name_lacks(user):
    user.install({"checker.py": "SHARED = 'package'"})
    user.write({"mine/checker.py": "SHARED = OWN = 'mine'", "mine/code.py": "def run_tests(): return 3"})
    user.write({"mine/a.py": "from checker import SHARED\nfrom checker import OWN\nfrom code import run_tests"})
    reward = user.load("mine/a.py")
    assert (reward.SHARED, reward.OWN, reward.run_tests()) == ("package", "mine", 3)


@pytest.mark.parametrize("name", ["config", "trainer", "workers", "data_prep", "utils", "tests"])
@pytest.mark.parametrize("file", ["{}.py", "{}/__init__.py"])
def test_a_neighbour_with_a_common_name_is_the_one_meant(user, name, file):
    user.install({"utils/__init__.py": "WHO = 'stray'", "library.py": f"def imported(): import {name}; return {name}"})
    theirs = importlib.import_module(name)
    source = f"""
        import importlib, library, {name}
        from {name} import WHO
        def later():
            import {name} as again
            return again, importlib.import_module("{name}")
    """
    user.write({f"mine/{file.format(name)}": "WHO = 'mine'", "mine/my_reward.py": source})
    reward = user.load("mine/my_reward.py")
    neighbour = getattr(reward, name)
    assert reward.WHO == "mine" and reward.later() == (neighbour, neighbour)
    assert reward.library.imported() is theirs is sys.modules[name]


def test_a_neighbours_own_missing_import_is_reported_and_not_replaced(user):
    user.install({"utils.py": ""})
    user.write({"mine/utils.py": "import not_installed", "mine/my_reward.py": "import utils"})
    with pytest.raises(UserError, match=r"No module named 'not_installed' \(line 1 of .*my_reward.py"):
        user.load("mine/my_reward.py")


def test_two_folders_each_get_their_own_neighbours(user):
    for folder in ("plugin", "reward"):
        user.write(
            {
                f"{folder}/mine.py": "import scale\ndef later():\n    from parts.late import WHO\n    return WHO",
                f"{folder}/scale.py": f"WHO = '{folder}'",
                f"{folder}/parts/late.py": "from scale import WHO",
            }
        )
    modules = [user.load("plugin/mine.py"), user.load("reward/mine.py")]
    assert [(module.scale.WHO, module.later()) for module in modules] == [("plugin", "plugin"), ("reward", "reward")]


def test_a_plugins_renamed_neighbour_can_be_sent_to_a_worker_without_its_file(user):
    user.write({"mine/workers.py": "def seven(): return 7", "mine/a.py": "import workers\nf = lambda: workers.seven()"})
    modules = load_plugins([str(user.root / "mine/a.py")])
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    sent = cloudpickle.dumps(modules[0].f)
    for module in modules:
        cloudpickle.unregister_pickle_by_value(module)
        del sys.modules[module.__name__]
    (user.root / "mine/workers.py").unlink()
    assert pickle.loads(sent)() == 7


@pytest.mark.parametrize("inits", [[], ["project/scores"], ["project", "project/scores"]])
@pytest.mark.parametrize("file", ["my_reward.py", "__init__.py"])
def test_relative_imports_work_in_a_file_given_by_its_path(user, inits, file):
    user.write({f"{folder}/__init__.py": "" for folder in inits})
    user.write(
        {
            "project/shared.py": "A = 1",
            "project/scores/math.py": "import math\nfrom ..shared import A\nB = math.floor(A + 1.5)",
            "project/scores/utils.py": "C = 3",
            f"project/scores/{file}": "from . import math\nfrom .utils import C\nfrom ..shared import A",
        }
    )
    reward = user.load(f"project/scores/{file}")
    assert (reward.A, reward.math.B, reward.C) == (1, 2, 3)


def test_functions_run_in_forked_and_spawned_processes(user):
    user.write(
        {
            "mine/workers.py": "def double(x): return 2 * x",
            "mine/beside.py": "from verl.utils.reward_score import gsm8k",
            "mine/json.py": """
                import multiprocessing, workers
                from .workers import double
                def grade(text):
                    import beside
                    from verl.utils.reward_score.gsm8k import extract_solution
                    return [extract_solution(text), beside.gsm8k.compute_score(text, "7")]
                def in_child(method):
                    with multiprocessing.get_context(method).Pool(1) as pool:
                        calls = [(grade, "#### 7"), (workers.double, 1), (double, 2)]
                        return [pool.apply_async(function, [value]).get(30) for function, value in calls]
                def result():
                    return [in_child(method) for method in ("fork", "spawn", "forkserver")]
            """,
        }
    )
    assert user.result_in_new_interpreter("mine/json.py") == [[["7", 1], 2, 4]] * 3


def test_imports_work_after_a_code_checker_has_disabled_parts_of_os(user):
    source = """
        import os
        from unittest import mock
        def guarded():
            with mock.patch.multiple(os, getcwd=None, listdir=None):
                import config
            return config.WHO
    """
    user.write({"my_reward.py": source, "config.py": "WHO = 'mine'"})
    importlib.import_module("config")
    assert user.load("my_reward.py").guarded() == "mine"


def test_a_file_that_is_loaded_twice_keeps_both_sets_of_functions_picklable(user):
    user.write({"my_reward.py": "def score(): pass"})
    for module in [user.load("my_reward.py") for _ in range(3)]:
        assert pickle.loads(pickle.dumps(module.score)) is module.score


def test_math_verify_grades_alike_wherever_it_is_imported(user):
    user.write(
        {
            "mine/math_verify.py": "raise SystemExit('this is not the package')",
            "mine/beside.py": r"""
                def matches():
                    from math_verify import parse, verify
                    return verify(parse(r"$\frac{2}{5}$"), parse(r"$40\%$"))
                def converts():
                    from latex2sympy2_extended import latex2sympy
                    return float(latex2sympy(r"40\%").doit()) == 0.4
            """,
            "mine/my_reward.py": """
                import multiprocessing, sys
                from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
                from beside import converts, matches
                def result():
                    found = {"sympy waits": "sympy" not in sys.modules}
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
                        in_child = processes.submit(matches)
                        found["parser alone"] = converts()
                        found["thread"] = ThreadPoolExecutor().submit(matches).result()
                        return found | {"function": matches(), "child": in_child.result()}
            """,
        }
    )
    found = user.result_in_new_interpreter("mine/my_reward.py", working_folder="mine")
    assert found == dict.fromkeys(["sympy waits", "parser alone", "thread", "function", "child"], True)


def listed(user, location):
    location = location if "://" in location else str(user.root / location)
    return [str(path.relative_to(user.root)) for path in user_code.source_files(location)]


def test_source_files_are_the_users_own_modules_and_nothing_is_run(user):
    user.install({"library.py": ""})
    source = """
        raise SystemExit
        import importlib, library, math, numpy, rlcore.rewards, not_installed
        from code import run_tests
        from verl.utils.reward_score import gsm8k
        def later():
            from parts import first
            from . import relative
            import config
            importlib.import_module("by_name")
    """
    used = {"parts/__init__.py": "", "parts/first.py": "from .second import x", "parts/second.py": "import my_reward"}
    used |= {"relative.py": "", "config.py": "def broken(:", "by_name.py": "", "code.py": "def run_tests(): pass"}
    unused = dict.fromkeys(["math.py", "unused.py", "parts/unused.py"], "")
    user.write({f"mine/{name}": text for name, text in (used | unused | {"my_reward.py": source}).items()})
    first, *others = listed(user, "mine/my_reward.py")
    assert first == "mine/my_reward.py" and sorted(others) == sorted(f"mine/{name}" for name in used)


def test_source_files_of_a_package_stay_inside_it(user):
    reward = "import library\nfrom . import near\nfrom scoring.far import x"
    files = {"__init__.py": "raise SystemExit", "deep/reward.py": reward, "deep/near.py": "", "far.py": ""}
    user.install({f"scoring/{name}": text for name, text in files.items()} | {"library.py": "", "scoring/no.py": ""})
    assert sorted(listed(user, "pkg://scoring/deep/reward")) == sorted(f"site-packages/scoring/{n}" for n in files)


def test_source_files_of_what_is_missing_or_unreadable(user):
    (user.root / "binary.py").write_bytes(b"\x00\xff")
    user.write({"dots.py": "from " + "." * 99 + " import x"})
    for location in ("missing.py", ".", "pkg://not_installed.reward", "pkg://", "pkg://.x", "pkg://sys"):
        assert listed(user, location) == []
    assert listed(user, "binary.py") == ["binary.py"] and listed(user, "dots.py") == ["dots.py"]
