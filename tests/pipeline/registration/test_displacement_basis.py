"""The linear maps between coefficients, field nodes and points."""

import numpy as np
import pytest

from pipeline.head.parameters import HEAD_PARAMETERS
from pipeline.registration.displacement_basis import DisplacementBasis
from pipeline.registration.field_interpolator import FieldInterpolator


def test_gradient_propagation_is_the_transpose_and_projection_the_inverse_of_field_synthesis():
    rng = np.random.default_rng(0)
    points_mm, point_gradients = rng.uniform(-60, 60, (2, 500, 3)).astype(np.float32)
    basis = DisplacementBasis(points_mm, HEAD_PARAMETERS.deformable.prior)
    interpolator = FieldInterpolator(basis.field_grid, points_mm)
    coefficients = rng.normal(size=(3, len(basis.variances_mm2)))

    field = basis.compute_field(coefficients)
    displacements_mm = interpolator.displace_points(field) - points_mm
    coefficient_gradients = basis.compute_coefficient_gradients(interpolator.scatter_gradients(point_gradients))

    expected_product = (displacements_mm * point_gradients).sum()
    assert (coefficient_gradients * coefficients).sum() == pytest.approx(expected_product, rel=1e-3)
    assert np.allclose(basis.project_field(field), coefficients, atol=1e-3)
