"""The parts of the check, and which tests belong to each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks.check_gpu.machine import Machine, Requirements

_LARGE_GPU = Requirements(memory_gib=70, bfloat16=True)  # an 80 GB GPU, which is what these parts are sized for
_ENGINES = ("vllm", "sglang")


@dataclass(frozen=True)
class Part:
    """A part runs a script from `benchmarks`, or without one, the tests that `part_of_test` assigns to it."""

    description: str
    script: str | None = None
    arguments: Mapping[str, str] = field(default_factory=dict)  # the script's, for "cuda" and for "cpu"
    requirements: Requirements = field(default_factory=Requirements)
    one_of_packages: tuple[str, ...] = ()
    checks_correctness: bool = True  # otherwise its result never changes the exit status

    def skip_reason(self, machine: Machine, device: str) -> str | None:
        if device == "cuda":
            reason = self.requirements.skip_reason(machine.gpus)
            if reason:
                return reason
        if self.one_of_packages and not any(machine.versions[package] for package in self.one_of_packages):
            return f"needs {' or '.join(self.one_of_packages)} to be installed"
        return None


_TIMED_ON_GPU = "--ignore-targets --workloads uniform --shapes qwen3-1.7b"
_TIMED_ON_CPU = "--ignore-targets --workloads small --shapes small"

# They run in this order, so that a broken kernel is reported before the whole runs that it would break.
PARTS = {
    "kernels": Part("The Triton kernels, FlashAttention and the compiled layers, against plain torch"),
    "native-engine": Part("The native engine's samples, CUDA graphs and engine contract"),
    "workers": Part("The other tests of workers: bfloat16, LoRA, images and memory"),
    "steps": Part("GRPO and PPO steps, against a plain transformers loop"),
    "offload": Part("Runs with offload, and memory over several steps"),
    "other-tests": Part("Any GPU test that no other part has"),
    "two-gpus": Part("A step, a resume and a pipeline on two GPUs", requirements=Requirements(count=2)),
    "engine-contract": Part("The engine contract on vLLM or SGLang", one_of_packages=_ENGINES),
    "engine-runs": Part("Whole runs on vLLM or SGLang", one_of_packages=_ENGINES),
    "learning": Part("A small model whose held-out reward must rise by 0.5", script="benchmarks.from_scratch"),
    "recipe": Part(
        "Three steps of the GSM8K recipe on a random model of Qwen3-1.7B's shape",
        script="benchmarks.recipe",
        requirements=_LARGE_GPU,
    ),
    "speed": Part(
        "The uniform workload beside its roofline and its targets",
        script="benchmarks.step",
        arguments={"cuda": f"{_TIMED_ON_GPU} --peers", "cpu": f"{_TIMED_ON_CPU} --peers"},
        requirements=_LARGE_GPU,
    ),
    "trl": Part(
        "One step of that workload beside TRL",
        script="benchmarks.step",
        arguments={
            "cuda": f"{_TIMED_ON_GPU} --steps 1 --peers trl --trl-tries no-recomputation",
            "cpu": f"{_TIMED_ON_CPU} --steps 1 --peers trl --trl-tries",
        },
        requirements=_LARGE_GPU,
        one_of_packages=("trl",),
        checks_correctness=False,
    ),
}

# The first prefix that matches a test's path decides.
_PART_BY_PATH = {
    "tests/workers/rollout/test_kernels.py": "kernels",
    "tests/workers/model/test_model.py": "kernels",
    "tests/workers/model/test_compiling.py": "kernels",
    "tests/workers/model/test_policy_head.py": "kernels",
    "tests/workers/rollout/test_native_engine.py": "native-engine",
    "tests/workers/rollout/test_native_drafts.py": "native-engine",
    "tests/workers/rollout/test_native_hybrid.py": "native-engine",
    "tests/workers/rollout/test_contract.py": "native-engine",
    "tests/workers/": "workers",
    "tests/trainer/test_run.py": "steps",
    "tests/trainer/update/test_estimators.py": "steps",
    "tests/trainer/test_offload.py": "offload",
}


def part_of_test(test_id: str, markers: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Returns the one part that runs a test, or None. `markers` has each marker's keyword arguments, by its name.

    Every test marked `gpu` has a part. So do the engine tests that are not slow, which use a GPU where there is one.
    """
    is_engine_test = "contract" in markers or "engines" in markers
    if "gpu" not in markers and (not is_engine_test or "slow" in markers):
        return None
    if "engines" in markers:
        return "engine-contract" if "contract" in markers else "engine-runs"
    if markers.get("gpu", {}).get("count", 1) > 1:
        return "two-gpus"
    for prefix, part in _PART_BY_PATH.items():
        if test_id.startswith(prefix):
            return part
    return "other-tests"
