"""Ordering the frames of a series into a stack of slices, and validating its geometry."""

import pickle
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dicom_io.readers.headers import NON_TISSUE_IMAGE_TYPE, Frame, Header
from pipeline.core.errors import InvalidInputError
from pipeline.core.grid import Grid
from pipeline.core.vectors import compute_norms

MIN_SLICES = 5
MAX_VOXELS = 2**30
MAX_EXTENT_MM = 2500.0

_MIN_PIXEL_SPACING_MM = 0.01
_MIN_SLICE_DISTANCE_MM = 0.01
_MAX_ORTHONORMALITY_ERROR = 0.01
_GEOMETRY_TOLERANCE = 1e-3  # between the direction cosines, and the pixel spacings in mm, of two frames
_MAX_LINE_DEVIATION_MM = 0.25
_UNIFORM_SPACING_TOLERANCE_MM = 0.02

# Detection of missing slices. A run is a sequence of consecutive slice intervals of about the same length.
_RUN_TOLERANCE_FRACTION = 0.1
_MIN_INTENTIONAL_RUN_LENGTH = 4
_GAP_TO_ADJACENT_INTERVAL_RATIO = 1.6
_GAP_TO_THICKNESS_RATIO = 1.3

type Slice = tuple[Header, Frame]


class IncompleteSeriesError(InvalidInputError):
    """The series lacks slices, and can become valid when more instances arrive."""


@dataclass(frozen=True, eq=False)
class SliceStack:
    """The frames that form a volume, in the slice order of `grid`."""

    slices: tuple[Slice, ...]
    grid: Grid
    exclusion_notes: tuple[str, ...]  # the count and the reason for each group of excluded frames or instances

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize the many small headers with the C pickler, even if a Python pickler stores the voxels."""
        return _unpickle_stack, (pickle.dumps((self.slices, self.grid, self.exclusion_notes)),)

    @cached_property
    def header(self) -> Header:
        """The header of the first slice, with the echo time of the selected frames."""
        header, frame = self.slices[0]
        acquisition = header.acquisition.model_copy(update={"echo_time_ms": frame.echo_time_ms})
        return header.model_copy(update={"acquisition": acquisition})


def _unpickle_stack(pickled_fields: bytes) -> SliceStack:
    return SliceStack(*pickle.loads(pickled_fields))


def _get_exclusion_reason(frame: Frame) -> str | None:
    if "LOCALIZER" in frame.image_type:
        return "localizer"
    if "MOSAIC" in frame.image_type:
        return "mosaic of several slices"
    if NON_TISSUE_IMAGE_TYPE in frame.image_type:
        return "flow or other data, not tissue intensity"
    if {"P", "PHASE"} & set(frame.image_type[2:]):
        return "phase image"
    if len(frame.position_mm) != 3 or len(frame.orientation) != 6:
        return "no position or orientation"
    if len(frame.pixel_spacing_mm) != 2 or min(frame.pixel_spacing_mm) < _MIN_PIXEL_SPACING_MM or min(frame.shape) < 2:
        return "invalid PixelSpacing, Rows or Columns"
    directions = np.reshape(frame.orientation, (2, 3))
    if np.abs(directions @ directions.T - np.eye(2)).max() > _MAX_ORTHONORMALITY_ERROR:
        return "orientation is not two orthogonal unit vectors"
    return None


def _has_same_geometry(first: Frame, second: Frame) -> bool:
    value_pairs = zip(first.orientation + first.pixel_spacing_mm, second.orientation + second.pixel_spacing_mm)
    return first.shape == second.shape and all(abs(left - right) < _GEOMETRY_TOLERANCE for left, right in value_pairs)


def _group_by_geometry(headers: Sequence[Header], exclusion_counts: Counter[str]) -> list[list[Slice]]:
    groups: list[list[Slice]] = []
    for header in headers:
        if not header.frames:
            exclusion_counts["not a CT or MR image"] += 1
        for frame in header.frames:
            if reason := _get_exclusion_reason(frame):
                exclusion_counts[reason] += 1
                continue
            for group in groups:
                _, first_frame = group[0]
                if _has_same_geometry(first_frame, frame):
                    group.append((header, frame))
                    break
            else:
                groups.append([(header, frame)])
    return groups


def _select_largest_group(headers: Sequence[Header], exclusion_counts: Counter[str]) -> list[Slice]:
    groups = _group_by_geometry(headers, exclusion_counts)
    if not groups:
        raise InvalidInputError(f"the series has no usable slice: {', '.join(exclusion_counts)}")
    largest_group, *other_groups = sorted(groups, key=len, reverse=True)
    if other_groups:
        if len(other_groups[0]) >= MIN_SLICES:
            raise InvalidInputError("the series contains several stacks that differ in orientation or size")
        exclusion_counts["orientation or size differs from that of the stack"] += sum(map(len, other_groups))
    return largest_group


def _select_longest_echo(slices: list[Slice], exclusion_counts: Counter[str]) -> list[Slice]:
    """Keep only the longest of several echoes at the same positions. In a dual-echo series, that is the T2 image."""
    echo_times_ms = {frame.echo_time_ms or 0 for _, frame in slices}
    if len(echo_times_ms) == 1 or len({frame.position_mm for _, frame in slices}) == len(slices):
        return slices
    longest_ms = max(echo_times_ms)
    selected = [(header, frame) for header, frame in slices if (frame.echo_time_ms or 0) == longest_ms]
    exclusion_counts[f"an echo other than the longest ({longest_ms:g} ms)"] += len(slices) - len(selected)
    return selected


def _check_no_missing_slices(slices: list[Slice], locations_mm: np.ndarray) -> None:
    """Raise `IncompleteSeriesError` at a gap, but accept an intentional change of the slice spacing.

    After an intentional change, the spacing stays constant for several slices or the slices are thicker.
    """
    intervals_mm = np.diff(locations_mm)
    number_increments = np.abs(np.diff([header.instance_number or 0 for header, _ in slices]))
    is_numbered_consecutively = np.mean(number_increments == 1) > 0.5
    is_spacing_change = np.abs(np.diff(intervals_mm)) > _RUN_TOLERANCE_FRACTION * intervals_mm[1:]
    run_starts = np.flatnonzero(is_spacing_change) + 1
    for run in np.split(np.arange(len(intervals_mm)), run_starts):
        adjacent_mm = [intervals_mm[index] for index in (run[0] - 1, run[-1] + 1) if 0 <= index < len(intervals_mm)]
        if not adjacent_mm:
            continue
        for index in run:
            if intervals_mm[index] <= _GAP_TO_ADJACENT_INTERVAL_RATIO * min(adjacent_mm):
                continue
            thickness_mm = max(frame.thickness_mm or 0 for _, frame in slices[index : index + 2])
            exceeds_thickness = intervals_mm[index] > _GAP_TO_THICKNESS_RATIO * thickness_mm
            is_isolated = len(run) < _MIN_INTENTIONAL_RUN_LENGTH and exceeds_thickness
            skips_instance_number = is_numbered_consecutively and number_increments[index] > 1
            if is_isolated or skips_instance_number:
                raise IncompleteSeriesError(
                    f"a slice is missing between {locations_mm[index]:.1f} and {locations_mm[index + 1]:.1f} mm"
                )


def _validate_slices(slices: list[Slice], locations_mm: np.ndarray) -> None:
    if (np.diff(locations_mm) < _MIN_SLICE_DISTANCE_MM).any():
        raise InvalidInputError("the series has several images at the same position (time points, phases or copies)")
    frame_of_reference_uids = {header.frame_of_reference_uid for header, _ in slices}
    if len(frame_of_reference_uids) > 1 or "" in frame_of_reference_uids:
        raise InvalidInputError("the slices do not share one FrameOfReferenceUID")
    if len(slices) < MIN_SLICES:
        noun = "slice" if len(slices) == 1 else "slices"
        raise IncompleteSeriesError(f"the series has {len(slices)} {noun}; a volume needs at least {MIN_SLICES}")
    _check_no_missing_slices(slices, locations_mm)


def _create_grid(
    frame: Frame, in_plane_directions: np.ndarray, positions_mm: np.ndarray, locations_mm: np.ndarray
) -> Grid:
    slice_count = len(positions_mm)
    slice_offsets = (locations_mm - locations_mm[0]) / (locations_mm[-1] - locations_mm[0]) * (slice_count - 1)
    slice_vector = (positions_mm[-1] - positions_mm[0]) / (slice_count - 1)
    deviation_mm = compute_norms(positions_mm[0] + np.outer(slice_offsets, slice_vector) - positions_mm).max()
    if deviation_mm > _MAX_LINE_DEVIATION_MM:
        raise InvalidInputError(
            f"ImagePositionPatient deviates from a line by {deviation_mm:.2f} mm (limit {_MAX_LINE_DEVIATION_MM} mm)"
        )
    spacing_error_mm = np.abs(slice_offsets - np.arange(slice_count)).max() * compute_norms(slice_vector)
    is_uniform = spacing_error_mm < _UNIFORM_SPACING_TOLERANCE_MM
    row_direction, column_direction = in_plane_directions
    row_spacing_mm, column_spacing_mm = frame.pixel_spacing_mm
    spacing_vectors = np.array([slice_vector, column_direction * row_spacing_mm, row_direction * column_spacing_mm])
    return Grid((slice_count, *frame.shape), positions_mm[0], spacing_vectors, None if is_uniform else slice_offsets)


def _check_size_limits(grid: Grid) -> None:
    if np.prod(grid.shape, dtype=float) > MAX_VOXELS:
        dimensions = " x ".join(map(str, grid.shape))
        raise InvalidInputError(f"the volume has {dimensions} voxels; the limit is {MAX_VOXELS:,}")
    extent_mm = (grid.spacing_mm * grid.shape).max()
    if extent_mm > MAX_EXTENT_MM:
        raise InvalidInputError(f"the volume spans {extent_mm:g} mm; the limit is {MAX_EXTENT_MM:g} mm")


def build_slice_stack(headers: Sequence[Header]) -> SliceStack:
    """Select the frames of a series that form a volume, and sort them along the slice normal.

    The geometry depends only on the positions and orientations, never on InstanceNumber or GantryDetectorTilt.
    Raises `IncompleteSeriesError` if slices are missing, and `InvalidInputError` for any other defect.
    """
    exclusion_counts: Counter[str] = Counter()
    slices = _select_largest_group(headers, exclusion_counts)
    slices = _select_longest_echo(slices, exclusion_counts)

    _, first_frame = slices[0]
    directions = np.array([vector / compute_norms(vector) for vector in np.reshape(first_frame.orientation, (2, 3))])
    normal = np.cross(directions[0], directions[1])

    def get_sort_key(entry: Slice) -> tuple[Any, str]:
        header, frame = entry
        return normal @ frame.position_mm, header.sop_instance_uid

    slices.sort(key=get_sort_key)
    positions_mm = np.array([frame.position_mm for _, frame in slices])
    locations_mm = positions_mm @ normal
    _validate_slices(slices, locations_mm)

    grid = _create_grid(first_frame, directions, positions_mm, locations_mm)
    _check_size_limits(grid)
    exclusion_notes = tuple(f"{count} excluded: {reason}" for reason, count in exclusion_counts.items())
    return SliceStack(tuple(slices), grid, exclusion_notes)
