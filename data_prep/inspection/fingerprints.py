"""Says when two questions are the same."""

import hashlib
import unicodedata


def fingerprint(text: str, seed: int = 0) -> bytes:
    """Hashes a text, ignoring case and spacing. Sorting by the hash gives a shuffle that depends on `seed`."""
    plain = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return hashlib.blake2b(f"{seed} {plain}".encode(), digest_size=12).digest()
