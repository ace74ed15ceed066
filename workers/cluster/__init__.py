"""The single controller: one driver calls groups of workers on Ray."""

import os

# Ray reads these when it is imported. Despite its name, the second keeps a local Ray on loopback on Linux too.
if os.environ.get("RAY_ADDRESS", "local") in ("", "local"):
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Otherwise a thread that is still running after Ray has shut down would start a new Ray.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
