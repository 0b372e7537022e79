"""Writing the head and liver phantoms as a scanner and a planning system would export them."""

from collections.abc import Sequence
from copy import deepcopy
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid

from dicom_io.readers.series import read_series_directory
from dicom_io.writers.datasets import create_dataset, format_decimal_strings, generate_uid
from dicom_io.writers.files import save_instance
from dicom_io.writers.images import CT_RESCALE_INTERCEPT, write_slices
from dicom_io.writers.series_metadata import SeriesMetadata, create_series_dataset
from dicom_io.writers.structure_sets import write_structure_set
from pipeline.core.volume import Volume
from pipeline.head.phantom.patient import HeadPhantom
from pipeline.liver.phantom.patient import LiverPhantom, UltrasoundView
from pipeline.structures.roi import Roi

_MODEL_NAME = "procedural phantom"
_SERIES_NUMBERS = {"CT": 1, "T1": 2, "T2": 3}
_STRUCTURE_SET_SERIES_NUMBER = 90
_PRIOR_STUDY_AGE_DAYS = 3

_COMMON_MR_ATTRIBUTES: dict[str, Any] = {"SequenceVariant": "NONE", "ScanOptions": None, "EchoTrainLength": 1}
_ACQUISITION_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "CT": {"KVP": 120, "AcquisitionNumber": 1, "RescaleIntercept": CT_RESCALE_INTERCEPT, "RescaleSlope": 1},
    "T1": {
        **_COMMON_MR_ATTRIBUTES,
        "ScanningSequence": "GR",
        "MRAcquisitionType": "3D",
        "RepetitionTime": 8,
        "EchoTime": 3,
    },
    "T2": {
        **_COMMON_MR_ATTRIBUTES,
        "ScanningSequence": "SE",
        "MRAcquisitionType": "2D",
        "RepetitionTime": 4500,
        "EchoTime": 100,
    },
}
# For each PatientPosition, the LPS axes that are antiparallel to the scanner's axes.
_FLIPPED_AXES = {"HFS": (), "HFP": (0, 1), "FFS": (0, 2)}


def create_study(patient_id: str, days_ago: int = 0) -> Dataset:
    """Create the patient, study and Frame of Reference attributes that the series of one study share."""
    study_date = date.today() - timedelta(days=days_ago)
    return create_dataset(
        PatientID=patient_id,
        PatientName=f"Phantom^{patient_id}",
        PatientSex="O",
        StudyInstanceUID=generate_uid(),
        StudyDate=f"{study_date:%Y%m%d}",
        StudyTime="090000",
        StudyID="1",
        FrameOfReferenceUID=generate_uid(),
    )


def write_phantom_series(volume: Volume, contrast: str, study: Dataset, directory: Path, **attributes: Any) -> None:
    """Write an original series whose `contrast` is "CT", "T1" or "T2". `attributes` override the defaults."""
    is_ct = contrast == "CT"
    metadata = SeriesMetadata(_SERIES_NUMBERS[contrast], f"Phantom {contrast}", model_name=_MODEL_NAME)
    if is_ct:
        header = create_series_dataset(study, uid.CTImageStorage, "CT", metadata)
        stored = volume.with_voxels(volume.voxels - CT_RESCALE_INTERCEPT)
    else:
        header = create_series_dataset(study, uid.MRImageStorage, "MR", metadata)
        stored = volume
    header.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL" if is_ct else "OTHER"]
    header.SeriesDate = study.StudyDate
    header.SeriesTime = study.StudyTime
    header.FrameOfReferenceUID = study.FrameOfReferenceUID
    header.PositionReferenceIndicator = None
    header.PatientPosition = "HFS"
    header.BodyPartExamined = "HEAD"
    # Merging a dataset replaces elements. Assigning values would modify those that `header` shares with `study`.
    header.update(create_dataset(**_ACQUISITION_ATTRIBUTES[contrast] | attributes))
    write_slices(header, stored, directory)


def _write_phantom_structure_set(rois: Sequence[Roi], series_directory: Path) -> None:
    name = series_directory.name
    metadata = SeriesMetadata(_STRUCTURE_SET_SERIES_NUMBER, f"Contours {name.upper()}", model_name=_MODEL_NAME)
    path = series_directory.with_name(f"{name}_rtstruct.dcm")
    write_structure_set(rois, read_series_directory(series_directory), metadata, path)


def _write_ground_truth(phantom: HeadPhantom, contrast: str, path: Path) -> None:
    ct_points_mm, moving_points_mm = phantom.create_landmarks(contrast)
    transform = phantom.mr_to_ct
    np.savez(
        path,
        ct_points=ct_points_mm,
        moving_points=moving_points_mm,
        mr_to_ct_matrix=transform.rigid.matrix,
        field_mm=transform.displacements_mm,
        field_origin_mm=transform.field_grid.origin_mm,
        field_steps_mm=transform.field_grid.spacing_vectors,
    )


def write_head_phantom(
    phantom: HeadPhantom,
    directory: Path,
    weightings: Sequence[str] = ("T1", "T2"),
    patient_position: str = "HFS",
    patient_id: str = "",
) -> None:
    """Write a subdirectory and a structure set for each series, and the ground truth to truth.npz."""
    patient_id = patient_id or f"PHANTOM-{phantom.seed}"
    fixed_study = create_study(patient_id)
    moving_study = create_study(patient_id, days_ago=_PRIOR_STUDY_AGE_DAYS)
    for contrast in (phantom.fixed_contrast, *weightings):
        series_directory = directory / contrast.lower()
        study = fixed_study if contrast == phantom.fixed_contrast else moving_study
        volume = phantom.simulate_image(contrast).flip_axes(_FLIPPED_AXES[patient_position])
        write_phantom_series(volume, contrast, study, series_directory, PatientPosition=patient_position)
        _write_phantom_structure_set(phantom.create_rois(contrast), series_directory)
    _write_ground_truth(phantom, weightings[-1], directory / "truth.npz")


def write_ultrasound_volume(b_mode: Volume, apex_mm: np.ndarray, series: Dataset, path: Path) -> None:
    """Write an Enhanced US Volume in its own Volume Frame of Reference, without the acquisition modules."""
    grid = b_mode.grid
    image = deepcopy(series)
    image.set_pixel_data(np.ceil(b_mode.voxels).astype(np.uint8), "MONOCHROME2", 8)
    shared_groups = create_dataset(
        PixelMeasuresSequence=[create_dataset(PixelSpacing=format_decimal_strings(grid.spacing_mm[1:]))],
        PlaneOrientationVolumeSequence=[create_dataset(ImageOrientationVolume=grid.direction[[2, 1]].ravel().tolist())],
        ImageDataTypeSequence=[create_dataset(DataType="TISSUE_INTENSITY")],
    )
    image.SharedFunctionalGroupsSequence = [shared_groups]
    positions_mm = grid.index_to_physical(np.outer(np.arange(grid.shape[0]), (1, 0, 0))).tolist()
    image.PerFrameFunctionalGroupsSequence = [
        create_dataset(PlanePositionVolumeSequence=[create_dataset(ImagePositionVolume=position_mm)])
        for position_mm in positions_mm
    ]
    image.VolumeFrameOfReferenceUID = generate_uid()
    image.UltrasoundAcquisitionGeometry = "APEX"
    image.ApexPosition = apex_mm.tolist()
    save_instance(image, path)


def write_liver_phantom(
    phantom: LiverPhantom, views: Sequence[UltrasoundView], directory: Path, patient_id: str
) -> None:
    """Write the CT to ct/ with a structure set beside it, and one series with an instance for each view to us/."""
    ct_directory = directory / "ct"
    ct_study = create_study(patient_id, days_ago=_PRIOR_STUDY_AGE_DAYS)
    write_phantom_series(phantom.simulate_ct(), "CT", ct_study, ct_directory, BodyPartExamined="LIVER")
    _write_phantom_structure_set([phantom.create_liver_roi()], ct_directory)

    metadata = SeriesMetadata(1, "Phantom US", model_name=_MODEL_NAME)
    series = create_series_dataset(create_study(patient_id), uid.EnhancedUSVolumeStorage, "US", metadata)
    for instance_number, view in enumerate(views, 1):
        series.InstanceNumber = instance_number
        path = directory / "us" / f"{instance_number}.dcm"
        write_ultrasound_volume(view.ultrasound.b_mode, np.zeros(3), series, path)
