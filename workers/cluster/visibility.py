"""Checks that the nodes of a cluster share the run folder and have the models."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import ray

from rlcore.errors import UserError, WorkersLost, first_line
from workers.cluster.pool import ResourcePool


def check_nodes(pool: ResourcePool, run_folder: Path | None, models: Mapping[str, str]) -> None:
    """Runs the check on every node. `models` maps a setting to the local model folder that it names."""
    look: Any = ray.remote(_look)
    with tempfile.NamedTemporaryFile(dir=run_folder, prefix=".seen-") if run_folder else nullcontext() as file:
        marker = file.name if file else None
        nodes = range(0, pool.devices.workers, pool.devices.per_node)
        placements = [pool.actor_options(rank) | {"num_gpus": 0} for rank in nodes]
        try:
            errors = ray.get([look.options(**placement).remote(marker, dict(models)) for placement in placements])
        except ray.exceptions.RayError as error:
            raise WorkersLost(f"a node did not run its check: {first_line(error)}") from error
    if any(errors):
        raise UserError("\n".join(line for node_errors in errors for line in node_errors))


def _look(marker: str | None, models: dict[str, str]) -> list[str]:
    """Lists what this node cannot access. `marker` is a file that the driver has put in the run folder."""
    node = f"The node {ray.util.get_node_ip_address()}"
    errors = [
        f"{node} has no model at {path}. Put {key} on storage that every node mounts, or copy it to each."
        for key, path in models.items()
        if not os.path.isdir(path)
    ]
    if marker is None:
        return errors
    folder = os.path.dirname(marker)
    if not os.path.exists(marker):
        errors.append(
            f"{node} does not see the run folder {folder}, and every worker writes its part of a checkpoint there. "
            "Put trainer.default_local_dir on storage that every node mounts."
        )
    elif not os.access(folder, os.W_OK):
        errors.append(f"{node} cannot write to the run folder {folder}.")
    return errors
