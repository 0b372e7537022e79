"""Comparison of patient identities."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from daemon.domain.series import SeriesRecord
from dicom_io.readers.headers import Patient


def normalize_text(value: str) -> str:
    """Remove differences of case, whitespace and Unicode composition."""
    return " ".join(unicodedata.normalize("NFKC", value).casefold().split())


def get_patient_key(patient: Patient) -> str:
    """Return the key under which the instances of `patient` are stored.

    Without a PatientID the key is the name after a backslash, which cannot occur in a valid ID.
    """
    return normalize_text(patient.id) or f"\\{normalize_text(patient.name)}"


def _split_person_name(name: str) -> list[list[str]]:
    """Return the words of each component group (alphabetic, ideographic, phonetic) of a PN value."""
    return [normalize_text(group.replace("^", " ")).split() for group in name.split("=")]


def _are_names_different(first_name: str, second_name: str) -> bool:
    """Compare word by word. A name that only omits trailing words or groups counts as equal."""
    return any(
        first_word != second_word
        for first_group, second_group in zip(_split_person_name(first_name), _split_person_name(second_name))
        for first_word, second_word in zip(first_group, second_group)
    )


def _are_values_different(first_value: str, second_value: str) -> bool:
    return bool(first_value and second_value) and normalize_text(first_value) != normalize_text(second_value)


def _iter_differing_keywords(first: Patient, second: Patient) -> Iterator[str]:
    if _are_values_different(first.id, second.id):
        yield "PatientID"
    if _are_values_different(first.issuer, second.issuer):
        yield "IssuerOfPatientID"
    if _are_names_different(first.name, second.name):
        yield "PatientName"
    if _are_values_different(first.birth_date.replace(".", ""), second.birth_date.replace(".", "")):
        yield "PatientBirthDate"
    # Planning systems write O if the sex is unknown.
    if {first.sex.upper(), second.sex.upper()} == {"M", "F"}:
        yield "PatientSex"


def find_identity_conflict(patients: Iterable[Patient]) -> str | None:
    """Return why `patients` cannot be assumed to be one person, or None. The text contains no attribute values."""
    distinct_patients = set(patients)
    if any(not patient.id for patient in distinct_patients):
        return "PatientID is empty"
    keywords = {
        keyword
        for first, second in combinations(distinct_patients, 2)
        for keyword in _iter_differing_keywords(first, second)
    }
    return f"the instances differ in {' and '.join(sorted(keywords))}" if keywords else None


def find_series_identity_conflict(series_list: Sequence[SeriesRecord]) -> str | None:
    """Return why the series cannot be assumed to be of one person, or None."""
    if conflict := find_identity_conflict(patient for series in series_list for patient in series.patients):
        return conflict
    labels = [series.label for series in series_list if series.has_other_patient_id]
    return f"{labels[0]} was also sent with another PatientID" if labels else None
