"""A user's own estimator, loss and reward."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from rlcore.algorithms.advantages import ESTIMATORS
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.errors import UserError
from rlcore.rewards.registered import REWARDS
from tests.support.modeling import plain
from tests.support.modeling.models import open_plain
from tests.support.settings import sums
from tests.support.workers import read_lines, samples

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    """Writes one, and forgets afterwards what was registered."""

    def plugin(text):
        (tmp_path / "mine.py").write_text(f"from rlcore.plugins import *\n{text}")
        return f"trainer.plugins={tmp_path}/mine.py"

    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(ESTIMATORS), mock.patch.dict(POLICY_LOSSES), mock.patch.dict(REWARDS):
        yield plugin


def test_the_examples_work_together_on_two_workers(run, model_path):
    files = ",".join(f"{EXAMPLES}/{name}.py" for name in ("median_estimator", "quadratic_loss", "variety_reward"))
    folder = run(
        f"trainer.plugins=[{files}]",
        "algorithm.adv_estimator=median",
        "actor.policy_loss={loss_mode: quadratic, loss_kwargs: {width: 0.3}}",
        "reward.weights={accuracy: 1, variety: 0.2}",
        workers=2,
    )
    dump, model, (metrics,) = samples(folder), open_plain(model_path()), read_lines(folder / "metrics.jsonl")
    assert [s["score"] for s in dump] == pytest.approx([s["accuracy"] + 0.2 * s["variety"] for s in dump])
    scores = torch.tensor([sample["score"] for sample in dump]).view(3, 4)
    advantages = (scores - scores.sort().values[:, 1:3].mean(1, True)).flatten()
    terms = [
        -a * plain.logprobs(model, s["prompt_ids"], s["response_ids"]) for a, s in zip(advantages, dump, strict=True)
    ]
    torch.cat(terms).mean().backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert metrics["actor/grad_norm"] == pytest.approx(float(norm), rel=1e-4) and metrics["actor/beyond_width"] == 0


def test_a_plugin_and_the_module_beside_it_reach_workers_that_cannot_import_them(run, plugin, tmp_path):
    (tmp_path / "bare_folder").mkdir()
    (tmp_path / "bare_folder/factor.py").write_text("def seven(): return 7")
    (tmp_path / "scale_beside.py").write_text(
        "import bare_folder.factor\ndef scaled(x): return bare_folder.factor.seven() * x"
    )
    text = """
import scale_beside
@policy_loss("seven")
def seven(inputs, settings):
    return PolicyOutputs(-inputs.advantages * inputs.logprobs, {"seen": scale_beside.scaled(inputs.advantages)})
@estimator("gap", greedy=True)
def gap(rollouts, settings, more):
    return rollouts.greedy_rewards + more
@reward("riddles")
def riddles(**_):
    return 2
"""
    settings = ["actor.policy_loss.loss_mode=seven", "algorithm={adv_estimator: gap, estimator_kwargs: {more: 1}}"]
    rows = [row | {"data_source": "riddles"} for row in sums(3)]
    folder = run(plugin(text), *settings, "custom_reward_function.path=null", rows=rows, workers=2)
    assert read_lines(folder / "metrics.jsonl")[0]["actor/seen"] == pytest.approx(21)


@pytest.mark.parametrize(
    ("text", "override", "words"),
    [
        ("estimator('mine')(print)", "algorithm.adv_estimator=nine", "Did you mean mine"),
        ("estimator('grpo')(print)", "", "'grpo' is built in.*line 2"),
        (
            "estimator('mine')(lambda r, s: 0)",
            "algorithm.adv_estimator=mine algorithm.estimator_kwargs.w=1",
            "argument 'w'",
        ),
        ("@estimator\ndef mine(): pass", "", "takes a name"),
        ("from verl.trainer.ppo import core_algos", "", "rlcore.plugins registers"),
        ("estimator('mine')(lambda r, s: r.rewards[:2])", "algorithm.adv_estimator=mine", r"shape \[12\]"),
        ("estimator('mine')(lambda r, s: r.rewards / 0)", "algorithm.adv_estimator=mine", "not finite"),
        ("policy_loss('mine')(lambda i, s: i.logprobs.mean())", "actor.policy_loss.loss_mode=mine", "for each token"),
        ("policy_loss('mine')(lambda i, s: i.advantages)", "actor.policy_loss.loss_mode=mine", "has no gradient"),
        ("reward('mine')(lambda text: 1)", "reward.default=mine", "cannot be called as a reward"),
    ],
)
def test_a_plugins_faults_are_named(run, plugin, text, override, words):
    with pytest.raises(UserError, match=words):
        run(plugin(text), *override.split())
