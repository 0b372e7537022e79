"""The quality metrics and the default tolerances, on correct and on incorrect registrations of phantoms."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline.core.filters import gaussian_smooth
from pipeline.core.stage import Stage
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.head.checks import HEAD_CHECKS, HeadTolerances
from pipeline.head.evaluation import compute_head_metrics
from pipeline.head.pyramid import preprocess_head
from pipeline.head.registration import register_head
from pipeline.quality.checks import Verdict, evaluate_checks
from pipeline.quality.structure_agreement import EvaluationStructures
from pipeline.structures.pairing import pair_rois
from pipeline.structures.surface import RoiSurface
from tests.support.phantoms import QUICK_PHANTOM, get_phantom_pyramid, get_phantom_volume

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def roi_pairs(ct, t2):
    ct_rois = QUICK_PHANTOM.create_rois("CT")
    return pair_rois(ct_rois, ct.field_of_view, QUICK_PHANTOM.create_rois("T2"), t2.field_of_view, "ventric")


@pytest.fixture(scope="module")
def structures(t2, roi_pairs):
    _, tumor_roi = QUICK_PHANTOM.create_rois("T2")
    tumor = RoiSurface.from_roi(tumor_roi, t2.field_of_view)
    return EvaluationStructures(pairs=roi_pairs.guiding + roi_pairs.scored, moving_targets=[tumor])


@pytest.fixture(scope="module")
def registration(ct, t2, roi_pairs):
    return register_head(ct, t2, roi_pairs.guiding)


def evaluate_registration(fixed, moving, registration, structures):
    metrics = compute_head_metrics(fixed, moving, registration, structures)
    return evaluate_checks(HEAD_CHECKS, metrics, HeadTolerances())


def register_and_evaluate(fixed, moving):
    return evaluate_registration(fixed, moving, register_head(fixed, moving), EvaluationStructures())


def test_correct_registration_passes_and_each_stage_improves_the_metrics(ct, t2, registration, structures):
    metrics = compute_head_metrics(ct, t2, registration, structures)

    assert evaluate_checks(HEAD_CHECKS, metrics, HeadTolerances()).verdict is Verdict.PASSED
    assert metrics.guided_by == ("Ventricles",)
    unregistered, rigid, deformable = (metrics.image_similarity[stage] for stage in Stage)
    assert unregistered.mutual_information < rigid.mutual_information < deformable.mutual_information
    assert unregistered.ncc < rigid.ncc < deformable.ncc
    tumor = metrics.structure_agreement["GTV"]
    assert tumor[Stage.UNREGISTERED].dice < tumor[Stage.RIGID].dice < tumor[Stage.DEFORMABLE].dice <= 1
    assert tumor[Stage.DEFORMABLE].mean_distance_mm < 0.7 < tumor[Stage.UNREGISTERED].mean_distance_mm


def test_different_patient_is_held(ct):
    other_patient = get_phantom_pyramid(replace(QUICK_PHANTOM, seed=2), "T2")
    assert register_and_evaluate(ct, other_patient).verdict is Verdict.HELD


def test_mirrored_mr_is_held_as_a_left_right_swap(ct, t2):
    result = register_and_evaluate(ct, t2.mirror_image())
    assert result.verdict is Verdict.HELD
    assert "left and right may be swapped" in result.reason


def test_noise_image_is_held(ct):
    volume = get_phantom_volume(QUICK_PHANTOM, "T2")
    noise = volume.with_voxels(np.random.default_rng(0).random(volume.grid.shape, np.float32) * 1000)
    moving = preprocess_head(gaussian_smooth(noise, sigma_mm=2), "MR")
    assert register_and_evaluate(ct, moving).verdict is Verdict.HELD


def test_rigid_error_of_5_mm_is_held(ct, t2, registration, structures):
    error_matrix = np.eye(4)
    error_matrix[:3, 3] = [3, -3, 3]
    misregistration = replace(registration, rigid=registration.rigid @ RigidTransform(error_matrix), deformable=None)
    assert evaluate_registration(ct, t2, misregistration, structures).verdict is Verdict.HELD


def test_field_that_shrinks_the_target_leaves_only_the_rigid_result(ct, t2, registration, structures):
    field = registration.deformable
    tumor_center_mm = field.invert().transform_points(structures.moving_targets[0].interior_points_mm.mean(0))
    offsets_mm = field.field_grid.get_points() - tumor_center_mm
    # An expansion from fixed to moving shrinks a target that is mapped from moving to fixed.
    expansion_mm = 0.22 * offsets_mm * np.exp(-((compute_norms(offsets_mm)[..., None] / 20) ** 2))
    displacements_mm = (field.displacements_mm + np.moveaxis(expansion_mm, -1, 0)).astype(np.float32)
    misregistration = replace(registration, deformable=replace(field, displacements_mm=displacements_mm))

    result = evaluate_registration(ct, t2, misregistration, structures)

    assert result.verdict is Verdict.RIGID_ONLY
    assert 'volume change of "GTV' in result.reason
