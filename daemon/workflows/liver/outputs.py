"""The writers of the liver workflow's outputs."""

from daemon.workflows.captures import SecondaryCaptureWriter
from daemon.workflows.output_context import OutputContext
from dicom_io.writers.files import InstanceFile
from dicom_io.writers.images import write_resampled_ct
from pipeline.core.resampling import resample_volume
from pipeline.core.volume import AIR_HU, Volume
from pipeline.visualization.windowing import SOFT_TISSUE_RANGE_HU, create_linear_window_function


class LiverOutputs(OutputContext):
    """The outputs lie on the grid of the ultrasound, which is the moving series."""

    @property
    def _resampled_ct(self) -> Volume:
        grid = self.moving.volume.grid
        return self.compute_once(
            "resampled CT", lambda: resample_volume(self.fixed.volume, grid, self.transform.invert(), AIR_HU)
        )

    def _create_capture_writer(self) -> SecondaryCaptureWriter:
        # In the CT's Frame of Reference, the orientation labels of the captures are those of the patient.
        grid = self.moving.volume.grid.apply_transform(self.transform.rigid.invert().matrix)
        ct = Volume(self._resampled_ct.voxels, grid)
        ultrasound = Volume(self.moving.volume.voxels, grid)
        window = create_linear_window_function(*SOFT_TISSUE_RANGE_HU)
        return SecondaryCaptureWriter(self, self.moving, ct, ultrasound, window)

    @property
    def captures(self) -> SecondaryCaptureWriter:
        """The writer of the captures, which go into the study of the ultrasound."""
        return self.compute_once("capture writer", self._create_capture_writer)

    def write_resampled_ct(self) -> list[InstanceFile]:
        """Write the CT, resampled onto the slices of the ultrasound."""
        metadata = self.metadata.create_metadata("resampled_ct")
        return write_resampled_ct(
            self._resampled_ct, self.fixed, self.moving, metadata, self.directory / "resampled_ct"
        )
