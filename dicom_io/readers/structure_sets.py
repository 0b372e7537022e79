"""Reading the ROIs of an RT Structure Set."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.tag import Tag

from dicom_io.readers.elements import get_floats, get_string
from dicom_io.readers.files import translate_parse_errors
from dicom_io.readers.headers import SOFTWARE_NAME
from pipeline.core.errors import InvalidInputError
from pipeline.core.grid import Grid
from pipeline.core.vectors import compute_norms
from pipeline.structures.rasterization import find_contour_grid
from pipeline.structures.roi import Roi

MAX_CONTOUR_POINTS = 20_000_000
MAX_ROIS = 2000
# Per ROI. Rasterization needs memory in proportion to the length; a body outline on 1,000 slices has about a fifth.
MAX_CONTOUR_LENGTH_MM = 5e6
CONTOUR_DATA_TAG = Tag("ContourData")

_MAX_COORDINATE_MM = 1e5
_MIN_POLYGON_POINTS = 3
_CLOSED_GEOMETRIC_TYPES = {"CLOSED_PLANAR", "CLOSEDPLANAR_XOR"}


@dataclass
class StructureSet:
    """The usable ROIs of an RT Structure Set, with a note on each ROI or contour type that was excluded."""

    rois: list[Roi] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _parse_contour_points(contour: Dataset) -> np.ndarray:
    """Return ContourData with shape (n, 3). Raises `ValueError` if the values are not plausible 3D points."""
    # Parsing the raw bytes is much faster than pydicom's DS conversion, and works for the VRs DS and UN alike.
    element = contour.get_item(CONTOUR_DATA_TAG)
    encoded = (element.value or b"").strip(b" \0") if element is not None else b""
    points_mm = np.array(encoded.split(b"\\") if encoded else [], float).reshape(-1, 3)
    if not (np.abs(points_mm) < _MAX_COORDINATE_MM).all():
        raise ValueError(f"a ContourData value is not within {_MAX_COORDINATE_MM:g} mm of the origin")
    return points_mm


def _parse_roi(name: str, interpreted_type: str, roi_contour: Dataset, notes: list[str]) -> Roi:
    """Convert an item of the ROIContourSequence, and append a note to `notes` for each kind of skipped contour."""
    contours_mm: list[np.ndarray] = []
    points_mm: list[np.ndarray] = []
    skip_reasons = set()
    for contour in roi_contour.get("ContourSequence") or ():
        geometric_type = get_string(contour, "ContourGeometricType")
        contour_points_mm = _parse_contour_points(contour)
        if geometric_type == "POINT":
            points_mm.extend(contour_points_mm)
        elif geometric_type not in _CLOSED_GEOMETRIC_TYPES:
            skip_reasons.add(f"ContourGeometricType {geometric_type or '(empty)'}")
        elif len(contour_points_mm) < _MIN_POLYGON_POINTS:
            skip_reasons.add(f"fewer than {_MIN_POLYGON_POINTS} points")
        else:
            contours_mm.append(contour_points_mm)
    notes.extend(f'ROI "{name}": contours with {reason} were skipped' for reason in sorted(skip_reasons))
    color = tuple(int(np.clip(channel, 0, 255)) for channel in get_floats(roi_contour, "ROIDisplayColor"))
    return Roi(name, tuple(contours_mm), tuple(points_mm), interpreted_type, color if len(color) == 3 else Roi.color)


def _index_by_roi_number(dataset: Dataset, sequence_keyword: str) -> dict[tuple[float, ...], Dataset]:
    return {get_floats(item, "ReferencedROINumber"): item for item in dataset.get(sequence_keyword) or ()}


def _is_generated(roi_item: Dataset) -> bool:
    return SOFTWARE_NAME in get_string(roi_item, "ROIDescription") + get_string(roi_item, "ROIGenerationDescription")


def _get_exclusion_note(roi: Roi, grid: Grid) -> str | None:
    if not roi.contours_mm and not roi.points_mm:
        return f'ROI "{roi.name}" is empty'
    length_mm = sum(compute_norms(np.diff(contour, axis=0)).sum() for contour in roi.contours_mm)
    if length_mm > MAX_CONTOUR_LENGTH_MM:
        return (
            f'ROI "{roi.name}" was excluded: the total contour length is {length_mm / 1e6:.1f} km '
            f"(limit {MAX_CONTOUR_LENGTH_MM / 1e6:g} km)"
        )
    if find_contour_grid(roi, grid) is None:
        return f'ROI "{roi.name}" was excluded: its contours do not lie on evenly spaced parallel planes'
    return None


def read_structure_set(
    path: Path, frame_of_reference_uid: str, grid: Grid, *, include_generated: bool = False
) -> StructureSet:
    """Read the ROIs in one Frame of Reference, for the image on `grid`.

    ROIs that regfuse propagated are skipped unless `include_generated` is set. Raises `InvalidInputError` if the
    file is malformed or exceeds `MAX_ROIS` or `MAX_CONTOUR_POINTS`.
    """
    result = StructureSet()
    point_count = 0
    with translate_parse_errors():
        dataset = dcmread(path)
        roi_items = dataset.get("StructureSetROISequence") or ()
        if len(roi_items) > MAX_ROIS:
            raise InvalidInputError(f"the structure set has {len(roi_items)} ROIs; the limit is {MAX_ROIS}")
        roi_contours = _index_by_roi_number(dataset, "ROIContourSequence")
        observations = _index_by_roi_number(dataset, "RTROIObservationsSequence")
        for roi_item in roi_items:
            if get_string(roi_item, "ReferencedFrameOfReferenceUID") != frame_of_reference_uid:
                continue
            if _is_generated(roi_item) and not include_generated:
                continue
            roi_number = get_floats(roi_item, "ROINumber")
            name = get_string(roi_item, "ROIName") or f"ROI {get_string(roi_item, 'ROINumber')}"
            interpreted_type = get_string(observations.get(roi_number, Dataset()), "RTROIInterpretedType")
            try:
                roi = _parse_roi(name, interpreted_type, roi_contours.get(roi_number, Dataset()), result.notes)
            except ValueError:
                result.notes.append(f'ROI "{name}" was excluded: its ContourData is not a list of valid 3D points')
                continue
            point_count += sum(map(len, roi.contours_mm))
            if point_count > MAX_CONTOUR_POINTS:
                raise InvalidInputError(f"the structure set has more than {MAX_CONTOUR_POINTS:,} contour points")
            if note := _get_exclusion_note(roi, grid):
                result.notes.append(note)
            else:
                result.rois.append(roi)
    return result


def select_newest_rois(roi_lists: Iterable[list[Roi]]) -> list[Roi]:
    """Merge the ROIs of structure sets given oldest first. A newer ROI replaces older ones of the same name."""
    rois: list[Roi] = []
    for newer_rois in roi_lists:
        newer_names = {roi.name.casefold() for roi in newer_rois}
        rois = [roi for roi in rois if roi.name.casefold() not in newer_names] + newer_rois
    return rois
