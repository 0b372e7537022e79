"""Writing RGB images as a Secondary Capture series."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from highdicom.sc import SCImage
from pydicom import Dataset

from dicom_io.readers.series import ImageSeries
from dicom_io.writers.datasets import MAX_SHORT_TEXT_LENGTH, create_dataset, generate_uid
from dicom_io.writers.files import InstanceFile, save_series
from dicom_io.writers.series_metadata import SeriesMetadata, create_series_dataset
from pipeline.core.grid import Grid

_MIN_AXIAL_COSINE = 0.9999


def _get_orientation_letter(direction: np.ndarray) -> str:
    """Return the PatientOrientation letter of the patient axis that is closest to `direction`."""
    axis = int(np.abs(direction).argmax())
    letters = "LPH" if direction[axis] > 0 else "RAF"
    return letters[axis]


def _create_shared_attributes(
    rgb_frame: np.ndarray, grid: Grid, study_series: ImageSeries, metadata: SeriesMetadata
) -> Dataset:
    capture = SCImage(
        pixel_array=rgb_frame,
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=(_get_orientation_letter(grid.direction[2]), _get_orientation_letter(grid.direction[1])),
        pixel_spacing=tuple(grid.spacing_mm[1:].round(7)),
        study_instance_uid=study_series.header.study_instance_uid,
        series_instance_uid=generate_uid(),
        sop_instance_uid=generate_uid(),
        series_number=metadata.number,
        instance_number=1,
        manufacturer="",
    )
    # Patient and study are copied as for other objects: highdicom omits IssuerOfPatientID and rejects invalid dates.
    dataset = Dataset(capture)
    dataset.pop("SpecificCharacterSet", None)
    dataset.pop("ContributingEquipmentSequence", None)
    dataset.update(create_series_dataset(study_series.attributes, capture.SOPClassUID, "OT", metadata))
    dataset.ConversionType = "WSD"
    dataset.BodyPartExamined = metadata.body_part
    dataset.BurnedInAnnotation = "NO"
    dataset.DerivationDescription = metadata.provenance[:MAX_SHORT_TEXT_LENGTH]
    return dataset


def _iter_slice_attributes(grid: Grid) -> Iterator[Dataset]:
    is_axial = abs(grid.direction[0, 2]) > _MIN_AXIAL_COSINE
    positions_mm = grid.index_to_physical(np.outer(np.arange(grid.shape[0]), (1, 0, 0)))
    for z_mm in positions_mm[:, 2]:
        yield create_dataset(ImageComments=f"z = {z_mm:.1f} mm") if is_axial else Dataset()


def write_secondary_captures(
    rgb_frames: Iterable[np.ndarray], grid: Grid, study_series: ImageSeries, metadata: SeriesMetadata, directory: Path
) -> list[InstanceFile]:
    """Write one uint8 image of shape (rows, columns, 3) for each slice of `grid`, in the study of `study_series`."""
    remaining_frames = iter(rgb_frames)
    first_frame = next(remaining_frames)
    shared_attributes = _create_shared_attributes(first_frame, grid, study_series, metadata)
    slices = zip(_iter_slice_attributes(grid), chain([first_frame], remaining_frames), strict=True)
    return save_series(shared_attributes, slices, directory, metadata.uid_root)
