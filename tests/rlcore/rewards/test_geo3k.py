"""The reward of verl's image examples."""

import pytest

from rlcore.rewards.built_in.graders import grader_name
from rlcore.rewards.built_in.scores import built_in_grade
from rlcore.rewards.verl_api.utils.reward_score import default_compute_score
from rlcore.settings.schema.reward import RewardSettings
from rlcore.types import Response

SOURCE = "hiyouga/geometry3k"


def grade(text, **fields):
    settings = RewardSettings()
    return built_in_grade(grader_name(SOURCE, settings), Response(text, SOURCE, "2 \\sqrt { 3 }", **fields), settings)


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("<think>Half of it.</think>\nSo \\boxed{2\\sqrt{3}}.", 1.0),
        ("So \\boxed{\\sqrt{12}}.", 0.9),
        ("Well. <think>Half of it.</think> \\boxed{2\\sqrt{3}}", 0.9),
        ("<think>Half of it.</think> \\boxed{5}", 0.1),
        ("<think>It is \\boxed{5}.</think> Five.", 0.0),
    ],
)
def test_a_tenth_of_the_score_is_for_the_layout(text, score):
    assert grade(text).score == pytest.approx(score)
    assert grade(text).accuracy == (score >= 0.9)
    assert default_compute_score(SOURCE, text, "2 \\sqrt { 3 }") == pytest.approx(score)


def test_a_think_tag_that_the_prompt_wrote_counts():
    assert grade("Half of it.</think> \\boxed{5}", starts_in_thinking=True).score == pytest.approx(0.1)
