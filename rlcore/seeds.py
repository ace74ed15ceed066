"""Seeds that depend on what is being drawn, and not on where or when."""

import hashlib


def derive_seed(run_seed: int, purpose: str, *position: int) -> int:
    """A 63-bit seed. Any change to an argument gives an unrelated one."""
    digest = hashlib.blake2b(repr((run_seed, purpose, position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
