import numpy as np
import pytest
from pydicom import uid
from scipy.spatial.transform import Rotation

from daemon.domain.enums import CaseState
from daemon.domain.series import SeriesRecord
from daemon.matching.matcher import match_series
from daemon.workflows.liver.definition import DEFAULT_LIVER_ROUTE
from dicom_io.readers.series import read_series_files
from dicom_io.writers.datasets import create_dataset, format_decimal_strings
from dicom_io.writers.phantom import write_ultrasound_volume
from dicom_io.writers.series_metadata import SeriesMetadata, create_series_dataset
from pipeline.core.transforms import RigidTransform
from tests.support.dicom_files import modify_files
from tests.support.series_factory import create_random_volume

APEX_MM = np.array([3.0, -60, 25])


@pytest.fixture
def write_ultrasound(series_factory):
    """Return a function that adds an instance to one ultrasound series and returns its path."""
    metadata = SeriesMetadata(7, "3D", model_name="probe")
    series = create_series_dataset(series_factory.mr_study, uid.EnhancedUSVolumeStorage, "US", metadata)
    volume = create_random_volume()

    def write_ultrasound(name="1", modify=lambda _: None):
        path = series_factory.directory / f"{name}.dcm"
        write_ultrasound_volume(volume.with_voxels(volume.voxels % 250), APEX_MM, series, path)
        modify_files([path], modify)
        return path

    return write_ultrasound


@pytest.mark.parametrize("seed", range(4))
def test_apex_keeps_its_voxel_index_in_patient_coordinates(write_ultrasound, seed):
    rng = np.random.default_rng(seed)
    volume_to_patient = RigidTransform.from_point_pair(np.zeros(3), rng.normal(0, 99, 3), Rotation.random(rng=rng))
    volume_grid = create_random_volume().grid
    patient_grid = volume_grid.apply_transform(volume_to_patient.matrix)

    def add_patient_geometry(image):
        image.FrameOfReferenceUID = "1.2.3"
        orientation = create_dataset(ImageOrientationPatient=format_decimal_strings(patient_grid.direction[[2, 1]]))
        image.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence = [orientation]
        for index, groups in enumerate(image.PerFrameFunctionalGroupsSequence):
            position = format_decimal_strings(patient_grid.index_to_physical([index, 0, 0]))
            groups.PlanePositionSequence = [create_dataset(ImagePositionPatient=position)]

    in_volume = read_series_files([write_ultrasound("1")])
    in_patient = read_series_files([write_ultrasound("2", add_patient_geometry)])
    assert in_volume.volume.grid.is_close_to(volume_grid)
    assert in_patient.volume.grid.is_close_to(patient_grid)
    assert in_patient.header.frame_of_reference_uid == "1.2.3"
    apex_index = patient_grid.physical_to_index(np.array(in_patient.header.apex_mm))
    assert np.allclose(apex_index, volume_grid.physical_to_index(APEX_MM), atol=1e-4)


def set_multi_frame_sop_class(image):
    image.SOPClassUID = uid.UltrasoundMultiFrameImageStorage


def remove_apex(image):
    del image.ApexPosition


def set_flow_data_type(image):
    image.SharedFunctionalGroupsSequence[0].ImageDataTypeSequence[0].DataType = "FLOW_VELOCITY"


def duplicate_first_frame(image):
    image.PerFrameFunctionalGroupsSequence.insert(0, image.PerFrameFunctionalGroupsSequence[0])


@pytest.mark.parametrize(
    ("modify", "expected_reason"),
    [
        (set_multi_frame_sop_class, "only an Enhanced US Volume"),
        (remove_apex, "no ApexPosition"),
        (set_flow_data_type, "not tissue"),
        (duplicate_first_frame, "time points"),
    ],
)
def test_unsupported_ultrasound_is_rejected_with_the_reason(series_factory, write_ultrasound, modify, expected_reason):
    write_ultrasound(modify=modify)
    result = match_series(series_factory.read_series_records(), [DEFAULT_LIVER_ROUTE])
    ((reason,),) = result.selection_reasons.values()
    assert expected_reason in reason


def test_each_instance_is_a_case_that_waits_only_for_the_liver_contour(series_factory, write_ultrasound):
    ct_directory = series_factory.write_series("CT")
    write_ultrasound("1")
    write_ultrasound("2")
    series_factory.write_structure_set(ct_directory, "Liver tumor")
    candidates = match_series(series_factory.read_series_records(), [DEFAULT_LIVER_ROUTE]).candidates
    assert len(candidates) == 2
    for candidate in candidates:
        assert candidate.reason.startswith("waiting for a structure set")

    series_factory.write_structure_set(ct_directory, "LIVER")
    now = 100.0
    records = [
        SeriesRecord(record.instances, record.tags, last_received=now) if record.header.modality == "US" else record
        for record in series_factory.read_series_records()
    ]
    candidates = match_series(records, [DEFAULT_LIVER_ROUTE], now=now, is_receiving=True).candidates
    assert len({candidate.key for candidate in candidates}) == 2
    assert {candidate.state for candidate in candidates} == {CaseState.QUEUED}
