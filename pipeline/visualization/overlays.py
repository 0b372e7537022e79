"""Overlays of aligned slices for visual review.

`fixed` and `moving` are slices of brightness values in [0, 1]. Results are 8-bit RGB, (rows, columns, 3).
"""

import numpy as np
from PIL import Image, ImageDraw

from pipeline.core.morphology import find_boundaries

# (fraction of the maximum dose, color), in ascending order.
ISODOSE_LEVELS = ((0.3, (60, 120, 255)), (0.5, (0, 220, 220)), (0.8, (255, 220, 0)), (0.95, (255, 50, 50)))

_COLOR_WASH_OPACITY = 0.45
_LEGEND_MARGIN_PIXELS = 2
_LEGEND_LINE_HEIGHT_PIXELS = 11
_EDGE_COLOR = (0, 255, 0)
_BONE_THRESHOLD_HU = 250
_BRIGHTNESS_THRESHOLD = 0.5
_ARROW_THRESHOLDS_MM = (2, 4)
_ARROW_COLORS = ((70, 190, 255), (255, 170, 0), (255, 40, 40))
_ARROW_TIP_RADIUS_PIXELS = 1.5


def gray_to_rgb(brightness: np.ndarray) -> np.ndarray:
    """Convert brightness values in [0, 1] to a gray 8-bit RGB image."""
    return np.repeat((brightness * 255).astype(np.uint8)[..., None], 3, axis=-1)


def draw_arrows(rgb: np.ndarray, tails: np.ndarray, tips: np.ndarray, magnitudes_mm: np.ndarray) -> np.ndarray:
    """Return a copy of `rgb` with arrows: blue below 2 mm, orange below 4 mm, and otherwise red.

    `tails` and `tips` are (n, 2) pixel positions as (row, column).
    """
    image = Image.fromarray(rgb)
    draw = ImageDraw.Draw(image)
    color_indices = np.digitize(magnitudes_mm, _ARROW_THRESHOLDS_MM)
    for tail_xy, tip_xy, color_index in zip(tails[:, ::-1].tolist(), tips[:, ::-1].tolist(), color_indices):
        color = _ARROW_COLORS[color_index]
        draw.line(tail_xy + tip_xy, color)
        draw.circle(tip_xy, _ARROW_TIP_RADIUS_PIXELS, color)
    return np.asarray(image)


def render_checkerboard(fixed: np.ndarray, moving: np.ndarray, square_size: int) -> np.ndarray:
    """Render both slices in alternating squares of `square_size` pixels, with `fixed` at the top left."""
    rows, columns = np.ogrid[: fixed.shape[0], : fixed.shape[1]]
    is_moving = (rows // square_size + columns // square_size) % 2
    return gray_to_rgb(np.where(is_moving, moving, fixed))


def render_edge_overlay(
    fixed_values: np.ndarray, fixed_modality: str, fixed: np.ndarray, moving: np.ndarray
) -> np.ndarray:
    """Render `moving` under the edges of the fixed slice: bone for CT, and bright regions for other modalities.

    `fixed_values` is the fixed slice before windowing.
    """
    fixed_mask = fixed_values > _BONE_THRESHOLD_HU if fixed_modality == "CT" else fixed > _BRIGHTNESS_THRESHOLD
    rgb = gray_to_rgb(moving)
    rgb[find_boundaries(fixed_mask)] = _EDGE_COLOR
    return rgb


def render_dose_overlay(
    moving: np.ndarray, dose: np.ndarray, max_dose: float, unit: str, color_wash: bool
) -> np.ndarray:
    """Render `moving` under isodose lines, or under a color wash, with a legend."""
    background = gray_to_rgb(moving)
    rgb = background.copy()
    for fraction, color in ISODOSE_LEVELS:
        mask = dose >= fraction * max_dose
        if color_wash:
            rgb[mask] = (1 - _COLOR_WASH_OPACITY) * background[mask] + _COLOR_WASH_OPACITY * np.array(color)
        else:
            rgb[find_boundaries(mask)] = color
    image = Image.fromarray(rgb)
    draw = ImageDraw.Draw(image)
    for line_index, (fraction, color) in enumerate(reversed(ISODOSE_LEVELS)):
        position = (_LEGEND_MARGIN_PIXELS, _LEGEND_LINE_HEIGHT_PIXELS * line_index)
        draw.text(position, f"{fraction * max_dose:.3g} {unit}", color)
    return np.asarray(image)
