import pytest
from pydicom import dcmread

from dicom_io.readers.series import read_series_directory
from dicom_io.writers.registrations import write_rigid_registration
from dicom_io.writers.series_metadata import SeriesMetadata
from pipeline.core.transforms import RigidTransform


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Müller^Zoë"),
        ("ISO_IR 192", "Διονυσιος^Ζωή"),
        ("GB18030", "Wang^XiaoDong=王^小东"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
    ],
)
def test_patient_name_and_character_set_are_copied_unchanged(series_factory, tmp_path, character_set, name):
    ct = read_series_directory(series_factory.write_series("CT", SpecificCharacterSet=character_set, PatientName=name))
    mr = read_series_directory(series_factory.write_series("T2"))
    path = tmp_path / "registration.dcm"
    write_rigid_registration(RigidTransform(), ct, mr, SeriesMetadata(1, "REG"), path)
    result = dcmread(path)
    assert result.SpecificCharacterSet == character_set
    assert str(result.PatientName) == name
