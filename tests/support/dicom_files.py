"""Listing and modification of DICOM files."""

from pydicom import dcmread

from dicom_io.writers.datasets import generate_uid

_STANDARD_UID_PREFIX = "1.2.840.10008."


def list_dicom_files(*paths):
    """Return `paths` with each directory replaced by the sorted .dcm files below it."""
    file_paths = []
    for path in paths:
        if path.is_dir():
            file_paths.extend(sorted(path.rglob("*.dcm")))
        else:
            file_paths.append(path)
    return file_paths


def modify_files(paths, modify):
    """Apply `modify(dataset)` to each file in place."""
    for path in paths:
        dataset = dcmread(path)
        modify(dataset)
        dataset.save_as(path)


def copy_as_patient(paths, patient_id):
    """Read the files as datasets of another patient, with new UIDs that preserve all cross-references."""
    new_uids = {}

    def replace_uid(_dataset, element):
        if element.VR == "UI" and element.value and not element.value.startswith(_STANDARD_UID_PREFIX):
            element.value = new_uids.setdefault(element.value, generate_uid())

    datasets = [dcmread(path) for path in paths]
    for dataset in datasets:
        dataset.walk(replace_uid)
        dataset.PatientID = patient_id
        dataset.PatientName = f"Surname{patient_id}^Given"
        dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    return datasets
