"""Says when two questions are the same."""

import hashlib
import unicodedata


def fingerprint(text: str, seed: int = 0) -> bytes:
    """Equal for texts that differ only in case or spacing. Sorting by it is a shuffle that the seed picks."""
    plain = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return hashlib.blake2b(f"{seed} {plain}".encode(), digest_size=12).digest()
