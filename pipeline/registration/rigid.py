"""Local optimization of a rigid transform."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize
from scipy.spatial.transform import Rotation

from pipeline.core.transforms import RigidTransform
from pipeline.registration.metric import Metric

DEFAULT_ROTATION_SCALE_MM = 60.0
_LBFGS_OPTIONS = {"maxls": 4, "ftol": 1e-6}


def _create_moment_matrix(points_mm: np.ndarray, center_mm: np.ndarray) -> np.ndarray:
    """Return the (4, n) matrix whose product with point gradients is their sum and their first moments."""
    centered_points = points_mm - center_mm
    return np.vstack([np.ones(len(points_mm)), centered_points.T]).astype(np.float32)


def optimize_rigid(
    initial: RigidTransform,
    metrics: Sequence[Metric],
    max_evaluations: int,
    *,
    rotation_scale_mm: float = DEFAULT_ROTATION_SCALE_MM,
) -> RigidTransform:
    """Maximize the sum of `metrics` near `initial`, by L-BFGS.

    The center of rotation is the centroid of the first metric's points. A rotation is parametrized by its arc
    length at the radius `rotation_scale_mm`, to be commensurate with a translation.
    """
    center_mm = metrics[0].points_mm.mean(0, dtype=float)
    moment_matrices = [_create_moment_matrix(metric.points_mm, center_mm) for metric in metrics]

    def create_transform(update: np.ndarray) -> RigidTransform:
        rotation = Rotation.from_rotvec(update[3:] / rotation_scale_mm)
        return initial @ RigidTransform.from_point_pair(center_mm, center_mm + update[:3], rotation)

    def compute_cost_and_gradient(update: np.ndarray) -> tuple[float, np.ndarray]:
        rigid = create_transform(update)
        log_likelihood = 0.0
        moments = np.zeros((4, 3))
        for metric, moment_matrix in zip(metrics, moment_matrices):
            value, point_gradients = metric.get_value_and_derivative(metric.points_mm, rigid)
            log_likelihood += value
            moments += moment_matrix @ point_gradients
        translation_gradient = initial.matrix[:3, :3].T @ rigid.matrix[:3, :3] @ moments[0]
        antisymmetric_moments = moments[1:] - moments[1:].T
        rotation_gradient = antisymmetric_moments[[1, 2, 0], [2, 0, 1]] / rotation_scale_mm
        return -log_likelihood, -np.concatenate([translation_gradient, rotation_gradient])

    options = {"maxfun": max_evaluations, **_LBFGS_OPTIONS}
    result = optimize.minimize(compute_cost_and_gradient, np.zeros(6), jac=True, method="L-BFGS-B", options=options)
    return create_transform(result.x)
