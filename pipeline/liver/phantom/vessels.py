"""Random vessel trees, and their signed distance maps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core.grid import Grid
from pipeline.core.kernels import serial_kernel
from pipeline.core.vectors import compute_norms

_MAX_DISTANCE_MM = 20.0
_MARGIN_VOXELS = 3
_TAPER_RATIO = 0.93


class VesselSegment(NamedTuple):
    """A cylinder with hemispherical ends, in LPS mm."""

    start_mm: np.ndarray
    end_mm: np.ndarray
    radius_mm: float


def generate_branches(
    start_mm: np.ndarray, terminals_mm: np.ndarray, terminal_radius_mm: float, rng: np.random.Generator
) -> Iterator[VesselSegment]:
    """Generate a binary tree from `start_mm` to each of (n, 3) terminal points, with radii by Murray's law."""
    terminal_count = len(terminals_mm)
    length_fraction = rng.uniform(0.35, 0.6) if terminal_count > 1 else 1
    end_mm = start_mm + (terminals_mm.mean(axis=0) - start_mm) * length_fraction
    bend_mm = (start_mm + end_mm) / 2 + rng.normal(0, 0.07, 3) * compute_norms(end_mm - start_mm)
    radius_mm = terminal_radius_mm * np.cbrt(terminal_count)
    yield VesselSegment(start_mm, bend_mm, radius_mm)
    yield VesselSegment(bend_mm, end_mm, _TAPER_RATIO * radius_mm)
    if terminal_count > 1:
        split_normal = np.cross(end_mm - start_mm, rng.normal(size=3))
        sorted_terminals_mm = terminals_mm[np.argsort(terminals_mm @ split_normal)]
        split_index = max(1, int(terminal_count * rng.uniform(0.2, 0.5)))
        yield from generate_branches(end_mm, sorted_terminals_mm[:split_index], terminal_radius_mm, rng)
        yield from generate_branches(end_mm, sorted_terminals_mm[split_index:], terminal_radius_mm, rng)


def compute_vessel_distance(segments: Sequence[VesselSegment], grid: Grid, spacing_mm: float) -> np.ndarray:
    """Compute the signed distance in mm to the vessels, negative inside, on a grid with isotropic `spacing_mm`.

    The distance is exact within `_MARGIN_VOXELS` of a vessel. Further away it is overestimated or saturated.
    """
    distances_mm = np.full(grid.shape, _MAX_DISTANCE_MM, np.float32)
    starts = grid.physical_to_index(np.array([segment.start_mm for segment in segments]))
    ends = grid.physical_to_index(np.array([segment.end_mm for segment in segments]))
    radii = np.array([segment.radius_mm for segment in segments]) / spacing_mm
    _rasterize_segments(distances_mm, starts, ends, radii, spacing_mm)
    return distances_mm


@serial_kernel
def _rasterize_segments(
    distances_mm: np.ndarray, starts: np.ndarray, ends: np.ndarray, radii: np.ndarray, spacing_mm: float
) -> None:
    """Reduce `distances_mm` in place to the distance to each segment. Segments are given in voxel units."""
    for index in range(len(radii)):
        start = starts[index]
        axis = ends[index] - start
        radius = radii[index]
        lower = np.maximum(np.minimum(start, start + axis) - radius - _MARGIN_VOXELS, 0).astype(np.int64)
        upper = (np.maximum(start, start + axis) + radius + (_MARGIN_VOXELS + 1)).astype(np.int64)
        squared_length = axis[0] ** 2 + axis[1] ** 2 + axis[2] ** 2 + 1e-9
        for k in range(lower[0], min(upper[0], distances_mm.shape[0])):
            for j in range(lower[1], min(upper[1], distances_mm.shape[1])):
                for i in range(lower[2], min(upper[2], distances_mm.shape[2])):
                    dk = k - start[0]
                    dj = j - start[1]
                    di = i - start[2]
                    # The position of the closest point on the segment, from 0 (start) to 1 (end).
                    t = min(max((dk * axis[0] + dj * axis[1] + di * axis[2]) / squared_length, 0.0), 1.0)
                    distance = np.sqrt((dk - t * axis[0]) ** 2 + (dj - t * axis[1]) ** 2 + (di - t * axis[2]) ** 2)
                    distances_mm[k, j, i] = min(distances_mm[k, j, i], (distance - radius) * spacing_mm)
