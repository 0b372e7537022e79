"""Reading the dose grid of an RT Dose."""

from enum import StrEnum
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread

from dicom_io.readers.elements import get_floats, get_string
from dicom_io.readers.files import translate_parse_errors
from dicom_io.readers.stacks import MAX_VOXELS
from pipeline.core.errors import InvalidInputError
from pipeline.core.grid import Grid
from pipeline.core.volume import Volume


class DoseUnit(StrEnum):
    """The unit of a dose volume, as shown in legends."""

    GRAY = "Gy"
    RELATIVE = "relative"


def _parse_dose_grid(dataset: Dataset) -> Grid:
    offsets_mm = np.array(get_floats(dataset, "GridFrameOffsetVector"))
    intervals_mm = np.diff(offsets_mm)
    is_monotonic = (intervals_mm > 0).all() or (intervals_mm < 0).all()
    if len(offsets_mm) < 2 or not is_monotonic:
        raise InvalidInputError(
            "the RT Dose is not a 3D grid: GridFrameOffsetVector needs at least 2 strictly monotonic values"
        )
    shape = (len(offsets_mm), int(dataset.Rows), int(dataset.Columns))
    if np.prod(shape, dtype=float) > MAX_VOXELS:
        dimensions = " x ".join(map(str, shape))
        raise InvalidInputError(f"the RT Dose has {dimensions} voxels; the limit is {MAX_VOXELS:,}")

    # The offsets start either at 0 or at the z coordinate of the first plane (PS3.3 C.8.8.3.2).
    offsets_mm -= offsets_mm[0]
    plane_spacing_mm = offsets_mm[-1] / (len(offsets_mm) - 1)
    row_direction, column_direction = np.reshape(get_floats(dataset, "ImageOrientationPatient"), (2, 3))
    row_spacing_mm, column_spacing_mm = get_floats(dataset, "PixelSpacing")
    normal = np.cross(row_direction, column_direction)
    spacing_vectors = np.array(
        [normal * plane_spacing_mm, column_direction * row_spacing_mm, row_direction * column_spacing_mm]
    )
    origin_mm = np.reshape(get_floats(dataset, "ImagePositionPatient"), 3)
    return Grid(shape, origin_mm, spacing_vectors, offsets_mm / plane_spacing_mm)


def read_dose(path: Path) -> tuple[Volume, DoseUnit]:
    """Read an RT Dose as a float32 volume with DoseGridScaling applied.

    Raises `InvalidInputError` if the file is malformed, is not a 3D grid or contains no dose.
    """
    with translate_parse_errors():
        dataset = dcmread(path)
        grid = _parse_dose_grid(dataset)
        (scaling,) = get_floats(dataset, "DoseGridScaling")
        dose = Volume((dataset.pixel_array * scaling).astype(np.float32), grid)
    if not grid.voxel_volume_mm3 or not dose.voxels.max() > 0:
        raise InvalidInputError("the RT Dose contains no dose: no value is positive, or the voxel volume is 0")
    unit = DoseUnit.GRAY if get_string(dataset, "DoseUnits") == "GY" else DoseUnit.RELATIVE
    return dose, unit
