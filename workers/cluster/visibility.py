"""Checks that the nodes of a cluster share the run folder and have the models."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray

from rlcore.errors import UserError, WorkersLost, first_line
from workers.cluster.pool import ResourcePool


def check_nodes(pool: ResourcePool, run_folder: Path, models: Mapping[str, str]) -> None:
    """`models` has each local folder by its setting."""
    look: Any = ray.remote(_look)
    with tempfile.NamedTemporaryFile(dir=run_folder, prefix=".seen-") as token:
        nodes = range(0, pool.devices.workers, pool.devices.per_node)
        places = [pool.actor_options(rank) | {"num_gpus": 0} for rank in nodes]
        try:
            faults = ray.get([look.options(**place).remote(token.name, dict(models)) for place in places])
        except ray.exceptions.RayError as error:
            raise WorkersLost(f"a node did not run its check: {first_line(error)}") from error
    if any(faults):
        raise UserError("\n".join(fault for of_node in faults for fault in of_node))


def _look(token: str, models: dict[str, str]) -> list[str]:
    node, folder = f"The node {ray.util.get_node_ip_address()}", os.path.dirname(token)
    faults = [
        f"{node} has no model at {path}. Put {key} on storage that every node mounts, or copy it to each."
        for key, path in models.items()
        if not os.path.isdir(path)
    ]
    if not os.path.exists(token):
        faults.append(
            f"{node} does not see the run folder {folder}, and every worker writes its part of a checkpoint there. "
            "Put trainer.default_local_dir on storage that every node mounts."
        )
    elif not os.access(folder, os.W_OK):
        faults.append(f"{node} cannot write to the run folder {folder}.")
    return faults
