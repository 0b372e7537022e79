"""Preprocessing of a contrast-enhanced CT: its skin, liver and veins, and the distances to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from pipeline.core.errors import InvalidInputError
from pipeline.core.filters import downsample_and_smooth, gaussian_smooth
from pipeline.core.grid import Grid
from pipeline.core.morphology import fill_holes_in_planes, get_largest_component
from pipeline.core.resampling import resample_volume
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import AIR_HU, Volume
from pipeline.liver.distance_maps import compute_mask_distance, compute_mask_signed_distance, quantize_distances
from pipeline.liver.vessels import segment_veins
from pipeline.structures.roi import Roi
from pipeline.structures.signed_distance import compute_sparse_roi_distance_map
from pipeline.structures.surface import RoiSurface

# The scale of the respiratory deformation that remains after a rigid registration.
RESPIRATORY_SIGMA_MM = 2.5

_LIVER_SPACING_MM = 1.8
_LIVER_MARGIN_MM = 36.0
_LIVER_SIGMA_MM = 1.5
_LIVER_POINT_STRIDE = 3
# The contours are rasterized at no more than this multiple of the liver grid's resolution.
_CONTOUR_OVERSAMPLING = 1.5
_MIN_LIVER_VOLUME_ML = 200
_MAX_LIVER_VOLUME_ML = 8000
_MAX_LIVER_DIAGONAL_MM = 700

_WORKING_SPACING_MM = 1.4
_ANTIALIASING_SIGMA_MM = 0.8
_SOFT_TISSUE_WINDOW_HU = (-100, 250)
_INTENSITY_SIGMA_MM = 1.5

_SKIN_THRESHOLD_HU = 400 - 1024  # the thesis gives the stored pixel value
_SKIN_SPACING_MM = 4.0
_BODY_SIGMA_MM = 3
_BODY_THRESHOLD = 0.6


@dataclass(frozen=True, eq=False)
class LiverCT:
    """The features of a CT to which an ultrasound is registered. All maps but the skin's share one grid."""

    liver_signed_distance: Volume  # mm, positive inside
    veins: Volume  # the vein mask, smoothed by RESPIRATORY_SIGMA_MM
    intensities: Volume  # 0 to 1 over the soft tissue window
    gradient_magnitude: Volume  # of the intensities, per voxel
    boundary_distances: np.ndarray  # to the liver's surface, quantized to bytes
    vein_distances: np.ndarray  # quantized to bytes
    skin_distance: Volume  # mm
    skin_points_mm: np.ndarray  # (n, 3): the possible positions of a probe

    @property
    def grid(self) -> Grid:
        """The grid that covers the liver with a margin."""
        return self.liver_signed_distance.grid

    def get_liver_points(self) -> np.ndarray:
        """Return a regular (n, 3) sample of the liver's interior, in mm."""
        stride = _LIVER_POINT_STRIDE
        indices = np.argwhere(self.liver_signed_distance.voxels[::stride, ::stride, ::stride] > 0)
        return self.grid.index_to_physical(stride * indices)


def _segment_skin(ct: Volume) -> Volume:
    coarse = downsample_and_smooth(ct, _SKIN_SPACING_MM)
    tissue = gaussian_smooth(coarse.with_voxels(coarse.voxels > _SKIN_THRESHOLD_HU), _BODY_SIGMA_MM)
    body_mask = fill_holes_in_planes(get_largest_component(tissue.voxels > _BODY_THRESHOLD), (0,))
    return coarse.with_voxels(body_mask & ~ndimage.binary_erosion(body_mask, border_value=1))


def _create_contour_grid(ct_grid: Grid) -> Grid:
    """Create a grid with the slices of `ct_grid`, and pixels no finer than the liver grid needs."""
    in_plane_factors = np.maximum(_LIVER_SPACING_MM / _CONTOUR_OVERSAMPLING / ct_grid.spacing_mm[1:], 1)
    factors = np.array([1, *in_plane_factors])
    shape = tuple(np.ceil(ct_grid.shape / factors).astype(int).tolist())
    return replace(ct_grid, shape=shape, spacing_vectors=ct_grid.spacing_vectors * factors[:, None])


def _validate_liver_size(roi_name: str, signed_distance: Volume) -> None:
    grid = signed_distance.grid
    # Counting voxels requires a uniform slice spacing, which this call establishes.
    uniform_distance = downsample_and_smooth(signed_distance, spacing_mm=0.0)
    volume_ml = (uniform_distance.voxels > 0).sum() * grid.voxel_volume_mm3 / 1000
    if not _MIN_LIVER_VOLUME_ML <= volume_ml <= _MAX_LIVER_VOLUME_ML:
        raise InvalidInputError(
            f'ROI "{roi_name}" has a volume of {volume_ml:.0f} ml; '
            f"a liver must have {_MIN_LIVER_VOLUME_ML} to {_MAX_LIVER_VOLUME_ML} ml"
        )
    diagonal_mm = compute_norms(np.ptp(grid.get_corners(), axis=0))
    if diagonal_mm > _MAX_LIVER_DIAGONAL_MM:
        raise InvalidInputError(
            f'the bounding box of ROI "{roi_name}" has a diagonal of {diagonal_mm:.0f} mm; '
            f"the limit for a liver is {_MAX_LIVER_DIAGONAL_MM} mm. Remove any contours outside the liver"
        )


def _compute_liver_signed_distance(liver_roi: Roi, ct_grid: Grid) -> Volume:
    contour_distance = compute_sparse_roi_distance_map(liver_roi, _create_contour_grid(ct_grid))
    if contour_distance is None:
        raise InvalidInputError(f'ROI "{liver_roi.name}" contains no voxel of the CT')
    _validate_liver_size(liver_roi.name, contour_distance)
    grid = Grid.from_points(contour_distance.grid.get_corners(), _LIVER_SPACING_MM, _LIVER_MARGIN_MM)
    liver_mask = resample_volume(contour_distance, grid, fill_value=-1.0).voxels > 0
    return gaussian_smooth(Volume(compute_mask_signed_distance(liver_mask, grid), grid), _LIVER_SIGMA_MM)


def preprocess_liver_ct(ct: Volume, liver_roi: Roi, vessel_rois: Sequence[Roi] = ()) -> LiverCT:
    """Compute the registration features of `ct` (in HU). `vessel_rois` are added to the segmented veins.

    Raises `InvalidInputError` if `liver_roi` does not have the size of a liver, or if the CT contains no skin.
    """
    liver_distance = _compute_liver_signed_distance(liver_roi, ct.grid)
    grid = liver_distance.grid
    working_ct = downsample_and_smooth(ct, _WORKING_SPACING_MM)
    liver_region = resample_volume(gaussian_smooth(working_ct, _ANTIALIASING_SIGMA_MM), grid, fill_value=AIR_HU)

    vein_mask = segment_veins(liver_region, liver_distance.voxels)
    for roi in vessel_rois:
        surface = RoiSurface.from_roi(roi, ct.grid)
        if surface is not None:
            vein_mask |= resample_volume(surface.signed_distance, grid, fill_value=-1.0).voxels > 0

    windowed = liver_region.with_voxels(np.interp(liver_region.voxels, _SOFT_TISSUE_WINDOW_HU, (0, 1)))
    intensities = gaussian_smooth(windowed, _INTENSITY_SIGMA_MM)
    gradient_magnitude = np.sqrt(sum(gradient**2 for gradient in np.gradient(intensities.voxels)))

    skin = _segment_skin(working_ct)
    skin_points_mm = skin.get_nonzero_points()
    if len(skin_points_mm) == 0:
        raise InvalidInputError("the CT's field of view contains no skin surface, so the probe cannot be positioned")

    return LiverCT(
        liver_signed_distance=liver_distance,
        veins=gaussian_smooth(Volume(vein_mask, grid), RESPIRATORY_SIGMA_MM),
        intensities=intensities,
        gradient_magnitude=Volume(gradient_magnitude, grid),
        boundary_distances=quantize_distances(np.abs(liver_distance.voxels)),
        vein_distances=quantize_distances(compute_mask_distance(vein_mask, grid)),
        skin_distance=skin.with_voxels(compute_mask_distance(skin.voxels, skin.grid)),
        skin_points_mm=skin_points_mm,
    )
