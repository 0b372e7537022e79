"""Writing CT and MR volumes as series of single-frame images."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from dicom_io.readers.elements import get_string
from dicom_io.readers.series import ImageSeries
from dicom_io.writers.code_items import create_code_item
from dicom_io.writers.datasets import MAX_SHORT_TEXT_LENGTH, copy_valid_elements, create_dataset, format_decimal_strings
from dicom_io.writers.files import InstanceFile, save_series
from dicom_io.writers.references import create_instance_reference, create_instance_references
from dicom_io.writers.series_metadata import SeriesMetadata, add_content_time, create_series_dataset
from pipeline.core.grid import Grid
from pipeline.core.volume import Volume
from pipeline.visualization.windowing import estimate_white_level

CT_RESCALE_INTERCEPT = -1024

_CT_WINDOW_CENTER_HU = 90
_CT_WINDOW_WIDTH_HU = 320
_UINT16_MAX = 65535
# An MR whose maximum is below _MIN_MR_MAXIMUM would lose too much precision when rounded to integers.
_MIN_MR_MAXIMUM = 255
_RESCALED_MR_MAXIMUM = 4095
_AXIAL_COSINE_TOLERANCE = 1e-3
_MAX_REFORMATTED_SLICE_SPACING_MM = 3.0
_SCANNING_SEQUENCE_TERMS = ("SE", "IR", "GR", "EP", "RM")
_GATED_SCAN_OPTIONS = {"CG", "PPG"}


def _iter_slices(stored: Volume) -> Iterator[tuple[Dataset, np.ndarray]]:
    for slice_index, values in enumerate(stored.voxels):
        pixels = np.maximum(values, 0) if values.dtype == np.int16 else np.rint(values).clip(0, _UINT16_MAX)
        position_mm = stored.grid.index_to_physical([slice_index, 0, 0])
        yield create_dataset(ImagePositionPatient=format_decimal_strings(position_mm)), pixels.astype("<u2")


def write_slices(header: Dataset, stored: Volume, directory: Path, uid_root: str | None = None) -> list[InstanceFile]:
    """Write one image for each slice. The voxels are stored values, which are rounded and clipped to uint16."""
    grid = stored.grid
    normal = np.cross(grid.direction[2], grid.direction[1])
    header.set_pixel_data(np.zeros(grid.shape[1:], np.uint16), "MONOCHROME2", 16)
    header.ImageOrientationPatient = format_decimal_strings(grid.direction[[2, 1]])
    header.PixelSpacing = format_decimal_strings(grid.spacing_mm[1:])
    header.SliceThickness = format_decimal_strings(abs(grid.spacing_vectors[0] @ normal))
    return save_series(header, _iter_slices(stored), directory, uid_root)


def _is_axial(grid: Grid) -> bool:
    """Return whether the slices are axial planes stacked along z, without gantry tilt."""
    z_component_error = np.abs(np.abs(grid.direction[:, 2]) - [1, 0, 0]).max()
    tilt = np.abs(grid.direction[0, :2]).max()
    return z_component_error < _AXIAL_COSINE_TOLERANCE and tilt < _AXIAL_COSINE_TOLERANCE


def _get_min_slice_spacing_mm(grid: Grid) -> float:
    return grid.spacing_mm[0] * np.diff(grid.slice_positions).min()


def create_planning_grid(fixed_grid: Grid, pixel_spacing_mm: float | None = None) -> Grid:
    """Create a grid that planning systems accept: axial, with square pixels and uniform slice spacing.

    The result equals `fixed_grid` if that grid already qualifies. `pixel_spacing_mm` changes only the in-plane spacing.
    """
    pixel_mm = pixel_spacing_mm or fixed_grid.spacing_mm[1:].min()
    if not _is_axial(fixed_grid):
        slice_spacing_mm = np.clip(_get_min_slice_spacing_mm(fixed_grid), pixel_mm, _MAX_REFORMATTED_SLICE_SPACING_MM)
        return Grid.from_points(fixed_grid.get_corners(), [slice_spacing_mm, pixel_mm, pixel_mm])
    spacing_mm = np.array([fixed_grid.spacing_mm[0], pixel_mm, pixel_mm])
    if fixed_grid.slice_offsets is not None:
        spacing_mm[0] = max(_get_min_slice_spacing_mm(fixed_grid), pixel_mm)
    extent_mm = (np.array(fixed_grid.shape) - 1) * fixed_grid.spacing_mm
    shape = np.floor(extent_mm / spacing_mm + 1e-3).astype(int) + 1
    return Grid(tuple(shape.tolist()), fixed_grid.origin_mm, fixed_grid.direction * spacing_mm[:, None])


def _format_optional_decimal(value: float | None) -> list[str] | None:
    return None if value is None else format_decimal_strings(value)


def _add_mr_image_module(image: Dataset, source: ImageSeries) -> None:
    acquisition = source.header.acquisition
    keywords = ("SequenceVariant", "ScanOptions", "MRAcquisitionType", "EchoTrainLength")
    copy_valid_elements(source.attributes, image, keywords)
    image.SequenceVariant = image.SequenceVariant or "NONE"
    image.ScanningSequence = [
        term for term in acquisition.scanning_sequence if term in _SCANNING_SEQUENCE_TERMS
    ] or "RM"
    image.RepetitionTime = _format_optional_decimal(acquisition.repetition_time_ms)
    image.EchoTime = _format_optional_decimal(acquisition.echo_time_ms)
    if "IR" in acquisition.scanning_sequence:
        image.InversionTime = _format_optional_decimal(acquisition.inversion_time_ms)
    if _GATED_SCAN_OPTIONS & set(get_string(image, "ScanOptions").split("\\")):
        image.TriggerTime = None


def _create_derived_image(
    source: ImageSeries, target: ImageSeries, metadata: SeriesMetadata, *, is_deformed: bool
) -> Dataset:
    """Create the header of an image derived from `source`, in the study and the Frame of Reference of `target`."""
    modality = source.header.modality
    is_ct = modality == "CT"
    sop_class_uid = uid.CTImageStorage if is_ct else uid.MRImageStorage
    image = create_series_dataset(target.attributes, sop_class_uid, modality, metadata)
    copy_valid_elements(target.attributes, image, ("PositionReferenceIndicator", "PatientPosition"))
    add_content_time(image)
    image.FrameOfReferenceUID = target.header.frame_of_reference_uid
    image.BodyPartExamined = metadata.body_part
    image.ImageType = ["DERIVED", "SECONDARY", "AXIAL" if is_ct else "OTHER"]
    image.DerivationDescription = metadata.provenance[:MAX_SHORT_TEXT_LENGTH]
    image.DerivationCodeSequence = [create_code_item("DeformedForRegistration" if is_deformed else "SpatialResampling")]
    purpose = create_code_item("SourceImageForImageProcessingOperation")
    image.SourceImageSequence = create_instance_references(source.instances, PurposeOfReferenceCodeSequence=[purpose])
    if source.is_lossy:
        image.LossyImageCompression = "01"
    return image


def write_resampled_ct(
    volume: Volume, ct: ImageSeries, target: ImageSeries, metadata: SeriesMetadata, directory: Path
) -> list[InstanceFile]:
    """Write `volume`, which is `ct` resampled and in HU, in the study and the Frame of Reference of `target`."""
    image = _create_derived_image(ct, target, metadata, is_deformed=False)
    copy_valid_elements(ct.attributes, image, ("KVP", "AcquisitionNumber"))
    image.RescaleIntercept = CT_RESCALE_INTERCEPT
    image.RescaleSlope = 1
    image.WindowCenter = _CT_WINDOW_CENTER_HU
    image.WindowWidth = _CT_WINDOW_WIDTH_HU
    stored = volume.with_voxels(volume.voxels - CT_RESCALE_INTERCEPT)
    return write_slices(image, stored, directory, metadata.uid_root)


def rescale_to_uint16(mr: Volume) -> Volume:
    """Scale MR intensities if they would overflow uint16 or lose precision in it. The result is not rounded.

    MR intensities have no unit and the MR Image IOD has no rescale attributes, so other volumes stay unchanged.
    """
    maximum = float(mr.voxels.max())
    if maximum > _UINT16_MAX or 0 < maximum < _MIN_MR_MAXIMUM:
        return mr.with_voxels(mr.voxels * np.float32(_RESCALED_MR_MAXIMUM / maximum))
    return mr


def write_resampled_mr(
    volume: Volume,
    fixed: ImageSeries,
    moving: ImageSeries,
    metadata: SeriesMetadata,
    directory: Path,
    *,
    is_deformed: bool,
    registration: InstanceFile | None,
) -> list[InstanceFile]:
    """Write `volume`, which is `moving` resampled, in the study and the Frame of Reference of `fixed`.

    The shared Frame of Reference prevents a planning system from transforming the images again. A deformed series
    references `registration`, its Deformable Spatial Registration.
    """
    image = _create_derived_image(moving, fixed, metadata, is_deformed=is_deformed)
    _add_mr_image_module(image, moving)
    if is_deformed and registration:
        purpose = create_code_item("SourceDeformableSpatialRegistration")
        image.SourceInstanceSequence = [
            create_instance_reference(registration, PurposeOfReferenceCodeSequence=[purpose])
        ]
    window_width = max(round(estimate_white_level(volume.voxels)), 1)
    image.WindowCenter = format_decimal_strings(window_width / 2)
    image.WindowWidth = format_decimal_strings(window_width)
    return write_slices(image, volume, directory, metadata.uid_root)
