"""Whole supervised runs on the shared worker groups, against plain transformers."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import get_cosine_schedule_with_warmup

from rlcore.errors import UserError
from tests.support.checkpoints import assert_same_run, saved
from tests.support.modeling.chat_templates import family_tokenizer
from tests.support.modeling.models import EOS, make_model, make_tokenizer, open_plain, save_model
from tests.support.workers import ReusableWorker, gradients, read_lines
from tests.trainer.observability.test_tracking import tensorboard_events, wandb_records
from tests.trainer.sft.launches import conversations, write_jsonl
from workers.roles.trainer import Trainer

IGNORED = -100
HELD_OUT = conversations(3, first=20)
# The tiny template ends a turn with a space, so each answer and its stop token make a sequence of their own.
ROWS = [*conversations(3), {"prompt": "12+30=", "completion": "42"}, {"text": "one and one are two"}]


def labelled(rows):
    """Each sequence's ids and labels, as one would write them out for transformers."""
    encode = make_tokenizer().encode
    pairs = []
    for row in rows:
        if "messages" in row:
            history = ""
            for question, answer in zip(row["messages"][::2], row["messages"][1::2], strict=True):
                history += f"u:{question['content']} a:"
                pairs.append((history, answer["content"]))
                history += f"{answer['content']} "
        else:
            pairs.append((row.get("prompt", ""), row.get("completion") or row["text"]))
    return [
        ([*encode(prompt), *encode(answer), EOS], [*[IGNORED] * len(encode(prompt)), *encode(answer), EOS])
        for prompt, answer in pairs
    ]


def plain_loss(model, sequences):
    """The loss that transformers itself computes, on one padded batch."""

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)

    ids, labels = zip(*sequences, strict=True)
    attended = padded([[1] * len(row) for row in ids], 0)
    return model(padded(ids, 0), attention_mask=attended, labels=padded(labels, IGNORED), use_cache=False).loss


@pytest.fixture
def held_out(tmp_path):
    return f"data.val_files={write_jsonl(tmp_path / 'held_out.jsonl', HELD_OUT)}"


@pytest.fixture
def watch_gradients(group_of, monkeypatch):
    """Returns a list that gets the whole gradient before each optimizer step."""

    def watch(workers):
        group, seen = group_of(workers, "cpu"), []
        call = group.call

        def watching(method, *arguments):
            if method is Trainer.step:
                seen.append(call(ReusableWorker.run, gradients)[0])
            return call(method, *arguments)

        monkeypatch.setattr(group, "call", watching)
        return seen

    return watch


def assert_same_gradient(ours, model):
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(ours, expected, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "workers", "tokens"),
    [
        ("llama", 1, 48),
        ("llama", 2, 2048),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("llama", 1, 2048), ("qwen3", 2, 48), ("lfm2", 1, 2048), ("bloom", 1, 2048)]
        ),
    ],
)
def test_loss_and_gradient_equal_plain_transformers(
    fine_tune, model_path, held_out, watch_gradients, architecture, workers, tokens
):
    """The sequences are packed into one micro-batch or into several. lfm2 is a hybrid, and bloom cannot be packed."""
    path = model_path(architecture)
    seen = watch_gradients(workers)
    folder = fine_tune(
        f"model.path={path}",
        held_out,
        "data.train_batch_size=5",
        f"data.max_token_len_per_gpu={tokens}",
        "actor_rollout_ref.rollout.temperature=0.5",
        "trainer.total_epochs=1",
        "trainer.val_before_train=true",
        rows=ROWS,
        workers=workers,
    )
    before, step = read_lines(folder / "metrics.jsonl")
    model = open_plain(path)
    loss = plain_loss(model, labelled(ROWS))
    loss.backward()
    assert step["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradient(seen[0], model)
    assert step["train/grad_norm"] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-5
    )
    assert step["train/global_tokens"] == sum(len(ids) for ids, _ in labelled(ROWS))
    assert step["train/trained_tokens"] == sum(label != IGNORED for _, labels in labelled(ROWS) for label in labels[1:])
    for line, measured in ((before, model), (step, open_plain(folder / "final"))):
        assert line["val/loss"] == pytest.approx(plain_loss(measured, labelled(HELD_OUT)).item(), rel=1e-5)


@pytest.mark.slow
def test_a_base_model_learns_the_templates_stop_token_and_is_saved_with_it(fine_tune, tmp_path, watch_gradients):
    """One conversation, which is one sequence with a gap in its mask, leaves the second worker nothing to do."""
    tokenizer = family_tokenizer("qwen2_5")
    turn_end = tokenizer.eos_token_id
    tokenizer.eos_token = "<|endoftext|>"
    model = make_model("qwen2", vocab_size=384, eos_token_id=tokenizer.eos_token_id)
    path = save_model(tmp_path / "base", model, tokenizer)
    (row,) = conversations(1, first=1)
    seen = watch_gradients(2)
    settings = ["data.train_batch_size=1", "trainer.total_epochs=1", "trainer.save_freq=1"]
    folder = fine_tune(f"model.path={path}", *settings, rows=[row], workers=2)

    ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)
    labels = [IGNORED] * len(ids)
    for number in (1, 3):
        start = len(tokenizer.apply_chat_template(row["messages"][:number], add_generation_prompt=True)["input_ids"])
        end = ids.index(turn_end, start) + 1
        labels[start:end] = ids[start:end]
    model = open_plain(path)
    plain_loss(model, [(ids, labels)]).backward()
    assert_same_gradient(seen[0], model)
    for saved_model in ("final", "global_step_1/model"):
        generation = json.loads((folder / saved_model / "generation_config.json").read_text())
        assert generation["eos_token_id"] == [tokenizer.eos_token_id, turn_end]


@pytest.mark.slow
def test_several_steps_follow_a_plain_training_loop(fine_tune, model_path):
    schedule = ["optim.lr=1e-3", "optim.lr_scheduler_type=cosine", "optim.lr_warmup_steps_ratio=0.25"]
    folder = fine_tune(*schedule, "data.shuffle=false", "trainer.total_epochs=2")
    model = open_plain(model_path())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
    scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=1, num_training_steps=4)
    losses = []
    for first in (0, 4, 0, 4):
        optimizer.zero_grad()
        loss = plain_loss(model, labelled(conversations(4, first)))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    assert [line["train/loss"] for line in read_lines(folder / "metrics.jsonl")] == pytest.approx(losses, rel=1e-4)
    final = plain_loss(open_plain(folder / "final"), labelled(HELD_OUT)).item()
    assert final == pytest.approx(plain_loss(model, labelled(HELD_OUT)).item(), rel=1e-4)


@pytest.mark.slow
def test_no_worker_has_an_engine_whichever_one_is_named(fine_tune, group_of):
    folder = fine_tune("actor_rollout_ref.rollout.name=vllm", "trainer.total_training_steps=1")
    (parts,) = group_of(1, "cpu").call(ReusableWorker.run, lambda worker: [type(p).__name__ for p in worker.parts])
    assert "Trainer" in parts and "Generator" not in parts
    assert "start_generating" not in fine_tune.calls and not (folder / "rollouts").exists()


@pytest.mark.slow
def test_lora_trains_an_adapter_that_peft_loads(fine_tune, model_path, held_out):
    folder = fine_tune(held_out, "model.lora_rank=4", "model.target_modules=[q_proj,v_proj]", "trainer.total_epochs=2")
    adapted = PeftModel.from_pretrained(open_plain(model_path()), folder / "final/lora_adapter")
    reported = read_lines(folder / "metrics.jsonl")[-1]["val/loss"]
    for model in (adapted, open_plain(folder / "final")):
        assert reported == pytest.approx(plain_loss(model, labelled(HELD_OUT)).item(), rel=1e-5)
    start, final = load_file(f"{model_path()}/model.safetensors"), load_file(folder / "final/model.safetensors")
    assert {name.split(".")[-2] for name in start if not start[name].equal(final[name])} == {"q_proj", "v_proj"}


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.slow
def test_a_run_resumed_within_an_epoch_equals_an_unbroken_one(fine_tune, held_out, lora_rank):
    settings = [held_out, f"model.lora_rank={lora_rank}", "trainer.test_freq=after_each_epoch", "trainer.save_freq=3"]
    settings += ["trainer.total_epochs=3", "optim.lr_scheduler_type=cosine"]
    unbroken = fine_tune(*settings, name="unbroken")
    folder = fine_tune(*settings)
    for lost in ("global_step_6", "final"):
        shutil.rmtree(folder / lost)
    fine_tune(*settings)
    assert fine_tune.calls.count("step") == 3
    assert_same_run(folder, unbroken)
    with pytest.raises(UserError, match="other data"):
        fine_tune(*settings, rows=conversations(8, first=1))


@pytest.mark.slow
def test_overfitting_reaches_the_trackers_and_the_report_and_the_best_model_is_kept(fine_tune, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_DIR", "TENSORBOARD_DIR"):
        monkeypatch.delenv(name, raising=False)
    other = [{"text": "zyxwv"}]
    folder = fine_tune(
        f"data.val_files={write_jsonl(tmp_path / 'other.jsonl', other)}",
        "trainer.logger=[console,wandb,tensorboard]",
        "trainer.test_freq=after_each_epoch",
        "trainer.save_freq=after_each_epoch",
        "trainer.total_epochs=3",
        "optim.lr=3e-2",
    )
    lines = read_lines(folder / "metrics.jsonl")
    held_out = {line["step"]: line["val/loss"] for line in lines if "val/loss" in line}
    assert list(held_out) == [2, 4, 6] and saved(folder) == ["2", "4", "6"]
    assert [finding["kind"] for finding in read_lines(folder / "findings.jsonl")] == ["overfitting"]
    best = plain_loss(open_plain(folder / "best"), labelled(other)).item()
    assert best == pytest.approx(min(held_out.values()), rel=1e-5)

    losses = [line["train/loss"] for line in lines]
    events = tensorboard_events(folder / "tensorboard")
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses)
    assert {event.step: event.value for event in events.Scalars("val/loss")} == pytest.approx(held_out)
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    items = [item for record in wandb_records(file) if record.HasField("history") for item in record.history.item]
    assert [float(item.value_json) for item in items if "train/loss" in (item.key, *item.nested_key)] == losses

    report = (folder / "report.html").read_text()
    assert "train/loss" in report and "val/loss" in report and "overfitting" in report.lower()
    assert "reward" not in report.lower() and "Writing samples" not in report
