"""Extraction of a `Header` from a pydicom dataset."""

from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset, uid

from dicom_io.readers.elements import get_float, get_floats, get_functional_group, get_integer, get_string, get_values
from dicom_io.readers.headers import (
    CT_SOP_CLASSES,
    MAX_FRAMES,
    MR_SOP_CLASSES,
    NON_TISSUE_IMAGE_TYPE,
    SERIES_DESCRIPTION_SUFFIX,
    SOFTWARE_NAME,
    Acquisition,
    Frame,
    Header,
    Patient,
)
from pipeline.core.errors import InvalidInputError

_REQUIRED_KEYWORDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
_SCANNING_SEQUENCE_BY_ECHO_PULSE_SEQUENCE = {"SPIN": ("SE",), "GRADIENT": ("GR",), "BOTH": ("SE", "GR")}


class _PlaneGeometry(NamedTuple):
    position_mm: tuple[float, ...]
    orientation: tuple[float, ...]

    @property
    def is_complete(self) -> bool:
        return len(self.position_mm) == 3 and len(self.orientation) == 6

    @property
    def basis(self) -> np.ndarray:
        """The row direction, the column direction and the normal, as the rows of a matrix."""
        row_direction = self.orientation[:3]
        column_direction = self.orientation[3:]
        return np.array([row_direction, column_direction, np.cross(row_direction, column_direction)])


def _get_patient_plane(dataset: Dataset, frame_index: int) -> _PlaneGeometry:
    position = get_functional_group(dataset, frame_index, "PlanePositionSequence")
    orientation = get_functional_group(dataset, frame_index, "PlaneOrientationSequence")
    return _PlaneGeometry(
        get_floats(position, "ImagePositionPatient"), get_floats(orientation, "ImageOrientationPatient")
    )


def _get_volume_plane(dataset: Dataset, frame_index: int) -> _PlaneGeometry:
    """Return a frame's geometry in the Volume Frame of Reference of an Enhanced US Volume."""
    position = get_functional_group(dataset, frame_index, "PlanePositionVolumeSequence")
    orientation = get_functional_group(dataset, frame_index, "PlaneOrientationVolumeSequence")
    return _PlaneGeometry(
        get_floats(position, "ImagePositionVolume"), get_floats(orientation, "ImageOrientationVolume")
    )


def _get_echo_time_ms(dataset: Dataset, frame_index: int) -> float | None:
    echo = get_functional_group(dataset, frame_index, "MREchoSequence")
    return get_float(echo, "EffectiveEchoTime") or get_float(dataset, "EchoTime")


def _get_rescale_value(dataset: Dataset, keyword: str, default: float) -> float:
    value = get_float(dataset, keyword)
    if value is not None:
        return value
    if get_values(dataset, keyword):
        raise InvalidInputError(f"{keyword} is not a finite number")
    return default


def _get_image_type(dataset: Dataset, frame_index: int) -> tuple[str, ...]:
    data_type = get_string(get_functional_group(dataset, frame_index, "ImageDataTypeSequence"), "DataType")
    if data_type not in ("", "TISSUE_INTENSITY"):
        return (NON_TISSUE_IMAGE_TYPE,)
    frame_type = get_values(get_functional_group(dataset, frame_index, "MRImageFrameTypeSequence"), "FrameType")
    return tuple(str(value).upper() for value in frame_type or get_values(dataset, "ImageType"))


def _parse_frame(dataset: Dataset, frame_index: int, plane: _PlaneGeometry) -> Frame:
    pixel_measures = get_functional_group(dataset, frame_index, "PixelMeasuresSequence")
    rescale = get_functional_group(dataset, frame_index, "PixelValueTransformationSequence")
    return Frame(
        index=frame_index,
        position_mm=plane.position_mm,
        orientation=plane.orientation,
        pixel_spacing_mm=get_floats(pixel_measures, "PixelSpacing"),
        shape=(get_integer(dataset, "Rows") or 0, get_integer(dataset, "Columns") or 0),
        thickness_mm=get_float(pixel_measures, "SliceThickness"),
        rescale_slope=_get_rescale_value(rescale, "RescaleSlope", default=1.0),
        rescale_intercept=_get_rescale_value(rescale, "RescaleIntercept", default=0.0),
        echo_time_ms=_get_echo_time_ms(dataset, frame_index),
        image_type=_get_image_type(dataset, frame_index),
    )


def _parse_frames(dataset: Dataset, *, use_volume_coordinates: bool = False) -> tuple[Frame, ...]:
    frame_count = get_integer(dataset, "NumberOfFrames") or 1
    if frame_count > MAX_FRAMES:
        raise InvalidInputError(f"NumberOfFrames is {frame_count}; the limit is {MAX_FRAMES}")
    get_plane = _get_volume_plane if use_volume_coordinates else _get_patient_plane
    return tuple(_parse_frame(dataset, index, get_plane(dataset, index)) for index in range(frame_count))


def _get_scanning_sequence(dataset: Dataset, modifier: Dataset) -> tuple[str, ...]:
    """Return ScanningSequence, or derive it from the attributes that replace it in an Enhanced MR image."""
    if values := get_values(dataset, "ScanningSequence"):
        return tuple(str(value) for value in values)
    terms = list(_SCANNING_SEQUENCE_BY_ECHO_PULSE_SEQUENCE.get(get_string(dataset, "EchoPulseSequence"), ()))
    if get_string(modifier, "InversionRecovery") == "YES":
        terms.append("IR")
    if get_string(dataset, "EchoPlanarPulseSequence") == "YES":
        terms.append("EP")
    return tuple(terms)


def parse_acquisition(dataset: Dataset) -> Acquisition:
    """Extract the sequence parameters of a single-frame MR image, or of the first frame of an enhanced one."""
    timing = get_functional_group(dataset, 0, "MRTimingAndRelatedParametersSequence")
    modifier = get_functional_group(dataset, 0, "MRModifierSequence")
    return Acquisition(
        scanning_sequence=_get_scanning_sequence(dataset, modifier),
        repetition_time_ms=get_float(timing, "RepetitionTime"),
        echo_time_ms=_get_echo_time_ms(dataset, 0),
        inversion_time_ms=get_float(modifier, "InversionTimes") or get_float(dataset, "InversionTime"),
        flip_angle_degrees=get_float(timing, "FlipAngle"),
    )


def _parse_ultrasound_fields(dataset: Dataset) -> dict[str, Any]:
    """Extract the frames and the apex, in patient coordinates if the image has them, else in volume coordinates."""
    volume_plane = _get_volume_plane(dataset, 0)
    patient_plane = _get_patient_plane(dataset, 0)
    fields: dict[str, Any] = {"frames": _parse_frames(dataset, use_volume_coordinates=not patient_plane.is_complete)}
    if not patient_plane.is_complete:
        fields["frame_of_reference_uid"] = get_string(dataset, "VolumeFrameOfReferenceUID")

    apex_mm = get_floats(dataset, "ApexPosition")  # always in volume coordinates
    if len(apex_mm) != 3 or not volume_plane.is_complete:
        return fields
    if patient_plane.is_complete:
        offset_mm = volume_plane.basis @ np.subtract(apex_mm, volume_plane.position_mm)
        apex_mm = tuple((offset_mm @ patient_plane.basis + patient_plane.position_mm).tolist())
    fields["apex_mm"] = apex_mm
    return fields


def _parse_structure_set_fields(dataset: Dataset) -> dict[str, Any]:
    rois = dataset.get("StructureSetROISequence") or ()
    referenced_instances = {
        get_string(series, "SeriesInstanceUID"): tuple(
            get_string(image, "ReferencedSOPInstanceUID") for image in series.get("ContourImageSequence") or ()
        )
        for frame_of_reference in dataset.get("ReferencedFrameOfReferenceSequence") or ()
        for study in frame_of_reference.get("RTReferencedStudySequence") or ()
        for series in study.get("RTReferencedSeriesSequence") or ()
    }
    frame_of_reference_uids = {get_string(roi, "ReferencedFrameOfReferenceUID") for roi in rois}
    return {
        "roi_names": tuple(get_string(roi, "ROIName") for roi in rois),
        "roi_frame_of_reference_uids": tuple(sorted(frame_of_reference_uids)),
        "referenced_instances": referenced_instances,
    }


def _is_plan_dose(dataset: Dataset) -> bool:
    is_plan_sum = get_string(dataset, "DoseSummationType") in ("PLAN", "MULTI_PLAN")
    return is_plan_sum and get_string(dataset, "DoseType") != "ERROR"


def _parse_class_specific_fields(dataset: Dataset, sop_class_uid: str) -> dict[str, Any]:
    if sop_class_uid in CT_SOP_CLASSES:
        return {"frames": _parse_frames(dataset)}
    if sop_class_uid in MR_SOP_CLASSES:
        return {"frames": _parse_frames(dataset), "acquisition": parse_acquisition(dataset)}
    if sop_class_uid == uid.EnhancedUSVolumeStorage:
        return _parse_ultrasound_fields(dataset)
    if sop_class_uid == uid.RTStructureSetStorage:
        return _parse_structure_set_fields(dataset)
    if sop_class_uid == uid.RTDoseStorage:
        return {"is_plan_dose": _is_plan_dose(dataset)}
    return {}


def _parse_acquisition_time(dataset: Dataset) -> datetime | None:
    """Return the most specific valid date and time. An invalid time counts as midnight."""
    # The creation date of an image may be that of an export, but that of a dose shows which dose is newer.
    instance_prefixes = (
        ("Content", "InstanceCreation") if dataset.SOPClassUID == uid.RTDoseStorage else ("StructureSet",)
    )
    for prefix in (*instance_prefixes, "Series", "Study"):
        date_text = get_string(dataset, f"{prefix}Date").replace(".", "")
        time_text = get_string(dataset, f"{prefix}Time").replace(":", "")[:6].ljust(6, "0")
        for candidate_time in (time_text, "000000"):
            try:
                return datetime.strptime(date_text + candidate_time, "%Y%m%d%H%M%S")
            except ValueError:
                continue
    return None


def _is_self_generated(dataset: Dataset, sop_class_uid: str) -> bool:
    if get_string(dataset, "ManufacturerModelName") == SOFTWARE_NAME:
        return True
    # A planning system that exports a result under its own model name and UIDs still keeps the description.
    has_suffix = get_string(dataset, "SeriesDescription").endswith(SERIES_DESCRIPTION_SUFFIX)
    return has_suffix and sop_class_uid != uid.RTStructureSetStorage


def _parse_patient(dataset: Dataset) -> Patient:
    return Patient(
        id=get_string(dataset, "PatientID"),
        issuer=get_string(dataset, "IssuerOfPatientID"),
        name=get_string(dataset, "PatientName"),
        birth_date=get_string(dataset, "PatientBirthDate"),
        sex=get_string(dataset, "PatientSex"),
    )


def parse_header(dataset: Dataset) -> Header:
    """Extract the header of an instance of any SOP class.

    Raises `InvalidInputError` for a missing identifying UID, an invalid rescale value or too many frames.
    """
    for keyword in _REQUIRED_KEYWORDS:
        if not get_string(dataset, keyword):
            raise InvalidInputError(f"the instance has no {keyword}")
    sop_class_uid = get_string(dataset, "SOPClassUID")
    fields = _parse_class_specific_fields(dataset, sop_class_uid)
    fields.setdefault("frame_of_reference_uid", get_string(dataset, "FrameOfReferenceUID"))
    return Header(
        sop_instance_uid=get_string(dataset, "SOPInstanceUID"),
        sop_class_uid=sop_class_uid,
        series_instance_uid=get_string(dataset, "SeriesInstanceUID"),
        study_instance_uid=get_string(dataset, "StudyInstanceUID"),
        patient=_parse_patient(dataset),
        modality=get_string(dataset, "Modality"),
        series_description=get_string(dataset, "SeriesDescription"),
        series_number=get_integer(dataset, "SeriesNumber"),
        instance_number=get_integer(dataset, "InstanceNumber"),
        acquired_at=_parse_acquisition_time(dataset),
        is_self_generated=_is_self_generated(dataset, sop_class_uid),
        **fields,
    )
