"""Maximum a posteriori optimization of a displacement field, and its postprocessing."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.registration.displacement_basis import DisplacementBasis
from pipeline.registration.field_interpolator import FieldInterpolator
from pipeline.registration.metric import Metric
from pipeline.registration.mutual_information import MutualInformationMetric
from pipeline.registration.parameters import DeformableParameters, PostprocessingParameters
from pipeline.registration.pyramid import ImagePyramid
from pipeline.registration.sampling import sample_overlap

_LBFGS_OPTIONS = {"maxcor": 8, "maxls": 4, "ftol": 0}


class FieldOptimizer:
    """Optimizes a displacement field that precedes the constant `rigid`, over the extent of `points_mm`."""

    def __init__(self, rigid: RigidTransform, points_mm: np.ndarray, parameters: DeformableParameters) -> None:
        self._rigid = rigid
        self._observation_precision = parameters.observation_precision
        self._basis = DisplacementBasis(points_mm, parameters.prior)
        self._coefficients = np.zeros((3, len(self._basis.variances_mm2)))

    def create_transform(self) -> DisplacementFieldTransform:
        """Create the transform of the current coefficients."""
        field = self._basis.compute_field(self._coefficients)
        return DisplacementFieldTransform(self._rigid, self._basis.field_grid, field)

    def initialize_field(self, initial: DisplacementFieldTransform) -> None:
        """Set the coefficients to those that approximate `initial` best."""
        field_grid = self._basis.field_grid
        mapped_mm = initial.transform_points(field_grid.get_points())
        resampled = DisplacementFieldTransform.from_mapped_points(self._rigid, field_grid, mapped_mm)
        self._coefficients = self._basis.project_field(resampled.displacements_mm)

    def optimize_field(
        self, image_metric: MutualInformationMetric, other_metrics: Sequence[Metric], max_evaluations: int
    ) -> None:
        """Maximize the sum of the metrics and the log-prior by L-BFGS, starting at the current coefficients."""
        basis = self._basis
        prior_variances = basis.variances_mm2
        metrics = [image_metric, *other_metrics]
        interpolators = [FieldInterpolator(basis.field_grid, metric.points_mm) for metric in metrics]
        # Preconditioning: each coefficient is expressed in its approximate posterior standard deviation.
        scales = (1 / prior_variances + self._observation_precision * image_metric.weight) ** -0.5

        def compute_cost_and_gradient(scaled_coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients = scaled_coefficients.reshape(3, -1) * scales
            field = basis.compute_field(coefficients)
            cost = 0.5 * (coefficients**2 / prior_variances).sum()
            field_gradients = np.zeros_like(field)
            for metric, interpolator in zip(metrics, interpolators):
                displaced_mm = interpolator.displace_points(field)
                log_likelihood, point_gradients = metric.get_value_and_derivative(displaced_mm, self._rigid)
                cost -= log_likelihood
                field_gradients += interpolator.scatter_gradients(point_gradients)
            gradient = coefficients / prior_variances - basis.compute_coefficient_gradients(field_gradients)
            return cost, (gradient * scales).ravel()

        initial = (self._coefficients / scales).ravel()
        options = {"maxfun": max_evaluations, **_LBFGS_OPTIONS}
        result = optimize.minimize(compute_cost_and_gradient, initial, jac=True, method="L-BFGS-B", options=options)
        self._coefficients = result.x.reshape(3, -1) * scales


def postprocess_field(
    field: DisplacementFieldTransform, fixed: ImagePyramid, moving: ImagePyramid, parameters: PostprocessingParameters
) -> DisplacementFieldTransform:
    """Express `field` relative to its closest rigid transform, attenuate it if it is noise, and prevent folding.

    Raises `NoOverlapError`.
    """
    overlap = sample_overlap(fixed, moving, field, parameters.sample_count, max_radius_mm=parameters.max_radius_mm)
    mapped_mm = field.transform_points(overlap.points_mm)
    closest_rigid = RigidTransform.from_landmarks(overlap.points_mm, mapped_mm)
    residuals_mm = compute_norms(mapped_mm - closest_rigid.transform_points(overlap.points_mm))
    peak_mm = np.percentile(residuals_mm, parameters.peak_percentile)
    scale_factor = float(np.interp(peak_mm, parameters.noise_peak_range_mm, (0, 1)))

    mapped_nodes_mm = field.transform_points(field.field_grid.get_points())
    relative_field = DisplacementFieldTransform.from_mapped_points(closest_rigid, field.field_grid, mapped_nodes_mm)
    return relative_field.scale_field(scale_factor).limit_gradient()
