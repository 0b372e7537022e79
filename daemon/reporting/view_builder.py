"""Creating the view of a computed case."""

from collections.abc import Mapping, Sequence

import numpy as np

from daemon.config.routes import Role
from daemon.domain.job import Job
from daemon.reporting.transform_files import load_stage_transforms
from dicom_io.readers.series import ImageSeries
from pipeline.core.volume import Volume
from pipeline.visualization.case_view import CaseView
from pipeline.visualization.options import FusionParameters, Window
from pipeline.visualization.windowing import estimate_white_level

_SOFT_TISSUE_WINDOW = (40, 400)


def _get_window(volume: Volume, modality: str, ct_window: Window) -> Window:
    if modality == "CT":
        return ct_window
    white_level = estimate_white_level(volume.voxels)
    return white_level / 2, white_level


def create_case_view(
    series: Mapping[Role, ImageSeries],
    job: Job,
    *,
    extents_mm: Mapping[Role, np.ndarray] | None = None,
    roi_distance_maps: Mapping[Role, Sequence[Volume]] | None = None,
    focus_mm: np.ndarray | None = None,
    ct_window: Window = _SOFT_TISSUE_WINDOW,
) -> CaseView:
    """Crop each series to the points of `extents_mm`. By default, show all of it, without ROIs, at its center."""
    extents_mm = extents_mm or {role: series[role].volume.grid.get_corners() for role in Role}
    volumes = {}
    for role in Role:
        volume = series[role].volume
        volumes[role.value] = volume.crop(volume.grid.get_bounding_box(extents_mm[role]))
    modalities = {role.value: series[role].header.modality for role in Role}
    lower_mm = extents_mm[Role.FIXED].min(0)
    upper_mm = extents_mm[Role.FIXED].max(0)
    center_mm = (lower_mm + upper_mm) / 2
    fusion = job.route.fusion[0]
    return CaseView(
        volumes=volumes,
        modalities=modalities,
        windows={role: _get_window(volume, modalities[role], ct_window) for role, volume in volumes.items()},
        roi_distance_maps={role.value: (roi_distance_maps or {}).get(role, []) for role in Role},
        transforms=load_stage_transforms(job.output_directory),
        center_mm=center_mm,
        side_length_mm=float((upper_mm - lower_mm).max()),
        focus_mm=center_mm if focus_mm is None else focus_mm,
        fusion=FusionParameters(fusion.wavelet, fusion.approximation, fusion.detail),
    )
