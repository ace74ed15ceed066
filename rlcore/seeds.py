"""Seeds that depend on what is being drawn, and not on where or when."""

import hashlib
import random


def derive_seed(run_seed: int, purpose: str, *position: int) -> int:
    """A 63-bit seed. Any change to an argument gives an unrelated one."""
    digest = hashlib.blake2b(repr((run_seed, purpose, position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def seed_globals(seed: int) -> None:
    """For a plugin that draws from the global generators. Seeded at each step, they have no state to save."""
    import numpy as np  # a dry run imports this module, and must stay quick
    import torch

    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
