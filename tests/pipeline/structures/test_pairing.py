"""Tests of ROI pairing and classification."""

import pytest

from pipeline.structures.pairing import is_target, pair_rois
from pipeline.structures.roi import Roi
from tests.pipeline.structures.factories import GRID, create_sphere_roi


def test_rois_are_paired_by_normalized_name_and_then_by_pattern():
    fixed_rois = [create_sphere_roi(GRID, 8, name) for name in ("VENTRICLE_L", "Brain Stem", "fixed only")]
    moving_rois = [create_sphere_roi(GRID, 8, name) for name in ("Ventricular system", "brainstem")]
    pairs = pair_rois(fixed_rois, GRID, moving_rois, GRID, guiding_pattern="ventric")
    assert [(pair.fixed.name, pair.moving.name) for pair in pairs.guiding] == [("VENTRICLE_L", "Ventricular system")]
    assert [pair.name for pair in pairs.scored] == ["Brain Stem"]


@pytest.mark.parametrize("name", ["GTV_1", "Tumor", "TV"])
def test_target_is_recognized_by_name(name):
    assert is_target(Roi(name))


def test_target_is_recognized_by_interpreted_type():
    assert is_target(Roi("x", interpreted_type="PTV"))


def test_organ_is_not_a_target():
    assert not is_target(Roi("Ventricles", interpreted_type="ORGAN"))
