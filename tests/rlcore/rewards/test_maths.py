"""The maths reward, in a process that has Hydra and the old antlr that it pins."""

import json
from concurrent.futures import ThreadPoolExecutor

import hydra  # noqa: F401
import pytest
from omegaconf import OmegaConf

from rlcore.rewards import math_score
from rlcore.rewards.built_in import maths
from rlcore.rewards.built_in.graders import GRADERS
from rlcore.rewards.scorer import Scorer
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Response
from tests.support.shared import shared_data


def boxed(answer):
    return f"First 7, so it is $\\boxed{{{answer}}}$, after 2 steps."


def shared_lines(name):
    with shared_data(name).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        (r"3\sqrt{5}", r"3\sqrt{5}"),
        (r"3\sqrt{5}", r"\sqrt{45}"),
        ("025", "25"),
        ("1250", "1,250"),
        ("1250", "1250."),
        ("1250", "1250.0"),
        ("1250", "1 250"),
        ("1250", r"1\,250"),
        ("10{,}000", "10000"),
        (142.0, "142"),
        (["7", "9.6\n"], r"\frac{48}{5}"),
        ("$1e-7$", "10^{-7}"),
        (r"\frac13", "0.3333333"),
        (r"\frac{3}{2}", r"1\frac{1}{2}"),
        (r"\frac{1}{3^{40}}", "3^{-40}"),
        ("8 and 27", "27, 8"),
        ("x^2+2x+1", "(x+1)^2"),
        ("abc", "cba"),
        ("5", "x = 5"),
        ("5", r"5 \text{ cm}^2"),
        (r"90^\circ", "90"),
        (r"\text{(C)}", "C"),
        (r"\text{Evelyn}", "Evelyn"),
        (r"\begin{pmatrix}1\\0.5\end{pmatrix}", r"\begin{pmatrix} 1 \\ \frac12 \end{pmatrix}"),
    ],
)
def test_right_answers(gold, answer):
    assert math_score(boxed(answer), gold) == 1


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        (r"3\sqrt{5}", "3"),
        ("8 and 27", "27"),
        (r"\frac{1}{3^{40}}", r"\frac{1}{3^{41}}"),
        ("0.0000001", "0.0000002"),
        ("0.0000001", "x = 0.0000002"),
        ("x = 0.0000001", "0"),
        ("x = 5", "y = 5"),
        ("2^{100}", "2^{100}+1"),
        (r"\frac13", "0.333"),
        ("4", "4t"),
        ("5", "4, 5"),
        ("5", "5 or 6"),
        ("3", "1 2"),
        ("7", "8"),
        ("(1,2)", "(2,1)"),
        ("[1,2)", "[1,2]"),
        ("east", "seat"),
        ("BADC", "ABCD"),
    ],
)
def test_wrong_answers(gold, answer):
    assert GRADERS["math"].judge(boxed(answer), gold).outcome == "wrong"


def test_off_the_main_thread_the_score_is_the_same():
    def scores():
        maths.read.cache_clear()
        return [math_score(r"\boxed{0.5}", "1/2"), math_score(r"\boxed{0.6}", "1/2")]

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(scores).result() == scores() == [1, 0]


def test_percentages_parse_and_omegaconf_still_works():
    assert [math_score(boxed(answer), r"25\%") for answer in (r"25\%", "25", "0.25", r"26\%")] == [1, 1, 1, 0]
    assert math_score(boxed(r"25\%"), r"\frac14") == 1
    assert OmegaConf.create({"a": 1, "b": "${a}"}).b == 1


def test_an_answer_that_takes_too_long_is_an_error_and_not_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(maths, "SECONDS", 1)
    endless = r"\boxed{9^{9^{9^{9}}}}"
    (grade,) = Scorer(CustomRewardSettings(), RewardSettings()).grade([Response(endless, "math", "1")])
    assert "math-verify took over 1 s" in grade.error
    assert math_score(endless, "1") == 0


@pytest.mark.parametrize(
    ("response", "math", "dapo"),
    [
        ("so\nAnswer: 34", "no_answer", "correct"),
        ("Answer: 7\nNo.\n**Final answer:** $34$.\nThat took 2 tries", "no_answer", "correct"),
        ("**Answer**:\n34", "no_answer", "correct"),
        ("Answer: 3 or 34", "no_answer", "wrong"),
        (r"\boxed{7} Answer: 34", "wrong", "correct"),
        ("Answer: 7\nNo, \\boxed{34}", "correct", "correct"),
        ("I check my answer: it holds.\n<answer>34</answer>", "correct", "correct"),
        (r"\boxed{34} Answer:", "correct", "correct"),
        (r"<answer>It is \boxed{34}</answer>", "correct", "correct"),
        ("It is 34", "no_answer", "no_answer"),
        (r"\boxed{34", "no_answer", "no_answer"),
        (r"\boxed{}", "no_answer", "no_answer"),
        pytest.param(boxed("0+" * 1000 + "34"), "unparsable", "unparsable", id="overlong"),
    ],
)
def test_where_the_answer_is_looked_for(response, math, dapo):
    assert [GRADERS[name].judge(response, "34").outcome for name in ("math", "math_dapo")] == [math, dapo]


def test_equal_values_are_spelled_alike_for_a_vote():
    answers = ["0.5", "1/2", r"\dfrac{2}{4}", "2^{-1}", "x = 0.5", r"50\%"]
    assert {maths.judge(answer, "7").answer for answer in answers} == {"0.5"}


def test_graded_responses_of_a_real_model():
    rows = shared_lines("graded/math_responses.jsonl")
    accepted = [row for row in rows if math_score(row["response"], row["gold"])]
    assert len(rows) == 800
    assert sum(row["correct"] for row in accepted) == sum(row["correct"] for row in rows) == 728
    assert [row["problem"] for row in accepted if not row["correct"]] == [72]  # 10000 for 10{,}000: a wrong label


def test_each_math500_solution_earns_its_own_answer():
    rows = shared_lines("math/math500.jsonl")
    assert [row["answer"] for row in rows if not math_score(row["solution"], row["answer"])] == []
    assert [row["answer"] for row in rows if maths.read(row["answer"]) is None] == []


@pytest.mark.parametrize(("answer", "score"), [("3 million", 0), (r"3 \text{ or more}", 0), ("3 cm squared", 1)])
def test_a_word_that_changes_the_value_is_no_unit(answer, score):
    assert math_score(boxed(answer), "3") == score


@pytest.mark.parametrize(
    ("answer", "gold", "misreading"),
    [
        ("5 1/2", "5.5", "3"),
        (r"-5\ 1/2", "-5.5", "-3"),
        ("5\u00bd", r"\frac{11}{2}", "5"),
        (r"4\sqrt(2)", r"4\sqrt{2}", "8"),
        (r"\sqrt(1 + \sqrt\left(9\right))", "2", "4"),
        (r"\sqrt[3](8)", "2", "8"),
        ("4\u221a2", r"\sqrt{32}", "8"),
        (r"\sqrt12", r"2\sqrt3", "2"),
        ("2(3)", "6", "5"),
        (r"4\left(\frac12\right)", "2", "4.5"),
        ("2^-1", "0.5", "1"),
        ("2**10", "1024", "20"),
        ("5\u00b2", "25", "5"),
        ("2 pi", r"2\pi", "2"),
        (r"0.1\overline{6}", r"\frac16", "0.16"),
        (r"4 \quad 5", "4, 5", "9"),
        ("52_9", "52_{9}", "52_8"),
        ("52\u2089", "52_9", "52_8"),
        (r"52_{\text{nine}}", "52_9", "52_{8}"),
        (r"4:30 \text{ a.m.}", r"4:30\text{ AM}", r"4:30 \text{ p.m.}"),
    ],
)
def test_notation_is_read_as_it_was_meant(answer, gold, misreading):
    assert [math_score(boxed(answer), truth) for truth in (gold, misreading)] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("x = 2 + 3 = 5", "5"),
        (r"\sqrt{25} = 5", "5"),
        ("f(2) = 5", "5"),
        ("x + y = 5", "5"),
        (r"\frac{25}{3} = 8.33", "8.33"),
        ("**5**", "5"),
        (r"\text{5 apples}", "5"),
        ("5 Dollars", "5"),
        ("5 cm\u00b2", "5"),
        ("52", "52_8"),
        (r"\log_2(8)", "3"),
        ("2*3*4", "24"),
    ],
)
def test_true_equations_markup_and_units_change_no_value(answer, gold):
    assert math_score(boxed(answer), gold) == 1


@pytest.mark.parametrize(
    "answer",
    ["4=5", "3+4=5", "x=4=5", "4=x=5", "4.6=5", r"5 \text{ is wrong}", r"5\text{ and a half}", "5 apples or six"],
)
def test_an_answer_that_only_contains_the_value_is_not_right(answer):
    assert [math_score(boxed(answer), gold) for gold in ("5", "x = 5")] == [0, 0]
