"""Comparison of patient identities."""

import pytest

from daemon.domain.identity import find_identity_conflict
from dicom_io.readers.headers import Patient

PATIENT = Patient(id="AB1", issuer="here", name="Doe^Jane", birth_date="19700101", sex="F")


@pytest.mark.parametrize(
    "changes",
    [{"id": " ab1", "name": "DOE^jane^^^"}, {"issuer": "", "birth_date": "", "sex": "O", "name": "Doe^Jane^M"}],
)
def test_formatting_and_omitted_values_are_no_conflict(changes):
    assert find_identity_conflict([PATIENT, PATIENT.model_copy(update=changes)]) is None


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"issuer": "elsewhere"}, "the instances differ in IssuerOfPatientID"),
        ({"name": "Doe^John"}, "the instances differ in PatientName"),
        ({"name": "Doe^^John"}, "the instances differ in PatientName"),
        ({"birth_date": "19700102"}, "the instances differ in PatientBirthDate"),
        ({"sex": "M"}, "the instances differ in PatientSex"),
        ({"id": ""}, "PatientID is empty"),
    ],
)
def test_a_conflict_names_the_attribute_but_not_its_value(changes, expected):
    assert find_identity_conflict([PATIENT, PATIENT.model_copy(update=changes)]) == expected
