"""Operations on arrays of 3D vectors."""

import numpy as np


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    """Compute the Euclidean norm along the last axis: (..., 3) to (...)."""
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def create_sphere_directions(count: int) -> np.ndarray:
    """Create (count, 3) unit vectors that cover the sphere uniformly (a Fibonacci lattice)."""
    z = 1 - (2 * np.arange(count) + 1) / count
    azimuth = np.arange(count) * np.pi * (3 - np.sqrt(5))
    radius = np.sqrt(1 - z**2)
    return np.stack([radius * np.cos(azimuth), radius * np.sin(azimuth), z], axis=-1)
