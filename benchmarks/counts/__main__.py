"""python -m benchmarks.counts: prints the counts that decide how busy the native engine keeps a GPU."""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path

from benchmarks.counts import answers, host_time
from benchmarks.counts.replay import LONGEST_ANSWER, SPARE_READS, Answer, passes_for_longest, recipe_steps, replay
from benchmarks.counts.simulated import count_launches
from benchmarks.graph_breaks import count_graph_breaks
from tests.support.modeling.shapes import save_zeros
from tests.support.simulated_gpu.process import simulator, unavailable_because
from workers.rollout.native.scheduling.drafts import Drafter


def print_admission(_: argparse.Namespace) -> None:
    for median, label in [(300, "log-normal lengths"), (None, f"every answer {LONGEST_ANSWER:,} tokens")]:
        for step, (counts, prompt_tokens) in enumerate(recipe_steps(median, steps=2), 1):
            print(
                f"GSM8K recipe, {label}, rollout {step}: {counts.steps_with_prefill} of {counts.steps:,} steps carry a "
                f"prefill, {counts.prefilled_tokens / prompt_tokens:.2f} times the prompts' tokens are prefilled, "
                f"{counts.preemptions} preemptions"
            )


def print_launches(_: argparse.Namespace) -> None:
    if reason := unavailable_because():
        print(f"Host synchronisations: not counted, since {reason}")
        return
    with tempfile.TemporaryDirectory() as folder, simulator() as simulate:
        launches = simulate(count_launches, save_zeros(Path(folder), "qwen2.5-0.5b", num_hidden_layers=2))
    print(
        f"Simulated GPU, the most in any of {launches.steps} steps ({launches.steps_with_prefill} with a prefill): "
        f"{launches.synchronisations} host synchronisations, {launches.copy_kernels} kernel for page copies, "
        f"{launches.operations_beside_the_graph} operations beside the graph when nothing is prefilled"
    )


def print_host_time(arguments: argparse.Namespace) -> None:
    def measure(checkout: Path) -> float:
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        return float(subprocess.check_output([sys.executable, host_time.__file__], env=environment).split()[-1])

    ours = measure(Path(__file__).parents[2])
    line = f"Host time in a decode step at {host_time.ROWS:,} rows: {ours:.2f} ms"
    if arguments.baseline:
        theirs = measure(arguments.baseline)
        line += f", which is {ours / theirs:.2f} of the baseline's {theirs:.2f} ms"
    print(line)


def print_graph_breaks(_: argparse.Namespace) -> None:
    for model_type in ("qwen2", "qwen3"):
        generating = count_graph_breaks(model_type)
        training = count_graph_breaks(model_type, trains=True)
        print(f"Graph breaks in a {model_type} layer: {generating} when generating, {training} when training")


def print_drafts(arguments: argparse.Namespace) -> None:
    if arguments.answers:
        _print_passes(arguments.answers.name, answers.read_groups(arguments.answers, arguments.model))
    if arguments.questions:
        groups = answers.sample_groups(arguments.questions, arguments.model, arguments.prompts)
        _print_passes(f"{arguments.model} on {arguments.questions.name}", groups)
    if not arguments.answers and not arguments.questions:
        print("Drafts: not counted, since neither --answers nor --questions is given")


def _print_passes(source: str, groups: list[list[Answer]]) -> None:
    everything = list(chain(*groups))
    tokens = sum(len(answer.token_ids) for answer in everything)
    print(f"Drafts for {source}: {len(everything)} answers in {len(groups)} groups, {tokens:,} tokens")
    plain = replay(everything).steps
    for mode, spare_reads in [("true", None), ("automatic", SPARE_READS)]:
        passes, lengths = zip(*(passes_for_longest(group, Drafter(spare_reads)) for group in groups), strict=True)
        print(
            f"  {mode}: {sum(passes) / sum(lengths):.2f} passes a token for a group's longest answer with the others "
            f"finished. All answers together take {replay(everything, Drafter(spare_reads)).steps:,} passes, "
            f"against {plain:,} without drafts"
        )


PARTS = {
    "admission": print_admission,
    "launches": print_launches,
    "host-time": print_host_time,
    "graph-breaks": print_graph_breaks,
    "drafts": print_drafts,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counts", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--baseline", type=Path, help="another checkout, whose host time is measured too")
    parser.add_argument("--answers", type=Path, help="JSON lines with `problem` and `response`, to replay with drafts")
    parser.add_argument("--questions", type=Path, help="JSON lines with `question`, for the model to answer")
    parser.add_argument("--prompts", type=int, default=6, help=f"how many questions get {answers.SAMPLES} answers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="it also tokenises --answers")
    arguments = parser.parse_args()
    if arguments.baseline and not (arguments.baseline / "workers" / "rollout" / "native").is_dir():
        parser.error(f"--baseline {arguments.baseline} is not a checkout of this project")
    if arguments.prompts < 1:
        parser.error("--prompts must be at least 1")
    for part in arguments.only:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
