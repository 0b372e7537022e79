"""The cost function of the global search."""

import numpy as np
import pytest

from pipeline.core.vectors import compute_norms
from pipeline.liver.distance_maps import DISTANCE_LEVELS_PER_MM, MAX_DISTANCE_LEVEL
from pipeline.liver.pose_cost import PoseCost
from pipeline.liver.settings import CostFunction, SearchSettings
from tests.support.phantoms import get_liver_view

pytestmark = pytest.mark.integration

PADDING_VOXELS = 99


@pytest.mark.parametrize("cost_function", CostFunction)
def test_cost_equals_the_formula_of_the_thesis(cost_function, liver_ct, ultrasound, segmentation):
    settings = SearchSettings.model_validate({"cost": cost_function})
    pose = get_liver_view().ultrasound_to_ct

    def compute_expected_term(probabilities, distances, included_fraction, clip_mm):
        points_mm = pose.transform_points(ultrasound.sample_points(probabilities > 0.5, settings.sample_count))
        indices = np.rint(liver_ct.grid.physical_to_index(points_mm)).astype(int)
        padded_distances = np.pad(distances, PADDING_VOXELS, constant_values=MAX_DISTANCE_LEVEL)
        distances_mm = np.sort(padded_distances[tuple(indices.T + PADDING_VOXELS)]) / DISTANCE_LEVELS_PER_MM
        trimmed_mm = distances_mm[: int(included_fraction * len(distances_mm))]
        point_costs = {
            CostFunction.LTS_CD: trimmed_mm**2,
            CostFunction.TACD: trimmed_mm,
            CostFunction.CACD: distances_mm.clip(0, clip_mm),
        }
        return point_costs[cost_function].mean()

    boundary_term = compute_expected_term(
        segmentation.boundary, liver_ct.boundary_distances, settings.boundary_fraction, settings.boundary_clip_mm
    )
    vein_term = compute_expected_term(
        segmentation.veins, liver_ct.vein_distances, settings.vein_fraction, settings.vein_clip_mm
    )
    expected = settings.boundary_weight * boundary_term + settings.vein_weight * vein_term

    cost = PoseCost(liver_ct, ultrasound, segmentation, settings)
    pose_vector = np.concatenate([pose.rotation.as_quat(), pose.transform_points(cost.center_mm)])
    assert cost(pose_vector[None])[0] == pytest.approx(expected, rel=0.01)


def test_probe_inside_the_patient_costs_its_skin_distance_minus_the_slack(liver_ct, ultrasound, segmentation):
    settings = SearchSettings.model_validate({"liver_weight": 0, "vein_weight": 0, "probe_slack_mm": 10})
    cost = PoseCost(liver_ct, ultrasound, segmentation, settings)
    # No rotation, and the probe at the origin of the CT.
    pose_vector = np.concatenate([[0, 0, 0, 1], cost.center_mm - ultrasound.probe_mm])
    skin_distance_mm = compute_norms(liver_ct.skin_points_mm).min()
    assert cost(pose_vector[None])[0] == pytest.approx(skin_distance_mm - 10, abs=2)
