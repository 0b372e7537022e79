"""The second page of a report: three planes before and after the registration, and maps of the deformation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps

from daemon.domain.quality_record import QualityRecord
from daemon.reporting.pdf_page import MARGIN_MM, PdfPage
from pipeline.core.grid import Grid
from pipeline.core.stage import Stage
from pipeline.core.transforms import compute_jacobian_determinant
from pipeline.core.vectors import compute_norms
from pipeline.quality.metrics import DeformationMetrics
from pipeline.visualization.case_view import CaseView
from pipeline.visualization.options import Plane, RenderMode, RenderOptions

_TILE_MM = 56
_TILE_PITCH_MM = _TILE_MM + 1
_ROW_GAP_MM = 1.5
_TILE_SIZE = 384
_MAP_SIZE = 96
_MAP_OPACITY = 0.75
_MARKER_RADIUS = 8
_JACOBIAN_RANGE = (0.7, 1.3)
# Within a tile: top, right, bottom, left.
_LABEL_POSITIONS_MM = (
    (_TILE_MM / 2, 3),
    (_TILE_MM - 2, _TILE_MM / 2 + 1),
    (_TILE_MM / 2, _TILE_MM - 1),
    (2, _TILE_MM / 2 + 1),
)


@dataclass(frozen=True)
class _ScalarMap:
    title: str
    compute_values: Callable[[Grid], np.ndarray]
    value_range: tuple[float, float]
    colormap_name: str

    def colorize_values(self, values: np.ndarray) -> np.ndarray:
        lower, upper = self.value_range
        return colormaps[self.colormap_name]((values - lower) / (upper - lower), bytes=True)[..., :3]


def _add_tiles(page: PdfPage, title: str, images: Sequence[np.ndarray]) -> float:
    """Add a row with one image for each plane, and return the position of its top edge."""
    page.add_row([title], [0])
    top_mm = page.y_mm + _ROW_GAP_MM
    for index, (image, plane) in enumerate(zip(images, Plane)):
        left_mm = MARGIN_MM + index * _TILE_PITCH_MM
        page.draw_image(image, left_mm, top_mm, _TILE_MM, _TILE_MM)
        for label, (x_mm, y_mm) in zip(plane.orientation_labels, _LABEL_POSITIONS_MM):
            page.draw_text(left_mm + x_mm, top_mm + y_mm, label, color="#66d9ff", weight="bold", ha="center")
    page.y_mm = top_mm + _TILE_MM + _ROW_GAP_MM
    return top_mm


def _render_map(view: CaseView, scalar_map: _ScalarMap, plane: Plane, point_mm: np.ndarray) -> np.ndarray:
    """Render the map over the tissue of the fixed image, with a cross at `point_mm`."""
    options = RenderOptions(Stage.RIGID, RenderMode.BLEND, moving_fraction=0, show_contours=False)
    image = view.render_plane(plane, point_mm, options, _TILE_SIZE)
    grid = view.create_plane_grid(plane, point_mm, _MAP_SIZE)
    indices = np.arange(_TILE_SIZE) * _MAP_SIZE // _TILE_SIZE
    colors = scalar_map.colorize_values(scalar_map.compute_values(grid))[indices][:, indices]
    is_tissue = view.compute_tissue_mask(grid)[indices][:, indices, None]
    image = np.where(is_tissue, (1 - _MAP_OPACITY) * image + _MAP_OPACITY * colors, image).astype(np.uint8)
    marker_index = view.create_plane_grid(plane, point_mm, _TILE_SIZE).physical_to_index(point_mm)
    _, row, column = marker_index.round().astype(int).clip(_MARKER_RADIUS, _TILE_SIZE - _MARKER_RADIUS - 1)
    image[row, column - _MARKER_RADIUS : column + _MARKER_RADIUS + 1] = (255, 0, 0)
    image[row - _MARKER_RADIUS : row + _MARKER_RADIUS + 1, column] = (255, 0, 0)
    return image


def _add_map(page: PdfPage, view: CaseView, scalar_map: _ScalarMap, point_mm: np.ndarray) -> None:
    top_mm = _add_tiles(page, scalar_map.title, [_render_map(view, scalar_map, plane, point_mm) for plane in Plane])
    left_mm = MARGIN_MM + len(Plane) * _TILE_PITCH_MM
    lower, upper = scalar_map.value_range
    page.draw_image(scalar_map.colorize_values(np.linspace(upper, lower, 64)[:, None]), left_mm, top_mm, 3, _TILE_MM)
    for value, y_mm in zip(np.linspace(lower, upper, 3), (_TILE_MM, _TILE_MM / 2 + 1, 2)):
        page.draw_text(left_mm + 4, top_mm + y_mm, f"{value:g}", size=7)


def _add_deformation_maps(page: PdfPage, view: CaseView, deformation: DeformationMetrics, is_sent: bool) -> None:
    def compute_magnitudes(grid: Grid) -> np.ndarray:
        return compute_norms(view.compute_displacements_mm(grid))

    def compute_determinants(grid: Grid) -> np.ndarray:
        points_mm = grid.get_points().reshape(-1, 3)
        return compute_jacobian_determinant(view.transforms[Stage.DEFORMABLE], points_mm).reshape(grid.shape[1:])

    suffix = "" if is_sent else " (this field is NOT used)"
    upper_mm = max(2.0, 2 * float(np.ceil(deformation.displacement_mm.max / 2)))
    magnitude_title = f"Displacement from the closest rigid transform in mm, through its maximum (+){suffix}"
    jacobian_title = f"Jacobian determinant in the same planes; 1 preserves volume{suffix}"
    point_mm = np.array(deformation.max_displacement_position_mm)
    _add_map(page, view, _ScalarMap(magnitude_title, compute_magnitudes, (0, upper_mm), "viridis"), point_mm)
    _add_map(page, view, _ScalarMap(jacobian_title, compute_determinants, _JACOBIAN_RANGE, "coolwarm"), point_mm)


def create_images_page(record: QualityRecord, view: CaseView, footer: str) -> PdfPage:
    """Show the stage that is sent or, for a held case, the one that a release would send."""
    fixed, moving = view.modalities.values()
    page = PdfPage(f"{moving} on {fixed}", footer)
    edges = "bone" if fixed == "CT" else "bright edges"
    page.draw_text(70, MARGIN_MM + 2, f"Green: {fixed} {edges}. Yellow: {fixed} contours. Magenta: {moving} contours.")
    page.y_mm -= 2
    deformation = record.deformation
    stage = record.selected_stage
    rows = {
        "Before registration (centroid alignment)": RenderOptions(Stage.UNREGISTERED, RenderMode.EDGES),
        f"After {stage} registration": RenderOptions(stage, RenderMode.EDGES),
    }
    if not deformation:
        rows["After registration, checkerboard"] = RenderOptions(stage, RenderMode.CHECKERBOARD)
        rows[f"After registration, wavelet fusion ({fixed} in green)"] = RenderOptions(stage, RenderMode.FUSION)
    for title, options in rows.items():
        _add_tiles(page, title, [view.render_plane(plane, view.focus_mm, options, _TILE_SIZE) for plane in Plane])
    if deformation:
        _add_deformation_maps(page, view, deformation, is_sent=stage is Stage.DEFORMABLE)
    return page
