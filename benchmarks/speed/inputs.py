"""The phantom patients of the speed benchmark, written as DICOM files."""

import os
import shutil
from enum import StrEnum

import numpy as np
from pydicom import uid

from daemon.reporting.csv_files import LANDMARKS_FILE, write_landmarks
from dicom_io.writers.phantom import create_study, write_head_phantom, write_liver_phantom, write_phantom_series
from pipeline.core.grid import Grid
from pipeline.core.resampling import resample_volume
from pipeline.core.volume import AIR_HU
from pipeline.head.phantom.patient import HeadPhantom
from pipeline.head.phantom.protocols import Resolution
from pipeline.liver.phantom.patient import LiverPhantom
from tests.support.dicom_files import copy_as_patient, list_dicom_files, modify_files

# Sequence parameters that make a copy of the T2 series a FLAIR, and a copy of the T1 series a PD.
_SECOND_SERIES_ATTRIBUTES = {
    "T2": {"InversionTime": 2400, "ScanningSequence": ["SE", "IR"]},
    "T1": {"ScanningSequence": "SE", "RepetitionTime": 3000},
}


class CaseName(StrEnum):
    """The benchmark cases. The values are command-line arguments, directory names and column headings."""

    SMALL = "small"
    TYPICAL = "usual"
    LARGE = "large"
    LIVER = "liver"


def _write_large_case(phantom, directory):
    """Write a 1024x1024x700 CT and four MR series, all compressed with JPEG-LS."""
    patient_id = "PHANTOM-LARGE"
    ct = phantom.simulate_image("CT")
    grid = Grid.from_center((700, 1024, 1024), (0.43, 0.35, 0.35), ct.grid.get_corners().mean(0))
    large_ct = resample_volume(ct, grid, fill_value=AIR_HU, dtype=np.int16)
    write_phantom_series(large_ct, "CT", create_study(patient_id), directory / "ct")
    mr_study = create_study(patient_id, days_ago=3)
    for contrast, attributes in _SECOND_SERIES_ATTRIBUTES.items():
        mr = phantom.simulate_image(contrast)
        write_phantom_series(mr, contrast, mr_study, directory / contrast.lower())
        write_phantom_series(mr, contrast, mr_study, directory / f"{contrast.lower()}-other", **attributes)
    paths = list_dicom_files(directory)
    modify_files(paths, lambda image: image.compress(uid.JPEGLSLossless, generate_instance_uid=False))
    ct_points_mm, mr_points_mm = phantom.create_landmarks("T2")
    np.savez(directory / "truth.npz", ct_points=ct_points_mm, moving_points=mr_points_mm)


def _write_liver_case(phantom, directory):
    view = phantom.simulate_view(spacing_mm=0.9)
    write_liver_phantom(phantom, [view], directory, "PHANTOM-LIVER")
    fixed_points_mm, moving_points_mm = view.create_landmarks()
    write_landmarks(fixed_points_mm, moving_points_mm, directory / LANDMARKS_FILE)


def write_case(name, seed, directory):
    """Write the case with the `CaseName` `name`."""
    match name:
        case CaseName.SMALL:
            write_head_phantom(HeadPhantom(seed, resolution=Resolution.STANDARD), directory, ["T2"])
        case CaseName.TYPICAL:
            write_head_phantom(HeadPhantom(seed, resolution=Resolution.CLINICAL), directory, ["T2"])
        case CaseName.LARGE:
            _write_large_case(HeadPhantom(seed, resolution=Resolution.CLINICAL), directory)
        case CaseName.LIVER:
            _write_liver_case(LiverPhantom(seed), directory)


def write_patient_copy(paths, patient_id, directory):
    """Replace `directory` with copies of the files for another patient, and return their paths in the same order."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for index, dataset in enumerate(copy_as_patient(paths, patient_id)):
        dataset.save_as(directory / f"{index:05}.dcm")
    os.sync()  # so that write-back does not slow the next measurement
    return list_dicom_files(directory)
