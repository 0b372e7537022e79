"""Reading the registration objects that regfuse writes, as transforms from fixed to moving points.

These readers rely on the layout that `dicom_io.writers.registrations` produces, and do not validate other objects.
"""

from pathlib import Path

import numpy as np
from pydicom import dcmread

from pipeline.core.grid import AXIAL_DIRECTION, Grid
from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform


def read_rigid_registration(path: Path, moving_frame_of_reference_uid: str) -> RigidTransform:
    """Read a Spatial Registration and invert its matrix, which maps moving points to fixed points."""
    items = dcmread(path).RegistrationSequence
    (moving_item,) = (item for item in items if item.FrameOfReferenceUID == moving_frame_of_reference_uid)
    matrix = moving_item.MatrixRegistrationSequence[0].MatrixSequence[0].FrameOfReferenceTransformationMatrix
    return RigidTransform(np.array(matrix, float).reshape(4, 4)).invert()


def read_deformable_registration(path: Path, moving_frame_of_reference_uid: str) -> DisplacementFieldTransform:
    """Read a Deformable Spatial Registration whose vectors lie on an axial grid and include the rigid component."""
    items = dcmread(path).DeformableRegistrationSequence
    (moving_item,) = (item for item in items if item.SourceFrameOfReferenceUID == moving_frame_of_reference_uid)
    grid_item = moving_item.DeformableRegistrationGridSequence[0]
    spacing_vectors = AXIAL_DIRECTION * np.array(grid_item.GridResolution)[::-1, None]
    origin_mm = np.array(grid_item.ImagePositionPatient, float)
    field_grid = Grid(tuple(grid_item.GridDimensions[::-1]), origin_mm, spacing_vectors)
    vectors_mm = np.frombuffer(grid_item.VectorGridData, "<f4").reshape(*field_grid.shape, 3)
    displacements_mm = np.ascontiguousarray(np.moveaxis(vectors_mm, -1, 0))
    return DisplacementFieldTransform(RigidTransform(), field_grid, displacements_mm)
