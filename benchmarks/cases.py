"""Cases with ground truth: directories with ct/, mr/ or t2/, and truth.npz, as `regfuse phantom` writes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dicom_io.readers.series import read_series_directory
from pipeline.core.filters import downsample_and_smooth
from pipeline.core.volume import Volume
from pipeline.head.masks import segment_head
from pipeline.head.parameters import WORKING_SPACING_MM

_HEAD_HEIGHT_MM = 190


@dataclass(frozen=True)
class GroundTruthCase:
    """A CT and an MR with corresponding landmarks, each of shape (n, 3) in LPS coordinates."""

    name: str
    ct: Volume
    mr: Volume
    ct_points_mm: np.ndarray
    mr_points_mm: np.ndarray


class MethodResult(NamedTuple):
    """The CT landmarks as mapped by each stage of one registration method, and the method's run time."""

    rigid_points_mm: np.ndarray
    deformable_points_mm: np.ndarray
    seconds: float
    details: str = ""


def _load_volume(directory):
    return downsample_and_smooth(read_series_directory(directory).volume, WORKING_SPACING_MM)


def load_case(directory: Path) -> GroundTruthCase:
    """Load a case with both images downsampled to the working spacing of about 1 mm."""
    mr_directory = directory / "mr" if (directory / "mr").exists() else directory / "t2"
    ground_truth = np.load(directory / "truth.npz")
    return GroundTruthCase(
        name=directory.name,
        ct=_load_volume(directory / "ct"),
        mr=_load_volume(mr_directory),
        ct_points_mm=ground_truth["ct_points"],
        mr_points_mm=ground_truth["moving_points"],
    )


def crop_to_head(ct):
    """Crop a CT to the most superior 190 mm of the patient. regfuse and elastix both get this input."""
    body_points_mm = segment_head(ct, "CT").body_points_mm
    z_mm = body_points_mm[:, 2]
    head_points_mm = body_points_mm[z_mm > z_mm.max() - _HEAD_HEIGHT_MM]
    return ct.crop(ct.grid.get_bounding_box(head_points_mm, margin_mm=4))
