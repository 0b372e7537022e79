"""Small synthetic volumes, image series, structure sets and doses."""

from itertools import count

import numpy as np
from pydicom import uid

from daemon.tools.directory_scan import scan_directories
from dicom_io.readers.series import read_series_directory
from dicom_io.writers.datasets import create_dataset, format_decimal_strings
from dicom_io.writers.files import save_instance
from dicom_io.writers.phantom import create_study, write_phantom_series
from dicom_io.writers.series_metadata import SeriesMetadata, create_series_dataset
from dicom_io.writers.structure_sets import write_structure_set
from pipeline.core.grid import Grid
from pipeline.core.volume import Volume
from pipeline.structures.roi import Roi

_TPS_MODEL_NAME = "a planning system"


def create_random_volume(slice_count=8):
    """Create a reproducible axial volume of 12 x 10 pixels per slice, filled with noise."""
    grid = Grid.from_center((slice_count, 12, 10), spacing_mm=(3, 2, 2), center_mm=(5, -20, 30))
    voxels = np.random.default_rng(0).integers(0, 900, grid.shape)
    return Volume(voxels.astype(np.float32), grid)


def create_air_volume():
    """Create a CT volume that contains only air, on which preprocessing fails."""
    grid = Grid.from_center((20, 30, 30), spacing_mm=4, center_mm=(0, 0, 0))
    return Volume(np.full(grid.shape, -1000, np.float32), grid)


def create_circular_contour(grid, slice_index, radius_mm, point_count=90):
    """Create a (point_count, 3) circle in patient coordinates around the center of a slice."""
    angles = np.linspace(0, 2 * np.pi, point_count, endpoint=False)[:, None]
    center_mm = grid.index_to_physical([slice_index, (grid.shape[1] - 1) / 2, (grid.shape[2] - 1) / 2])
    return center_mm + radius_mm * (np.cos(angles) * grid.direction[2] + np.sin(angles) * grid.direction[1])


class SeriesFactory:
    """Write small series of one patient below `directory`, for tests that depend only on headers."""

    def __init__(self, directory, patient_id="P1"):
        self.directory = directory
        self.ct_study = create_study(patient_id)
        self.mr_study = create_study(patient_id, days_ago=2)
        self._series_numbers = count(1)

    def write_series(self, contrast, study=None, volume=None, **attributes):
        """Write an image series with the given DICOM attributes and return its directory."""
        series_number = next(self._series_numbers)
        series_directory = self.directory / f"{series_number}-{contrast}"
        if study is None:
            study = self.ct_study if contrast == "CT" else self.mr_study
        if volume is None:
            volume = create_random_volume()
        write_phantom_series(volume, contrast, study, series_directory, SeriesNumber=series_number, **attributes)
        return series_directory

    def write_structure_set(self, series_directory, roi_name="Ventricles", radius_mm=5):
        """Write a structure set with one cylindrical ROI on a series and return its path."""
        series = read_series_directory(series_directory)
        path = self.directory / f"{next(self._series_numbers)}-rtstruct.dcm"
        contours_mm = tuple(create_circular_contour(series.volume.grid, index, radius_mm) for index in (2, 3))
        metadata = SeriesMetadata(90, "Contours", model_name=_TPS_MODEL_NAME)
        write_structure_set([Roi(roi_name, contours_mm)], series, metadata, path)
        return path

    def read_series_records(self):
        """Return a SeriesRecord for each series written so far."""
        patients = scan_directories([self.directory]).patients
        return [series for patient_series in patients.values() for series in patient_series]


def write_dose(ct, center_mm, path):
    """Write an RT Dose with a spherical 60 Gy region, with planes ordered from superior to inferior."""
    grid = Grid.from_center((30, 32, 34), spacing_mm=(-3, 2.5, 2), center_mm=np.add(center_mm, (5, 3, -4)))
    distances_mm = np.linalg.norm(grid.get_points() - center_mm, axis=-1)
    dose_gy = 60 * np.exp(-((distances_mm / 25) ** 4))
    metadata = SeriesMetadata(91, "Dose", model_name=_TPS_MODEL_NAME)
    dataset = create_series_dataset(ct, uid.RTDoseStorage, "RTDOSE", metadata)
    dataset.set_pixel_data((dose_gy * 1000).astype(np.uint16), "MONOCHROME2", 16)
    dataset.update(
        create_dataset(
            FrameOfReferenceUID=ct.FrameOfReferenceUID,
            ImagePositionPatient=format_decimal_strings(grid.origin_mm),
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            PixelSpacing=[2.5, 2],
            GridFrameOffsetVector=format_decimal_strings(-3 * np.arange(30)),
            DoseGridScaling=0.001,
            DoseUnits="GY",
            DoseType="PHYSICAL",
            DoseSummationType="PLAN",
        )
    )
    return save_instance(dataset, path).path
