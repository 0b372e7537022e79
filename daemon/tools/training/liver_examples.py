"""Worker tasks that write labeled ultrasound volumes for the segmentation network."""

from pathlib import Path

import numpy as np

from daemon.domain.job import SeriesInput
from daemon.tools.training.dataset import COMPLETION_FILE, DatasetConfig
from daemon.workflows.liver.computation import find_liver_rois
from pipeline.core.errors import InvalidInputError
from pipeline.core.resampling import resample_volume
from pipeline.liver.network_examples import create_labeled_volume, create_labels_from_rois
from pipeline.liver.phantom.patient import LiverPhantom
from pipeline.liver.ultrasound import Segmentation, resample_to_probe_frame

PHANTOM_ULTRASOUND_SPACING_MM = 1.4
# A phantom's ultrasound is simulated in the coordinates of its probe.
PHANTOM_APEX_MM = np.zeros(3)


def write_phantom_examples(config: DatasetConfig, directory: Path, seed: int) -> None:
    """Simulate `config.augmentation_factor` ultrasounds of one liver phantom, and write them with their labels."""
    directory.mkdir(parents=True, exist_ok=True)
    phantom = LiverPhantom(seed)
    for view_index in range(config.augmentation_factor):
        simulated = phantom.simulate_view(view_index, spacing_mm=PHANTOM_ULTRASOUND_SPACING_MM).ultrasound
        ultrasound = resample_to_probe_frame(simulated.b_mode, PHANTOM_APEX_MM, config.preprocessing.voxel_spacing_mm)
        labels = Segmentation(
            veins=resample_volume(simulated.veins, ultrasound.grid).voxels,
            boundary=resample_volume(simulated.boundary, ultrasound.grid).voxels,
            liver=resample_volume(simulated.liver, ultrasound.grid).voxels,
        )
        np.save(directory / f"{view_index}.npy", create_labeled_volume(ultrasound, labels))
    (directory / COMPLETION_FILE).touch()


def write_patient_examples(config: DatasetConfig, directory: Path, series_input: SeriesInput) -> None:
    """Write a patient's ultrasound with the labels from its liver and vessel ROIs.

    Raises `InvalidInputError` if either kind of ROI is missing.
    """
    images = series_input.read_images()
    liver_roi, vessel_rois = find_liver_rois(images, series_input)
    if not vessel_rois:
        _, vessel_pattern = series_input.roi_patterns
        raise InvalidInputError(f'no ROI of the ultrasound matches the vessel pattern "{vessel_pattern}"')
    apex_mm = np.array(images.header.apex_mm)
    ultrasound = resample_to_probe_frame(images.volume, apex_mm, config.preprocessing.voxel_spacing_mm)
    labels = create_labels_from_rois(ultrasound, liver_roi, vessel_rois, images.volume.grid)
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / "0.npy", create_labeled_volume(ultrasound, labels))
    (directory / COMPLETION_FILE).touch()
