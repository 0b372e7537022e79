"""The Secondary Capture series of a case."""

from collections.abc import Iterable, Iterator

import numpy as np

from daemon.config.routes import FusionConfig
from daemon.domain.candidate import DOSE_ROLE
from daemon.workflows.output_context import OutputContext
from dicom_io.readers.dose import read_dose
from dicom_io.readers.series import ImageSeries
from dicom_io.writers.files import InstanceFile
from dicom_io.writers.secondary_captures import write_secondary_captures
from pipeline.core.errors import InvalidInputError
from pipeline.core.resampling import resample_volume
from pipeline.core.volume import Volume
from pipeline.visualization.fusion import colorize_fusion, compute_fusion_metrics, fuse_slices
from pipeline.visualization.overlays import gray_to_rgb, render_checkerboard, render_dose_overlay, render_edge_overlay
from pipeline.visualization.windowing import WindowFunction, create_window_function

_CHECKERBOARD_SQUARE_MM = 30.0
_FUSION_METRIC_STRIDE = 5


class SecondaryCaptureWriter:
    """Renders each slice of two volumes that share a grid, into the study of `study_series`."""

    def __init__(
        self,
        context: OutputContext,
        study_series: ImageSeries,
        fixed: Volume,
        moving: Volume,
        fixed_window: WindowFunction,
    ) -> None:
        self._context = context
        self._study_series = study_series
        self._fixed = fixed
        self._moving = moving
        self._fixed_window = fixed_window
        self._moving_window = create_window_function(moving.voxels, "MR")

    def _iter_windowed_slices(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return zip(map(self._fixed_window, self._fixed.voxels), map(self._moving_window, self._moving.voxels))

    def _write_series(
        self, output_name: str, rgb_frames: Iterable[np.ndarray], variant_index: int = 0, detail: str = ""
    ) -> list[InstanceFile]:
        directory = self._context.directory / (f"{output_name}_{variant_index + 1}" if variant_index else output_name)
        metadata = self._context.metadata.create_metadata(output_name, variant_index, detail)
        return write_secondary_captures(rgb_frames, self._moving.grid, self._study_series, metadata, directory)

    def _iter_fused_frames(self, settings: FusionConfig) -> Iterator[np.ndarray]:
        """Yield the frames, then record the metrics of the fusion."""
        stride = _FUSION_METRIC_STRIDE
        samples = []
        for fixed, moving in self._iter_windowed_slices():
            fused = fuse_slices(fixed, moving, settings.wavelet, settings.approximation, settings.detail)
            samples.append([image[::stride, ::stride].copy() for image in (fixed, moving, fused)])
            yield colorize_fusion(fused, fixed, moving, settings.moving_color)
        metrics = compute_fusion_metrics(*np.swapaxes(samples, 0, 1))
        self._context.record.fusion_metrics.append(settings.model_dump() | metrics)

    def write_fusion(self) -> list[InstanceFile]:
        """Write one series for each fusion setting of the route."""
        files = []
        for index, settings in enumerate(self._context.job.route.fusion):
            detail = f"{settings.wavelet} {settings.approximation}-{settings.detail} {settings.moving_color}"
            files += self._write_series("fusion", self._iter_fused_frames(settings), index, detail)
        return files

    def write_overlay(self) -> list[InstanceFile]:
        """Write the moving image under the edges of the fixed image."""
        modality = self._context.fixed.header.modality
        slices = zip(self._fixed.voxels, self._iter_windowed_slices())
        return self._write_series("overlay", (render_edge_overlay(values, modality, *pair) for values, pair in slices))

    def write_side_by_side(self) -> list[InstanceFile]:
        """Write the moving image to the left of the fixed image."""
        frames = (gray_to_rgb(np.hstack([moving, fixed])) for fixed, moving in self._iter_windowed_slices())
        return self._write_series("side_by_side", frames)

    def write_checkerboard(self) -> list[InstanceFile]:
        """Write alternating squares of the two images."""
        square_size = max(round(_CHECKERBOARD_SQUARE_MM / self._moving.grid.spacing_mm[1]), 1)
        frames = (render_checkerboard(*pair, square_size) for pair in self._iter_windowed_slices())
        return self._write_series("checkerboard", frames)

    def write_dose(self, color_wash: bool) -> list[InstanceFile]:
        """Write the attached RT Dose over the moving image, or nothing if there is no usable one."""
        paths = self._context.job.attachment_paths[DOSE_ROLE]
        if not paths:
            return []
        try:
            dose, unit = read_dose(paths[-1])
        except InvalidInputError as error:
            self._context.record.notes.append(f"the dose was excluded: {error}")
            return []
        max_dose = float(dose.voxels.max())
        slices = zip(self._iter_windowed_slices(), resample_volume(dose, self._moving.grid).voxels)
        frames = (render_dose_overlay(moving, plane, max_dose, unit, color_wash) for (_, moving), plane in slices)
        return self._write_series("dose", frames, detail=f"max {max_dose:.3g} {unit}")
