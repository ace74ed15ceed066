"""Whole runs with tools and agents, on real engines and a model that samples calls."""

import json
from collections import defaultdict
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import SIZES, on
from tests.support.modeling import plain
from tests.support.modeling.models import open_plain
from tests.support.modeling.tool_models import save_tool_model
from tests.support.settings import sums, write_rows
from tests.support.workers import ReusableWorker, read_lines, samples
from tests.trainer.agents.test_tool_loop import EXAMPLES, MULTIPLY


@pytest.fixture
def run_with_tools(run, tool_model):
    def run_with_tools(*overrides, **options):
        sizes = ["data.max_prompt_length=200", "data.max_response_length=300", "actor.optim.lr=0.001"]
        return run(f"model.path={tool_model}", *sizes, *overrides, rows=sums(6, chat=True), **options)

    return run_with_tools


def plain_gradient(model, rows):
    """Checks the sampler's log-probs too. The loss is GRPO's, with no division by the standard deviation."""
    scores = defaultdict(dict)
    for row in rows:
        scores[row["group"]][row["episode"]] = row["score"]
    terms = []
    for row in rows:
        mask = torch.tensor(row["response_mask"], dtype=torch.bool)
        logprobs = plain.logprobs(model, row["prompt_ids"], row["response_ids"])
        assert row["logprobs"] == pytest.approx((logprobs * mask).tolist(), abs=1e-4)
        terms.append((fmean(scores[row["group"]].values()) - row["score"]) * logprobs[mask])
    torch.cat(terms).mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def first_moments(worker):
    optimizer = worker.trainer.trained["actor"].optimizer.adamw
    parameters = worker.trainer.actor.model.named_parameters()
    return {name: optimizer.state[parameter]["exp_avg"].full_tensor() for name, parameter in parameters}


@pytest.mark.parametrize("template", ["compact", "qwen3"])
def test_a_step_of_several_turns_equals_plain_transformers_on_one_worker_and_two(
    run_with_tools, group_of, tmp_path, template
):
    """Qwen3's template rewrites a turn that has no thinking, so its episodes have several rows."""
    path = save_tool_model(tmp_path / "model", template)
    settings = [MULTIPLY, f"model.path={path}", "algorithm.norm_adv_by_std_in_grpo=false", "actor.grad_clip=1e6"]
    settings += ["data.max_prompt_length=1200", "rollout.multi_turn.max_assistant_turns=3", "rollout.n=3"]
    drawn = []
    for workers in (1, 2):
        rows = samples(run_with_tools(*settings, workers=workers, name=f"on_{workers}"))
        drawn.append([(row["prompt_ids"], row["response_ids"]) for row in rows])
        got = group_of(workers).call(ReusableWorker.run, first_moments)[0]
        for name, gradient in plain_gradient(open_plain(path), rows).items():
            torch.testing.assert_close(got[name] / 0.1, gradient, atol=1e-5, rtol=1e-3)
    assert drawn[0] == drawn[1] and {row["num_turns"] for row in rows} == {2, 4, 6}
    assert any(message["content"] == "42" for row in rows for message in row["messages"] if message["role"] == "tool")


UNRELIABLE = """
import itertools, time
calls = itertools.count()
def multiply(a: int, b: int):
    '''Multiplies.'''
    number = next(calls) % 10
    with open(__file__ + ".calls", "a") as log:
        print(number, file=log)
    if number == 1:
        time.sleep(600)
    return a * b / (number - 2)
"""


def test_a_run_counts_tools_that_hang_or_raise_and_its_report_shows_conversations(run_with_tools, tmp_path, capsys):
    (tmp_path / "unreliable.py").write_text(UNRELIABLE)
    folder = run_with_tools(
        f"rollout.multi_turn={{function_tool_path: {tmp_path}/unreliable.py, tool_timeout_seconds: 0.5}}",
        "trainer.total_training_steps=2",
        "rollout.n=8",
    )
    made = (tmp_path / "unreliable.py.calls").read_text().split()
    metrics = read_lines(folder / "metrics.jsonl")
    assert sum(step["tools/timeouts"] for step in metrics) == made.count("1") > 0
    assert sum(step["tools/errors"] for step in metrics) == made.count("2") > 0
    output = capsys.readouterr().out
    assert output.count("[tool_failed]") == 2 and "multiply, called in the hermes format" in output
    assert 'unreliable.py", line' in output and 'runner.py", line' not in output
    page = (folder / "report.html").read_text()
    assert "Calls per episode" in page and "Calls multiply with" in page and "<small>tool</small>" in page


@pytest.mark.parametrize("mode", ["pipelined", "partial"])
def test_tools_work_while_weights_change_and_in_validation(run_with_tools, group_of, tmp_path, mode):
    folder = run_with_tools(
        MULTIPLY,
        f"data.val_files={write_rows(tmp_path, sums(4, chat=True), 'test')}",
        "rollout.val_kwargs.temperature=1",
        "trainer.test_freq=2",
        "trainer.total_training_steps=3",
        f"pipeline.partial_rollouts={mode == 'partial'}",
        engines=[group_of(1, number=1)] if mode == "pipelined" else (),
    )
    last = read_lines(folder / "metrics.jsonl")[-1]
    assert last["step"] == 3 and last["num_turns/max"] > 2 and last["val-aux/num_turns/max"] > 2
    rows = samples(folder, 3)
    assert len(rows) == 12 and all(row["weight_versions"] == sorted(row["weight_versions"]) for row in rows)


CRASHING = """
async def run(task, client):
    if task["ground_truth"] == FAILING:
        raise RuntimeError("before any turn")
    return len((await client.chat(task["prompt"]))["content"] or "") % 3
"""


@pytest.mark.parametrize("estimator", ["grpo", "opo", "gae"])
def test_a_group_whose_episodes_have_no_turn_is_harmless(run_with_tools, tmp_path, tool_model, estimator):
    failing = sums(6)[0]["reward_model"]["ground_truth"]
    (tmp_path / "agent.py").write_text(CRASHING.replace("FAILING", json.dumps(failing)))
    folder = run_with_tools(
        f"rollout.agent.path={tmp_path}/agent.py",
        "data.shuffle=false",
        f"algorithm.adv_estimator={estimator}",
        f"critic.model.path={tool_model}",
    )
    (metrics,) = read_lines(folder / "metrics.jsonl")
    assert metrics["agent/failed_episodes"] == 4 and metrics["actor/grad_norm"] > 0
    assert None not in metrics.values()


OPENAI_AGENTS = """
from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, OpenAIProvider, RunConfig, Runner, function_tool

@function_tool
def multiply(a: int, b: int) -> int:
    '''Multiplies.'''
    return a * b

async def run(task, client):
    provider = OpenAIProvider(base_url=client.base_url, api_key=client.api_key)
    config = RunConfig(model_provider=provider, tracing_disabled=True)
    try:
        await Runner.run(Agent(name="solver", tools=[multiply]), task["prompt"], run_config=config, max_turns=3)
    except (MaxTurnsExceeded, ModelBehaviorError):
        return 0
"""


@pytest.mark.slow
@pytest.mark.parametrize("library", ["openai", "agents"])
def test_agents_on_openais_libraries_train_on_exactly_what_was_sampled(run_with_tools, tool_model, tmp_path, library):
    pytest.importorskip(library)
    (tmp_path / "agent.py").write_text(OPENAI_AGENTS)
    path = tmp_path / "agent.py" if library == "agents" else EXAMPLES / "openai_agent.py"
    folder = run_with_tools(f"rollout.agent.path={path}", "algorithm.norm_adv_by_std_in_grpo=false")
    rows = samples(folder)
    (metrics,) = read_lines(folder / "metrics.jsonl")
    assert len(rows) == 12 and metrics["num_turns/max"] > 2 and metrics["agent/retried_episodes"] == 0
    norm = torch.nn.utils.get_total_norm(list(plain_gradient(open_plain(tool_model), rows).values()))
    assert metrics["actor/grad_norm"] == pytest.approx(float(norm), rel=1e-3) and norm > 0


KILLING = """
import os, pathlib, signal
def multiply(a: int, b: int):
    '''Multiplies.'''
    marker = pathlib.Path("killed")
    if list(pathlib.Path("run").glob("global_step_1/checkpoint.json")) and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return a * b
"""


@pytest.mark.slow
def test_a_run_that_is_killed_in_the_middle_of_an_episode_resumes_to_the_same_weights(launcher, tool_model, tmp_path):
    (tmp_path / "tools.py").write_text(KILLING)
    settings = [f"model.path={tool_model}", "data.max_prompt_length=200", "data.max_response_length=200"]
    settings += ["rollout.multi_turn.function_tool_path=tools.py", "trainer.save_freq=1", "actor.optim.lr=0.001"]
    settings += ["trainer.total_training_steps=4", "rollout.dtype=float32", "actor.fsdp_config.dtype=float32"]
    launcher.run(*settings, status=-9)
    launcher.assert_no_process_is_left()
    assert "Resuming from step" in launcher.run(*settings)
    launcher.run(*settings, "trainer.default_local_dir=unbroken")
    resumed, unbroken = (load_file(tmp_path / name / "final/model.safetensors") for name in ("run", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, atol=1e-4, rtol=0)


@pytest.mark.parametrize("engine", [on("vllm", slow=True), on("sglang", slow=True)])
def test_external_engines_agree_with_the_trainer_over_several_turns(run_with_tools, tmp_path, engine):
    sizes = SIZES | {"vocab_size": 384, "max_position_embeddings": 2048}
    path = save_tool_model(tmp_path / "model", **sizes)
    settings = [MULTIPLY, f"model.path={path}", f"rollout.name={engine[0]}", "rollout.enforce_eager=true"]
    folder = run_with_tools(*settings, "rollout.max_num_seqs=64", "trainer.total_training_steps=2")
    plain_gradient(open_plain(path), samples(folder))
    for metrics in read_lines(folder / "metrics.jsonl"):
        assert metrics["num_turns/max"] > 2 and metrics["training/rollout_logprobs_diff_mean"] < 1e-4
