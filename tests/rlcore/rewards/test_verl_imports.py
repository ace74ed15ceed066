"""Reward files that import from verl, where it is not installed."""

import importlib.util
import inspect
import pickle
import sys

import pytest

from rlcore import user_code
from rlcore.errors import UserError
from tests.support.user_files import user_files  # noqa: F401

pytestmark = pytest.mark.skipif(importlib.util.find_spec("verl") is not None, reason="verl is installed")

IN_FUNCTION = "def compute_score():\n    "
FROM_VERL = "from verl.utils.reward_score import"
RIGHT = {"score": 1.0, "acc": True, "pred": "5"}


@pytest.fixture
def evaluate(user):
    """The value of an expression in a reward file that has imported verl's graders."""
    modules = "gsm8k, math, math_batch, math_dapo, math_reward, math_verify, prime_math, search_r1_like_qa_em as qa"
    user.write({"my_reward.py": f"{FROM_VERL} default_compute_score, _default_compute_score, {modules}"})
    reward = user.load("my_reward.py")
    return lambda expression: eval(expression, vars(reward))


# Each expected value is what verl 0.9.1 gives.
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("default_compute_score('openai/gsm8k', '#### 1,200', '1200')", 1.0),
        (r"_default_compute_score('lighteval/MATH', r'\boxed{4}', '5', {})", 0.0),
        ("default_compute_score('math_dapo', 'Answer: 5', '5')", RIGHT),
        ("default_compute_score('aime24', 'Answer: 4', '5', other=1)", {"score": -1.0, "acc": False, "pred": "4"}),
        ("default_compute_score('numina_cn_k12', 'So the answer is 5', '5')", 1.0),
        ("default_compute_score('searchR1_nq', '<answer>The Nile.</answer>', {'target': ['nile']})", 1.0),
        ("gsm8k.compute_score('#### 4', '5', format_score=0.1)", 0.1),
        ("gsm8k.compute_score('#### 4', 'five', format_score=0.1)", 0.1),
        ("gsm8k.compute_score('it is 5', '5', 'flexible', score=2.0)", 2.0),
        ("gsm8k.extract_solution('3 + 1\\n#### 1,002.50')", "1002.50"),
        ("gsm8k.extract_solution('it is 5')", None),
        (r"math.compute_score(r'\boxed{\dfrac12}', r'\frac{1}{2}')", 1.0),
        (r"math.compute_score(r'\boxed{0}', '')", 0.0),
        (r"math.compute_score(r'\boxed{None}', 'None')", 1.0),
        (r"math_reward.last_boxed_only_string(r'\boxed{1} or \boxed{\frac{1}{2}}.')", r"\boxed{\frac{1}{2}}"),
        ("math_reward.last_boxed_only_string('5')", None),
        (r"math_reward.remove_boxed(r'\boxed{x^{2}}')", "x^{2}"),
        ("math_reward.is_equiv('0.5', '1/2'), math.is_equiv(None, '1'), math.is_equiv('1', '')", (True, False, False)),
        (r"math_reward.strip_string(r'x = \left(\tfrac12, \sqrt3\right)')", r"(\frac{1}{2},\sqrt{3})"),
        (r"math_batch.compute_score_batched('ab', [r'\boxed{1}', '1'], ['1', '1'], [{}, {}])", [1.0, 0.0]),
        (r"math_verify.compute_score(model_output=r'\boxed{0.5}', ground_truth='1/2')", 1.0),
        ("math_verify.compute_score('The answer is 42.', '42')", 1.0),
        ("math_verify.compute_score('The answer is 41.', '42')", 0.0),
        (r"math_dapo.compute_score(r'\boxed{5}', '5', strict_box_verify=True)", RIGHT),
        ("math_dapo.compute_score('Answer: 5', '5', True)", {"score": -1.0, "acc": False, "pred": None}),
        ("math_dapo.compute_score('no idea', '5')", {"score": -1.0, "acc": False, "pred": "[INVALID]"}),
        ("math_dapo.verify('Answer: 5', '5')", (True, "5")),
        (r"math_dapo.is_correct_strict_box(r'\boxed{4}', '5')", (-1, "4")),
        (r"math_dapo.is_correct_minerva('Answer: $5$', r'so \boxed{5}', gt_need_extract=True)", (True, "5")),
        (r"math_dapo.normalize_final_answer(r'x = 1,000 \text{ dollars}')", "1000"),
        (r"prime_math.compute_score(r'so \boxed{5}', '5')", (True, True, "5")),
        ("prime_math.compute_score('The answer is 4. Done', '5')", (False, False, "4")),
        ("prime_math.match_answer('no idea')", (False, "no idea")),
        ("prime_math.grade_answer('x+1', '1+x'), prime_math.grader.math_equal(0.33333, 1 / 3)", (True, True)),
        ("qa.compute_score_subem('<answer>in Paris</answer>', {'target': 'Paris'})", 1.0),
    ],
)
def test_the_stand_ins_return_what_verl_does(evaluate, expression, expected):
    assert repr(evaluate(expression)) == repr(expected)


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        ("gsm8k.compute_score", "solution_str ground_truth method format_score score"),
        ("math.compute_score", "solution_str ground_truth"),
        ("math.is_equiv", "str1 str2 verbose"),
        ("math_verify.compute_score", "model_output ground_truth timeout_score timeout"),
        ("math_dapo.compute_score", "solution_str ground_truth strict_box_verify pause_tokens_index"),
        ("prime_math.compute_score", "model_output ground_truth"),
    ],
)
def test_the_stand_ins_take_verls_arguments(evaluate, function, parameters):
    assert list(inspect.signature(evaluate(function)).parameters) == parameters.split()


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("default_compute_score('poems', '', '')", NotImplementedError),
        ("math.remove_boxed('5')", AssertionError),
        ("math.remove_boxed(None)", TypeError),
    ],
)
def test_the_stand_ins_raise_what_callers_catch(evaluate, expression, error):
    with pytest.raises(error):
        evaluate(expression)


def test_verls_helpers(user):
    source = """
        import time
        from verl.utils.import_utils import deprecated, load_extern_object
        from verl.utils.py_functional import timeout_limit
        @deprecated("other")
        @timeout_limit(seconds=60)
        def quick(x): return x + load_extern_object(__file__.replace("my_reward", "other"), "X")
        @timeout_limit(seconds=0.05)
        def slow(): time.sleep(60)
    """
    user.write({"my_reward.py": source, "other.py": "X = 2"})
    reward = user.load("my_reward.py")
    assert reward.quick(1) == 3
    with pytest.raises(TimeoutError):
        reward.slow()


@pytest.mark.parametrize(
    "lines",
    [
        "import verl.utils.reward_score.gsm8k; gsm8k = verl.utils.reward_score.gsm8k",
        "import verl.utils.reward_score.gsm8k as gsm8k",
        "import importlib; gsm8k = importlib.import_module('verl.utils.reward_score.gsm8k')",
        "from beside import gsm8k",
        "from project.scores import gsm8k",
        "try: from verl.utils.reward_score import gsm8k\n    except ImportError: from verl import old",
        "try: from verl import new\n    except ImportError: from verl.utils.reward_score import gsm8k",
    ],
)
def test_each_way_to_import_works_inside_a_function(user, lines):
    sys.path.insert(0, str(user.root))
    user.write({"mine/beside.py": f"{FROM_VERL} gsm8k", "project/scores.py": f"{FROM_VERL} gsm8k"})
    user.write({"mine/my_reward.py": f"{IN_FUNCTION}{lines}\n    return gsm8k.compute_score('#### 5', '5')"})
    assert user.load("mine/my_reward.py").compute_score() == 1


def test_an_installed_package_given_as_the_reward_gets_the_stand_ins_and_other_libraries_do_not(user):
    library = f"try:\n    {FROM_VERL} gsm8k\nexcept ImportError:\n    gsm8k = None"
    reward = "import library\nfrom .inner import gsm8k"
    user.install({"library.py": library, "scoring/inner.py": library, "scoring/reward.py": reward})
    module = user.load("pkg://scoring.reward")
    assert module.gsm8k.compute_score("#### 5", "5") == 1 and module.library.gsm8k is None
    assert "verl" not in sys.modules and importlib.util.find_spec("verl") is None
    with pytest.raises(ModuleNotFoundError):
        exec("import verl.utils.reward_score", {})


def test_one_of_verls_modules_can_be_the_reward(user):
    assert user.load("pkg://verl.utils.reward_score").default_compute_score("math", "Answer: 5", "5") == RIGHT


def test_an_installed_verl_wins(user):
    user.install({"verl/__init__.py": "", "verl/utils/reward_score/gsm8k.py": "WHO = 'real'"})
    user.write({"mine/my_reward.py": f"{FROM_VERL} gsm8k\n{IN_FUNCTION}from verl import DataProto"})
    assert user.load("mine/my_reward.py").gsm8k is sys.modules["verl.utils.reward_score.gsm8k"]


def test_a_mere_folder_named_verl_is_not_verl(user):
    user.write({"verl/README.md": "", "my_reward.py": f"{FROM_VERL} gsm8k"})
    assert user.load("my_reward.py").gsm8k.compute_score("#### 5", "5") == 1


CHECKOUT = {
    "fork/verl/__init__.py": "import tensordict_which_is_missing",
    "fork/verl/utils/__init__.py": "import tensordict_which_is_missing",
    "fork/verl/utils/reward_score/__init__.py": "from verl.utils.import_utils import deprecated",
    "fork/verl/utils/reward_score/gsm8k.py": "WHO = 'changed in the fork'",
    "fork/verl/utils/reward_score/utils.py": "from . import gsm8k\nX = 1",
    "fork/verl/utils/reward_score/puzzle.py": "from verl.utils.reward_score.utils import X",
}


@pytest.mark.parametrize(
    ("location", "on_path"),
    [
        ("fork/verl/utils/reward_score/mine.py", False),
        ("fork/verl/utils/reward_score/mine.py", True),
        ("fork/recipe/mine.py", False),
        ("elsewhere/mine.py", True),
    ],
)
def test_a_checkout_gives_its_own_modules_and_the_stand_ins_give_the_rest(user, location, on_path):
    if on_path:
        sys.path.insert(0, str(user.root / "fork"))
    source = f"{FROM_VERL} gsm8k, math, puzzle\n{FROM_VERL} default_compute_score"
    user.write(CHECKOUT | {location: source})
    reward = user.load(location)
    assert reward.gsm8k.WHO == "changed in the fork" and reward.puzzle.X == 1
    assert reward.math.remove_boxed(r"\boxed{5}") == "5"
    assert reward.default_compute_score("math", "Answer: 5", "5") == RIGHT
    assert {"puzzle.py", "utils.py"} < {path.name for path in user_code.source_files(str(user.root / location))}


def test_a_file_inside_a_checkout_can_use_relative_imports(user):
    location = "fork/verl/utils/reward_score/mine.py"
    user.write(CHECKOUT | {location: "from . import math\nfrom .utils import X\nfrom ..import_utils import deprecated"})
    reward = user.load(location)
    assert reward.math.remove_boxed(r"\boxed{5}") == "5" and reward.X == 1
    user.write({location: f"{IN_FUNCTION}from . import geo3k"})
    with pytest.raises(UserError, match=r"`from \. import geo3k` \(line 2"):
        user.load(location)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (f"{FROM_VERL} gsm8k, geo3k", f"{FROM_VERL} geo3k"),
        ("from verl import DataProto", "from verl import DataProto"),
        ("import beside", "import verl"),
        (IN_FUNCTION + "import beside", "import verl"),
        (IN_FUNCTION + "import verl.utils.reward_score.prime_code", "import verl.utils.reward_score.prime_code"),
        (IN_FUNCTION + "from verl.utils.reward_score.math import forks_own", "math import forks_own"),
        (IN_FUNCTION + "try: import verl\n    except Exception: return 0", "import verl"),
        (IN_FUNCTION + "try: import verl\n    except ImportError: raise SystemExit", "import verl"),
        (IN_FUNCTION + "try: from verl import new\n    except ImportError: from verl import old", "import old"),
    ],
)
def test_an_import_that_we_lack_is_named_when_the_file_loads(user, source, named):
    user.write({"beside.py": "import verl", "my_reward.py": source})
    with pytest.raises(UserError, match=rf"(?s){named}`.*line \d of .*math_dapo.*copy that code.*install verl"):
        user.load("my_reward.py")


@pytest.mark.parametrize(
    "source",
    [
        "try: import verl\nexcept ImportError: verl = None\nif verl: from verl import DataProto\nassert verl is None",
        "try: from verl import score\nexcept (OSError, ModuleNotFoundError) as error: assert error.name == 'verl'",
        "try: from verl import score\nexcept Exception: pass",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING: from verl import DataProto",
        "if __name__ == '__main__': from verl import DataProto",
        IN_FUNCTION + "try: import beside\n    except ImportError: pass",
        IN_FUNCTION + "import contextlib\n    with contextlib.suppress(ImportError): from verl import DataProto",
    ],
)
def test_a_file_with_a_way_around_verl_loads_and_runs(user, source):
    user.write({"beside.py": "import verl", "my_reward.py": f"def compute_score(): pass\n{source}"})
    user.load("my_reward.py").compute_score()


def test_the_error_for_a_missing_import_survives_pickling_out_of_a_child(user):
    user.write({"my_reward.py": "try: from verl import DataProto\nexcept ImportError as error: caught = error"})
    error = user.load("my_reward.py").caught
    assert "DataProto" in str(error) and str(pickle.loads(pickle.dumps(error))) == str(error)
