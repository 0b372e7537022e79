"""The commissioning trials of the head workflow."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from pydicom import uid

from daemon.reporting.csv_files import LANDMARKS_FILE, write_landmarks
from daemon.workflows.head.settings import DeformableMethod, HeadRoute
from daemon.workflows.trials import (
    CONTOUR_TOLERANCE_MM,
    FIRST_SEED,
    GROUND_TRUTH_DIRECTORY,
    MAX_TOLERANCE_MM,
    MEAN_TOLERANCE_MM,
    Measurement,
    Trial,
)
from dicom_io.readers.files import group_files_by_sop_class
from dicom_io.readers.registrations import read_deformable_registration, read_rigid_registration
from dicom_io.readers.series import ImageSeries, read_series_directory, read_series_files
from dicom_io.readers.structure_sets import read_structure_set
from dicom_io.writers.phantom import write_head_phantom
from dicom_io.writers.registrations import write_deformable_registration, write_rigid_registration
from dicom_io.writers.series_metadata import SeriesMetadata
from pipeline.core.interpolation import sample_volume
from pipeline.core.transforms import Transform
from pipeline.core.vectors import compute_norms
from pipeline.head.phantom.patient import HeadPhantom
from pipeline.learning.enums import Task
from pipeline.quality.checks import Bound
from pipeline.structures.surface import RoiSurface

# TG-132 has no tolerance for this; it is the project's own.
_MIN_CORRELATION = 0.99
_PATIENT_POSITIONS = {"supine": "HFS", "prone": "HFP", "feet-first": "FFS"}
# The rotation in degrees and the distortion in mm.
_MOTIONS = {"shift": (0.0, 0.0), "rotation": (15.0, 0.0), "deformation": (8.0, 2.0)}


def _read_phantom_series(phantom: HeadPhantom, contrast: str, directory: Path) -> list[ImageSeries]:
    """Read the fixed and the moving series."""
    return [read_series_directory(directory / name.lower()) for name in (phantom.fixed_contrast, contrast)]


def _write_inputs(phantom: HeadPhantom, contrast: str, patient_position: str, directory: Path) -> None:
    write_head_phantom(phantom, directory, [contrast], patient_position)
    write_landmarks(*phantom.create_landmarks(contrast), directory / LANDMARKS_FILE)
    fixed, moving = _read_phantom_series(phantom, contrast, directory)
    ground_truth = phantom.mr_to_ct.invert()
    metadata = SeriesMetadata(99, "Ground truth")
    if phantom.warp_mm:
        path = directory / GROUND_TRUTH_DIRECTORY / "deformable.dcm"
        write_deformable_registration(ground_truth, fixed.volume.grid, fixed, moving, metadata, path)
    else:
        path = directory / GROUND_TRUTH_DIRECTORY / "rigid.dcm"
        write_rigid_registration(ground_truth.rigid, fixed, moving, metadata, path)


def _measure_correlation(
    paths: Sequence[Path], moving: ImageSeries, transform: Transform, points_mm: np.ndarray
) -> Measurement:
    """Check that the received images are the moving series resampled through the received registration object."""
    resampled = read_series_files(paths).volume
    centers_mm = resampled.grid.index_to_physical(resampled.grid.physical_to_index(points_mm).round())
    expected = sample_volume(moving.volume, transform.transform_points(centers_mm))
    correlation = np.corrcoef(sample_volume(resampled, centers_mm), expected)[0, 1]
    return Measurement("MR correlation", correlation, _MIN_CORRELATION, Bound.MIN)


def _measure_target(phantom: HeadPhantom, path: Path, fixed: ImageSeries) -> Measurement:
    grid = fixed.volume.grid
    mapped_rois = read_structure_set(path, fixed.header.frame_of_reference_uid, grid, include_generated=True).rois
    expected = RoiSurface.from_roi(phantom.create_rois(phantom.fixed_contrast)[1], grid)
    assert expected is not None
    contour_points_mm = np.concatenate(next(roi for roi in mapped_rois if roi.name == expected.name).contours_mm)
    distance_mm = expected.compute_distances_mm(contour_points_mm).mean()
    return Measurement("GTV mean distance (mm)", distance_mm, CONTOUR_TOLERANCE_MM)


def _measure_results(
    phantom: HeadPhantom, contrast: str, directory: Path, received_paths: Sequence[Path]
) -> Iterator[Measurement]:
    paths = group_files_by_sop_class(received_paths)
    fixed_points_mm, moving_points_mm = phantom.create_landmarks(contrast)
    fixed, moving = _read_phantom_series(phantom, contrast, directory)
    moving_frame_uid = moving.header.frame_of_reference_uid
    transform: Transform = read_rigid_registration(paths[uid.SpatialRegistrationStorage][0], moving_frame_uid)
    if not phantom.warp_mm:
        half_voxel_mm = min(series.volume.grid.spacing_mm.max() for series in (fixed, moving)) / 2
        errors_mm = compute_norms(transform.transform_points(fixed_points_mm) - moving_points_mm)
        yield Measurement("rigid maximum TRE (mm)", errors_mm.max(), half_voxel_mm)
    for path in paths.get(uid.DeformableSpatialRegistrationStorage, ()):
        transform = read_deformable_registration(path, moving_frame_uid)
        errors_mm = compute_norms(transform.transform_points(fixed_points_mm) - moving_points_mm)
        yield Measurement("deformable mean TRE (mm)", errors_mm.mean(), MEAN_TOLERANCE_MM)
        yield Measurement("deformable maximum TRE (mm)", errors_mm.max(), MAX_TOLERANCE_MM)
    yield _measure_correlation(paths[uid.MRImageStorage], moving, transform, fixed_points_mm)
    yield _measure_target(phantom, paths[uid.RTStructureSetStorage][0], fixed)


def _write_mismatched_inputs(phantom: HeadPhantom, contrast: str, directory: Path) -> None:
    """Write the fixed series of one phantom and the moving series of another under one patient ID."""
    temporary_directory = directory / "temporary"
    for source, name in ((phantom, phantom.fixed_contrast), (replace(phantom, seed=phantom.seed + 1), contrast)):
        write_head_phantom(source, temporary_directory, [contrast], patient_id="PHANTOM-MISMATCH")
        (temporary_directory / name.lower()).rename(directory / name.lower())
        shutil.rmtree(temporary_directory)


def iter_head_trials(route: HeadRoute, resolution: str) -> Iterator[Trial]:
    """Yield each patient position with each kind of motion, then a patient mismatch."""
    is_mr_to_mr = route.task is Task.MR_TO_MR
    base = HeadPhantom(FIRST_SEED, resolution=resolution, fixed_contrast="T2" if is_mr_to_mr else "CT")
    for seed_offset, (position, motion) in enumerate(product(_PATIENT_POSITIONS, _MOTIONS), 2):
        rotation_degrees, warp_mm = _MOTIONS[motion]
        if warp_mm and route.deformable is DeformableMethod.NONE:
            continue
        phantom = replace(base, seed=base.seed + seed_offset, rotation_degrees=rotation_degrees, warp_mm=warp_mm)
        contrast = "T1" if seed_offset % 2 or is_mr_to_mr else "T2"
        write_inputs = partial(_write_inputs, phantom, contrast, _PATIENT_POSITIONS[position])
        yield Trial(f"{position} {motion} {contrast}", write_inputs, partial(_measure_results, phantom, contrast))
    yield Trial("patient mismatch", partial(_write_mismatched_inputs, base, "T1"), None)
