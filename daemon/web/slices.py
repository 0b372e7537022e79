"""The slice images of the viewer.

The kernels are imported at the first login, so a node whose console is not used needs no memory for them.
"""

import threading
from functools import cache, lru_cache
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from pipeline.core.stage import Stage
from pipeline.visualization.options import MovingColor, Plane, RenderMode, RenderOptions

if TYPE_CHECKING:
    from pipeline.visualization.case_view import CaseView

_CACHED_VIEW_COUNT = 4
# Some of numba's threading layers must not be entered by two threads at once.
_kernel_lock = threading.Lock()

WindowLevel = Annotated[float, Field(ge=-1e9, le=1e9)]
WindowWidth = Annotated[float, Field(ge=1e-9, le=1e9)]


class SliceRequest(BaseModel):
    """The query of slice.png. An alias is the name of its field in the query string."""

    model_config = ConfigDict(allow_inf_nan=False)

    plane: Plane
    position_mm: float = Field(alias="at", ge=-1e5, le=1e5)  # the LPS coordinate along the normal of the plane
    stage: Stage
    mode: RenderMode = RenderMode.EDGES
    moving_fraction: float = Field(0.5, alias="mix", ge=0, le=1)
    fixed_level: WindowLevel
    fixed_width: WindowWidth
    moving_level: WindowLevel
    moving_width: WindowWidth
    show_contours: bool = Field(False, alias="contours")
    show_displacement: bool = Field(False, alias="displacement")


@lru_cache(maxsize=_CACHED_VIEW_COUNT)
def load_cached_view(index_path: Path) -> CaseView:
    """Load the view whose `view/index.json` is at `index_path`."""
    from daemon.reporting.view_files import load_view

    return load_view(index_path.parent.parent)


def describe_view(view: CaseView) -> dict[str, Any]:
    """Return the geometry and defaults that the viewer needs to request slices, as JSON values."""
    return {
        "planes": {
            plane: {"direction": plane.direction.tolist(), "orientation_labels": plane.orientation_labels}
            for plane in Plane
        },
        "stages": list(view.transforms),
        "windows": view.windows,
        "modalities": view.modalities,
        "center_mm": view.center_mm.tolist(),
        "side_length_mm": view.side_length_mm,
        "focus_mm": view.focus_mm.tolist(),
    }


def render_slice_png(view: CaseView, request: SliceRequest) -> bytes:
    """Render the requested slice and encode it as PNG."""
    options = RenderOptions(
        stage=request.stage,
        mode=request.mode,
        moving_fraction=request.moving_fraction,
        fixed_window=(request.fixed_level, request.fixed_width),
        moving_window=(request.moving_level, request.moving_width),
        show_contours=request.show_contours,
        show_displacement=request.show_displacement,
    )
    point_mm = np.full(3, request.position_mm)  # only the coordinate along the normal is used
    with _kernel_lock:
        rgb_pixels = view.render_plane(request.plane, point_mm, options)
    buffer = BytesIO()
    Image.fromarray(rgb_pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _load_kernels() -> None:
    from pipeline.core.grid import Grid
    from pipeline.core.resampling import resample_volume
    from pipeline.core.volume import Volume
    from pipeline.visualization.fusion import colorize_fusion

    grid = Grid.from_center((2, 2, 2), 1, (0, 0, 0))
    with _kernel_lock:
        colorize_fusion(np.ones(1), np.ones(1), np.ones(1), MovingColor.RED)
        for dtype in (np.int16, np.float32):
            resample_volume(Volume(np.zeros(grid.shape, dtype), grid), grid)


@cache
def start_loading_kernels() -> None:
    """Load the rendering kernels in a background thread, once for each process."""
    threading.Thread(target=_load_kernels, name="viewer", daemon=True).start()
