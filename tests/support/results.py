"""Checks of delivered results, computed from the DICOM standard's definitions instead of regfuse's readers."""

import subprocess
from functools import cache

import numpy as np
from pydicom import dcmread, uid
from scipy.interpolate import RegularGridInterpolator
from scipy.spatial import KDTree

from pipeline.core.interpolation import sample_volume
from tests.support.dicom_files import list_dicom_files
from tests.support.phantoms import QUICK_PHANTOM, QUICK_TOLERANCE_MM, get_phantom_volume
from tests.support.requirements import find_program

_MAX_DECIMAL_STRING_LENGTH = 16


def filter_by_sop_class(datasets, sop_class_uid):
    """Return the datasets of one SOP class."""
    return [dataset for dataset in datasets if dataset.SOPClassUID == sop_class_uid]


def find_by_modality(datasets, modality):
    """Return the first dataset of a modality."""
    return next(dataset for dataset in datasets if dataset.Modality == modality)


def extract_pdf_text(path):
    """Return the text of a PDF file with its layout preserved."""
    command = [find_program("pdftotext"), "-layout", path, "-"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_valid_dicom(directory):
    """Validate one instance of each series with dciodvfy, and the consistency of all instances with dcentvfy."""
    paths = list_dicom_files(directory)
    path_by_series = {dcmread(path, stop_before_pixels=True).SeriesInstanceUID: path for path in paths}
    for path in path_by_series.values():
        report = _run_validator("dciodvfy", [path])
        assert report
        assert "Error" not in report, report
    report = _run_validator("dcentvfy", paths)
    assert "Error" not in report, report


def assert_correct_results(datasets, ct, mr):
    """Assert that `datasets` are one complete, accurate result for QUICK_PHANTOM. `ct` and `mr` are source images."""
    (rigid,) = filter_by_sop_class(datasets, uid.SpatialRegistrationStorage)
    (deformable,) = filter_by_sop_class(datasets, uid.DeformableSpatialRegistrationStorage)
    (structure_set,) = filter_by_sop_class(datasets, uid.RTStructureSetStorage)
    captures = filter_by_sop_class(datasets, uid.SecondaryCaptureImageStorage)
    images = filter_by_sop_class(datasets, uid.MRImageStorage)
    images.sort(key=lambda image: image.ImagePositionPatient[2])

    for dataset in datasets:
        assert dataset.PatientID == ct.PatientID
        assert str(dataset.PatientName) == str(ct.PatientName)
        assert dataset.StudyInstanceUID == ct.StudyInstanceUID
    for dataset in (rigid, deformable, structure_set, *images):
        assert dataset.FrameOfReferenceUID == ct.FrameOfReferenceUID
    assert len(captures) == len(images) == images[-1].InstanceNumber

    ct_landmarks_mm, mr_landmarks_mm = QUICK_PHANTOM.create_landmarks("T2")
    registered_frames = [item.FrameOfReferenceUID for item in rigid.RegistrationSequence]
    assert registered_frames == [ct.FrameOfReferenceUID, mr.FrameOfReferenceUID]
    rigid_errors_mm = np.linalg.norm(_apply_rigid_registration(rigid, mr_landmarks_mm) - ct_landmarks_mm, axis=1)
    assert rigid_errors_mm.mean() < 2.2

    mapped_landmarks_mm = _apply_deformable_registration(deformable, ct_landmarks_mm)
    assert np.linalg.norm(mapped_landmarks_mm - mr_landmarks_mm, axis=1).mean() < QUICK_TOLERANCE_MM

    expected_intensities = sample_volume(get_phantom_volume(QUICK_PHANTOM, "T2"), mapped_landmarks_mm)
    assert np.corrcoef(_sample_images(images, ct_landmarks_mm), expected_intensities)[0, 1] > 0.98
    assert (images[0].ImagePositionPatient[2] - ct.ImagePositionPatient[2]) % ct.SliceThickness < 1e-3
    assert images[0].SourceInstanceSequence[0].ReferencedSOPInstanceUID == deformable.SOPInstanceUID

    _assert_correct_structures(structure_set)


def _run_validator(name, paths):
    return subprocess.run([find_program(name), *paths], capture_output=True, text=True, errors="replace").stderr


def _interpolate_axial(values, origin_mm, spacing_mm, points_mm):
    """Interpolate `values`, indexed (z, y, x), at `points_mm`. The other arguments are in (x, y, z) order."""
    coordinates = [origin_mm[2 - axis] + spacing_mm[2 - axis] * np.arange(values.shape[axis]) for axis in range(3)]
    return RegularGridInterpolator(coordinates, values.astype(float))(points_mm[:, ::-1])


def _apply_rigid_registration(registration, moving_points_mm):
    matrix_item = registration.RegistrationSequence[1].MatrixRegistrationSequence[0].MatrixSequence[0]
    elements = matrix_item.FrameOfReferenceTransformationMatrix
    assert max(len(str(element)) for element in elements) <= _MAX_DECIMAL_STRING_LENGTH
    matrix = np.array(elements).reshape(4, 4)
    return moving_points_mm @ matrix[:3, :3].T + matrix[:3, 3]


def _apply_deformable_registration(registration, fixed_points_mm):
    grid = registration.DeformableRegistrationSequence[1].DeformableRegistrationGridSequence[0]
    field_mm = np.frombuffer(grid.VectorGridData, "<f4").reshape(*grid.GridDimensions[::-1], 3)
    displacements_mm = _interpolate_axial(field_mm, grid.ImagePositionPatient, grid.GridResolution, fixed_points_mm)
    return fixed_points_mm + displacements_mm


def _sample_images(images, points_mm):
    first_image = images[0]
    row_spacing_mm, column_spacing_mm = first_image.PixelSpacing
    spacing_mm = [column_spacing_mm, row_spacing_mm, first_image.SliceThickness]
    voxels = np.array([image.pixel_array for image in images])
    return _interpolate_axial(voxels, first_image.ImagePositionPatient, spacing_mm, points_mm)


def _assert_correct_structures(structure_set):
    assert [roi.ROIName for roi in structure_set.StructureSetROISequence] == ["Ventricles", "GTV"]
    contours = structure_set.ROIContourSequence[1].ContourSequence
    tumor_points_mm = np.concatenate([np.reshape(contour.ContourData, (-1, 3)) for contour in contours])
    distances_mm, _ = KDTree(_get_true_tumor_points()).query(tumor_points_mm)
    assert distances_mm.mean() < 1.0


@cache
def _get_true_tumor_points():
    return np.concatenate(QUICK_PHANTOM.create_rois("CT")[1].contours_mm)
