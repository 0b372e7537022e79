"""Writing Spatial Registration and Deformable Spatial Registration objects, which map in opposite directions."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from dicom_io.readers.series import ImageSeries
from dicom_io.writers.code_items import create_code_item
from dicom_io.writers.datasets import copy_valid_elements, create_dataset, format_decimal_strings
from dicom_io.writers.files import InstanceFile, save_instance
from dicom_io.writers.references import add_common_instance_references, create_instance_references
from dicom_io.writers.series_metadata import SeriesMetadata, add_content_time, create_series_dataset
from pipeline.core.grid import Grid
from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform

FIELD_SPACING_MM = 2.0

# Keywords of the registration type codes (CID 7100).
_FIXED_REGISTRATION_TYPE = "FrameOfReferenceIdentity"
_MOVING_REGISTRATION_TYPE = "ImageContentBasedAlignment"


def _create_registration_dataset(
    sop_class_uid: str, content_label: str, fixed: ImageSeries, moving: ImageSeries, metadata: SeriesMetadata
) -> Dataset:
    dataset = create_series_dataset(fixed.attributes, sop_class_uid, "REG", metadata)
    copy_valid_elements(fixed.attributes, dataset, ("FrameOfReferenceUID", "PositionReferenceIndicator"))
    add_content_time(dataset)
    add_common_instance_references(dataset, (fixed.instances, moving.instances))
    dataset.BodyPartExamined = metadata.body_part
    dataset.ContentLabel = content_label
    dataset.ContentDescription = dataset.SeriesDescription
    dataset.ContentCreatorName = None
    return dataset


def _create_matrix_item(transform: RigidTransform) -> Dataset:
    return create_dataset(
        FrameOfReferenceTransformationMatrixType="RIGID",
        FrameOfReferenceTransformationMatrix=format_decimal_strings(transform.matrix),
    )


def _create_rigid_item(series: ImageSeries, series_to_fixed: RigidTransform, registration_type: str) -> Dataset:
    matrix_registration = create_dataset(
        MatrixSequence=[_create_matrix_item(series_to_fixed)],
        RegistrationTypeCodeSequence=[create_code_item(registration_type)],
    )
    return create_dataset(
        FrameOfReferenceUID=series.header.frame_of_reference_uid,
        ReferencedImageSequence=create_instance_references(series.instances),
        MatrixRegistrationSequence=[matrix_registration],
    )


def write_rigid_registration(
    fixed_to_moving: RigidTransform, fixed: ImageSeries, moving: ImageSeries, metadata: SeriesMetadata, path: Path
) -> InstanceFile:
    """Write a Spatial Registration in the study of `fixed`.

    Its matrix maps moving points to fixed points (PS3.3 C.20.2), so it is the inverse of `fixed_to_moving`.
    """
    dataset = _create_registration_dataset(uid.SpatialRegistrationStorage, "RIGID", fixed, moving, metadata)
    dataset.RegistrationSequence = [
        _create_rigid_item(fixed, RigidTransform(), _FIXED_REGISTRATION_TYPE),
        _create_rigid_item(moving, fixed_to_moving.invert(), _MOVING_REGISTRATION_TYPE),
    ]
    return save_instance(dataset, path)


def _sample_displacements_mm(transform: DisplacementFieldTransform, grid: Grid) -> np.ndarray:
    """Return the total displacement at each grid point, as little-endian float32 of shape (*grid.shape, 3)."""
    displacements_mm = np.empty((*grid.shape, 3), "<f4")
    first_plane_mm = Grid((1, *grid.shape[1:]), grid.origin_mm, grid.spacing_vectors).get_points()[0]
    for slice_index in range(grid.shape[0]):
        points_mm = first_plane_mm + slice_index * grid.spacing_vectors[0]
        displacements_mm[slice_index] = transform.transform_points(points_mm) - points_mm
    return displacements_mm


def _create_grid_item(transform: DisplacementFieldTransform, covered_grid: Grid) -> Dataset:
    grid = Grid.from_points(covered_grid.get_corners(), FIELD_SPACING_MM, margin_mm=FIELD_SPACING_MM)
    return create_dataset(
        ImagePositionPatient=format_decimal_strings(grid.origin_mm),
        ImageOrientationPatient=format_decimal_strings(grid.direction[[2, 1]]),
        GridDimensions=list(grid.shape[::-1]),
        GridResolution=grid.spacing_mm[::-1].tolist(),
        VectorGridData=_sample_displacements_mm(transform, grid).tobytes(),
    )


def _create_deformable_item(series: ImageSeries, registration_type: str) -> Dataset:
    return create_dataset(
        SourceFrameOfReferenceUID=series.header.frame_of_reference_uid,
        ReferencedImageSequence=create_instance_references(series.instances),
        RegistrationTypeCodeSequence=[create_code_item(registration_type)],
    )


def write_deformable_registration(
    fixed_to_moving: DisplacementFieldTransform,
    covered_grid: Grid,
    fixed: ImageSeries,
    moving: ImageSeries,
    metadata: SeriesMetadata,
    path: Path,
) -> InstanceFile:
    """Write a Deformable Spatial Registration whose vector grid encloses `covered_grid`.

    Its vectors map fixed points to moving points (PS3.3 C.20.3). They include the rigid component and lie on an axial
    grid, because several readers ignore the pre- and post-deformation matrices or mishandle an oblique grid.
    """
    sop_class_uid = uid.DeformableSpatialRegistrationStorage
    dataset = _create_registration_dataset(sop_class_uid, "DEFORMABLE", fixed, moving, metadata)
    moving_item = _create_deformable_item(moving, _MOVING_REGISTRATION_TYPE)
    moving_item.PreDeformationMatrixRegistrationSequence = [_create_matrix_item(RigidTransform())]
    moving_item.PostDeformationMatrixRegistrationSequence = [_create_matrix_item(RigidTransform())]
    moving_item.DeformableRegistrationGridSequence = [_create_grid_item(fixed_to_moving, covered_grid)]
    dataset.DeformableRegistrationSequence = [_create_deformable_item(fixed, _FIXED_REGISTRATION_TYPE), moving_item]
    return save_instance(dataset, path)
