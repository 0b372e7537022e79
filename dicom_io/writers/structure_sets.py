"""Writing ROIs as an RT Structure Set."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.charset import convert_encodings
from pydicom.dataelem import RawDataElement

from dicom_io.readers.series import ImageSeries
from dicom_io.readers.structure_sets import CONTOUR_DATA_TAG
from dicom_io.writers.datasets import (
    MAX_LONG_STRING_LENGTH,
    MAX_SHORT_STRING_LENGTH,
    copy_valid_elements,
    create_dataset,
)
from dicom_io.writers.files import InstanceFile, save_instance
from dicom_io.writers.references import create_instance_reference, create_instance_references
from dicom_io.writers.series_metadata import SeriesMetadata, create_series_dataset
from pipeline.core.grid import Grid
from pipeline.structures.roi import Roi

_DETACHED_STUDY_MANAGEMENT_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"
_UTF8_CHARACTER_SET = "ISO_IR 192"
# Keeps ContourData below 64 KB, so that a receiver can convert it to explicit VR.
_MAX_POINTS_PER_CONTOUR = 2000


def _encode_contour_data(points_mm: np.ndarray) -> bytes:
    # A structure set can have millions of coordinates, and one format operation is more than three times as fast as
    # `format_number_as_ds` on each. With three decimals, any coordinate in a patient is a valid DS.
    template = b"\\".join([b"%.3f"] * points_mm.size)
    encoded = template % tuple(points_mm.ravel().tolist())
    return encoded + b" " if len(encoded) % 2 else encoded


def _create_contour_item(points_mm: np.ndarray, geometric_type: str, image_reference: Dataset) -> Dataset:
    stride = (len(points_mm) - 1) // _MAX_POINTS_PER_CONTOUR + 1
    points_mm = points_mm[::stride]
    item = create_dataset(
        ContourImageSequence=[image_reference],
        ContourGeometricType=geometric_type,
        NumberOfContourPoints=len(points_mm),
    )
    # pydicom writes a raw element without parsing it if the dataset is marked as having the encoding of the file.
    encoded = _encode_contour_data(points_mm)
    item[CONTOUR_DATA_TAG] = RawDataElement(
        CONTOUR_DATA_TAG,
        VR=None,
        length=len(encoded),
        value=encoded,
        value_tell=0,
        is_implicit_VR=True,
        is_little_endian=True,
    )
    item.set_original_encoding(is_implicit_vr=True, is_little_endian=True, character_encoding="iso8859")
    return item


def _create_contour_items(roi: Roi, slice_references: Sequence[Dataset], grid: Grid) -> list[Dataset]:
    """Create an item for each contour and each point of `roi`, which references the nearest slice."""
    contours = [(contour_mm, "CLOSED_PLANAR") for contour_mm in roi.contours_mm]
    contours += [(point_mm[None], "POINT") for point_mm in roi.points_mm]
    items = []
    for points_mm, geometric_type in contours:
        nearest_index = round(grid.physical_to_index(points_mm[0])[0])
        slice_index = int(np.clip(nearest_index, 0, len(slice_references) - 1))
        items.append(_create_contour_item(points_mm, geometric_type, slice_references[slice_index]))
    return items


def _create_slice_references(series: ImageSeries) -> list[Dataset]:
    references = []
    for header, frame in series.stack.slices:
        reference = create_instance_reference(header)
        if len(header.frames) > 1:
            reference.ReferencedFrameNumber = frame.index + 1
        references.append(reference)
    return references


def _create_frame_of_reference_item(series: ImageSeries) -> Dataset:
    series_item = create_dataset(
        SeriesInstanceUID=series.header.series_instance_uid,
        ContourImageSequence=create_instance_references(series.instances),
    )
    study_item = create_dataset(
        ReferencedSOPClassUID=_DETACHED_STUDY_MANAGEMENT_SOP_CLASS,
        ReferencedSOPInstanceUID=series.header.study_instance_uid,
        RTReferencedSeriesSequence=[series_item],
    )
    return create_dataset(
        FrameOfReferenceUID=series.header.frame_of_reference_uid, RTReferencedStudySequence=[study_item]
    )


def _create_roi_item(roi_number: int, roi: Roi, frame_of_reference_uid: str, description: str) -> Dataset:
    item = create_dataset(
        ROINumber=roi_number,
        ROIName=roi.name[:MAX_LONG_STRING_LENGTH],
        ReferencedFrameOfReferenceUID=frame_of_reference_uid,
        ROIGenerationAlgorithm="AUTOMATIC",
    )
    if description:
        item.ROIDescription = description
        item.ROIGenerationDescription = description[:MAX_LONG_STRING_LENGTH]
    return item


def _can_encode(text: str, dataset: Dataset) -> bool:
    character_set = dataset.get("SpecificCharacterSet")
    encodings = convert_encodings(character_set) if character_set else ["ascii"]
    return all(any(character.encode(encoding, "ignore") for encoding in encodings) for character in text)


def write_structure_set(
    rois: Sequence[Roi], series: ImageSeries, metadata: SeriesMetadata, path: Path, *, roi_description: str = ""
) -> InstanceFile:
    """Write an unapproved RT Structure Set that references the slices of `series`.

    `roi_description` is stored in every ROI, to record where the ROI came from.
    """
    dataset = create_series_dataset(series.attributes, uid.RTStructureSetStorage, "RTSTRUCT", metadata)
    if not _can_encode("".join(roi.name for roi in rois), dataset):
        dataset.SpecificCharacterSet = _UTF8_CHARACTER_SET
    copy_valid_elements(series.attributes, dataset, ("FrameOfReferenceUID", "PositionReferenceIndicator"))
    dataset.OperatorsName = None
    dataset.StructureSetLabel = metadata.description[:MAX_SHORT_STRING_LENGTH].strip()
    dataset.StructureSetName = dataset.SeriesDescription
    dataset.StructureSetDate = dataset.SeriesDate
    dataset.StructureSetTime = dataset.SeriesTime
    dataset.ApprovalStatus = "UNAPPROVED"
    dataset.ReferencedFrameOfReferenceSequence = [_create_frame_of_reference_item(series)]

    slice_references = _create_slice_references(series)
    numbered_rois = list(enumerate(rois, 1))
    dataset.StructureSetROISequence = [
        _create_roi_item(number, roi, series.header.frame_of_reference_uid, roi_description)
        for number, roi in numbered_rois
    ]
    dataset.ROIContourSequence = [
        create_dataset(
            ReferencedROINumber=number,
            ROIDisplayColor=list(roi.color),
            ContourSequence=_create_contour_items(roi, slice_references, series.volume.grid),
        )
        for number, roi in numbered_rois
    ]
    dataset.RTROIObservationsSequence = [
        create_dataset(
            ObservationNumber=number,
            ReferencedROINumber=number,
            RTROIInterpretedType=roi.interpreted_type,
            ROIInterpreter=None,
        )
        for number, roi in numbered_rois
    ]
    return save_instance(dataset, path)
