"""An evaluation's numbers, from saved responses, against computations by brute force. No test here has a worker."""

import random
import zlib
from collections import Counter
from itertools import combinations
from pathlib import Path

import mpmath
import numpy as np
import pytest

from rlcore.errors import UserError
from rlcore.sample_statistics import paired_t_test
from tests.support.workers import read_lines
from tests.trainer.evaluation.conftest import NOISY, files_in, write_lines

SOURCES = {"easy": 0.7, "org/hard": 0.3}  # the chance of a right answer


def answered(seed, rows=9, samples=5):
    rng = random.Random(seed)
    return [
        {
            "prompt": f"question {row}",
            "data_source": source,
            "ground_truth": "7",
            "responses": [f"So #### {7 if rng.random() < chance else rng.choice([1, 2])}" for _ in range(samples)],
        }
        for row in range(rows)
        for source, chance in SOURCES.items()
    ]


def noise(text):
    return zlib.crc32(text.encode()) % 5 / 4


def mean_and_error(values):
    return np.mean(values), np.std(values, ddof=1) / np.sqrt(len(values))


def p_value(differences):
    """From the incomplete beta function, which the code under test does not use."""
    mean, error = mean_and_error(differences)
    degrees = len(differences) - 1
    return float(mpmath.betainc(degrees / 2, 0.5, 0, degrees / (degrees + (mean / error) ** 2), regularized=True))


def chance_of_winning(answers, right):
    votes = Counter(answers)
    winners = [answer for answer in votes if votes[answer] == max(votes.values())]
    return np.mean([right(answer) for answer in winners])


@pytest.mark.parametrize("rows", [2, 3, 4, 5, 30, 1001])
@pytest.mark.parametrize("shift", [0.0, 0.1, -1.0])
def test_the_p_value_is_that_of_students_distribution(rows, shift):
    differences = np.random.default_rng(rows).normal(shift, size=rows).tolist()
    assert paired_t_test(differences) == pytest.approx(p_value(differences), abs=1e-12)


def test_equal_differences_get_the_p_value_of_the_sign_test():
    assert paired_t_test([0.0] * 4) == 1
    assert paired_t_test([1.0] * 4) == 2 / 2**4


def test_each_source_gets_mean_pass_and_majority_with_their_standard_errors(commands, capsys):
    rows = answered(seed=0)
    metrics = commands.evaluate("--responses", write_lines("saved.jsonl", rows), "reward.default=gsm8k", workers=0)
    shown = capsys.readouterr().out
    for source in SOURCES:
        answers = [[text[-1] for text in row["responses"]] for row in rows if row["data_source"] == source]
        core = f"val-core/{source}/acc"
        aux = f"val-aux/{source}/acc"
        expected = {
            (f"{core}/mean@5", f"{aux}/stderr@5"): [group.count("7") / 5 for group in answers],
            (f"{core}/maj@5/mean", f"{aux}/maj@5/stderr"): [chance_of_winning(group, "7".__eq__) for group in answers],
        }
        for k, section in ((2, aux), (4, aux), (5, core)):
            chances = [np.mean(["7" in drawn for drawn in combinations(group, k)]) for group in answers]
            expected[f"{section}/pass@{k}", f"{aux}/pass@{k}/stderr"] = chances
        for (name, error_name), values in expected.items():
            assert (metrics[name], metrics[error_name]) == pytest.approx(mean_and_error(values))
            assert "{:.3f} +- {:.3f}".format(*mean_and_error(values)) in shown


def test_the_vote_is_on_the_stated_answers_if_the_reward_names_none(commands):
    """Two responses state the answer 1, and the third is alone."""
    responses = ["a \\boxed{1}", "b #### 1", "c #### 2"]
    saved = write_lines("saved.jsonl", [{"prompt": "q", "responses": responses}])
    metrics = commands.evaluate("--responses", saved, NOISY, workers=0)
    assert metrics["val-core/saved/acc/maj@3/mean"] == np.mean([noise(text) for text in responses[:2]])
    assert metrics["val-core/saved/acc/maj@3/mean"] != metrics["val-core/saved/acc/mean@3"]


ODD_REWARD = """
def compute_score(solution_str, data_source, **_):
    if data_source == "broken":
        raise ValueError("no")
    is_right = solution_str == "right"
    return {"score": float(is_right), "pred": "right" if is_right else None, "agent": 0.5, "row": "mine"}
"""


def test_a_reward_keeps_its_own_vote_and_fields_and_a_source_that_it_fails_on_has_no_numbers(commands, warned):
    Path("odd.py").write_text(ODD_REWARD)
    rows = [{"prompt": "q", "data_source": source, "responses": ["um", "um", "right"]} for source in ("ok", "broken")]
    metrics = commands.evaluate(
        "--responses", write_lines("saved.jsonl", rows), "custom_reward_function.path=odd.py", workers=0
    )
    assert metrics["val-core/ok/reward/maj@3/mean"] == 1  # as in a validation, a response with no answer has no vote
    assert metrics["val-aux/ok/agent/mean@3"] == 0.5
    assert [line["reward_row"] for line in read_lines("out/samples.jsonl")[:3]] == ["mine"] * 3
    assert [name for name in metrics if "/broken/" in name] == [
        "val-aux/broken/reward/errors",
        "val-aux/broken/reward/error_share",
    ]
    assert warned() == ["reward_failed"]


def test_the_comparison_pairs_the_rows_that_both_evaluations_have(commands, warned):
    old = answered(seed=1, rows=7, samples=2)
    new = answered(seed=2, rows=9, samples=3)
    commands.evaluate("--responses", write_lines("old.jsonl", old), NOISY, output="old", workers=0)
    metrics = commands.evaluate("--responses", write_lines("new.jsonl", new), NOISY, "--compare", "old", workers=0)
    for source in SOURCES:
        before, after = (
            np.array([np.mean([*map(noise, row["responses"])]) for row in rows if row["data_source"] == source])[:7]
            for rows in (old, new)
        )
        prefix = f"compare/{source}/reward/"
        difference, error = mean_and_error(after - before)
        assert {
            name.removeprefix(prefix): metrics[name] for name in metrics if name.startswith(prefix)
        } == pytest.approx(
            {
                "baseline": before.mean(),
                "difference": difference,
                "stderr": error,
                "p_value": p_value(after - before),
                "better": (after > before).sum(),
                "worse": (after < before).sum(),
            }
        )
    assert warned() == []


def test_a_baseline_with_another_reward_is_reported_and_one_with_other_rows_is_refused(commands, warned):
    rows = answered(seed=1, rows=2)
    saved = write_lines("saved.jsonl", rows)
    commands.evaluate("--responses", saved, NOISY, output="old", workers=0)
    commands.evaluate("--responses", "old", "--compare", "old", "reward.default=gsm8k", workers=0)
    assert warned() == ["baseline_graded_differently"]

    other = write_lines("other.jsonl", [rows[0], rows[1] | {"prompt": "another question"}])
    with pytest.raises(UserError, match="row 1 has another prompt"):
        commands.evaluate("--responses", other, NOISY, "--compare", "old", output="other", workers=0)
    assert Path("other/metrics.json").exists()


@pytest.mark.parametrize(
    ("responses", "cause"),
    [
        ([["a", "b"], ["a"]], "has 1 response, and the rows before have 2"),
        ([[1]], "must hold a list of texts"),
        ([None], "must hold a list of texts"),
        ([[], []], "has no responses"),
    ],
)
def test_unusable_responses_are_refused_before_anything_is_written(commands, responses, cause):
    saved = write_lines("saved.jsonl", [{"prompt": "q", "responses": each} for each in responses])
    with pytest.raises(UserError, match=cause):
        commands.evaluate("--responses", saved, NOISY, workers=0)
    assert not Path("out").exists()


def test_an_evaluation_is_neither_graded_in_place_nor_used_while_it_is_unfinished(commands):
    saved = write_lines("saved.jsonl", answered(seed=0, rows=2, samples=2))
    commands.evaluate("--responses", saved, NOISY, workers=0)
    files = files_in("out")
    with pytest.raises(UserError, match="would replace"):
        commands.evaluate("--responses", "out", NOISY, "--overwrite", workers=0)
    assert files_in("out") == files

    write_lines("out/samples.jsonl", read_lines("out/samples.jsonl")[:4])
    with pytest.raises(UserError, match="is not finished"):
        commands.evaluate("--responses", "out", NOISY, output="again", workers=0)
    with pytest.raises(UserError, match="has not finished"):
        commands.evaluate("--responses", saved, NOISY, "--compare", "out", output="again", workers=0)
    commands.evaluate("--responses", saved, NOISY, workers=0)
    assert files_in("out") == files
