"""Reading the voxels of a CT series, an MR series or an ultrasound volume."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.pixels import pixel_array

from dicom_io.readers.elements import get_floats, get_string
from dicom_io.readers.files import read_header, translate_parse_errors
from dicom_io.readers.headers import Frame, Header
from dicom_io.readers.stacks import SliceStack, build_slice_stack
from pipeline.core.errors import InvalidInputError
from pipeline.core.volume import AIR_HU, Volume

# Many scanners pad with about -2000 HU without declaring a PixelPaddingValue.
_UNDECLARED_PADDING_THRESHOLD_HU = -1100
_INT16_MAX = 2**15 - 1
_LOSSY_TRANSFER_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)


@dataclass(frozen=True, eq=False)
class ImageSeries:
    """A volume in modality units (HU for CT), as int16 or float32, with the source data that derived objects need."""

    volume: Volume
    stack: SliceStack
    attributes: Dataset  # of the first slice's instance, without PixelData
    is_lossy: bool
    paths: tuple[Path, ...]

    @property
    def header(self) -> Header:
        """The header that represents the series."""
        return self.stack.header

    @property
    def instances(self) -> list[Header]:
        """The header of each instance in the stack, in slice order."""
        return list({header.sop_instance_uid: header for header, _ in self.stack.slices}.values())

    @property
    def notes(self) -> tuple[str, ...]:
        """The warnings about excluded frames and lossy compression."""
        if self.is_lossy:
            return (*self.stack.exclusion_notes, "the images have undergone lossy compression")
        return self.stack.exclusion_notes


def _can_rescale_as_int16(stored_values: np.ndarray, frame: Frame) -> bool:
    intercept = frame.rescale_intercept
    if frame.rescale_slope != 1 or not intercept.is_integer() or stored_values.dtype.kind not in "iu":
        return False
    minimum = int(stored_values.min())
    maximum = int(stored_values.max())
    extremes = (minimum, maximum, intercept, minimum + intercept, maximum + intercept)
    return all(abs(value) <= _INT16_MAX for value in extremes)


def _apply_modality_lut(stored_values: np.ndarray, frame: Frame) -> np.ndarray:
    """Rescale to int16 if that is lossless, which halves the memory and time of later stages, else to float32."""
    if _can_rescale_as_int16(stored_values, frame):
        return stored_values.astype(np.int16) + np.int16(frame.rescale_intercept)
    return stored_values.astype(np.float32) * np.float32(frame.rescale_slope) + np.float32(frame.rescale_intercept)


def _replace_padding_with_air(values_hu: np.ndarray, stored_values: np.ndarray, dataset: Dataset) -> None:
    padding = get_floats(dataset, "PixelPaddingValue") + get_floats(dataset, "PixelPaddingRangeLimit")
    if padding:
        # Scanners write these as US or SS regardless of PixelRepresentation, so compare the bit patterns.
        bounds = np.array(padding).astype(np.int64).astype(stored_values.dtype)
        values_hu[(stored_values >= bounds.min()) & (stored_values <= bounds.max())] = AIR_HU
    values_hu[values_hu < _UNDECLARED_PADDING_THRESHOLD_HU] = AIR_HU


def _convert_frame(stored_values: np.ndarray, frame: Frame, dataset: Dataset) -> np.ndarray:
    values = _apply_modality_lut(stored_values, frame)
    if dataset.get("Modality") == "CT":
        _replace_padding_with_air(values, stored_values, dataset)
    return values


def _is_lossy(dataset: Dataset) -> bool:
    is_declared_lossy = get_string(dataset, "LossyImageCompression") == "01"
    return is_declared_lossy or dataset.file_meta.TransferSyntaxUID in _LOSSY_TRANSFER_SYNTAXES


def read_series(headers: Sequence[Header], paths: Mapping[str, Path]) -> ImageSeries:
    """Read the volume of a series whose headers are known. `paths` maps each SOPInstanceUID to its file.

    Raises `InvalidInputError` if the geometry or the pixel data are invalid.
    """
    stack = build_slice_stack(headers)
    slice_indices_by_uid: dict[str, list[int]] = {}
    for slice_index, (header, _) in enumerate(stack.slices):
        slice_indices_by_uid.setdefault(header.sop_instance_uid, []).append(slice_index)

    voxels: np.ndarray = np.empty(stack.grid.shape, np.int16)
    is_lossy = False
    for sop_instance_uid, slice_indices in slice_indices_by_uid.items():
        try:
            with translate_parse_errors():
                dataset = dcmread(paths[sop_instance_uid])
                if dataset.PhotometricInterpretation != "MONOCHROME2":
                    raise InvalidInputError("PhotometricInterpretation is not MONOCHROME2")
                stored_frames = pixel_array(dataset).reshape(-1, *stack.grid.shape[1:])
                for slice_index in slice_indices:
                    _, frame = stack.slices[slice_index]
                    values = _convert_frame(stored_frames[frame.index], frame, dataset)
                    voxels = voxels.astype(np.promote_types(voxels.dtype, values.dtype), copy=False)
                    voxels[slice_index] = values
        except InvalidInputError as error:
            slice_number = slice_indices[0] + 1
            raise InvalidInputError(f"the pixel data of slice {slice_number} cannot be used: {error}") from error
        is_lossy |= _is_lossy(dataset)

    stack_paths = tuple(paths[sop_instance_uid] for sop_instance_uid in slice_indices_by_uid)
    attributes = dcmread(stack_paths[0], stop_before_pixels=True)
    return ImageSeries(Volume(voxels, stack.grid), stack, attributes, is_lossy, stack_paths)


def read_series_files(paths: Iterable[Path]) -> ImageSeries:
    """Read the volume from the files of one series."""
    headers_by_path = {path: read_header(path) for path in paths}
    paths_by_uid = {header.sop_instance_uid: path for path, header in headers_by_path.items()}
    return read_series(list(headers_by_path.values()), paths_by_uid)


def read_series_directory(directory: Path) -> ImageSeries:
    """Read the volume from a directory that contains only the files of one series."""
    return read_series_files(directory.iterdir())
