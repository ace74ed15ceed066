"""Overrides the Ray settings that do not suit a driver, a worker or an engine. It does not import Ray."""

import os

# A Ray that starts with these listens on loopback alone, and sends no usage reports. Despite its name, the second acts
# on Linux too.
PRIVATE_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def cluster_address() -> str | None:
    """The address of the Ray cluster to join, or None if the run starts its own."""
    address = os.environ.get("RAY_ADDRESS", "local")
    return None if address in ("", "local") else address


def driver_variables() -> dict[str, str]:
    """Environment variables that a command sets before it imports Ray. The user's own code inherits them."""
    # Otherwise a thread that is still running after Ray has shut down would start a new Ray.
    variables = {"RAY_ENABLE_AUTO_CONNECT": "0"}
    return variables if cluster_address() else variables | PRIVATE_RAY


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
