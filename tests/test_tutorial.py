"""Runs the commands of docs/tutorial.md, with a tiny local model and two steps."""

import csv
import json
import os
import random
import re
import runpy
import shutil
import sys
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.docs import ROOT, code_blocks
from tests.support.launcher import Launcher
from tests.support.modeling.models import EOS, PAD, make_model, make_tokenizer, save_model

PAGE = ROOT / "docs/tutorial.md"
FILES = ROOT / "examples/tutorial"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD = "val-core/orders/reward/mean@1"
ACCURACY = "val-core/orders/acc/mean@1"


def compute_score(response, ground_truth):
    return runpy.run_path(str(FILES / "reward.py"))["compute_score"](response, ground_truth)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_page_shows_the_files_as_they_are():
    assert (FILES / "messages.csv").read_text().startswith(code_blocks(PAGE, "csv")[0])
    assert (FILES / "reward.py").read_text().endswith(code_blocks(PAGE, "python")[0])
    assert (FILES / "orders.yaml").read_text().endswith(code_blocks(PAGE, "yaml")[0])


def test_the_page_gives_the_scores_that_the_reward_gives():
    examples = re.findall(r"^\| `(.+)` \| ([\d.]+) \|", PAGE.read_text(), re.MULTILINE)
    assert len(examples) == 3
    for response, score in examples:
        assert compute_score(response, "7311")["score"] == pytest.approx(float(score))


def save_half_trained_model(folder):
    """A tiny model that has partly learned the answers, so that rewards differ. A random one would always score 0."""
    tokenizer = make_tokenizer()
    examples = []
    for row in csv.DictReader((FILES / "messages.csv").read_text().splitlines()):
        messages = [{"role": "user", "content": f"{row['message']} What is the order number? Answer briefly."}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        examples.append((tokenizer.encode(prompt), [*tokenizer.encode(row["order_number"]), EOS]))

    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128}
    config = make_model(**sizes, initializer_range=0.1, tie_word_embeddings=False).config
    model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    rng = random.Random(0)
    for _ in range(300):
        batch = rng.sample(examples, 16)
        width = max(len(prompt) + len(answer) for prompt, answer in batch)
        ids = torch.full((len(batch), width), PAD)
        labels = torch.full_like(ids, -100)
        for row, (prompt, answer) in enumerate(batch):
            end = len(prompt) + len(answer)
            ids[row, :end] = torch.tensor(prompt + answer)
            labels[row, len(prompt) : end] = torch.tensor(answer)
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return save_model(folder, model, tokenizer)


def greedy_responses(folder, prompts):
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    responses = []
    for messages in prompts:
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        generated = model.generate(ids, max_new_tokens=16, do_sample=False)
        responses.append(tokenizer.decode(generated[0, ids.shape[1] :], skip_special_tokens=True))
    return responses


@pytest.mark.slow
def test_the_commands_lead_from_the_csv_file_to_an_evaluated_model(tmp_path):
    launcher = Launcher(tmp_path, save_half_trained_model(tmp_path / "model"))
    launcher.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = shutil.copytree(FILES, tmp_path / "examples/tutorial") / "orders.yaml"
    text = settings.read_text().replace(REAL_MODEL, "tiny")
    text = text.replace("total_training_steps: 16", "total_training_steps: 2")
    # In float32, the engine's greedy responses can be compared exactly with those of transformers.
    text = text.replace("  rollout:\n", "  rollout:\n    dtype: float32\n")
    text = text.replace("  actor:\n", "  actor:\n    fsdp_config:\n      dtype: float32\n")
    settings.write_text(text)

    def run(command):
        return launcher.finish(launcher.spawn("bash", "-ec", command.replace(REAL_MODEL, "tiny")))

    convert, inspect, dry_run, train, evaluate = code_blocks(PAGE, "bash")

    run(convert)
    held_out = pq.read_table(tmp_path / "data/orders/test.parquet").to_pylist()
    assert len(held_out) == 64
    assert pq.read_table(tmp_path / "data/orders/train.parquet").num_rows == 176

    inspection = run(inspect)
    for line in ("Prompt tokens", "Overlap with validation: none", "Own answers: the reward accepts 176 of 176"):
        assert line in inspection

    run_folder = tmp_path / "checkpoints/orders"
    assert "64 sequences" in run(dry_run)
    assert not run_folder.exists()

    assert "held-out" in run(train)
    metrics = read_lines(run_folder / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [0, 1, 2]
    assert max(line["actor/grad_norm"] for line in metrics[1:]) > 0
    samples = read_lines(run_folder / "rollouts/1.jsonl")
    assert len(samples) == 64
    for sample in samples:
        assert sample["score"] == pytest.approx(compute_score(sample["output"], sample["gts"])["score"])
    report = (run_folder / "report.html").read_text()
    assert "<h2>Reward</h2>" in report and "<h2>Lengths</h2>" in report
    before = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    after = AutoModelForCausalLM.from_pretrained(run_folder / "final")
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)

    run(evaluate)
    responses = greedy_responses(run_folder / "final", [row["prompt"] for row in held_out])
    truths = [row["reward_model"]["ground_truth"] for row in held_out]
    grades = list(map(compute_score, responses, truths))
    evaluation = json.loads((tmp_path / "checkpoints/orders-eval/metrics.json").read_text())
    assert 0 < evaluation[ACCURACY] == pytest.approx(fmean(grade["acc"] for grade in grades))
    assert evaluation[REWARD] == pytest.approx(fmean(grade["score"] for grade in grades))
    assert evaluation[REWARD] == pytest.approx(metrics[-1][REWARD])
    assert evaluation["compare/orders/reward/baseline"] == pytest.approx(metrics[0][REWARD])
    assert [sample["output"] for sample in read_lines(tmp_path / "checkpoints/orders-eval/samples.jsonl")] == responses

    script = code_blocks(PAGE, "python")[-1]
    question = re.search(r'question = "(.+)"', script)[1]
    (expected,) = greedy_responses(run_folder / "final", [[{"role": "user", "content": question}]])
    printed = launcher.finish(launcher.spawn(sys.executable, "-c", script))
    assert expected and expected in printed.splitlines()
    launcher.assert_no_process_is_left()
