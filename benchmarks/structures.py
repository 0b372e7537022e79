"""Time reading, propagating and writing a structure set of 100 ROIs, then with ten times the points or the ROIs."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dicom_io.readers.series import read_series_directory
from dicom_io.readers.structure_sets import read_structure_set
from dicom_io.writers.phantom import create_study, write_phantom_series
from dicom_io.writers.series_metadata import SeriesMetadata
from dicom_io.writers.structure_sets import write_structure_set
from pipeline.core.volume import Volume
from pipeline.head.phantom.patient import HeadPhantom
from pipeline.structures.propagation import propagate_roi
from pipeline.structures.roi import Roi

# (ROI count, points per contour). The first entry loads the compiled kernels.
_SIZES = ((1, 100), (100, 100), (100, 1000), (1000, 100))
_METADATA = SeriesMetadata(1, "Contours")


def _create_sphere_contours(grid, rng, point_count):
    """Return the contours of a sphere with a diameter of 10 to 50 mm, at a random position in the head."""
    center_index = grid.physical_to_index(grid.get_corners().mean(0) + rng.uniform(-45, 45, 3))
    radius_mm = rng.uniform(5, 25)
    angles = np.linspace(0, 2 * np.pi, point_count, endpoint=False)[:, None]
    unit_circle = np.cos(angles) * grid.direction[1] + np.sin(angles) * grid.direction[2]
    contours_mm = []
    for slice_index in range(grid.shape[0]):
        squared_radius = radius_mm**2 - ((slice_index - center_index[0]) * grid.spacing_mm[0]) ** 2
        if squared_radius > 1:
            center_mm = grid.index_to_physical([slice_index, *center_index[1:]])
            contours_mm.append(center_mm + np.sqrt(squared_radius) * unit_circle)
    return tuple(contours_mm)


def _create_empty_series(phantom, contrast, directory):
    grid = phantom.get_grid(contrast)
    write_phantom_series(Volume(np.zeros(grid.shape, np.float32), grid), contrast, create_study("P"), directory)
    return read_series_directory(directory)


def measure_structure_sets(directory):
    """Print the time for each structure set size."""
    phantom = HeadPhantom(resolution="clinical")
    ct = _create_empty_series(phantom, "CT", directory / "CT")
    mr = _create_empty_series(phantom, "T2", directory / "T2")
    mr_to_ct = phantom.mr_to_ct
    input_path = directory / "input.dcm"
    for roi_count, points_per_contour in _SIZES:
        rng = np.random.default_rng(0)
        rois = [
            Roi(f"ROI {index}", _create_sphere_contours(mr.volume.grid, rng, points_per_contour))
            for index in range(roi_count)
        ]
        write_structure_set(rois, mr, _METADATA, input_path)

        start_time = time.perf_counter()
        structure_set = read_structure_set(input_path, mr.header.frame_of_reference_uid, mr.volume.grid)
        propagated_rois = [
            propagate_roi(roi, mr.volume.grid, ct.volume.grid, mr_to_ct.invert(), mr_to_ct)
            for roi in structure_set.rois
        ]
        write_structure_set(propagated_rois, ct, _METADATA, directory / "output.dcm")
        seconds = time.perf_counter() - start_time

        point_count = sum(len(contour) for roi in rois for contour in roi.contours_mm)
        print(f"{roi_count} ROIs, {point_count:,} points: {seconds:.1f} s", flush=True)


def main():
    """Run the benchmark from the command line."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    with TemporaryDirectory() as directory_name:
        measure_structure_sets(Path(directory_name))


if __name__ == "__main__":
    main()
