"""Classification of real and malformed series."""

import pytest

from daemon.tools.directory_scan import scan_directories
from tests.support.dicom_files import list_dicom_files, modify_files
from tests.support.requirements import find_public_data


@pytest.mark.parametrize(
    "directory_name", ["mr-philips-sag-mprage", "mr-positions", "mr-enhanced/xa30", "mr-gammaplan-rtstruct/image"]
)
def test_real_t1_series_are_usable_and_classified_as_t1(directory_name):
    (patient_series,) = scan_directories([find_public_data(directory_name)]).patients.values()
    assert {series.weighting for series in patient_series} == {"T1"}
    assert {series.rejection_reason for series in patient_series} == {None}


@pytest.mark.parametrize("directory_name", ["mr-enhanced/dcm_qa_enh", "mr-multiecho", "mr-transfer-syntaxes"])
def test_real_parameter_maps_and_time_series_are_rejected(directory_name):
    patients = scan_directories([find_public_data(directory_name)]).patients
    reasons = [series.rejection_reason for patient_series in patients.values() for series in patient_series]
    assert reasons
    assert all(reasons)


def test_slices_at_one_position_with_an_empty_and_a_negative_echo_time_block_no_other_case(
    harness, series_factory, series_pair
):
    coincident_paths = list_dicom_files(series_factory.write_series("T1"))[:2]
    modify_files(coincident_paths, lambda image: image.update({"ImagePositionPatient": [0, 0, 0], "EchoTime": None}))
    modify_files(coincident_paths[:1], lambda image: setattr(image, "EchoTime", -1))
    harness.on_process = lambda: harness.store_files(*coincident_paths)
    harness.store_files(*series_pair)
    assert ("sending", 1) in harness.run_until_idle()
    (series,) = [series for series in harness.database.series.list_by_patient("p1") if len(series.instances) == 2]
    assert series.incomplete_reason == "the series has 1 slice; a volume needs at least 5"
