"""What a program sees in bubblewrap: this Python, the system's libraries and a few packages, all read-only.

Python is mounted at a fixed path, since its real one may be in the user's home or project. There is no `/proc`, which
would show the host's paths, memory and kernel arguments.
"""

import importlib.util
import os
import sys
from functools import cache
from pathlib import Path

PYTHON = "/python/bin/python3"
SCRATCH = "/tmp"  # the only place where a program can write
# The rest of site-packages stays hidden: it may hold the user's own code, data and the addresses of private indexes.
PACKAGES = ("numpy", "scipy", "sympy", "mpmath", "networkx", "sortedcontainers")

ENVIRONMENT = {
    "HOME": SCRATCH,
    "PATH": "/python/bin",
    "LD_LIBRARY_PATH": "/python/lib:/python/lib64",
    "PYTHONHOME": "/python",
    "PYTHONPATH": "/packages",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    # Each thread of these libraries, and each arena of malloc, would take address space from the memory limit.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}

_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


@cache
def mount_arguments() -> tuple[str, ...]:
    """Returns bubblewrap's arguments for the file system, apart from the program and the scratch folder."""
    executable = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    arguments = ["--ro-bind", executable, PYTHON, "--symlink", "python3", PYTHON.removesuffix("3")]
    for name in sorted({"lib", sys.platlibdir}):
        arguments += _library_folder(Path(sys.base_prefix, name), f"/python/{name}")
    for folder in _SYSTEM_LIBRARIES:
        arguments += _library_folder(Path(folder), folder)
    for name in PACKAGES:
        arguments += _package(name)
    for device in _DEVICES:
        arguments += ["--dev-bind", device, device]
    arguments += ["--symlink", SCRATCH, "/dev/shm"]
    # Bubblewrap would make the parents of a mount point private to the user who sets the sandbox up.
    parents = [word for folder in ("/python/bin", "/packages", "/usr", "/dev") for word in ("--dir", folder)]
    return (*parents, *arguments)


def _library_folder(source: Path, destination: str) -> list[str]:
    """Mounts a folder of libraries, and covers the packages and the user's folders that lie inside it."""
    if not source.is_dir():
        return []
    source = source.resolve()
    candidates = [*source.glob("python*/*-packages"), Path.cwd(), Path(os.path.expanduser("~")), Path(sys.prefix)]
    private = {folder.resolve() for folder in candidates if os.path.isdir(folder)}
    inside = {folder for folder in private if source in folder.parents}
    arguments = ["--ro-bind", str(source), destination]
    for folder in sorted(inside):
        if inside.isdisjoint(folder.parents):
            cover = f"{destination}/{folder.relative_to(source)}"
            arguments += ["--tmpfs", cover, "--remount-ro", cover]
    return arguments


def _package(name: str) -> list[str]:
    """Mounts an installed package, with the folder in which its wheel keeps shared libraries."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return []
    packages = Path(spec.origin).parent.parent
    if not packages.name.endswith("-packages"):  # it is the user's own module or checkout
        return []
    folders = [folder for folder in (packages / name, packages / f"{name}.libs") if folder.is_dir()]
    return [word for folder in folders for word in ("--ro-bind", str(folder), f"/packages/{folder.name}")]
