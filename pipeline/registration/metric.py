"""The interface between metrics and optimizers."""

from typing import Protocol

import numpy as np

from pipeline.core.transforms import RigidTransform


class Metric(Protocol):
    """A log-likelihood, to be maximized, of where constant sample points lie in the moving image."""

    points_mm: np.ndarray  # (n, 3) float32, in fixed-image LPS coordinates

    def get_value_and_derivative(self, displaced_mm: np.ndarray, rigid: RigidTransform) -> tuple[float, np.ndarray]:
        """Return the log-likelihood that `points_mm` map to `rigid(displaced_mm)`, and its (n, 3) gradient.

        The gradient is taken with respect to `displaced_mm`.
        """
        ...
