"""The accuracy of the shipped registration networks."""

from dataclasses import replace

import pytest

from pipeline.core.vectors import compute_norms
from pipeline.head.registration import register_head
from pipeline.learning.enums import Task
from pipeline.learning.model_file import get_shipped_model_path, load_model
from tests.support.phantoms import STANDARD_PHANTOM, get_phantom_pyramid

pytestmark = pytest.mark.integration


def load_shipped_predictor(task):
    # Imported here, so that collecting this file does not import TensorFlow.
    from pipeline.head.network_predictor import DisplacementPredictor

    return DisplacementPredictor(load_model(get_shipped_model_path(task)))


def test_mr_to_ct_network_improves_on_rigid_and_initializes_the_iterative_registration():
    fixed = get_phantom_pyramid(STANDARD_PHANTOM, "CT")
    moving = get_phantom_pyramid(STANDARD_PHANTOM, "T2")
    predictor = load_shipped_predictor(Task.MR_TO_CT)

    predicted = register_head(fixed, moving, predictor=predictor, iterative=False)
    rigid_tre_mm = STANDARD_PHANTOM.compute_mean_tre_mm(predicted.rigid, "T2")
    assert STANDARD_PHANTOM.compute_mean_tre_mm(predicted.deformable, "T2") < 0.6 * rigid_tre_mm

    refined = register_head(fixed, moving, predictor=predictor)
    assert STANDARD_PHANTOM.compute_mean_tre_mm(refined.deformable, "T2") < 0.6


def test_mr_to_mr_network_improves_on_rigid():
    undistorted_phantom = replace(STANDARD_PHANTOM, rotation_degrees=0, warp_mm=0)
    fixed = get_phantom_pyramid(undistorted_phantom, "T2")
    moving = get_phantom_pyramid(STANDARD_PHANTOM, "T1")
    result = register_head(fixed, moving, predictor=load_shipped_predictor(Task.MR_TO_MR), iterative=False)

    ct_points_mm, t1_points_mm = STANDARD_PHANTOM.create_landmarks("T1")
    t2_points_mm = undistorted_phantom.mr_to_ct.invert().transform_points(ct_points_mm)
    is_visible = undistorted_phantom.get_grid("T2").contains_points(t2_points_mm, margin_mm=6)

    def compute_mean_tre_mm(transform):
        return compute_norms(transform.transform_points(t2_points_mm[is_visible]) - t1_points_mm[is_visible]).mean()

    assert compute_mean_tre_mm(result.deformable) < 0.6 * compute_mean_tre_mm(result.rigid)
