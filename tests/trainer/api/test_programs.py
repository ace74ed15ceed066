"""The Python API in programs of their own: scripts with no `__main__` guard, and a Jupyter kernel."""

import json
import signal
import sys

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.docs import ROOT
from tests.support.processes import wait_until
from tests.support.workers import read_lines

DRY_RUNS = """
import sys
{imports}
import trainer

assert [trainer.evaluate, trainer.generate, trainer.sft] == [evaluate, generate, sft]
rows = [dict(prompt="1+1=", completion="2")]
dry = {{"trainer.dry_run": True}}
train("tiny", rows, lambda completions: [], "out", dry)
sft("tiny", rows, "out", dry)
evaluate("tiny", rows, lambda completions: [], "out", dry)
generate("tiny", rows, "out.jsonl", dry)
assert not {{"torch", "ray", "transformers"}} & sys.modules.keys()
"""
FUNCTIONS = "from trainer import evaluate, generate, sft, train"
COMMANDS = "import trainer.evaluate, trainer.generate, trainer.sft"

ENDLESS_RUN = """
from trainer import train

settings = {"trainer.total_training_steps": STEPS, "trainer.device": "cpu"}
settings |= {"data.max_prompt_length": 16, "data.max_response_length": 8}
try:
    train("tiny", "data/train.parquet", lambda solution_str: len(solution_str), "run", settings)
except KeyboardInterrupt:
    print("The script goes on.")
"""


def run_script(launcher, source):
    (launcher.folder / "script.py").write_text(source)
    return launcher.spawn(sys.executable, "script.py")


@pytest.mark.parametrize("imports", [f"{FUNCTIONS}\n{COMMANDS}", f"{COMMANDS}\n{FUNCTIONS}"])
def test_dry_runs_import_no_torch_and_the_names_mean_the_functions_in_either_import_order(launcher, imports):
    launcher.finish(run_script(launcher, DRY_RUNS.format(imports=imports)))
    assert list(launcher.folder.glob("out*")) == []


def tiny_example():
    source = (ROOT / "examples/workflow.py").read_text()
    assert len(source.splitlines()) < 40
    changes = {"HuggingFaceTB/SmolLM2-135M-Instruct": "tiny", '_steps": 8': '_steps": 2', "table[200:]": "table[380:]"}
    for full, tiny in changes.items():
        assert source.count(full) == 1
        source = source.replace(full, tiny)
    return source


def assert_the_example_has_run(folder):
    outputs = folder / "checkpoints/sums"
    assert len(read_lines(outputs / "sft/metrics.jsonl")) == 4
    assert len(read_lines(outputs / "grpo/metrics.jsonl")) == 2
    assert len(read_lines(outputs / "evaluation/samples.jsonl")) == 20
    assert any(name.endswith("/p_value") for name in json.loads((outputs / "evaluation/metrics.json").read_text()))


@pytest.mark.slow
def test_the_example_runs_as_a_script(launcher):
    launcher.finish(run_script(launcher, tiny_example()))
    assert_the_example_has_run(launcher.folder)
    launcher.assert_no_process_is_left()


@pytest.mark.slow
def test_the_example_runs_in_a_jupyter_kernel_which_it_leaves_as_it_was(launcher):
    state = "dict(os.environ), [signal.getsignal(number) for number in signal.valid_signals()], sys.stdout"
    cells = [
        f"import os, signal, sys, pandas\nbefore = {state}",
        tiny_example(),
        f"import ray\nassert not ray.is_initialized()\nassert before == ({state})",
    ]
    shown = []
    manager, client = start_new_kernel(cwd=launcher.folder, env=launcher.environment)
    try:
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=400, output_hook=shown.append)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    assert_the_example_has_run(launcher.folder)
    printed = "".join(message["content"].get("text", "") for message in shown)
    assert "checkpoints/sums/grpo" in printed
    launcher.assert_no_process_is_left()


@pytest.mark.slow
def test_an_interrupted_call_saves_its_work_and_the_same_call_resumes_it(launcher):
    metrics = launcher.folder / "run/metrics.jsonl"
    process = run_script(launcher, ENDLESS_RUN.replace("STEPS", "1000"))
    assert wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 2, 200)
    process.send_signal(signal.SIGINT)
    assert "The script goes on." in launcher.finish(process)
    done = read_lines(metrics)

    launcher.finish(run_script(launcher, ENDLESS_RUN.replace("STEPS", str(len(done) + 1))))
    assert read_lines(metrics)[:-1] == done
    launcher.assert_no_process_is_left()
