"""Guidance by pairs of contours. They constrain regions of low contrast, and never outweigh the images."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from pipeline.core.grid import Grid
from pipeline.core.transforms import RigidTransform, Transform
from pipeline.registration.parameters import ContourParameters
from pipeline.structures.surface import RoiSurfacePair

_MIN_INTERIOR_POINT_COUNT = 10  # for meaningful principal axes
# An ROI that the field of view truncates has a false surface there.
_FIELD_OF_VIEW_MARGIN_MM = 2.0


def _compute_principal_axes(points_mm: np.ndarray) -> Rotation:
    eigenvectors = np.linalg.eigh(np.cov(points_mm.T)).eigenvectors
    return Rotation.from_matrix(eigenvectors * np.sign(np.linalg.det(eigenvectors)))


def get_initial_transforms(pair: RoiSurfacePair) -> list[RigidTransform]:
    """Return the four transforms that align the centroids and principal axes of `pair`, or none for a tiny ROI."""
    fixed_points_mm = pair.fixed.interior_points_mm
    moving_points_mm = pair.moving.interior_points_mm
    if min(len(fixed_points_mm), len(moving_points_mm)) < _MIN_INTERIOR_POINT_COUNT:
        return []
    fixed_axes = _compute_principal_axes(fixed_points_mm)
    moving_axes = _compute_principal_axes(moving_points_mm)
    fixed_centroid_mm = fixed_points_mm.mean(0)
    moving_centroid_mm = moving_points_mm.mean(0)
    return [
        RigidTransform.from_point_pair(fixed_centroid_mm, moving_centroid_mm, moving_axes * flip * fixed_axes.inv())
        for flip in Rotation.create_group("D2")
    ]


class ContourMetric:
    """A `Metric` of the point-to-plane distances from the fixed ROI's surface to the moving ROI's.

    Correspondences are found once, under `transform`. The mean distance is subtracted, since observers differ by
    a uniform margin, and a Cauchy loss limits the influence of outliers.
    """

    def __init__(
        self, points_mm: np.ndarray, pair: RoiSurfacePair, transform: Transform, parameters: ContourParameters
    ) -> None:
        self.points_mm = np.ascontiguousarray(points_mm, np.float32)
        self._parameters = parameters
        self._targets_mm, self._normals = pair.moving.find_nearest_vertices(transform.transform_points(points_mm))

    def get_value_and_derivative(self, displaced_mm: np.ndarray, rigid: RigidTransform) -> tuple[float, np.ndarray]:
        """Return the log-likelihood of the distances, and its (n, 3) gradient with respect to `displaced_mm`."""
        sigma_mm = self._parameters.sigma_mm
        residuals = ((rigid.transform_points(displaced_mm) - self._targets_mm) * self._normals).sum(1) / sigma_mm
        residuals -= residuals.mean()
        point_weight = self._parameters.observation_count / len(residuals)
        value = -point_weight / 2 * float(np.log1p(residuals**2).sum())

        influences = residuals / (1 + residuals**2)
        moving_gradients = -point_weight / sigma_mm * (influences - influences.mean())[:, None] * self._normals
        return value, (moving_gradients @ rigid.matrix[:3, :3]).astype(np.float32)


def create_contour_metric(
    pair: RoiSurfacePair, transform: Transform, moving_field_of_view: Grid, parameters: ContourParameters
) -> ContourMetric | None:
    """Create the metric, or return None if `pair` disagrees with `transform` or lies outside the moving image."""
    points_mm = pair.fixed.vertices_mm
    is_visible = moving_field_of_view.contains_points(transform.transform_points(points_mm), _FIELD_OF_VIEW_MARGIN_MM)
    points_mm = points_mm[is_visible]
    stride = len(points_mm) // parameters.max_sample_count + 1
    points_mm = points_mm[::stride]
    if len(points_mm) < parameters.min_sample_count:
        return None
    distances_mm = pair.moving.compute_distances_mm(transform.transform_points(points_mm))
    if distances_mm.mean() > parameters.max_mean_distance_mm:
        return None
    return ContourMetric(points_mm, pair, transform, parameters)


def create_contour_metrics(
    pairs: Sequence[RoiSurfacePair], transform: Transform, moving_field_of_view: Grid, parameters: ContourParameters
) -> dict[str, ContourMetric]:
    """Create a metric for each usable one of `pairs`, by ROI name."""
    metrics = {pair.name: create_contour_metric(pair, transform, moving_field_of_view, parameters) for pair in pairs}
    return {name: metric for name, metric in metrics.items() if metric is not None}
