"""The writers of the head workflow's outputs."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from daemon.config.routes import Role
from daemon.workflows.captures import SecondaryCaptureWriter
from daemon.workflows.head.settings import HeadRoute
from daemon.workflows.output_context import OutputContext
from daemon.workflows.series_metadata import SeriesMetadataFactory
from dicom_io.readers.headers import SOFTWARE_NAME
from dicom_io.readers.series import ImageSeries
from dicom_io.writers.copies import write_uncompressed_copy
from dicom_io.writers.files import InstanceFile
from dicom_io.writers.images import create_planning_grid, rescale_to_uint16, write_resampled_mr
from dicom_io.writers.registrations import write_deformable_registration
from dicom_io.writers.structure_sets import write_structure_set
from pipeline.core.grid import Grid
from pipeline.core.resampling import resample_volume
from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform, Transform
from pipeline.core.volume import AIR_HU, Volume
from pipeline.head.eyes import EYE_NAMES, Eye, sort_eyes
from pipeline.structures.contours import extract_contours
from pipeline.structures.propagation import propagate_roi
from pipeline.structures.roi import Roi, compute_roi_signature
from pipeline.visualization.windowing import create_window_function

_EXTENT_SAMPLES_PER_AXIS = 24
_EYE_COLOR = (0, 255, 255)


def _create_eye_roi(name: str, eye: Eye, grid: Grid) -> Roi:
    eye_grid = grid.crop(grid.get_bounding_box(eye.surface_mm, 2))
    signed_distance = resample_volume(eye.compute_signed_distance_map(), eye_grid, fill_value=-1.0)
    return Roi(f"{name} auto", extract_contours(signed_distance, 0.0), interpreted_type="ORGAN", color=_EYE_COLOR)


class HeadOutputs(OutputContext):
    """With a rigid transform, rigid images, contours and captures replace the deformed ones.

    `rois` are keyed by the role of the series that they are drawn on. `eyes` are those of the fixed series.
    """

    def __init__(
        self,
        series: Mapping[Role, ImageSeries],
        transform: Transform,
        rigid: RigidTransform,
        metadata: SeriesMetadataFactory,
        *,
        rois: Mapping[Role, Sequence[Roi]],
        eyes: Sequence[Eye] = (),
    ) -> None:
        super().__init__(series, transform, rigid, metadata)
        self._rois = rois
        self._eyes = eyes
        self._route = cast(HeadRoute, self.job.route)
        self._is_deformable = isinstance(transform, DisplacementFieldTransform)

    def _create_output_grid(self) -> Grid:
        moving_grid = self.moving.volume.grid
        pixel_spacing_mm = moving_grid.spacing_mm.min() if self._route.pixels is Role.MOVING else None
        planning_grid = create_planning_grid(self.fixed.volume.grid, pixel_spacing_mm)
        axes = (np.linspace(0, length - 1, _EXTENT_SAMPLES_PER_AXIS) for length in moving_grid.shape)
        indices = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
        covered_mm = self.transform.invert().transform_points(moving_grid.index_to_physical(indices))
        return planning_grid.crop(planning_grid.get_bounding_box(covered_mm))

    @property
    def _grid(self) -> Grid:
        """The slice planes of the fixed series, as far as the moving series covers them."""
        return self.compute_once("output grid", self._create_output_grid)

    def _resample_moving(self, transform: Transform) -> Volume:
        source = rescale_to_uint16(self.moving.volume)
        return resample_volume(source, self._grid, transform, dtype=source.voxels.dtype)

    @property
    def _registered_volume(self) -> Volume:
        return self.compute_once("registered volume", lambda: self._resample_moving(self.transform))

    def _create_capture_writer(self) -> SecondaryCaptureWriter:
        modality = self.fixed.header.modality
        fixed = self.fixed.volume
        cropped = fixed.crop(fixed.grid.get_bounding_box(self._grid.get_corners()))
        if not cropped.grid.is_close_to(self._grid):
            fill_value = AIR_HU if modality == "CT" else 0.0
            cropped = resample_volume(fixed, self._grid, None, fill_value, fixed.voxels.dtype)
        window = create_window_function(cropped.voxels, modality)
        return SecondaryCaptureWriter(self, self.fixed, cropped, self._registered_volume, window)

    @property
    def captures(self) -> SecondaryCaptureWriter:
        """The writer of the captures on the output grid."""
        return self.compute_once("capture writer", self._create_capture_writer)

    def write_original_mr(self) -> list[InstanceFile]:
        """Copy the instances of the moving series."""
        directory = self.directory / "original_mr"
        numbered_paths = enumerate(self.moving.paths, 1)
        return [write_uncompressed_copy(path, directory / f"{number:04}.dcm") for number, path in numbered_paths]

    def _write_mr(self, name: str, volume: Volume, *, is_deformed: bool) -> list[InstanceFile]:
        registrations = self.write_output("deformable_registration") if is_deformed else []
        return write_resampled_mr(
            volume,
            self.fixed,
            self.moving,
            self.metadata.create_metadata(name),
            self.directory / name,
            is_deformed=is_deformed,
            registration=next(iter(registrations), None),
        )

    def write_deformed_mr(self) -> list[InstanceFile]:
        """Write the moving series, resampled through the transform that is sent."""
        if not self._is_deformable:
            return self.write_substitute("deformed_mr", "rigid_mr")
        return self._write_mr("deformed_mr", self._registered_volume, is_deformed=True)

    def write_rigid_mr(self) -> list[InstanceFile]:
        """Write the moving series, resampled through the rigid stage."""
        volume = self._resample_moving(self.rigid) if self._is_deformable else self._registered_volume
        return self._write_mr("rigid_mr", volume, is_deformed=False)

    def write_deformable_registration(self) -> list[InstanceFile]:
        """Write the Deformable Spatial Registration object."""
        if self.shares_frame_of_reference or not isinstance(self.transform, DisplacementFieldTransform):
            return self.write_substitute("deformable_registration", "rigid_registration")
        metadata = self.metadata.create_metadata("deformable_registration")
        path = self.directory / "deformable_registration.dcm"
        return [write_deformable_registration(self.transform, self._grid, self.fixed, self.moving, metadata, path)]

    def _propagate_rois(self, source_role: Role, source_grid: Grid, target_grid: Grid) -> list[Roi]:
        inverse = self.transform.invert()
        target_to_source = self.transform if source_role is Role.MOVING else inverse
        source_to_target = inverse if source_role is Role.MOVING else self.transform
        mapped_rois = []
        for roi in self._rois[source_role]:
            mapped = propagate_roi(roi, source_grid, target_grid, target_to_source, source_to_target)
            if not (mapped.contours_mm or mapped.points_mm):
                self.record.notes.append(f'ROI "{roi.name}" was not mapped: it intersects no slice of the other series')
                continue
            mapped_rois.append(mapped)
            if roi.contours_mm:
                points_mm = source_to_target.transform_points(np.concatenate(roi.contours_mm))
                if not target_grid.contains_points(points_mm, -1.0).all():
                    self.record.notes.append(f'ROI "{roi.name}" was clipped at the edge of the other series')
        return mapped_rois

    def write_structures(self, name: str, source_role: Role) -> list[InstanceFile]:
        """Write the ROIs of the series of `source_role` as a structure set on the other series."""
        source = self.moving if source_role is Role.MOVING else self.fixed
        target = self.fixed if source_role is Role.MOVING else self.moving
        rois = self._propagate_rois(source_role, source.volume.grid, target.volume.grid)
        if source_role is Role.MOVING and self._route.eyes:
            named_eyes = zip(EYE_NAMES, sort_eyes(self._eyes))
            rois += [_create_eye_roi(eye_name, eye, target.volume.grid) for eye_name, eye in named_eyes]
        if not rois:
            return []
        self.record.mapped_roi_signatures.extend([compute_roi_signature(roi) for roi in rois if roi.contours_mm])
        source_label = self.job.inputs[source_role].label
        description = f"Mapped by {SOFTWARE_NAME} from {source_label} ({self.record.outcome}); not reviewed"
        metadata = self.metadata.create_metadata(name)
        path = self.directory / f"{name}.dcm"
        return [write_structure_set(rois, target, metadata, path, roi_description=description)]

    def write_dose(self) -> list[InstanceFile]:
        """Write the captures of the dose on the registered MR."""
        settings = self._route.inputs.dose
        return self.captures.write_dose(color_wash=settings.show == "wash") if settings else []
