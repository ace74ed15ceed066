"""python -m tests.support.simulated_gpu.launch GIB ARGS: `trainer.main`, with Ray and one worker on a simulated GPU."""

import os
import sys

import trainer.main
import workers.cluster.devices
import workers.cluster.group
import workers.cluster.host
from tests.support.simulated_gpu import runtime
from tests.support.simulated_gpu.device import CUDA
from tests.support.simulated_gpu.process import build_shim
from tests.support.simulated_gpu.step import replace_measurements
from trainer.estimation.gpus import CONTEXT_BYTES
from workers.memory.device import GIB


class SimulatedHost(workers.cluster.host.Host):
    async def start(self, *arguments):
        def install():
            runtime.install(int(float(os.environ["SIMULATED_GIB"]) * GIB), CONTEXT_BYTES, workers=1).__enter__()
            replace_measurements(host_gib=1024)
            workers.cluster.host.open_device = lambda _: CUDA

        await self._on_device(install)
        return await super().start(*arguments)

    def _join_ranks(self, *_):
        """The simulation has made its own process group."""


def main():
    variables = {"SIMULATED_GIB": sys.argv.pop(1), "LD_PRELOAD": str(build_shim())}
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 1}'
    workers.cluster.devices.usable_local_gpus = lambda required: 1
    workers.cluster.group.allocator_variables = lambda _: variables
    workers.cluster.group.Host = SimulatedHost
    trainer.main.main()


if __name__ == "__main__":
    main()
