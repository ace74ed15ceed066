"""Runs a function in a process whose CPU build of torch accepts fake CUDA tensors."""

import hashlib
import importlib
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from rlcore.errors import UserError

_SOURCE = Path(__file__).with_name("shim.cpp")


class SimulationFailed(Exception):
    pass


def unavailable_because():
    if torch.version.cuda is not None:
        return "the simulated GPU needs a CPU build of torch"
    return None if shutil.which("g++") else "the simulated GPU needs g++"


def build_shim():
    """Once for each environment, version of torch and source."""
    digest = hashlib.sha256(torch.__version__.encode() + _SOURCE.read_bytes()).hexdigest()[:16]
    library = Path(sys.prefix) / f"simulated_gpu_{digest}.so"
    if not library.exists():
        root = Path(torch.__file__).parent
        draft = library.with_suffix(f".{os.getpid()}")
        compiling = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", _SOURCE, "-o", draft]
        linking = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-Wl,--no-as-needed", "-lc10", "-ltorch_cpu"]
        subprocess.run([*compiling, *linking], check=True)
        draft.rename(library)
    return library


@contextmanager
def simulator():
    """Yields `simulate(function, *arguments)`. One process imports everything, and each call gets a fork of it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:
        with mock.patch.dict(os.environ, LD_PRELOAD=str(build_shim()), OMP_NUM_THREADS="1"):
            parent.submit(_import_workers).result()
        yield lambda function, *arguments: parent.submit(_in_a_fork, function, *arguments).result()


def _import_workers():
    for module in ("peft", "tests.support.simulated_gpu.step"):
        importlib.import_module(module)


def _in_a_fork(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_with_plain_errors, function, *arguments).result()


def _with_plain_errors(function, *arguments):
    """Some of torch's errors hold objects that cannot be sent to another process."""
    try:
        return function(*arguments)
    except UserError:
        raise
    except Exception as error:
        raise SimulationFailed(f"{type(error).__name__}: {error}") from error
