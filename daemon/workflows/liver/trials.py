"""The commissioning trials of the liver workflow."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from pydicom import uid

from daemon.reporting.csv_files import LANDMARKS_FILE, write_landmarks
from daemon.workflows.trials import FIRST_SEED, Measurement, Trial
from dicom_io.readers.files import group_files_by_sop_class
from dicom_io.readers.registrations import read_rigid_registration
from dicom_io.readers.series import read_series_directory
from dicom_io.writers.phantom import write_liver_phantom
from pipeline.core.vectors import compute_norms
from pipeline.liver.phantom.patient import LiverPhantom

# TG-132 has no tolerance for this; it is the project's own.
_MEAN_TOLERANCE_MM = 5.0
_PHANTOM_COUNT = 3


def _write_inputs(ct_phantom: LiverPhantom, ultrasound_phantom: LiverPhantom, directory: Path) -> None:
    view = ultrasound_phantom.simulate_view()
    write_liver_phantom(ct_phantom, [view], directory, f"PHANTOM-LIVER-{ct_phantom.seed}-{ultrasound_phantom.seed}")
    write_landmarks(*view.create_landmarks(), directory / LANDMARKS_FILE)


def _measure_results(phantom: LiverPhantom, directory: Path, received_paths: Sequence[Path]) -> Iterator[Measurement]:
    ct_points_mm, ultrasound_points_mm = phantom.simulate_view().create_landmarks()
    frame_uid = read_series_directory(directory / "us").header.frame_of_reference_uid
    path = group_files_by_sop_class(received_paths)[uid.SpatialRegistrationStorage][0]
    mapped_mm = read_rigid_registration(path, frame_uid).transform_points(ct_points_mm)
    yield Measurement("rigid mean TRE (mm)", compute_norms(mapped_mm - ultrasound_points_mm).mean(), _MEAN_TOLERANCE_MM)


def iter_liver_trials() -> Iterator[Trial]:
    """Yield one trial for each phantom, then a patient mismatch."""
    phantoms = [LiverPhantom(FIRST_SEED + index) for index in range(_PHANTOM_COUNT)]
    for number, phantom in enumerate(phantoms, 1):
        yield Trial(f"liver {number}", partial(_write_inputs, phantom, phantom), partial(_measure_results, phantom))
    yield Trial("patient mismatch", partial(_write_inputs, phantoms[0], phantoms[1]), None)
