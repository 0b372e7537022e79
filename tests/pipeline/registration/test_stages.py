"""The registration stages on synthetic images that show no anatomy."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pipeline.core.filters import gaussian_smooth
from pipeline.core.grid import Grid
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.head.parameters import HEAD_PARAMETERS
from pipeline.registration.errors import NoOverlapError
from pipeline.registration.pyramid import SamplingMask, build_pyramid
from pipeline.registration.stages import register_deformable, register_rigid
from pipeline.structures.surface import RoiSurface, RoiSurfacePair

GRID = Grid.from_center((48, 56, 64), 2.5, (0, 0, 0))
ELLIPSOID = compute_norms(GRID.get_points() / [70, 55, 40]) < 1


def create_pyramid(voxels):
    mask = SamplingMask(Volume(ELLIPSOID.astype(np.float32), GRID), center_mm=np.zeros(3))
    return build_pyramid(Volume(voxels.astype(np.float32), GRID), GRID, mask, HEAD_PARAMETERS.pyramid)


def create_sphere(center_mm):
    signed_distances_mm = 20 - compute_norms(GRID.get_points() - center_mm)
    return RoiSurface("Sphere", Volume(signed_distances_mm.astype(np.float32), GRID))


def test_rigid_stage_recovers_the_motion_of_a_textured_ellipsoid_with_inverted_contrast():
    noise = gaussian_smooth(Volume(np.random.default_rng(0).random(GRID.shape, np.float32), GRID), 6).voxels
    texture = (noise - noise.min()) / np.ptp(noise)
    motion = RigidTransform.from_point_pair(
        np.zeros(3), np.array([80.0, -40, 25]), Rotation.from_rotvec([70, 20, -50], degrees=True)
    )
    fixed = create_pyramid(texture * ELLIPSOID)
    moving = create_pyramid((1 - texture) * ELLIPSOID).apply_transform(motion)

    rigid = register_rigid(fixed, moving, HEAD_PARAMETERS).rigid

    points_mm = fixed.mask.points_mm
    assert compute_norms(rigid.transform_points(points_mm) - motion.transform_points(points_mm)).max() < 0.5


def test_contours_determine_the_field_where_the_images_are_uniform():
    uniform = create_pyramid(np.full(GRID.shape, 0.5))
    offset_mm = np.array([1.5, 0, 0])
    pair = RoiSurfacePair(create_sphere(np.zeros(3)), create_sphere(offset_mm))

    unguided = register_deformable(uniform, uniform, RigidTransform(), HEAD_PARAMETERS)
    guided = register_deformable(uniform, uniform, RigidTransform(), HEAD_PARAMETERS, [pair])

    sphere_center_mm = np.zeros((1, 3))
    assert guided.guided_by == ("Sphere",)
    assert compute_norms(unguided.transform.transform_points(sphere_center_mm)) < 0.01
    assert compute_norms(guided.transform.transform_points(sphere_center_mm) - offset_mm) < 0.3


def test_deformable_stage_rejects_images_without_overlap():
    uniform = create_pyramid(np.full(GRID.shape, 0.5))
    translation = RigidTransform.from_point_pair(np.zeros(3), np.array([500.0, 0, 0]), Rotation.identity())
    with pytest.raises(NoOverlapError):
        register_deformable(uniform, uniform, translation, HEAD_PARAMETERS)
