"""The accuracy, robustness and reproducibility of the head registration, on phantoms."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pipeline.core.transforms import RigidTransform, compute_jacobian_determinant
from pipeline.core.vectors import compute_norms
from pipeline.head.parameters import HEAD_PARAMETERS
from pipeline.head.pyramid import preprocess_head
from pipeline.head.registration import register_head
from pipeline.registration.pyramid import reposition_volume
from pipeline.registration.stages import register_deformable
from pipeline.structures.pairing import pair_rois
from tests.support.phantoms import QUICK_PHANTOM, STANDARD_PHANTOM, get_phantom_pyramid, get_phantom_volume
from tests.support.requirements import REPOSITORY_ROOT

pytestmark = pytest.mark.integration

# Prints the number of threads that ran, and a checksum of the result, for one thread and for three.
THREAD_COUNT_SCRIPT = """
import hashlib
import numba
from pipeline.head.pyramid import preprocess_head
from pipeline.head.registration import register_head
from tests.support.phantoms import QUICK_PHANTOM, get_phantom_volume

ct = get_phantom_volume(QUICK_PHANTOM, "CT")
mr = get_phantom_volume(QUICK_PHANTOM, "T2")
for thread_count in (1, 3):
    numba.set_num_threads(thread_count)
    field = register_head(preprocess_head(ct, "CT"), preprocess_head(mr, "MR")).deformable
    checksum = hashlib.sha256(field.displacements_mm.tobytes() + field.rigid.matrix.tobytes()).hexdigest()
    print(numba.get_num_threads(), checksum)
"""


@pytest.fixture(scope="module")
def unguided_result(ct, t2):
    return register_head(ct, t2)


def create_ventricle_pair(offset_mm):
    """Pair the ventricles, with the MR contours translated by `offset_mm` along the MR's array axes."""
    mr_grid = QUICK_PHANTOM.get_grid("T2")
    mr_roi, _ = QUICK_PHANTOM.create_rois("T2")
    translation_mm = np.array(offset_mm) @ mr_grid.direction
    mr_roi = replace(mr_roi, contours_mm=tuple(contour + translation_mm for contour in mr_roi.contours_mm))
    pairs = pair_rois(QUICK_PHANTOM.create_rois("CT"), QUICK_PHANTOM.get_grid("CT"), [mr_roi], mr_grid, "ventric")
    (pair,) = pairs.guiding
    return pair


def compute_mean_distance_mm(pair, transform):
    return pair.moving.compute_distances_mm(transform.transform_points(pair.fixed.vertices_mm)).mean()


@pytest.mark.parametrize("contrast", ["T1", "T2"])
def test_rigid_and_deformable_results_are_close_to_the_ground_truth(contrast):
    fixed = get_phantom_pyramid(STANDARD_PHANTOM, "CT")
    field = register_head(fixed, get_phantom_pyramid(STANDARD_PHANTOM, contrast)).deformable

    best_rigid = RigidTransform.from_landmarks(*STANDARD_PHANTOM.create_landmarks(contrast))
    best_rigid_tre_mm = STANDARD_PHANTOM.compute_mean_tre_mm(best_rigid, contrast)
    assert STANDARD_PHANTOM.compute_mean_tre_mm(field, contrast) < 0.6
    assert STANDARD_PHANTOM.compute_mean_tre_mm(field.rigid, contrast) < best_rigid_tre_mm + 0.2
    assert compute_jacobian_determinant(field, fixed.head.body_points_mm).min() > 0.6


def test_self_registration_is_the_identity(t2):
    points_mm = t2.head.body_points_mm
    field = register_head(t2, t2).deformable
    assert compute_norms(field.transform_points(points_mm) - points_mm).max() < 0.1


def test_rigidly_related_images_get_a_negligible_field():
    undistorted = replace(STANDARD_PHANTOM, warp_mm=0)
    result = register_head(get_phantom_pyramid(STANDARD_PHANTOM, "CT"), get_phantom_pyramid(undistorted, "T2"))
    assert undistorted.compute_mean_tre_mm(result.deformable, "T2") < 0.3


@pytest.mark.parametrize(("seed", "is_slab"), [(0, False), (1, True), (2, False), (3, True), (4, False), (5, True)])
def test_whole_heads_and_slabs_are_registered_at_any_rotation(ct, seed, is_slab):
    volume = get_phantom_volume(QUICK_PHANTOM, "T2")
    if is_slab:
        volume = volume.crop((slice(14 + seed, 32 + seed), slice(0, 128), slice(0, 128)))
    rng = np.random.default_rng(seed)
    motion = RigidTransform.from_point_pair(np.zeros(3), rng.normal(0, 200, 3), Rotation.random(rng=rng))

    field = register_head(ct, preprocess_head(reposition_volume(volume, motion), "MR")).deformable

    ct_landmarks_mm, mr_landmarks_mm = QUICK_PHANTOM.create_landmarks("T2")
    is_visible = volume.grid.contains_points(mr_landmarks_mm, 6)
    expected_mm = motion.transform_points(mr_landmarks_mm[is_visible])
    assert compute_norms(field.transform_points(ct_landmarks_mm[is_visible]) - expected_mm).mean() < 0.9


def test_pediatric_head_with_metal_is_registered_at_170_degrees():
    child = replace(QUICK_PHANTOM, seed=2, size=0.75, has_metal=True, rotation_degrees=170)
    result = register_head(get_phantom_pyramid(child, "CT"), get_phantom_pyramid(child, "T1"))
    assert child.compute_mean_tre_mm(result.deformable, "T1") < 0.9


def test_strong_bias_field_does_not_reduce_accuracy(ct):
    volume = get_phantom_volume(QUICK_PHANTOM, "T2")
    bias_field = np.exp(np.linspace(-1.2, 1.2, 128, dtype=np.float32))[:, None]
    result = register_head(ct, preprocess_head(volume.with_voxels(volume.voxels * bias_field), "MR"))
    assert QUICK_PHANTOM.compute_mean_tre_mm(result.deformable, "T2") < 0.7


@pytest.mark.parametrize(
    ("offset_mm", "expected_guided_by"),
    [
        pytest.param((0, 0, 0), ("Ventricles",), id="exact"),
        pytest.param((0, 1.5, 2), ("Ventricles",), id="imprecise"),
        pytest.param((0, 5, 12), (), id="wrong"),
    ],
)
def test_only_plausible_contours_are_used_and_none_reduces_accuracy(
    ct, t2, unguided_result, offset_mm, expected_guided_by
):
    result = register_head(ct, t2, [create_ventricle_pair(offset_mm)])

    unguided_tre_mm = QUICK_PHANTOM.compute_mean_tre_mm(unguided_result.deformable, "T2")
    assert result.guided_by == expected_guided_by
    assert QUICK_PHANTOM.compute_mean_tre_mm(result.deformable, "T2") < unguided_tre_mm + 0.08


def test_guiding_contours_reduce_the_contour_distance_in_both_stages(ct, t2, unguided_result):
    pair = create_ventricle_pair((0, 1.5, 2))

    result = register_head(ct, t2, [pair])

    # From the same rigid transform, so that the deformable stage's guidance is the only difference.
    unguided_field = register_deformable(ct, t2, result.rigid, HEAD_PARAMETERS).transform
    assert compute_mean_distance_mm(pair, result.rigid) < compute_mean_distance_mm(pair, unguided_result.rigid)
    assert compute_mean_distance_mm(pair, result.deformable) < compute_mean_distance_mm(pair, unguided_field)


def test_result_does_not_depend_on_the_thread_count():
    # A new process, since numba sizes its thread pool on import, by default to the number of cores.
    process = subprocess.run(
        [sys.executable, "-c", THREAD_COUNT_SCRIPT],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"NUMBA_NUM_THREADS": "3"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )

    checksums_by_thread_count = dict(line.split() for line in process.stdout.splitlines())
    assert checksums_by_thread_count.keys() == {"1", "3"}
    assert checksums_by_thread_count["1"] == checksums_by_thread_count["3"]
