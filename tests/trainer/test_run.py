"""The driver's whole run, in this process, on the shared worker groups."""

import json
import math
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from rlcore.errors import UserError
from rlcore.seeds import derive_seed
from rlcore.types import SamplingParams
from tests.support.modeling import plain
from tests.support.modeling.models import EOS, PAD, make_tokenizer, open_plain, save_model, scripted_model
from tests.support.settings import sums
from tests.support.workers import read_lines, samples
from trainer.rollout.spec import training_spec


def responses(folder, step=1):
    return [tuple(sample["response_ids"]) for sample in samples(folder, step)]


def plain_grpo(path, steps, mini_batch, epochs, lr):
    """GRPO as a textbook has it, with a KL loss and an entropy bonus. Returns samples, gradient norms and model."""
    model, reference, tokenizer = open_plain(path), open_plain(path), make_tokenizer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.01)
    sampling, drawn, norms = SamplingParams(12, temperature=0.8, stop_ids=frozenset([EOS])), [], []
    for step in range(steps):
        groups = []
        for position in range(3 * step, 3 * step + 3):
            prompt = tokenizer.encode(sums(6)[position]["prompt"])
            answers = [plain.sample(model, prompt, sampling, derive_seed(5, "sample", position, i)) for i in range(4)]
            texts = [tokenizer.decode([t for t in ids if t < 50], skip_special_tokens=True) for ids, _ in answers]
            rewards = torch.tensor([zlib.crc32(text.encode()) % 5 / 4 for text in texts])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            groups.append([(prompt, *answer, a) for answer, a in zip(answers, advantages, strict=True)])
        drawn.append([tuple(ids) for group in groups for _, ids, _, _ in group])
        norms.append([])
        for start in list(range(0, 3, mini_batch)) * epochs:
            losses = []
            for prompt, ids, old, advantage in (row for group in groups[start : start + mini_batch] for row in group):
                distribution = plain.log_distribution(model, prompt, ids, 0.8)
                new = distribution[range(len(ids)), ids]
                ratio = (new - torch.tensor(old)).exp()
                policy = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                policy = policy.clamp(max=-3 * advantage) if advantage < 0 else policy
                gap = plain.logprobs(reference, prompt, ids, 0.8).detach() - new
                entropy = -(distribution.exp() * distribution).sum(1)
                losses.append(policy - 0.01 * entropy + 0.1 * (gap.exp() - gap - 1))
            optimizer.zero_grad()
            torch.cat(losses).mean().backward()
            norms[-1].append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)))
            optimizer.step()
    return drawn, norms, model


def assert_equals_plain_grpo(run, path, steps=1, mini_batch=3, epochs=1, lr=1e-3, **place):
    folder = run(
        f"model.path={path}",
        "data.shuffle=false",
        "trainer.seed=5",
        f"trainer.total_training_steps={steps}",
        "rollout.temperature=0.8",
        "actor.use_kl_loss=true",
        "actor.kl_loss_coef=0.1",
        "actor.entropy_coeff=0.01",
        "actor.ppo_max_token_len_per_gpu=40",
        f"actor.optim.lr={lr}",
        f"actor.ppo_mini_batch_size={mini_batch}",
        f"actor.ppo_epochs={epochs}",
        **place,
    )
    drawn, norms, model = plain_grpo(path, steps, mini_batch, epochs, lr)
    metrics = read_lines(folder / "metrics.jsonl")
    assert [responses(folder, step + 1) for step in range(steps)] == drawn
    assert [m["actor/grad_norm"] for m in metrics] == pytest.approx([sum(n) / len(n) for n in norms], rel=1e-4)
    start, ours = dict(open_plain(path).named_parameters()), dict(open_plain(folder / "final").named_parameters())
    for name, want in model.named_parameters():
        # Adam makes a full step of a gradient that is only rounding, such as that of a key's bias.
        real = optimizer_noticed(want)
        torch.testing.assert_close(
            ours[name][real], want[real], atol=lr / 50, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
        )
    assert max((ours[name] - start[name]).abs().max() for name in start) > lr / 2
    return metrics


def optimizer_noticed(parameter):
    return (parameter.grad.abs() > 1e-6) | ((parameter.grad == 0) & (parameter.dim() > 1))


FIVE = ["llama", "qwen2", "qwen3", "mistral", "gpt2"]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("architecture", [*FIVE, "gemma2", "gpt_oss", "bloom", "lfm2"])
def test_a_step_equals_a_plain_transformers_loop(run, model_path, architecture, workers):
    (metrics,) = assert_equals_plain_grpo(run, model_path(architecture), workers=workers)
    assert metrics["actor/kl_loss"] == pytest.approx(0, abs=1e-7)  # gpt2 has a dropout of 0.5
    assert metrics["training/rollout_probs_diff_mean"] < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_a_step_on_cuda_equals_a_plain_transformers_loop(run, model_path, architecture):
    assert_equals_plain_grpo(run, model_path(architecture), steps=2, kind="cuda")


@pytest.mark.parametrize("workers", [1, 2])
def test_mini_batches_and_epochs_equal_the_plain_loop(run, model_path, workers):
    metrics = assert_equals_plain_grpo(run, model_path(), steps=2, mini_batch=2, epochs=2, lr=3e-3, workers=workers)
    assert all(m["actor/pg_clipfrac"] > 0 for m in metrics)
    assert run.calls.count("score actor") == 2 and run.calls.count("step") == 8


@pytest.mark.parametrize("overrides", [[], ["actor.use_kl_loss=true", "actor.kl_loss_coef=0"]])
def test_no_pass_is_made_whose_result_is_unused(run, overrides):
    run(
        *overrides, reward="import zlib\ndef compute_score(solution_str, **_): return zlib.crc32(solution_str.encode())"
    )
    assert run.calls == [
        "describe",
        "fingerprints",
        "bytes_on_disk",
        "costs",
        "start_generating",
        "sleep",
        "backward",
        "step",
        "start_generating",
        "export",
    ]


def test_the_engine_follows_the_trainer_under_a_large_learning_rate(run, model_path):
    folder = run("actor.optim.lr=0.05", "trainer.total_training_steps=3", "rollout.temperature=0.6", workers=2)
    assert all(m["training/rollout_probs_diff_mean"] < 1e-5 for m in read_lines(folder / "metrics.jsonl"))
    last = samples(folder, 3)[0]
    stale = plain.logprobs(open_plain(model_path()), last["prompt_ids"], last["response_ids"], 0.6)
    assert (stale - torch.tensor(last["logprobs"])).abs().mean() > 0.1


def test_samples_differ_within_a_group_and_between_steps_and_repeat_under_a_seed(run):
    settings = ["data.train_batch_size=1", "rollout.n=8", "actor.optim.lr=0", "trainer.total_training_steps=2"]
    first, again, other = (
        run(*settings, f"trainer.seed={seed}", workers=2, rows=sums(1), name=f"run{i}")
        for i, seed in enumerate([1, 1, 2])
    )
    assert len({*responses(first, 1), *responses(first, 2), *responses(other, 1)}) == 24
    assert [samples(first, step) for step in (1, 2)] == [samples(again, step) for step in (1, 2)]


def test_shuffled_mini_batches_are_seeded(run):
    settings = ["actor.ppo_mini_batch_size=1", "actor.ppo_epochs=2", "actor.optim.lr=1e-2"]
    folders = [run(*settings, f"actor.shuffle={on}", name=f"run{i}") for i, on in enumerate([True, True, False])]
    first, again, in_order = ((folder / "final/model.safetensors").read_bytes() for folder in folders)
    assert first == again != in_order


def with_generation_config(folder, **config):
    path = save_model(folder)
    (folder / "generation_config.json").write_text(json.dumps(config))
    return path


def test_generation_config_gives_stop_tokens_and_nothing_else(run, tmp_path):
    path = with_generation_config(tmp_path / "model", eos_token_id=EOS, top_k=1, repetition_penalty=1.5)
    folder = run(f"model.path={path}", name="leaky")
    assert responses(folder) == responses(run())
    assert json.loads((folder / "final/generation_config.json").read_text())["top_k"] == 1


def test_a_stop_token_that_is_also_the_pad_token_is_trained_on(run, tmp_path):
    path = with_generation_config(tmp_path / "model", eos_token_id=[PAD, EOS], pad_token_id=PAD)
    folder = run(f"model.path={path}", "rollout.n=16", "data.max_response_length=30")
    dump, model = samples(folder), open_plain(path)
    assert {s["response_ids"][-1] for s in dump if s["finish_reason"] == "stop"} == {PAD, EOS}
    assert not {token for s in dump for token in s["response_ids"][:-1]} & {PAD, EOS}
    everything = torch.cat([plain.log_distribution(model, s["prompt_ids"], s["response_ids"]) for s in dump])
    entropy = -(everything.exp() * everything).sum(1).mean()
    assert read_lines(folder / "metrics.jsonl")[0]["actor/entropy"] == pytest.approx(entropy.item(), abs=1e-5)


def test_the_trainer_gets_the_engines_ids_and_not_their_text(run, tmp_path):
    """The model writes "a" and "b", which the tokenizer would join, and then an id that the tokenizer lacks."""
    equals, a, b = make_tokenizer().convert_tokens_to_ids(list("=ab"))
    path = scripted_model(tmp_path / "model", {equals: a, a: b, b: 60, 60: EOS})
    folder = run(f"model.path={path}")
    assert len(make_tokenizer().encode("ab")) == 1
    assert {(s["output"], tuple(s["response_ids"])) for s in samples(folder)} == {("ab", (a, b, 60, EOS))}
    (metrics,) = read_lines(folder / "metrics.jsonl")
    assert metrics["response_length/mean"] == 4 and metrics["training/rollout_probs_diff_mean"] < 1e-5


def test_grading_goes_on_during_generation(run, tmp_path, monkeypatch):
    from rlcore.data.responses import ResponseReader
    from workers.reward.pool import RewardPool

    events, grade = [], RewardPool._grade
    monkeypatch.setattr(RewardPool, "_grade", lambda *arguments: events.append("grade") or grade(*arguments))
    read = ResponseReader.read
    monkeypatch.setattr(ResponseReader, "read", lambda *arguments: events.append("arrival") or read(*arguments))
    run("data.max_response_length=200")
    assert "arrival" in events[events.index("grade") :]


def test_missing_rewards_are_counted_and_spoil_nothing(run, capsys):
    reward = (
        "def compute_score(solution_str, **_):\n"
        "    return [None, float('nan'), 2.0, {'score': 5, 'part': 1}][len(solution_str) % 4]\n"
    )
    folder = run("rollout.n=16", "actor.optim.lr=1e-3", reward=reward)
    (metrics,), failures = read_lines(folder / "metrics.jsonl"), [s for s in samples(folder) if "grader_error" in s]
    assert metrics["reward/errors"] == len(failures) > 0 and {s["score"] for s in failures} == {0.0}
    assert all(map(math.isfinite, metrics.values())) and metrics["reward/part/mean"] == 1
    assert all(parameter.isfinite().all() for parameter in open_plain(folder / "final").parameters())
    assert f"failed on {len(failures)} of 48 samples" in capsys.readouterr().out


def test_a_reward_that_always_fails_stops_the_run_with_its_error(run):
    with pytest.raises(UserError, match=r"all 12 samples.*ZeroDivisionError.*line 1"):
        run(reward="def compute_score(**_): return 1 / 0")


def test_a_skipped_update_is_reported(run, capsys):
    folder = run("actor.entropy_coeff=1e38", "actor.loss_agg_mode=token-sum")
    (metrics,) = read_lines(folder / "metrics.jsonl")
    assert metrics["actor/skipped_updates"] == 1 and metrics["actor/grad_norm"] is None
    assert "[update_skipped]" in capsys.readouterr().out


def test_the_run_folder(run, model_path):
    folder = run("actor.optim.lr_warmup_steps=2", "trainer.total_training_steps=3", rows=sums(3, chat=True))
    names = {path.name for path in folder.iterdir()}
    assert names == {
        ".launch.json",
        ".lock",
        "config.yaml",
        "log.txt",
        "metrics.jsonl",
        "rollouts",
        "final",
        "findings.jsonl",
        "answers.json",
        "pass_rates.csv",
        "unsolved.json",
        "report.html",
    }
    metrics = read_lines(folder / "metrics.jsonl")
    assert [(m["step"], m["actor/lr"]) for m in metrics] == [(1, 0), (2, 5e-7), (3, 1e-6)]
    timings = {f"timing_s/{phase}" for phase in ("step", "gen", "update_actor", "update_weights")}
    assert {"critic/score/mean", "actor/pg_loss", "response_length/clip_ratio", "perf/throughput", *timings} <= set(
        metrics[0]
    )
    sample = samples(folder, 2)[0]
    assert set(sample) == {
        *("input", "output", "gts", "score", "step", "data_source", "acc"),
        *(
            "group",
            "episode",
            "num_turns",
            "messages",
            "response_mask",
            "index",
            "prompt_ids",
            "response_ids",
            "logprobs",
            "finish_reason",
        ),
    }
    assert [(m["training/global_step"], m["training/epoch"]) for m in metrics] == [(1, 0), (2, 1), (3, 2)]
    assert sample["input"].startswith("u:") and sample["step"] == 2
    assert AutoTokenizer.from_pretrained(folder / "final").chat_template == make_tokenizer().chat_template
    assert len({path.stat().st_mode for path in (folder / "final").iterdir()}) == 1
    assert "step 3/3" in Path(folder / "log.txt").read_text()


def test_a_rollout_function_of_several_turns_trains_on_exactly_what_was_sampled(run, model_path, monkeypatch):
    async def three_turns(task, client):
        first = await client.generate(task.prompt_ids)
        second = await client.generate([*task.prompt_ids, *first.token_ids, 7, 8])  # as after a tool's output
        await client.generate([9, *second.token_ids])  # as after a summary
        return client.episode()

    def short_turns(*arguments):
        spec = training_spec(*arguments)
        return replace(spec, sampling=replace(spec.sampling, max_tokens=4), rollout=three_turns)

    monkeypatch.setattr("trainer.methods.reinforcement.training_spec", short_turns)
    folder = run("algorithm.norm_adv_by_std_in_grpo=false", workers=2)
    rows, model = samples(folder), open_plain(model_path())
    assert [row["episode"] for row in rows] == [number // 2 for number in range(24)]
    assert all(row["num_turns"] == 6 and row["response_mask"].count(0) == 2 for row in rows[::2])
    terms = []
    for row in rows:
        mask = torch.tensor(row["response_mask"], dtype=torch.bool)
        logprobs = plain.logprobs(model, row["prompt_ids"], row["response_ids"])
        assert row["logprobs"] == pytest.approx((logprobs * mask).tolist(), abs=1e-4)
        baseline = sum(other["score"] for other in rows if other["group"] == row["group"]) / 8
        terms.append((baseline - row["score"]) * logprobs[mask])
    torch.cat(terms).mean().backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert read_lines(folder / "metrics.jsonl")[0]["actor/grad_norm"] == pytest.approx(float(norm), rel=1e-4)
