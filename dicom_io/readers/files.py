"""Reading and comparing DICOM files. Malformed content always raises `InvalidInputError`."""

import errno
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.datadict import dictionary_VR, keyword_for_tag
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_dataset, read_file_meta_info, read_partial, read_preamble
from pydicom.pixels.decoders import JPEGLSLosslessDecoder, JPEGLSNearLosslessDecoder
from pydicom.valuerep import STR_VR

from dicom_io.readers.elements import get_string
from dicom_io.readers.header_parsing import parse_header
from dicom_io.readers.headers import Header
from pipeline.core.errors import InvalidInputError

MAX_INFLATED_BYTES = 1 << 30
_INFLATE_CHUNK_BYTES = 1 << 12
_MAX_PARTIAL_INFLATED_BYTES = 16 << 20
_SERIES_INSTANCE_UID_TAG = 0x0020000E
_UNDEFINED_LENGTH = 0xFFFFFFFF
_FILE_META_GROUP = 0x0002
_SELECTABLE_VRS = STR_VR | {"US", "UL", "FD", "FL"}
_MAX_TAG_VALUE_LENGTH = 256

# pydicom prefers pylibjpeg for JPEG-LS, but pyjpegls decodes in a quarter of the time.
for _decoder in (JPEGLSLosslessDecoder, JPEGLSNearLosslessDecoder):
    _decoder.remove_plugin("pylibjpeg")


@contextmanager
def translate_parse_errors() -> Iterator[None]:
    """Convert the exceptions of pydicom, which parses lazily and raises many types, to `InvalidInputError`.

    The original message is omitted because it can quote patient data. File system errors and `MemoryError` say
    nothing about the content, and propagate unchanged.
    """
    try:
        yield
    except InvalidInputError, MemoryError:
        raise
    except OSError as error:
        if error.errno not in (None, errno.EINVAL):  # EINVAL is a seek to an invalid offset
            raise
        raise InvalidInputError("the file is truncated and cannot be read") from error
    except Exception as error:
        raise InvalidInputError(f"the file is not valid DICOM ({type(error).__name__})") from error


def measure_inflated_size(file: BinaryIO, max_bytes: int) -> int:
    """Return the inflated size of a deflated file's dataset, or 0 for another transfer syntax, and rewind `file`.

    Call this before `dcmread`, which inflates without a size limit. Raises `InvalidInputError` above `max_bytes`.
    """
    inflated_bytes = 0
    with translate_parse_errors():
        read_preamble(file, force=False)
        file_meta = read_dataset(
            file, is_implicit_VR=False, is_little_endian=True, stop_when=lambda tag, *_: tag.group != _FILE_META_GROUP
        )
        if file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
            while chunk := file.read(_INFLATE_CHUNK_BYTES):
                inflated_bytes += len(decompressor.decompress(chunk))
                if inflated_bytes > max_bytes:
                    raise InvalidInputError(f"the deflated dataset inflates to more than {max_bytes >> 20} MB")
    file.seek(0)
    return inflated_bytes


def _check_not_truncated(dataset: Dataset) -> None:
    """Check the length of the last element, because pydicom reads a truncated file without an error."""
    element = dataset.get_item(max(dataset.keys()))
    if not isinstance(element, RawDataElement) or element.length == _UNDEFINED_LENGTH:
        return
    if len(element.value or b"") < element.length:
        raise InvalidInputError(f"the file is truncated in element {element.tag}")


def read_header(source: Path | BinaryIO) -> Header:
    """Read the header of a file, and close `source` if it is a stream.

    Raises `InvalidInputError` if the file is malformed or truncated.
    """
    with translate_parse_errors():
        with source.open("rb") if isinstance(source, Path) else source as file:
            measure_inflated_size(file, MAX_INFLATED_BYTES)
            dataset = dcmread(file)
        _check_not_truncated(dataset)
        header = parse_header(dataset)
        if header.frames and "PixelData" not in dataset:
            raise InvalidInputError("the image has no PixelData and may be truncated")
        return header


def read_series_uid(content: bytes) -> str | None:
    """Return the SeriesInstanceUID from the start of a file that may be truncated or invalid, if it can be read."""
    with suppress(InvalidInputError), translate_parse_errors():
        file = BytesIO(content)
        measure_inflated_size(file, _MAX_PARTIAL_INFLATED_BYTES)
        dataset = read_partial(file, stop_when=lambda tag, *_: tag > _SERIES_INSTANCE_UID_TAG)
        return get_string(dataset, "SeriesInstanceUID") or None
    return None


def read_tags(path: Path) -> dict[str, str]:
    """Read the public top-level text and numeric attributes, by keyword, for routes to select on."""
    with translate_parse_errors():
        dataset = dcmread(path, stop_before_pixels=True, defer_size=1024)
    values = {}
    for tag in sorted(dataset.keys()):
        keyword = keyword_for_tag(tag)
        if keyword and dictionary_VR(tag) in _SELECTABLE_VRS:
            # One malformed element must not invalidate the series.
            with suppress(InvalidInputError), translate_parse_errors():
                values[keyword] = get_string(dataset, keyword)[:_MAX_TAG_VALUE_LENGTH]
    return values


def group_files_by_sop_class(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Group files by their MediaStorageSOPClassUID."""
    groups: dict[str, list[Path]] = {}
    for path in paths:
        groups.setdefault(read_file_meta_info(path).MediaStorageSOPClassUID, []).append(path)
    return groups


def _get_decoded_size(dataset: Dataset) -> int:
    keywords = ("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "BitsAllocated")
    return math.prod(int(dataset.get(keyword) or 1) for keyword in keywords) // 8


def _has_same_pixels(first: Dataset, second: Dataset, max_decoded_bytes: int) -> bool:
    if first.get("DoseGridScaling") != second.get("DoseGridScaling"):
        return False
    if max(_get_decoded_size(first), _get_decoded_size(second)) > max_decoded_bytes:
        return first.PixelData == second.PixelData
    return np.array_equal(first.pixel_array, second.pixel_array)


def has_same_content(first_path: Path, second_path: Path, max_decoded_bytes: int = MAX_INFLATED_BYTES) -> bool:
    """Return whether two files hold the same instance, ignoring the encoding and attributes that an archive adds.

    Pixel data larger than `max_decoded_bytes` are compared in encoded form. A malformed file equals no other file.
    """
    try:
        if read_header(first_path) != read_header(second_path):
            return False
        with translate_parse_errors():
            first = dcmread(first_path)
            second = dcmread(second_path)
            if "PixelData" in first:
                return _has_same_pixels(first, second, max_decoded_bytes)
            roi_keywords = ("ROIContourSequence", "RTROIObservationsSequence")
            return all(first.get(keyword) == second.get(keyword) for keyword in roi_keywords)
    except InvalidInputError:
        return False
