"""Overrides the Ray settings that do not suit a worker or an engine."""

import os


def ray_variables() -> dict[str, str]:
    """Environment variables for an actor's `runtime_env`.

    Ray applies them before the actor's process starts, and they take precedence over the node's and the job's.
    So they work the same on a cluster that the run joins as on a Ray that it starts.
    """
    return {
        # By default Ray runs an actor at nice 15, where the reward processes would starve the decode loop.
        # The actor cannot undo that itself, because lowering a nice value needs privileges.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
        # A worker uses cuda:0, so Ray must narrow CUDA_VISIBLE_DEVICES to the GPU that it has reserved.
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0",
    }
