"""Prints the pip arguments that install a torch build for this machine's NVIDIA driver and GPUs.

`make install` runs this before it downloads anything, so it uses only the standard library.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

PYTORCH_INDEX = "https://download.pytorch.org/whl"
DEFAULT_BUILD = "pypi"  # whatever pip's own index has, which on PyPI is a CUDA 13 build
CUDA_12_BUILD = "cu126"  # PyTorch publishes it up to torch 2.14

# The oldest driver for each major version of CUDA.
CUDA_13_DRIVER = 580
CUDA_12_DRIVER = 525

# Compute capabilities.
OLDEST_FOR_TRITON = 7.0
OLDEST_FOR_CUDA_13 = 7.5
NEWEST_FOR_CUDA_12 = 9.0


class NoSuitableBuild(Exception):
    """The message gives the cause and the remedy."""


def query_gpus(field: str) -> list[float]:
    """A numeric field of nvidia-smi for each GPU, up to its second dot. The list is empty if there is no driver."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [float(number) for number in re.findall(r"^\d+\.\d+", output, re.MULTILINE)]


def choose_build(driver: int, capabilities: list[float], engine: str) -> str:
    """`capabilities` is empty if the driver does not report them. `engine` is empty for the native engine."""
    if driver < CUDA_12_DRIVER:
        raise NoSuitableBuild(f"NVIDIA driver {driver} is too old for torch. Upgrade it to {CUDA_13_DRIVER} or later.")

    # An old GPU that only drives a display must not decide the build for the others.
    usable = [capability for capability in capabilities if capability >= OLDEST_FOR_TRITON]
    if capabilities and not usable:
        raise NoSuitableBuild(
            f"This machine's GPU has compute capability {max(capabilities)}, "
            f"and Triton needs {OLDEST_FOR_TRITON} or later."
        )

    if any(capability < OLDEST_FOR_CUDA_13 for capability in usable):
        obstacle = f"CUDA 13 has no kernels for this machine's GPU of compute capability {min(usable)}"
    elif driver < CUDA_13_DRIVER:
        obstacle = f"CUDA 13 needs NVIDIA driver {CUDA_13_DRIVER} or later, and this machine has {driver}"
    else:
        return DEFAULT_BUILD

    if engine:
        raise NoSuitableBuild(
            f"The {engine} wheel is built for CUDA 13. {obstacle}.\nWithout ENGINE, you get the native engine."
        )
    if any(capability > NEWEST_FOR_CUDA_12 for capability in usable):
        raise NoSuitableBuild(f"A GPU of compute capability {max(usable)} needs torch's CUDA 13 build. {obstacle}.")
    print(f"{obstacle}. Installing torch's {CUDA_12_BUILD} build instead.", file=sys.stderr)
    return CUDA_12_BUILD


def detect_build(engine: str) -> str:
    drivers = query_gpus("driver_version")
    if not drivers:
        return DEFAULT_BUILD
    # This is a query of its own, because an old driver does not know the field and fails the whole query.
    capabilities = query_gpus("compute_cap")
    return choose_build(int(drivers[0]), capabilities, engine)


def pip_arguments(build: str, constraints: Path) -> str:
    if build == DEFAULT_BUILD:
        return "torch"
    (pin,) = re.findall(r"^torch==\S+", constraints.read_text(), re.MULTILINE)
    # With the build in the version, pip fails if it cannot reach this index, and does not fall back to CUDA 13.
    return f"{pin}+{build} --extra-index-url {PYTORCH_INDEX}/{build}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("constraints", type=Path, help="the file that pins torch's version")
    parser.add_argument("--engine", default="", help="vllm or sglang, if one is installed too")
    parser.add_argument("--build", default="", help=f"skips the check: {DEFAULT_BUILD}, cpu, cu126 and so on")
    options = parser.parse_args()
    try:
        build = options.build or detect_build(options.engine)
    except NoSuitableBuild as error:
        sys.exit(
            f"{error}\nNothing was downloaded. To install anyway, add TORCH_BUILD={DEFAULT_BUILD} for the CUDA 13 "
            "build, or TORCH_BUILD=cpu to train on the CPU. See Devices in docs/running.md."
        )
    print(pip_arguments(build, options.constraints))


if __name__ == "__main__":
    main()
