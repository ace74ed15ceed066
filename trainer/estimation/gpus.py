"""The GPUs that the estimate knows by name."""

import re
from dataclasses import dataclass, replace

from rlcore.errors import UserError, suggest
from rlcore.roofline import Rates
from workers.memory.device import GIB

# An estimate of the CUDA context and NCCL's buffers. A real run measures them.
CONTEXT_BYTES = GIB
_LARGEST_GIB = 1024  # above any GPU, and below the model numbers that might be taken for a size


@dataclass(frozen=True)
class Gpu:
    """The rates are the makers' nominal ones."""

    name: str
    gib: float  # as CUDA reports it, which is a little less than the name says
    tflops: float  # of dense matmuls in bfloat16, or in float32 without `native_bfloat16`
    memory_gb_s: float
    peer_gb_s: float  # to another GPU of the node, one way: NVLink, or else PCIe
    host_gb_s: float  # over PCIe, one way
    native_bfloat16: bool = True
    speed_of: str | None = None  # for a GPU that is given by its size: the one whose rates stand in

    @property
    def rates(self) -> Rates:
        return Rates(flops=self.tflops * 1e12, bandwidth=self.memory_gb_s * 1e9)


# A name without a size means the first that matches it.
GPUS = (
    Gpu("H100-80GB", 79.1, 989, 3350, 450, 64),
    Gpu("H100-PCIe", 79.1, 756, 2000, 64, 64),
    Gpu("H100-NVL", 93.0, 835, 3900, 64, 64),
    Gpu("H800-80GB", 79.1, 989, 3350, 200, 64),
    Gpu("H200", 139.7, 989, 4800, 450, 64),
    Gpu("H200-NVL", 139.7, 835, 4800, 64, 64),
    Gpu("H20", 95.0, 148, 4000, 450, 64),
    Gpu("B200", 178.3, 2250, 8000, 900, 64),
    Gpu("A100-80GB", 79.1, 312, 2039, 300, 32),
    Gpu("A100-40GB", 39.4, 312, 1555, 300, 32),
    Gpu("A800-80GB", 79.1, 312, 2039, 200, 32),
    Gpu("L40S", 44.3, 362, 864, 32, 32),
    Gpu("L40", 44.3, 181, 864, 32, 32),
    Gpu("A40", 44.3, 150, 696, 32, 32),
    Gpu("L4", 22.0, 121, 300, 32, 32),
    Gpu("A10", 22.0, 125, 600, 32, 32),
    Gpu("A10G", 22.0, 70, 600, 32, 32),
    Gpu("RTX-PRO-6000", 94.9, 500, 1792, 64, 64),
    Gpu("RTX-6000-Ada", 47.4, 364, 960, 32, 32),
    Gpu("RTX-A6000", 47.4, 155, 768, 32, 32),
    Gpu("RTX-A5000", 23.6, 111, 768, 32, 32),
    Gpu("RTX-5090", 31.3, 210, 1792, 64, 64),
    Gpu("RTX-4090", 23.5, 165, 1008, 32, 32),
    Gpu("RTX-4080", 15.6, 97, 717, 32, 32),
    Gpu("RTX-3090", 23.5, 71, 936, 32, 32),
    Gpu("V100-32GB", 31.7, 15.7, 900, 150, 16, native_bfloat16=False),
    Gpu("V100-16GB", 15.7, 15.7, 900, 150, 16, native_bfloat16=False),
    Gpu("T4", 14.5, 8.1, 320, 16, 16, native_bfloat16=False),
)
# One of each common size, smallest first.
TYPICAL = ("RTX-4090", "RTX-5090", "A100-40GB", "L40S", "H100-80GB", "H200", "B200")
# Parts of the names that nvidia-smi prints, which do not tell these GPUs apart.
_FILLER = re.compile(r"nvidia|geforce|tesla|rtx|generation|blackwell|server|workstation|edition|sxm\d?|hbm\de?|gb")
_SIZES = {"16", "32", "40", "80"}


def find_gpu(name_or_gib: str) -> Gpu:
    """Takes a size in GiB, one of the names here, or a name as nvidia-smi prints it."""
    words = _words(name_or_gib)
    for wanted in (words, words - {"pcie"}):
        for gpu in GPUS:
            if wanted in (_words(gpu.name), _words(gpu.name) - _SIZES):
                return gpu
    try:
        gib = float(re.sub(r"\s*gi?b$", "", name_or_gib.strip().lower()))
    except ValueError:
        names = [gpu.name for gpu in GPUS]
        nearest_name = suggest(name_or_gib.upper(), names, likeness=0.75)
        raise UserError(
            f"--gpu {name_or_gib} is not a GPU that is known here.{nearest_name}\n"
            f"Give its memory in GiB, or one of {', '.join(names)}. trainer.n_gpus_per_node sets how many."
        ) from None
    if not CONTEXT_BYTES / GIB < gib <= _LARGEST_GIB:
        raise UserError(
            f"--gpu {name_or_gib} is neither a GPU that is known here nor a size between 1 and {_LARGEST_GIB} GiB.\n"
            "Give the GPU's memory in GiB."
        )
    nearest = min(map(find_gpu, TYPICAL), key=lambda gpu: abs(gpu.gib - gib))
    return replace(nearest, name=f"{gib:g} GiB GPU", gib=gib, speed_of=nearest.name)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", _FILLER.sub(" ", name.lower())))
