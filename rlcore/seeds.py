"""Derives seeds from what they are for, so that they do not depend on the process or on the order of calls."""

import hashlib
import random


def derive_seed(run_seed: int, purpose: str, *position: int) -> int:
    """Hashes the arguments to a 63-bit seed. Changing any argument gives an unrelated seed."""
    digest = hashlib.blake2b(repr((run_seed, purpose, position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def seed_globals(seed: int) -> None:
    """Seeds the global generators, which plugins may use. They are reseeded each step, so no state is saved."""
    import numpy as np  # a dry run imports this module, and must stay quick
    import torch

    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
