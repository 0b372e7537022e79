"""Fingerprints of inputs."""

import hashlib
from collections.abc import Iterable


def compute_fingerprint(parts: Iterable[str]) -> str:
    """Hash `parts`, in any order, to 32 hexadecimal digits."""
    return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()[:32]
