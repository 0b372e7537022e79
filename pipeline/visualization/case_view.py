"""Multiplanar rendering of a registered image pair, at any stage of the registration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.core.grid import Grid, is_box_empty
from pipeline.core.morphology import find_boundaries
from pipeline.core.resampling import resample_volume
from pipeline.core.stage import Stage
from pipeline.core.transforms import DisplacementFieldTransform, Transform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import AIR_HU, Volume
from pipeline.structures.signed_distance import EXTERIOR_DISTANCE_MM
from pipeline.visualization.fusion import colorize_fusion, fuse_slices
from pipeline.visualization.options import FusionParameters, MovingColor, Plane, RenderMode, RenderOptions, Window
from pipeline.visualization.overlays import draw_arrows, gray_to_rgb, render_checkerboard, render_edge_overlay

CONTOUR_COLORS = {"fixed": (255, 220, 0), "moving": (255, 70, 255)}
ARROW_SCALE = 3  # the magnification of the displacement arrows

_ARROWS_PER_ROW = 28
_CHECKERBOARD_SQUARES_PER_ROW = 8
# Covers the displacement field, which the bounding box of a moving ROI does not take into account.
_CONTOUR_MARGIN_MM = 15
_TISSUE_THRESHOLD_HU = -300
# For modalities other than CT, the tissue threshold is the window width divided by this value.
_TISSUE_THRESHOLD_DIVISOR = 12


@dataclass(frozen=True, eq=False)
class CaseView:
    """The data that is needed to render a registration result.

    `volumes`, `modalities`, `windows` and `roi_distance_maps` (positive inside) are keyed by role: "fixed" or "moving".
    The field of view is a cube in fixed-image coordinates, given by `center_mm` and `side_length_mm`. `focus_mm` is
    the point to show first.
    """

    volumes: Mapping[str, Volume]
    modalities: Mapping[str, str]
    windows: Mapping[str, Window]
    roi_distance_maps: Mapping[str, Sequence[Volume]]
    transforms: Mapping[Stage, Transform]
    center_mm: np.ndarray
    side_length_mm: float
    focus_mm: np.ndarray
    fusion: FusionParameters = field(default_factory=FusionParameters)

    def create_plane_grid(self, plane: Plane, point_mm: np.ndarray, size: int) -> Grid:
        """Create the (1, size, size) grid of the section of the field of view that passes through `point_mm`."""
        direction = Plane(plane).direction
        normal = direction[0]
        center_mm = self.center_mm + normal * (normal @ (point_mm - self.center_mm))
        return Grid.from_center((1, size, size), self.side_length_mm / size, center_mm, direction)

    def resample_slice(self, role: str, grid: Grid, stage: Stage) -> np.ndarray:
        """Resample one image onto a plane grid. Returns (rows, columns) values in the units of the image."""
        fill_value = AIR_HU if self.modalities[role] == "CT" else 0.0
        return resample_volume(self.volumes[role], grid, self._get_transform(role, stage), fill_value).voxels[0]

    def apply_window(self, role: str, values: np.ndarray, window: Window | None = None) -> np.ndarray:
        """Map image values to brightness in [0, 1], by default with the window of `role`."""
        level, width = window or self.windows[role]
        return ((values - np.float32(level)) / np.float32(width) + 0.5).clip(0, 1)

    def compute_displacements_mm(self, grid: Grid) -> np.ndarray:
        """Compute the (rows, columns, 3) displacements of the moving anatomy on a plane grid.

        Each vector points from the position under the rigid component of the deformable transform to the position
        under the full transform, in fixed-image coordinates.
        """
        transform = self.transforms[Stage.DEFORMABLE]
        points_mm = grid.get_points()[0]
        return points_mm - transform.rigid.invert().transform_points(transform.transform_points(points_mm))

    def compute_tissue_mask(self, grid: Grid) -> np.ndarray:
        """Compute which pixels of a plane grid are tissue in the fixed image and are covered by the moving image."""
        moving_points_mm = self.transforms[Stage.RIGID].transform_points(grid.get_points()[0])
        is_covered = self.volumes["moving"].grid.contains_points(moving_points_mm)
        _, window_width = self.windows["fixed"]
        is_ct = self.modalities["fixed"] == "CT"
        threshold = _TISSUE_THRESHOLD_HU if is_ct else window_width / _TISSUE_THRESHOLD_DIVISOR
        return is_covered & (self.resample_slice("fixed", grid, Stage.RIGID) > threshold)

    def render_plane(self, plane: Plane, point_mm: np.ndarray, options: RenderOptions, size: int = 512) -> np.ndarray:
        """Render the section through `point_mm` as a (size, size, 3) 8-bit RGB image."""
        grid = self.create_plane_grid(plane, point_mm, size)
        rgb = self._render_slices(grid, options)
        if options.show_contours:
            for role in self.roi_distance_maps:
                self._draw_contours(rgb, grid, role, options.stage)
        if options.show_displacement and isinstance(self.transforms[options.stage], DisplacementFieldTransform):
            return self._draw_displacements(rgb, plane, point_mm)
        return rgb

    def _get_transform(self, role: str, stage: Stage) -> Transform | None:
        """Return the transform from fixed-image coordinates to the image of `role`. None is the identity."""
        return self.transforms[stage] if role == "moving" else None

    def _render_slices(self, grid: Grid, options: RenderOptions) -> np.ndarray:
        fixed_values = self.resample_slice("fixed", grid, options.stage)
        moving_values = self.resample_slice("moving", grid, options.stage)
        fixed = self.apply_window("fixed", fixed_values, options.fixed_window)
        moving = self.apply_window("moving", moving_values, options.moving_window)
        size = len(fixed)
        match RenderMode(options.mode):
            case RenderMode.EDGES:
                return render_edge_overlay(fixed_values, self.modalities["fixed"], fixed, moving)
            case RenderMode.BLEND:
                return gray_to_rgb(fixed + options.moving_fraction * (moving - fixed))
            case RenderMode.CHECKERBOARD:
                return render_checkerboard(fixed, moving, size // _CHECKERBOARD_SQUARES_PER_ROW)
            case RenderMode.SPLIT:
                is_fixed_column = np.arange(size) < (1 - options.moving_fraction) * size
                return gray_to_rgb(np.where(is_fixed_column, fixed, moving))
            case RenderMode.FUSION:
                wavelet, approximation, detail = self.fusion
                fused = fuse_slices(fixed, moving, wavelet, approximation, detail)
                return colorize_fusion(fused, fixed, moving, MovingColor.RED)

    def _draw_contours(self, rgb: np.ndarray, grid: Grid, role: str, stage: Stage) -> None:
        """Draw the ROI contours of one image into `rgb`, in place."""
        transform = self._get_transform(role, stage)
        for distance_map in self.roi_distance_maps[role]:
            corners_mm = distance_map.grid.get_corners()
            if transform is not None:
                corners_mm = transform.rigid.invert().transform_points(corners_mm)
            box = grid.get_bounding_box(corners_mm, _CONTOUR_MARGIN_MM)
            if is_box_empty(box):
                continue
            distances_mm = resample_volume(distance_map, grid.crop(box), transform, EXTERIOR_DISTANCE_MM).voxels[0]
            rgb[box[1:]][find_boundaries(distances_mm > 0)] = CONTOUR_COLORS[role]

    def _draw_displacements(self, rgb: np.ndarray, plane: Plane, point_mm: np.ndarray) -> np.ndarray:
        size = len(rgb)
        arrow_grid = self.create_plane_grid(plane, point_mm, _ARROWS_PER_ROW)
        tissue_mask = self.compute_tissue_mask(arrow_grid)
        displacements_mm = self.compute_displacements_mm(arrow_grid)[tissue_mask]
        in_plane_arrows_mm = ARROW_SCALE * displacements_mm @ arrow_grid.direction[1:].T
        tips = (np.argwhere(tissue_mask) + 0.5) * size / _ARROWS_PER_ROW
        tails = tips - in_plane_arrows_mm * size / self.side_length_mm
        return draw_arrows(rgb, tails, tips, compute_norms(displacements_mm))
