"""Saving datasets as DICOM files."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element, write_file_meta_info
from pydicom.tag import Tag

from dicom_io.writers.datasets import generate_uid

# The only transfer syntax that every SCP must accept, and the only one without a 64 KB limit on ContourData.
TRANSFER_SYNTAX_UID = uid.ImplicitVRLittleEndian

_PREAMBLE_AND_PREFIX = bytes(128) + b"DICM"
_PIXEL_DATA_TAG = Tag("PixelData")


@dataclass(frozen=True)
class InstanceFile:
    """The path and the UIDs of a written instance."""

    path: Path
    sop_class_uid: str
    sop_instance_uid: str
    series_instance_uid: str


def save_instance(dataset: Dataset, path: Path) -> InstanceFile:
    """Save `dataset` with new file meta information, creating the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = TRANSFER_SYNTAX_UID
    dataset.save_as(path, enforce_file_format=True)
    return InstanceFile(path, str(dataset.SOPClassUID), str(dataset.SOPInstanceUID), str(dataset.SeriesInstanceUID))


def _encode_elements(dataset: Dataset) -> dict[int, bytes]:
    encoded_by_tag = {}
    for element in dataset:
        buffer = DicomBytesIO()
        buffer.is_implicit_VR = True
        buffer.is_little_endian = True
        write_data_element(buffer, element, dataset.get("SpecificCharacterSet"))
        encoded_by_tag[int(element.tag)] = buffer.getvalue()
    return encoded_by_tag


def _encode_file(file_meta: FileMetaDataset, encoded_by_tag: dict[int, bytes], pixels: np.ndarray) -> bytes:
    meta_buffer = DicomBytesIO()
    write_file_meta_info(meta_buffer, file_meta)
    elements = [encoded_by_tag[tag] for tag in sorted(encoded_by_tag)]
    padding = bytes(pixels.nbytes % 2)
    pixel_header = struct.pack("<HHI", _PIXEL_DATA_TAG.group, _PIXEL_DATA_TAG.element, pixels.nbytes + len(padding))
    pixel_data = np.ascontiguousarray(pixels).data
    return b"".join([_PREAMBLE_AND_PREFIX, meta_buffer.getvalue(), *elements, pixel_header, pixel_data, padding])


def save_series(
    shared_attributes: Dataset, slices: Iterable[tuple[Dataset, np.ndarray]], directory: Path, uid_root: str | None
) -> list[InstanceFile]:
    """Save one file for each pair of slice attributes and little-endian pixels, numbered from 1.

    `shared_attributes`, which make up most of each header, are encoded only once.
    """
    directory.mkdir(parents=True, exist_ok=True)
    shared_attributes.pop("PixelData", None)
    shared_elements = _encode_elements(shared_attributes)
    sop_class_uid = str(shared_attributes.SOPClassUID)
    series_instance_uid = str(shared_attributes.SeriesInstanceUID)
    file_meta = FileMetaDataset()
    file_meta.TransferSyntaxUID = TRANSFER_SYNTAX_UID
    file_meta.MediaStorageSOPClassUID = shared_attributes.SOPClassUID

    files = []
    for instance_number, (slice_attributes, pixels) in enumerate(slices, 1):
        slice_attributes.InstanceNumber = instance_number
        slice_attributes.SOPInstanceUID = generate_uid(uid_root)
        file_meta.MediaStorageSOPInstanceUID = slice_attributes.SOPInstanceUID
        path = directory / f"{instance_number:04}.dcm"
        path.write_bytes(_encode_file(file_meta, shared_elements | _encode_elements(slice_attributes), pixels))
        files.append(InstanceFile(path, sop_class_uid, str(slice_attributes.SOPInstanceUID), series_instance_uid))
    return files
