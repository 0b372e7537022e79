"""A marker must be at the same position in every output, as other programs read them."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK
from pydicom import dcmread
from pydicomrt.reg import get_deformable_registrations, get_spatial_registrations
from scipy import ndimage
from scipy.spatial.transform import Rotation

from daemon.config.routes import Role
from daemon.domain.job import NewJob, SeriesInput
from daemon.domain.quality_record import QualityRecord, SeriesSummary
from daemon.workflows.head.outputs import HeadOutputs
from daemon.workflows.registry import get_workflow, validate_route
from daemon.workflows.series_metadata import SeriesMetadataFactory
from dicom_io.readers.series import read_series_directory
from dicom_io.readers.structure_sets import read_structure_set
from pipeline.core.grid import AXIAL_DIRECTION, Grid
from pipeline.core.painting import generate_smooth_noise
from pipeline.core.resampling import resample_volume
from pipeline.core.stage import Stage
from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.structures.contours import extract_contours
from pipeline.structures.rasterization import find_contour_grid, rasterize_roi
from pipeline.structures.roi import Roi
from pipeline.structures.surface import RoiSurface
from tests.support.requirements import find_program, find_public_data
from tests.support.results import assert_valid_dicom

pytestmark = pytest.mark.integration
MARKER_MM = np.array([6.0, -4, 3])
OUTPUTS = ["deformed_mr", "rigid_mr", "rigid_registration", "deformable_registration", "structures", "structures_on_mr"]


def create_ct_grid(seed, rng):
    """Return a supine, prone, feet-first, decubitus, tilted or unevenly spaced grid, in turn."""
    variant = seed % 6
    angles_degrees = [(0, 0), (180, 0), (0, 180), (90, 0), (0, 0), (0, 0)][variant]
    direction = AXIAL_DIRECTION @ Rotation.from_euler("zy", angles_degrees, degrees=True).as_matrix()
    grid = Grid.from_center((41, 70, 76), rng.uniform((1.5, 1, 1), (2.5, 1.3, 1.3)), (0, 0, 0), direction)
    if variant == 4:
        grid.spacing_vectors[1] = grid.spacing_vectors[1] @ Rotation.from_euler("x", 15, degrees=True).as_matrix()
    positions = np.cumsum([0] + [2] * 15 + [1] * 25)
    return replace(grid, slice_offsets=positions / positions[-1] * 40) if variant == 5 else grid


def create_shell_roi(grid, center_mm):
    """Return a hollow sphere, so that some of its contours are holes."""
    signed_distance = 5 - np.abs(compute_norms(grid.get_points() - center_mm) - 12)
    return Roi("shell", extract_contours(Volume(signed_distance, grid), 0.0))


def create_metadata_factory(pixels, output_directory):
    inputs = {"fixed": {"modality": "CT"}, "moving": {"modality": "MR"}}
    labels = {Role.FIXED: "CT series 1", Role.MOVING: "T2 series 2"}
    job = NewJob(
        route=validate_route({"name": "head", "inputs": inputs, "pixels": pixels}),
        inputs={role: SeriesInput(label, "", ()) for role, label in labels.items()},
        weighting="T2",
        attachment_paths={},
        output_directory=output_directory,
    )
    series = {role: SeriesSummary(label=label, series_instance_uid="1.1") for role, label in labels.items()}
    return SeriesMetadataFactory(get_workflow("head"), job, QualityRecord(outcome=Stage.DEFORMABLE, series=series))


def write_marker_case(series_factory, seed, output_directory):
    rng = np.random.default_rng(seed)
    field_grid = Grid.from_center((30, 30, 30), 6, (0, 0, 0))
    rigid = RigidTransform.from_point_pair(np.zeros(3), rng.normal(0, 80, 3), Rotation.random(rng=rng))
    displacements_mm = np.stack([2 + 0.3 * generate_smooth_noise(rng, field_grid, 40) for _ in "xyz"])
    transform = DisplacementFieldTransform(rigid, field_grid, displacements_mm)
    mr_marker_mm = transform.transform_points(MARKER_MM)
    ct_grid = create_ct_grid(seed, rng)
    mr_direction = AXIAL_DIRECTION @ Rotation.random(rng=rng).as_matrix()
    mr_grid = Grid.from_center((30, 56, 60), (2, 1.1, 1), mr_marker_mm + 2, mr_direction)
    mr = Volume(2000 * np.exp(-(compute_norms(mr_grid.get_points() - mr_marker_mm) ** 2) / 30), mr_grid)
    fixed = read_series_directory(series_factory.write_series("CT", volume=Volume(np.zeros(ct_grid.shape), ct_grid)))
    moving = read_series_directory(series_factory.write_series("T2", volume=mr))
    rois = {
        Role.FIXED: [create_shell_roi(fixed.volume.grid, MARKER_MM)],
        Role.MOVING: [create_shell_roi(moving.volume.grid, mr_marker_mm)],
    }
    metadata = create_metadata_factory("fixed" if seed < 6 else "moving", output_directory)
    series = {Role.FIXED: fixed, Role.MOVING: moving}
    HeadOutputs(series, transform, transform.rigid, metadata, rois=rois).write_outputs(OUTPUTS)
    return fixed, moving, transform


def find_intensity_centroid(directory):
    volume = read_series_directory(directory).volume
    grid = volume.grid
    assert grid.slice_offsets is None
    assert grid.spacing_mm[1] == pytest.approx(grid.spacing_mm[2])
    assert abs(grid.direction[0, 2]) == pytest.approx(1)
    return grid.index_to_physical(ndimage.center_of_mass(volume.voxels))


def read_first_roi(series, path):
    frame_uid = series.header.frame_of_reference_uid
    return read_structure_set(path, frame_uid, series.volume.grid, include_generated=True).rois[0]


@pytest.mark.parametrize("seed", range(9))
def test_a_marker_is_at_the_same_position_in_every_output(series_factory, tmp_path, seed):
    directory = tmp_path / "outputs"
    fixed, moving, transform = write_marker_case(series_factory, seed, directory)
    mr_marker_mm = transform.transform_points(MARKER_MM)
    rigid_marker_mm = transform.rigid.invert().transform_points(mr_marker_mm)
    assert_valid_dicom(directory)

    matrices = get_spatial_registrations(dcmread(directory / "rigid_registration.dcm"))
    matrix = np.reshape(matrices[fixed.header.frame_of_reference_uid][moving.header.frame_of_reference_uid], (4, 4))
    assert np.allclose(matrix @ np.r_[mr_marker_mm, 1], np.r_[rigid_marker_mm, 1], atol=1e-4)
    (registration,) = get_deformable_registrations(dcmread(directory / "deformable_registration.dcm"))
    field = registration["DeformableRegistrationGrid"]
    index = ((MARKER_MM - field["ImagePositionPatient"]) / field["GridResolution"])[::-1, None]
    vector = [ndimage.map_coordinates(field["VectorGridData"][..., axis], index, order=1)[0] for axis in range(3)]
    assert np.allclose(MARKER_MM + vector, mr_marker_mm, atol=0.01)

    assert compute_norms(find_intensity_centroid(directory / "deformed_mr") - MARKER_MM) < 0.1
    assert compute_norms(find_intensity_centroid(directory / "rigid_mr") - rigid_marker_mm) < 0.1
    for name, series, expected_mm in (("structures", fixed, MARKER_MM), ("structures_on_mr", moving, mr_marker_mm)):
        roi = read_first_roi(series, directory / f"{name}.dcm")
        interior_mm = RoiSurface.from_roi(roi, series.volume.grid).interior_points_mm
        assert compute_norms(interior_mm.mean(0) - expected_mm) < 0.25
        assert compute_norms(interior_mm - expected_mm).min() > 5


def rasterize_with_plastimatch(image_directory, structure_set_path, roi_name, directory):
    command = [find_program("plastimatch"), "convert", "--input", structure_set_path, "--xor-contours"]
    command += ["--referenced-ct", image_directory, "--output-prefix", directory / "masks"]
    subprocess.run(command, check=True, capture_output=True, timeout=300)
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(directory / "masks" / f"{roi_name}.mha")) > 0


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_plastimatch_rasterizes_mapped_contours_to_the_mapped_volume(series_factory, tmp_path):
    fixed, moving, transform = write_marker_case(series_factory, 0, tmp_path / "outputs")
    mask = rasterize_with_plastimatch(fixed.paths[0].parent, tmp_path / "outputs/structures.dcm", "shell", tmp_path)
    source_roi = create_shell_roi(moving.volume.grid, transform.transform_points(MARKER_MM))
    expected = resample_volume(rasterize_roi(source_roi, moving.volume.grid), fixed.volume.grid, transform)
    assert compute_dice(mask, expected.voxels > 0.5) >= 0.98


def test_plastimatch_rasterizes_a_real_structure_set_to_the_same_mask(tmp_path):
    directory = find_public_data("mr-gammaplan-rtstruct")
    series = read_series_directory(directory / "image")
    (path,) = (directory / "mask").iterdir()
    roi = read_first_roi(series, path)
    grid = series.volume.grid
    # The contour planes lie between the slices, and plastimatch moves each to the nearest one.
    offset_mm = (grid.physical_to_index(roi.contours_mm[0][0])[0] % 1) * grid.spacing_vectors[0]
    aligned_roi = replace(roi, contours_mm=tuple(contour - offset_mm for contour in roi.contours_mm))
    assert find_contour_grid(roi, grid) is not grid
    mask = resample_volume(rasterize_roi(aligned_roi, grid), grid).voxels > 0.5
    assert compute_dice(mask, rasterize_with_plastimatch(directory / "image", path, roi.name, tmp_path)) >= 0.98
