"""A smooth displacement field as a weighted sum of separable basis functions."""

from typing import NamedTuple

import numpy as np

from pipeline.core.grid import Grid
from pipeline.registration.parameters import FieldPriorParameters

_MIN_FUNCTION_COUNT = 4  # along each axis
_FUNCTIONS_PER_KERNEL_WIDTH = 1.2  # of the narrowest kernel


class _AxisBasis(NamedTuple):
    """The one-dimensional basis functions along one axis of the field grid."""

    synthesis: np.ndarray  # (nodes, functions): coefficients to node values
    analysis: np.ndarray  # (functions, nodes): node values to the closest coefficients
    kernel_variances: np.ndarray  # (kernels, functions), for kernels of amplitude 1


def _get_kernel_variances_mm2(prior: FieldPriorParameters) -> np.ndarray:
    return np.array([kernel.amplitude_mm for kernel in prior.kernels]) ** 2


def _create_axis_basis(node_count: int, point_indices: np.ndarray, prior: FieldPriorParameters) -> _AxisBasis:
    """Compute the prior's leading eigenvectors, orthonormal under the density of the fractional `point_indices`."""
    widths_mm = np.array([kernel.width_mm for kernel in prior.kernels])
    node_distances_mm = (np.arange(node_count)[:, None] - np.arange(node_count)) * prior.grid_spacing_mm
    covariances = np.exp(-0.5 * (node_distances_mm / widths_mm[:, None, None]) ** 2)
    density = covariances[0] @ np.bincount(np.rint(point_indices).astype(int), minlength=node_count)
    root_density = np.sqrt(density / density.sum())
    weighted_covariances = covariances * np.outer(root_density, root_density)

    total_covariance = np.tensordot(_get_kernel_variances_mm2(prior), weighted_covariances, 1)
    function_count = round(node_count * prior.grid_spacing_mm / widths_mm[0] * _FUNCTIONS_PER_KERNEL_WIDTH) + 1
    function_count = max(_MIN_FUNCTION_COUNT, min(node_count, function_count))
    eigenvectors = np.linalg.eigh(total_covariance).eigenvectors[:, ::-1][:, :function_count]
    return _AxisBasis(
        synthesis=(eigenvectors / root_density[:, None]).astype(np.float32),
        analysis=eigenvectors.T * root_density,
        kernel_variances=np.einsum("im,sij,jm->sm", eigenvectors, weighted_covariances, eigenvectors).clip(0),
    )


def _apply_separable(values: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
    """Apply one matrix along each of the last three axes of the (3, ...) `values`."""
    values = matrices[1] @ (values @ matrices[2].T)
    flattened = values.reshape(3, values.shape[1], -1)
    return (matrices[0] @ flattened).reshape(3, -1, *values.shape[2:])


class DisplacementBasis:
    """A basis of displacement fields over the extent of `points_mm`, with a Gaussian prior on its coefficients.

    The prior covariance is a sum of Gaussian kernels. Along each axis, the basis functions are the eigenvectors of
    that sum, made orthonormal under the density of the points. The Hessians of both the prior and the metric are
    then nearly diagonal, and the optimizer needs few iterations.

    Coefficients have the shape (3, len(variances_mm2)), and fields (3, *field_grid.shape), in mm along LPS.
    """

    def __init__(self, points_mm: np.ndarray, prior: FieldPriorParameters) -> None:
        self.field_grid = Grid.from_points(points_mm, prior.grid_spacing_mm, margin_mm=2 * prior.grid_spacing_mm)
        point_indices = self.field_grid.physical_to_index(points_mm)
        self._axes = [
            _create_axis_basis(node_count, point_indices[:, axis], prior)
            for axis, node_count in enumerate(self.field_grid.shape)
        ]
        axis_variances = [axis.kernel_variances for axis in self._axes]
        variances_mm2 = np.einsum("s,sa,sb,sc->abc", _get_kernel_variances_mm2(prior), *axis_variances)
        self._is_active = variances_mm2 > prior.min_variance_mm2
        self.variances_mm2 = variances_mm2[self._is_active]

    def compute_field(self, coefficients: np.ndarray) -> np.ndarray:
        """Sum the basis functions, weighted by `coefficients`."""
        dense_coefficients = np.zeros((3, *self._is_active.shape), np.float32)
        dense_coefficients[:, self._is_active] = coefficients
        return _apply_separable(dense_coefficients, [axis.synthesis for axis in self._axes])

    def project_field(self, field: np.ndarray) -> np.ndarray:
        """Return the coefficients that approximate `field` best."""
        return _apply_separable(field, [axis.analysis for axis in self._axes])[:, self._is_active]

    def compute_coefficient_gradients(self, field_gradients: np.ndarray) -> np.ndarray:
        """Apply the transpose of `compute_field`."""
        return _apply_separable(field_gradients, [axis.synthesis.T for axis in self._axes])[:, self._is_active]
