"""Which part of a response the built-in rewards read, and what they take for an answer in it."""

import json

import pytest

from rlcore import rewards
from rlcore.rewards.built_in.final_answer import grading
from rlcore.rewards.built_in.graders import GRADERS
from rlcore.rewards.built_in.scores import built_in_grade
from rlcore.settings.schema.reward import RewardSettings
from rlcore.types import Response
from tests.support.shared import shared_data

ANSWER_GRADERS = [name for name, grader in GRADERS.items() if not grader.runs_code]
PUZZLE = {"numbers": [2, 3], "target": 5}
MARKERS = {"gsm8k": "\n#### {}\n", "exact": "\\boxed{{{}}}", "countdown": "\\boxed{{{}}}"}


def accuracy(name, text, truth, **fields):
    return built_in_grade(name, Response(text, "any", truth, **fields), RewardSettings()).accuracy


def accuracy_of_layout(name, layout, **fields):
    """RIGHT and WRONG are answers with the reward's own marker, and GOOD and BAD are bare ones."""
    truth, good, bad = (PUZZLE, "2 + 3", "2 * 3") if name == "countdown" else ("5", "5", "7")
    form = MARKERS.get(name, f"\n{GRADERS[name].form}\n")
    for word, answer in {"RIGHT": form.format(good), "WRONG": form.format(bad), "GOOD": good, "BAD": bad}.items():
        layout = layout.replace(word, answer)
    return accuracy(name, layout, truth, **fields)


@pytest.mark.parametrize("name", ANSWER_GRADERS)
@pytest.mark.parametrize(
    ("layout", "score"),
    [
        ("<think>RIGHT</think><answer>BAD</answer>", 0),
        ("<think>WRONG</think><answer>GOOD</answer>", 1),
        ("<think>WRONG</think><answer>RIGHT</answer>", 1),
        ("<think>WRONG</think>RIGHT", 1),
        ("<think>RIGHT</think>I give up.", 0),
        ("<thinking>RIGHT</thinking>I give up.", 0),
        ("<think>RIGHT", 0),
        ("RIGHT</think>I give up.", 0),
        ("WRONG</think>RIGHT", 1),
        ("<think>RIGHT<answer>BAD</answer>", 0),
        ("<think>WRONG<answer>GOOD</answer>", 1),
        ("<think>I will write <answer>GOOD</answer>.</think>WRONG", 0),
        ("<think>I will write <answer>BAD</answer>.</think>RIGHT", 1),
        ("<think>a</think>WRONG<think>RIGHT</think>", 0),
        ("<think>a</think>RIGHT<think>WRONG</think>", 1),
        ("<think>a</think>RIGHT<think>But wait", 0),
        ("a</think>RIGHT</think>I give up.", 0),
        ("<answer>BAD</answer>RIGHT", 0),
        ("<answer>GOOD</answer>WRONG", 1),
        ("RIGHT<answer>BAD</answer>", 0),
        ("<answer>The answer is GOOD</answer>", 1),
        ("<answer>**GOOD**</answer>", 1),
        ("<answer>GOOD</answer> No: <answer>BAD</answer>", 0),
        ("<answer>BAD</answer> No: <answer>GOOD</answer>", 1),
        ("<answer>BAD</answer> or <answer>GOOD</answer>", 0),
        ("<answer>GOOD</answer><answer>BAD", 0),
        ("<tool_call>RIGHT</tool_call>", 0),
        ("<tool_call>RIGHT", 0),
        ("RIGHT<tool_call>WRONG</tool_call>", 1),
        ("<tool_response>RIGHT</tool_response>", 0),
        ("<tool_response><answer>GOOD</answer>", 0),
        ("<tool_response></tool_response>RIGHT</tool_response>", 0),
        ("<think>a<tool_response></think></tool_response>RIGHT", 0),
        ("RIGHT<tool_call>a</tool_call>\nuser\n<tool_response>b</tool_response>\nassistant\nI give up.", 0),
        ("<tool_call>a</tool_call>\nuser\n<tool_response>WRONG</tool_response>\nassistant\nRIGHT", 1),
        ("<tool_call>a</tool_call><tool_response><think></tool_response>RIGHT", 1),
        ("WRONG\nuser\nIs it RIGHT?\nassistant\nI give up.", 0),
        ("<think>No <tool_call> is needed.</think>RIGHT", 1),
    ],
)
def test_only_the_final_answer_counts(name, layout, score):
    assert accuracy_of_layout(name, layout) == score


@pytest.mark.parametrize("name", ANSWER_GRADERS)
def test_thinking_that_opens_in_the_prompt_has_to_end(name):
    layouts = {"RIGHT": 0, "WRONG</think>RIGHT": 1, "WRONG<answer>GOOD</answer>": 1, "RIGHT<answer>BAD</answer>": 0}
    assert {layout: accuracy_of_layout(name, layout, starts_in_thinking=True) for layout in layouts} == layouts


def test_the_public_functions_read_the_final_answer():
    text = "<think>\\boxed{5}\n#### 5\n</think>I give up."
    assert rewards.last_boxed(text) is None
    assert rewards.math_score(text, "5") == rewards.default_compute_score("aime24", text, "5") == 0
    assert rewards.gsm8k_score(text, "5") == rewards.gsm8k_score(text, "5", "flexible", format_score=0.1) == 0
    assert rewards.countdown_score("<think><answer>2 + 3</answer></think>", PUZZLE) == 0


def test_a_reward_file_that_passes_on_only_text_is_told_where_the_thinking_opened():
    unfinished = Response(
        "Let me add the two numbers up, which seems to give \\boxed{5}", "math", "5", starts_in_thinking=True
    )
    finished = Response("Let me see.</think>It is \\boxed{5}.", "math", "5", starts_in_thinking=True)
    with grading(unfinished):
        copies = [unfinished.text, unfinished.text[-20:], unfinished.text.lower().replace(",", "")]
        assert [rewards.math_score(text, "5") for text in copies] == [0, 0, 0]
    with grading(finished):
        parts = [finished.text, finished.text.split("</think>")[-1], "\\boxed{5}"]
        assert [rewards.math_score(text, "5") for text in parts] == [1, 1, 1]
    with grading(finished, unfinished):
        assert [rewards.math_score(response.text, "5") for response in (finished, unfinished)] == [1, 0]
    assert rewards.math_score(unfinished.text, "5") == 1


@pytest.mark.parametrize("name", ["gsm8k", "last_number"])
@pytest.mark.parametrize(
    "line",
    [
        "18 million",
        "**18** Million dollars",
        "18k",
        "18 dozen",
        "18 tenths",
        "18 squared",
        "18\\pi",
        "18 + 7 = 25",
        "18 or 19",
        "19 or 18",
        "19 dollars, or maybe 18",
        "18-19",
        "18 1/2",
        "18\\frac{1}{2}",
        "18\u00bd",
        "18e3",
        "18:30",
        "18. Add the tax",
        "18) Add the tax",
        "**18. Add the tax**",
        "19 or #### 18",
    ],
)
def test_text_that_only_starts_or_ends_like_the_number_is_not_the_number(name, line):
    assert accuracy(name, f"So:\n#### {line}", "18") == 0


@pytest.mark.parametrize(
    "line",
    [
        "18 and a half",
        "18 or more",
        "18 is wrong",
        "18?",
        "18\u00b2",
        "18 Add the tax\nIt is high.",
        "18\n#### 18 or 19",
    ],
)
def test_the_rest_of_a_marked_line_may_only_be_a_unit(line):
    assert accuracy("gsm8k", f"#### {line}", "18") == 0


@pytest.mark.parametrize("name", ["gsm8k", "last_number"])
@pytest.mark.parametrize(
    "line",
    [
        "18 dollars",
        "18 dollars per dozen.",
        "18 times",
        "18 more apples",
        "18 Pokemon cards",
        "18 km/h",
        "18kg",
        "18-year-olds",
        "18%",
        "18 cm^2",
        "18 cm\u00b2",
        "18 (eighteen)",
        "**18**",
        "**$18**.",
        "*18*",
        "__18__",
        "`18`",
        "\\$18",
        "$18$",
        "\\(18\\)",
        "\u20ac18",
        "$\\boxed{18}$",
        "\\textbf{18} \\text{ eggs}",
        "\\frac{36}{2}",
        "17 2/2",
        "x = 18",
        "18 ####",
        "18<|im_end|>",
        "18\r\n",
        "18\n\n#### Why\nIt adds up.",
        "18\n\n#### 2. Check the sum\nIt adds up.",
    ],
)
def test_markup_and_units_change_no_number(name, line):
    assert accuracy(name, f"First 7.\n#### {line}", "18") == 1


@pytest.mark.parametrize(
    "text",
    ["The answer is 12.", "5 + 7 = 12", "The sum of 5 and 7 is **12**!", "12. That is the sum.", "Not 11 but 12"],
)
def test_a_chatty_answer_has_a_last_number(text):
    assert accuracy("last_number", text, "12") == 1


@pytest.mark.parametrize("name", ["math_dapo", "last_number"])
@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("Wrong answer: 5", 0),
        ("**Incorrect answer:** $\\boxed{5}$", 0),
        ("This is not the final answer: 5", 0),
        ("Answer: 5 million", 0),
        ("Answer: \\boxed{4} or \\boxed{5}", 0),
        ("\\boxed{5}\nAnswer: 7 dollars each", 0),
        ("Answer: 5\nA common wrong answer: 7", 1),
        ("Wrong answer: 7. Correct answer: 5", 1),
        ("That was wrong. Answer: 5", 1),
        ("Answer: **5**.", 1),
        ("**Answer: 5**.", 1),
        ("__Answer__: `5`", 1),
        ("Answer: **5** apples", 1),
        ("Answer: **\\$5**", 1),
        ("Answer\uff1a5", 1),
    ],
)
def test_a_labelled_answer(name, text, score):
    assert accuracy(name, text, "5") == score


@pytest.mark.parametrize(
    ("text", "truth", "score"),
    [
        ("$\\boxed{4}$ or $\\boxed{5}$", "5", 0),
        ("\\boxed{4}, \\boxed{5}", "5", 0),
        ("\\boxed{1}, \\boxed{250}", "1250", 0),
        ("\\boxed{\\boxed{5} + 1}", "5", 0),
        ("<answer>5} + 1</answer>", "5", 0),
        ("$\\boxed{4}$ and $\\boxed{5}$", "4, 5", 1),
        ("$\\boxed{\\frac12}$, or $\\boxed{0.5}$", "1/2", 1),
        ("$\\boxed{4}$ fails the check, so $\\boxed{5}$", "5", 1),
    ],
)
def test_a_list_of_boxes_is_one_answer(text, truth, score):
    assert accuracy("math", text, truth) == score


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        ("<think>Rome?</think>\n\nParis", "Paris"),
        ("#### **Paris**", "Paris"),
        ("\\boxed{\\text{Paris}}", "Paris"),
        ("__init__", "__init__"),
        ("<think>a</think>\nuser\n", "user"),
        ("<think>a</think><tool_call>f()</tool_call>", "<tool_call>f()</tool_call>"),
    ],
)
def test_exact_text_may_have_markup_and_so_may_its_ground_truth(text, truth):
    assert accuracy("exact", text, truth) == 1


def test_a_product_in_countdown_is_no_emphasis():
    assert accuracy("countdown", "<answer>2 *3* 4</answer>", {"numbers": [2, 3, 4], "target": 24}) == 1


@pytest.mark.parametrize("split", ["train", "test"])
def test_each_gsm8k_solution_earns_its_own_answer(split):
    with shared_data(f"gsm8k/{split}.jsonl").open(encoding="utf-8") as lines:
        solutions = [json.loads(line)["answer"] for line in lines]
    for method in ("strict", "flexible"):
        assert [text for text in solutions if not rewards.gsm8k_score(text, text.split("#### ")[1], method)] == []


@pytest.mark.parametrize(
    ("grader", "text", "truth", "is_right"),
    [
        ("gsm8k", "#### 18. I hope this helps!", "18", True),
        ("gsm8k", "#### 18\nWait, that is wrong.\n#### 20. That is the total.", "18", False),
        ("gsm8k", "#### 18. Add the tax.", "18", False),
        ("gsm8k", "#### 18 M", "18", False),
        ("gsm8k", "#### 18 mil", "18", False),
        ("gsm8k", "#### 18 m", "18", True),
        ("math", r"So the probability of getting the wrong answer is therefore $\boxed{\frac{3}{4}}$.", "3/4", True),
        ("last_number", "The penalty for each wrong answer is 5 points.", "5", True),
        ("last_number", "The wrong answer is 5.", "5", False),
        ("math", r"\boxed{1 2}", "3", False),
    ],
)
def test_the_words_around_an_answer(grader, text, truth, is_right):
    assert (GRADERS[grader].judge(text, truth).outcome == "correct") == is_right
