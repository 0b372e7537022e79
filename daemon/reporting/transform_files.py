"""The transforms of a case on disk, which a release and later contours use again."""

from pathlib import Path

import numpy as np

from daemon.domain.job import RESULT_FORMAT
from daemon.system.filesystem import is_present
from pipeline.core.errors import InvalidInputError
from pipeline.core.grid import Grid
from pipeline.core.stage import Stage
from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform, Transform


def save_transform(transform: Transform, path: Path) -> None:
    """Write a transform as an .npz file."""
    if not isinstance(transform, DisplacementFieldTransform):
        np.savez(path, format=RESULT_FORMAT, matrix=transform.rigid.matrix)
        return
    np.savez(
        path,
        format=RESULT_FORMAT,
        matrix=transform.rigid.matrix,
        origin_mm=transform.field_grid.origin_mm,
        steps_mm=transform.field_grid.spacing_vectors,
        vectors_mm=transform.displacements_mm,
    )


def load_transform(path: Path) -> Transform:
    """Read a file of `save_transform`. Raises `InvalidInputError` if it is absent or has a newer format."""
    if not is_present(path):
        raise InvalidInputError("the transform that was sent is no longer stored; retry the case to register again")
    with np.load(path) as stored:
        if stored["format"] > RESULT_FORMAT:
            raise InvalidInputError(f"{path.name} has format {stored['format']}, from a newer regfuse")
        rigid = RigidTransform(stored["matrix"])
        if "vectors_mm" not in stored:
            return rigid
        displacements_mm = stored["vectors_mm"]
        field_grid = Grid(displacements_mm.shape[1:], stored["origin_mm"], stored["steps_mm"])
        return DisplacementFieldTransform(rigid, field_grid, displacements_mm)


def get_stage_path(case_directory: Path, stage: Stage) -> Path:
    """Return the file of the transform of `stage`."""
    return case_directory / f"stage-{stage}.npz"


def load_stage_transforms(case_directory: Path) -> dict[Stage, Transform]:
    """Load the transform of each stage that was computed, whether or not it was sent."""
    paths = {stage: get_stage_path(case_directory, stage) for stage in Stage}
    return {stage: load_transform(path) for stage, path in paths.items() if is_present(path)}
