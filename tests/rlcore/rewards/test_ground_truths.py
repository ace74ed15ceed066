"""Ground truths that no answer can match are found before training, and all others are accepted."""

import json
import subprocess
import sys

import pyarrow.parquet
import pytest

from rlcore.rewards.built_in.graders import GRADERS
from rlcore.rewards.built_in.verdict import BadGroundTruth
from tests.support.shared import shared_data

MISSING = ["n/a", "N/A", "#N/A", "#DIV/0!", "#VALUE!", "#NAME?", "nan", "NaN", "null", "None", "<NA>", "TBD", "?", "-"]
BROKEN = ["7-", "7 +", "x =", "2^", "=A1+B1", "5 +* 2", "1/0", "(1, 2", "{5", "5}", "$$", "So 9 * 2\n#### 18"]
BROKEN_LATEX = [r"\frac{1}{2", r"\frac{1}", r"\sqrt{}", r"\text{}", r"\boxed{}", "\frac{1}{2}", "2 \times 3"]


@pytest.mark.parametrize("name", ["math", "math_dapo", "gsm8k", "last_number"])
@pytest.mark.parametrize(
    "truth", [*MISSING, *BROKEN, *BROKEN_LATEX, ["5", "n/a"], "1+" * 1000 + "1"], ids=lambda t: t[:20]
)
def test_a_ground_truth_that_no_answer_can_match_is_refused(name, truth):
    with pytest.raises(BadGroundTruth):
        GRADERS[name].check(truth)


@pytest.mark.parametrize(
    "truth",
    [
        *[r"\text{Evelyn}", "(B)", "B)", "even", r"\text{none}", r"\text{None}", "none", "undefined", "no solution"],
        *["a/b", r"\frac{n}{a}", "Na", "B-", "C++", "<", "0^+", "z^*", "5!", "25%", "]1, 2]", "[1, 2)", r"\{1, 2\}"],
        *[r"\left\{ x \right.", r"\emptyset", r"\{\}", r"\boxed{5}", "2**3", "3 million", "-x", 1e-7, "\u4e09"],
    ],
)
def test_an_unusual_ground_truth_is_accepted_and_can_be_matched(truth):
    GRADERS["math"].check(truth)
    assert GRADERS["math"].judge(f"\\boxed{{{truth}}}", truth).outcome == "correct"


@pytest.mark.parametrize(
    "truth",
    [
        {"numbers": [], "target": 3},
        {"numbers": "12", "target": 3},
        {"numbers": [1.5, 2], "target": 3},
        {"numbers": [-1, 4], "target": 3},
        {"numbers": [1, 2], "target": 3.5},
        {"numbers": [1, 2], "target": float("inf")},
        {"numbers": [1] * 101, "target": 101},
    ],
)
def test_a_puzzle_that_no_expression_can_use_is_refused(truth):
    with pytest.raises(BadGroundTruth):
        GRADERS["countdown"].check(truth)


def test_the_check_does_not_import_sympy():
    code = "from rlcore.rewards.built_in.graders import GRADERS; import sys; GRADERS['math'].check(['5', 'x^2']); "
    subprocess.run([sys.executable, "-c", code + "assert 'sympy' not in sys.modules"], check=True)


def test_every_ground_truth_of_the_public_data_is_accepted():
    for file, column in (("math/math500.jsonl", "answer"), ("graded/math_responses.jsonl", "gold")):
        for line in shared_data(file).read_text(encoding="utf-8").splitlines():
            GRADERS["math"].check(json.loads(line)[column])
    for file in shared_data("parquet").glob("*.parquet"):
        grader = GRADERS["countdown" if "countdown" in file.name else "math"]
        for record in pyarrow.parquet.read_table(file)["reward_model"].to_pylist():
            grader.check(record["ground_truth"])
