"""Classification of ROIs, and pairing of the ROIs of two images by name."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.core.grid import Grid
from pipeline.structures.roi import Roi
from pipeline.structures.surface import RoiSurface, RoiSurfacePair

_TARGET_PATTERN = re.compile(r"[gcpi]tv|tumou?r|(?<![a-z])(tv|target)(?![a-z])", re.IGNORECASE)
# These ROIs are either equipment or truncated by the field of view, so they do not indicate registration accuracy.
_NON_ANATOMICAL_TYPES = {"EXTERNAL", "SUPPORT", "FIXATION", "BOLUS"}
_MAX_PAIR_COUNT = 12


class RoiPairs(NamedTuple):
    """The pairs that may guide the registration, and the remaining pairs, which are only scored."""

    guiding: list[RoiSurfacePair]
    scored: list[RoiSurfacePair]


def is_target(roi: Roi) -> bool:
    """Return whether the interpreted type or the name of `roi` denotes a target volume."""
    return bool(_TARGET_PATTERN.search(roi.interpreted_type) or _TARGET_PATTERN.search(roi.name))


def is_anatomy(roi: Roi) -> bool:
    """Return whether `roi` has contours and is neither the external contour nor equipment."""
    return bool(roi.contours_mm) and roi.interpreted_type not in _NON_ANATOMICAL_TYPES


def pair_rois(
    fixed_rois: Sequence[Roi],
    fixed_grid: Grid,
    moving_rois: Sequence[Roi],
    moving_grid: Grid,
    guiding_pattern: str | None,
) -> RoiPairs:
    """Pair the anatomical ROIs of two images by name, ignoring case and punctuation.

    Pairs whose name matches the regular expression `guiding_pattern` are guiding pairs. Unpaired ROIs that match it
    are merged into one more guiding pair, so "Ventricle_L" and "Ventricle_R" are paired with "Ventricular system".
    """
    fixed_by_name = _group_by_normalized_name(fixed_rois)
    moving_by_name = _group_by_normalized_name(moving_rois)
    guiding_pairs = []
    scored_pairs = []
    for name, fixed_roi in fixed_by_name.items():
        if name not in moving_by_name:
            continue
        if _matches_pattern(fixed_roi, guiding_pattern):
            guiding_pairs.append((fixed_roi, moving_by_name[name]))
        else:
            scored_pairs.append((fixed_roi, moving_by_name[name]))

    unpaired_fixed = _find_unpaired_rois(fixed_by_name, moving_by_name, guiding_pattern)
    unpaired_moving = _find_unpaired_rois(moving_by_name, fixed_by_name, guiding_pattern)
    if unpaired_fixed and unpaired_moving:
        guiding_pairs.append((_merge_rois(unpaired_fixed), _merge_rois(unpaired_moving)))
    return RoiPairs(
        guiding=_create_surface_pairs(guiding_pairs, fixed_grid, moving_grid),
        scored=_create_surface_pairs(scored_pairs, fixed_grid, moving_grid),
    )


def _group_by_normalized_name(rois: Sequence[Roi]) -> dict[str, Roi]:
    return {re.sub(r"[\W_]", "", roi.name).casefold(): roi for roi in rois if is_anatomy(roi)}


def _matches_pattern(roi: Roi, pattern: str | None) -> bool:
    return pattern is not None and bool(re.search(pattern, roi.name, re.IGNORECASE))


def _find_unpaired_rois(rois: dict[str, Roi], other_rois: dict[str, Roi], pattern: str | None) -> list[Roi]:
    return [roi for name, roi in rois.items() if name not in other_rois and _matches_pattern(roi, pattern)]


def _merge_rois(rois: Sequence[Roi]) -> Roi:
    name = " + ".join(roi.name for roi in rois)
    return Roi(name, tuple(contour for roi in rois for contour in roi.contours_mm))


def _create_surface_pairs(
    roi_pairs: Sequence[tuple[Roi, Roi]], fixed_grid: Grid, moving_grid: Grid
) -> list[RoiSurfacePair]:
    """Create the surfaces of the first `_MAX_PAIR_COUNT` pairs, and omit each pair that has an empty ROI."""
    surface_pairs = []
    for fixed_roi, moving_roi in roi_pairs[:_MAX_PAIR_COUNT]:
        fixed_surface = RoiSurface.from_roi(fixed_roi, fixed_grid)
        moving_surface = RoiSurface.from_roi(moving_roi, moving_grid)
        if fixed_surface is not None and moving_surface is not None:
            surface_pairs.append(RoiSurfacePair(fixed_surface, moving_surface))
    return surface_pairs
