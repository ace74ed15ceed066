"""`make install` with a stand-in for nvidia-smi, and one for pip that records its arguments."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIN = re.search(r"^torch==\S+", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[0]
FROM_PYPI = "install -c constraints.txt torch"
CUDA_12 = f"install -c constraints.txt {PIN}+cu126 --extra-index-url https://download.pytorch.org/whl/cu126"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def machine(driver, *capabilities):
    """The body of an nvidia-smi. Without capabilities, it is too old to know that field."""
    versions = f"printf '%s\\n' {' '.join([driver] * max(len(capabilities), 1))}"
    listing = f"printf '%s\\n' {' '.join(capabilities)}" if capabilities else "echo 'not a valid field'; exit 2"
    return f'case "$1" in --query-gpu=driver_version) {versions};; --query-gpu=compute_cap) {listing};; esac'


def install(folder, nvidia_smi, *variables):
    """Returns make's result and pip's calls."""
    calls = folder / "pip_calls"
    calls.touch()
    write_script(folder / "venv/bin/pip", f'echo "$@" >> {calls}')
    tools = folder / "tools"
    tools.mkdir()
    for name in ("make", "cat", "echo", "touch"):
        (tools / name).symlink_to(shutil.which(name))
    if nvidia_smi is not None:
        write_script(tools / "nvidia-smi", nvidia_smi)
    command = ["make", "install", f"VENV={folder}/venv", f"PYTHON={sys.executable}", *variables]
    result = subprocess.run(command, cwd=ROOT, env={"PATH": str(tools)}, capture_output=True, text=True)
    return result, calls.read_text().splitlines()


@pytest.mark.parametrize(
    ("nvidia_smi", "torch_call"),
    [
        pytest.param(None, FROM_PYPI, id="no nvidia-smi"),
        pytest.param("echo 'NVIDIA-SMI has failed'; exit 9", FROM_PYPI, id="no driver"),
        pytest.param(machine("580.65.06", "9.0", "9.0"), FROM_PYPI, id="H100 on 580"),
        pytest.param(machine("590.44", "6.1", "12.0"), FROM_PYPI, id="Blackwell beside an old display GPU"),
        pytest.param(machine("575.57.08", "9.0"), CUDA_12, id="H100 on 575"),
        pytest.param(machine("525.60.13", "8.0"), CUDA_12, id="A100 on 525"),
        pytest.param(machine("580.65.06", "7.0"), CUDA_12, id="V100 on 580"),
    ],
)
def test_the_torch_build_suits_the_driver_and_the_gpus(tmp_path, nvidia_smi, torch_call):
    result, calls = install(tmp_path, nvidia_smi)
    assert result.returncode == 0, result.stderr
    assert calls == [torch_call, "install -c constraints.txt -e .[dev]"]
    assert ("cu126 build instead" in result.stderr) == (torch_call == CUDA_12)


@pytest.mark.parametrize(
    ("nvidia_smi", "engine", "cause"),
    [
        (machine("470.256.02"), "native", "driver 470 is too old"),
        (machine("570.133.20", "10.0"), "native", "needs NVIDIA driver 580 or later, and this machine has 570"),
        (machine("580.65.06", "6.1"), "native", "Triton needs 7.0"),
        (machine("550.54.15", "9.0"), "vllm", "vllm wheel is built for CUDA 13. CUDA 13 needs NVIDIA driver 580"),
        (machine("580.65.06", "7.0"), "sglang", "sglang wheel is built for CUDA 13. CUDA 13 has no kernels"),
    ],
    ids=["old driver", "Blackwell on 570", "Pascal", "vllm on 550", "sglang on V100"],
)
def test_an_install_that_cannot_work_stops_before_the_download(tmp_path, nvidia_smi, engine, cause):
    result, calls = install(tmp_path, nvidia_smi, f"ENGINE={engine}")
    assert result.returncode != 0
    assert cause in result.stderr and "TORCH_BUILD=" in result.stderr
    assert calls == []
    assert not list(tmp_path.glob("venv/.installed*"))


@pytest.mark.parametrize(
    ("nvidia_smi", "variables", "torch_call"),
    [
        (machine("580.65.06", "9.0"), ["ENGINE=sglang"], "install -c constraints/sglang.txt torch"),
        (machine("535.54", "9.0"), ["ENGINE=vllm", "TORCH_BUILD=pypi"], "install -c constraints/vllm.txt torch"),
        (None, ["TORCH_BUILD=cu126"], CUDA_12),
    ],
    ids=["an engine on 580", "pypi on an old driver", "cu126 with no driver"],
)
def test_engines_and_named_builds_install(tmp_path, nvidia_smi, variables, torch_call):
    result, calls = install(tmp_path, nvidia_smi, *variables)
    assert result.returncode == 0, result.stderr
    assert calls[0] == torch_call
