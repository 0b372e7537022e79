"""Rendering and fusion options. This module imports neither numba nor scipy."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from pipeline.core.grid import AXIAL_DIRECTION, CORONAL_DIRECTION, SAGITTAL_DIRECTION
from pipeline.core.stage import Stage

# (level, width), in the intensity units of the image.
type Window = tuple[float, float]


class Plane(StrEnum):
    """An anatomical viewing plane."""

    AXIAL = "axial"
    CORONAL = "coronal"
    SAGITTAL = "sagittal"

    @property
    def direction(self) -> np.ndarray:
        """The LPS unit vectors of the plane normal, the downward and the rightward screen direction, one per row."""
        return _PLANE_DIRECTIONS[self]

    @property
    def orientation_labels(self) -> str:
        """The patient orientation letters at the top, right, bottom and left edge of the rendered image."""
        return _ORIENTATION_LABELS[self]


_PLANE_DIRECTIONS = {Plane.AXIAL: AXIAL_DIRECTION, Plane.CORONAL: CORONAL_DIRECTION, Plane.SAGITTAL: SAGITTAL_DIRECTION}
_ORIENTATION_LABELS = {Plane.AXIAL: "ALPR", Plane.CORONAL: "HLFR", Plane.SAGITTAL: "HPFA"}


class RenderMode(StrEnum):
    """How the fixed and the moving slice are combined into one image."""

    EDGES = "edges"
    BLEND = "blend"
    CHECKERBOARD = "checkerboard"
    SPLIT = "split"
    FUSION = "fusion"


class FusionRule(StrEnum):
    """How two corresponding wavelet coefficients are merged."""

    MIN = "min"
    AVG = "avg"
    MAX = "max"


class MovingColor(StrEnum):
    """The color of the moving image in a fusion. The fixed image is green."""

    RED = "red"
    GRAY = "grey"


class FusionParameters(NamedTuple):
    """A PyWavelets wavelet name, and the rules for the approximation and the detail coefficients."""

    wavelet: str = "haar"
    approximation: FusionRule = FusionRule.AVG
    detail: FusionRule = FusionRule.AVG


@dataclass(frozen=True)
class RenderOptions:
    """What `CaseView.render_plane` shows. A window of None selects the view's default window."""

    stage: Stage
    mode: RenderMode = RenderMode.EDGES
    moving_fraction: float = 0.5  # the weight of the moving image in a blend, or its part of the width in a split
    fixed_window: Window | None = None
    moving_window: Window | None = None
    show_contours: bool = True
    show_displacement: bool = False
