"""Each algorithm teaches a tiny model to write digits, through `python -m trainer.main`."""

from statistics import fmean

import pytest
import torch
from transformers import AutoModelForSequenceClassification, LlamaConfig

from rlcore.settings.names import ESTIMATORS, POLICY_LOSSES
from tests.support.modeling.models import PAD, make_tokenizer, save_model
from tests.support.workers import read_lines

PPO = ["algorithm.adv_estimator=gae", "critic.model.path=tiny", "critic.optim.lr=0.003", "algorithm.lam=0.95"]
LORA = ["model.lora_rank=8", "actor.use_kl_loss=true"]
WITH_A_BONUS = """
def compute_score(solution_str, ground_truth, **_):
    share = sum(map(str.isdigit, solution_str)) / 8
    return {"score": share + int(ground_truth) % 2, "acc": share}
"""
TWO = "trainer.n_gpus_per_node=2"


def learn(launcher, *overrides):
    """The metrics of each step, once it is clear that the share of digits has risen."""
    common = ["trainer.total_training_steps=20", "actor.optim.lr=0.01", "actor.ppo_mini_batch_size=4"]
    launcher.run(*common, "reward.num_workers=1", *overrides)
    lines = read_lines(launcher.folder / "run/metrics.jsonl")
    shares = [line["reward/acc/mean"] for line in lines]
    assert fmean(shares[-3:]) > fmean(shares[:2]) + 0.3, shares
    return lines


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name != "gae"])
def test_an_estimator_learns(launcher, name):
    learn(launcher, f"algorithm.adv_estimator={name}", "algorithm.gdpo_reward_keys=[acc]")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in POLICY_LOSSES if name != "vanilla"])
def test_a_loss_learns(launcher, name):
    learn(launcher, f"actor.policy_loss.loss_mode={name}", "actor.policy_loss.dro_beta=0.1")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_ppo_learns_and_its_critic_explains_more_and_more(launcher, workers):
    """Half of the prompts pay a bonus whatever the answer, which the critic has to find out."""
    (launcher.folder / "home/reward.py").write_text(WITH_A_BONUS)
    lines = learn(launcher, *PPO, "trainer.critic_warmup=5", f"trainer.n_gpus_per_node={workers}")
    explained = [line["critic/vf_explained_var"] for line in lines]
    assert explained[0] < 0.01 and fmean(explained[-5:]) > 0.5, explained


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_lora_learns(launcher, workers):
    learn(launcher, *LORA, f"trainer.n_gpus_per_node={workers}")
    assert (launcher.folder / "run/final/lora_adapter/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_dapo_learns_under_a_plugins_estimator_and_loss(launcher):
    examples = __file__.rsplit("/tests/", 1)[0] + "/examples"
    plugins = f"trainer.plugins=[{examples}/median_estimator.py,{examples}/quadratic_loss.py]"
    own = [plugins, "algorithm.adv_estimator=median", "actor.policy_loss.loss_mode=quadratic"]
    learn(launcher, *own, "algorithm.filter_groups.enable=true", "trainer.total_training_steps=10", TWO)


@pytest.mark.slow
def test_a_reward_model_teaches_what_it_likes(launcher, tmp_path):
    """The classifier is first fitted to the share of digits. The function's own score is then only logged."""
    torch.manual_seed(0)
    tokenizer = make_tokenizer(chat_template="<s>{{ messages[-1].content }}</s>")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=1, num_labels=1, pad_token_id=PAD, **sizes)
    model = AutoModelForSequenceClassification.from_config(config)
    digits, optimizer = torch.tensor(tokenizer.encode("0123456789")), torch.optim.Adam(model.parameters(), 0.003)
    for step in range(400):
        body = torch.randint(3, 49, (64, 1 + step % 8))
        body = torch.where(torch.rand(body.shape) < torch.rand(64, 1), digits[body % 10], body)
        ids = torch.nn.functional.pad(torch.nn.functional.pad(body, (1, 0), value=1), (0, 1), value=2)
        optimizer.zero_grad()
        (model(ids).logits[:, 0] - torch.isin(body, digits).sum(1) / 8).square().mean().backward()
        optimizer.step()
    path = save_model(tmp_path / "judge", model, tokenizer)
    lines = learn(launcher, "reward_model.enable=true", f"reward_model.model.path={path}", TWO)
    assert lines[-1]["critic/score/mean"] == lines[-1]["reward/reward_model/mean"] > lines[0]["critic/score/mean"] + 0.3
