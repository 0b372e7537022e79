"""A region of interest (ROI), as defined by an RT Structure Set."""

from dataclasses import dataclass

import numpy as np

from pipeline.core.vectors import compute_norms


@dataclass(frozen=True, eq=False)
class Roi:
    """Closed planar contours, each (n, 3), and single points, in LPS mm. A contour inside another one is a hole."""

    name: str
    contours_mm: tuple[np.ndarray, ...] = ()
    points_mm: tuple[np.ndarray, ...] = ()
    interpreted_type: str = ""  # RTROIInterpretedType: GTV, ORGAN, EXTERNAL, ...
    color: tuple[int, ...] = (255, 255, 0)


def compute_roi_signature(roi: Roi) -> tuple[float, ...]:
    """Compute the contour count, then the (x, y, z) centroid and standard deviation of the contour lines in mm.

    The moments are integrals along the line segments, so a copy with resampled contour points has the same signature.
    """
    starts_mm = np.concatenate(roi.contours_mm)
    ends_mm = np.concatenate([np.roll(contour, 1, axis=0) for contour in roi.contours_mm])
    segments_mm = ends_mm - starts_mm
    midpoints_mm = (starts_mm + ends_mm) / 2
    weights = compute_norms(segments_mm) + 1e-9
    centroid_mm = np.average(midpoints_mm, axis=0, weights=weights)
    second_moments = (midpoints_mm - centroid_mm) ** 2 + segments_mm**2 / 12
    standard_deviation_mm = np.sqrt(np.average(second_moments, axis=0, weights=weights))
    return (len(roi.contours_mm), *centroid_mm.tolist(), *standard_deviation_mm.tolist())
