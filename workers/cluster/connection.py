"""Starts a local Ray, or joins the cluster at RAY_ADDRESS."""

import logging
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._common.utils import get_default_system_temp_dir
from ray._private import ray_constants, services
from ray._private.node import Node

from rlcore.errors import UserError, first_line
from rlcore.patching import environment_variables, replaced_attribute
from workers.cluster.ray_defaults import PRIVATE_RAY, cluster_address

CONNECT_SECONDS = 10
# Ray would keep an idle process for each core. Our workers set their own variables, so they cannot use those.
_NO_SPARE_PROCESSES = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}


@contextmanager
def connect() -> Iterator[None]:
    """Connects this process to Ray for the block, and shuts Ray down after it. A caller's own Ray is left as it is."""
    if ray.is_initialized():
        yield
        return
    address = cluster_address()
    with ExitStack() as stack:
        if address is None:
            stack.enter_context(_private_ray())
            stack.callback(_start().communicate)
        else:
            _join(address)
        stack.callback(ray.shutdown)
        yield


def is_on_cluster() -> bool:
    """Whether workers may be on other machines: RAY_ADDRESS is set, or the caller's own Ray has several nodes."""
    return bool(cluster_address()) or (ray.is_initialized() and sum(node["Alive"] for node in ray.nodes()) > 1)


@contextmanager
def _private_ray() -> Iterator[None]:
    """Sets `PRIVATE_RAY`, also for a process that imported Ray without it."""
    with (
        environment_variables(**PRIVATE_RAY),
        replaced_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def _start() -> subprocess.Popen[bytes]:
    """Starts a local Ray, and returns a process that cleans up after it.

    That process waits for its standard input to close, which happens even if the driver is killed.
    """
    process_groups: list[int] = []
    popen = services.ConsolePopen

    def in_own_session(*arguments: Any, **options: Any) -> Any:
        """Starts a Ray process outside the driver's process group, so that a signal leaves time to save."""
        process = popen(*arguments, **options, start_new_session=True)
        process_groups.append(process.pid)
        return process

    try:
        # Ray lets every user read its own folder, which has the workers' logs, so that goes inside a private one.
        root = Path(get_default_system_temp_dir()).absolute()
        root.mkdir(parents=True, exist_ok=True)
        private_folder = tempfile.mkdtemp(prefix="ray", dir=root)
        # Ray has no option for either of these. It starts its API server even without a dashboard, and that server
        # queries cloud metadata addresses even with usage reports off. It starts every process through ConsolePopen.
        with (
            replaced_attribute(Node, "start_api_server", lambda *_, **__: None),
            replaced_attribute(services, "ConsolePopen", in_own_session),
        ):
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level=logging.WARNING,
                _temp_dir=f"{private_folder}/r",  # short, since the paths of sockets are limited to 107 bytes
                _system_config=_NO_SPARE_PROCESSES,
            )
    except OSError as error:
        raise UserError(
            f"Cannot start Ray: {first_line(error)}\n"
            "It needs a writable folder with a short path. Set RAY_TMPDIR to one, such as /tmp."
        ) from error
    # After a SIGKILL of the driver, Ray's agents would spin for a minute, trying to reach a server that is gone.
    script = "read _; " + "; ".join(f"kill -9 -{group} 2>/dev/null" for group in process_groups)
    command = ["/bin/sh", "-c", f'{script}; rm -rf -- "$0"', private_folder]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _join(address: str) -> None:
    try:
        # Ray itself retries a dead address for many minutes.
        target = urlsplit(address if "://" in address else f"//{address}")
        if target.port is not None:
            socket.create_connection((target.hostname, target.port), CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.WARNING)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot join a Ray cluster at RAY_ADDRESS={address}: {first_line(error)}\n"
            "Start it with `ray start --head`, or unset RAY_ADDRESS to run on this machine alone."
        ) from error
