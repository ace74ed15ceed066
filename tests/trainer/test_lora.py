import pytest
import torch
from peft import PeftModel

from rlcore.errors import UserError
from tests.support.modeling import plain
from tests.support.modeling.models import open_plain
from tests.support.settings import sums, write_rows
from tests.support.workers import read_lines, samples

LORA = ["model.lora_rank=4", "model.lora_alpha=8", "actor.optim.lr=0.02", "actor.use_kl_loss=true"]


def logprobs(model, dump):
    return torch.cat([plain.logprobs(model, sample["prompt_ids"], sample["response_ids"]) for sample in dump])


def with_adapter(path, folder):
    return PeftModel.from_pretrained(open_plain(path), folder / "final/lora_adapter", is_trainable=True).eval()


@pytest.mark.parametrize(("architecture", "workers"), [("llama", 1), ("llama", 2), ("gpt2", 2), ("bloom", 2)])
def test_final_is_the_trained_policy_with_its_adapter_beside_it(run, model_path, architecture, workers):
    path = model_path(architecture)
    settings = [*LORA, f"model.path={path}", "actor.kl_loss_coef=0.5", "model.enable_gradient_checkpointing=true"]
    one = run(*settings, workers=workers, name="one")
    two = run(*settings, "trainer.total_training_steps=2", workers=workers, name="two")
    dump, adapted = samples(two, 2), with_adapter(path, one)
    sampled, base = torch.tensor([p for sample in dump for p in sample["logprobs"]]), logprobs(open_plain(path), dump)
    assert (sampled - base).abs().mean() > 0.05
    for model in (open_plain(one / "final"), adapted):
        torch.testing.assert_close(logprobs(model, dump), sampled, atol=1e-4, rtol=0)

    # The second update, with the base model as its reference.
    scores = torch.tensor([sample["score"] for sample in dump]).view(3, 4)
    advantages = ((scores - scores.mean(1, True)) / (scores.std(1, keepdim=True) + 1e-6)).flatten()
    advantages = advantages.repeat_interleave(torch.tensor([len(sample["logprobs"]) for sample in dump]))
    gap = base.detach() - (new := logprobs(adapted, dump))
    kl = (gap.exp() - gap - 1).clamp(max=10).mean()
    (0.5 * kl - (advantages * new).mean()).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in adapted.parameters() if p.requires_grad])
    metrics = read_lines(two / "metrics.jsonl")[1]
    assert [metrics["actor/kl_loss"], metrics["actor/grad_norm"]] == pytest.approx([kl.item(), norm.item()], rel=1e-3)


def test_the_adapters_do_not_depend_on_the_worker_count(run):
    one, two = (open_plain(run(*LORA, workers=n, name=f"run{n}") / "final").state_dict() for n in (1, 2))
    torch.testing.assert_close(one, two, atol=1e-4, rtol=0)


def test_a_saved_adapter_is_trained_on_and_validated(run, tmp_path):
    first = run(*LORA, "model.target_modules=[q_proj,v_proj]", name="first")
    adapter, merged = f"model.lora_adapter_path={first}/final/lora_adapter", open_plain(first / "final")
    trained_on = samples(run(adapter, workers=2, name="second"))
    held_out = [
        f"data.val_files={write_rows(tmp_path, sums(3), 'test')}",
        f"trainer.validation_data_dir={tmp_path}/val",
    ]
    run(adapter, *held_out, "trainer.val_only=true")
    for dump in (trained_on, read_lines(tmp_path / "val/0.jsonl")):
        assert [p for s in dump for p in s["logprobs"]] == pytest.approx(logprobs(merged, dump).tolist(), abs=1e-4)
    with pytest.raises(UserError, match="would count twice"):
        run(adapter, f"model.path={first}/final")
    with pytest.raises(UserError, match="this run folder's own"):
        run(adapter, name="first")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.target_modules=[nowhere]", "Check target_modules"),
        ("model.target_modules=[lm_head]", "not on embeddings, the output layer"),
        ("model.lora_adapter_path=gone", "no adapter_config.json"),
    ],
)
def test_adapters_that_cannot_be_had(run, override, words):
    with pytest.raises(UserError, match=words):
        run(*LORA, override)
