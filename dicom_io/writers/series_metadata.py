"""The patient, study, series and equipment attributes that every written object has."""

from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version

from pydicom import Dataset

from dicom_io.readers.elements import get_string
from dicom_io.readers.headers import SOFTWARE_NAME
from dicom_io.writers.code_items import create_processing_equipment_item
from dicom_io.writers.datasets import MAX_LONG_STRING_LENGTH, copy_valid_elements, create_dataset, generate_uid

SOFTWARE_VERSION = version("regfuse")

_REQUIRED_STUDY_KEYWORDS = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyInstanceUID",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
_OPTIONAL_STUDY_KEYWORDS = ("SpecificCharacterSet", "IssuerOfPatientID", "StudyDescription")


@dataclass(frozen=True)
class SeriesMetadata:
    """The attributes that identify and describe an output series."""

    number: int
    description: str
    provenance: str = ""  # one sentence on how the series was derived
    uid_root: str | None = None
    model_name: str = SOFTWARE_NAME  # ManufacturerModelName, by which the node recognizes its own outputs
    body_part: str = "HEAD"


def create_series_dataset(study: Dataset, sop_class_uid: str, modality: str, metadata: SeriesMetadata) -> Dataset:
    """Create the first instance of a new series, with the patient and study attributes of `study`."""
    now = datetime.now()
    dataset = create_dataset(
        SOPClassUID=sop_class_uid,
        SOPInstanceUID=generate_uid(metadata.uid_root),
        SeriesInstanceUID=generate_uid(metadata.uid_root),
        Modality=modality,
        SeriesNumber=metadata.number,
        SeriesDescription=metadata.description[:MAX_LONG_STRING_LENGTH],
        SeriesDate=f"{now:%Y%m%d}",
        SeriesTime=f"{now:%H%M%S}",
        InstanceNumber=1,
        InstanceCreationDate=f"{now:%Y%m%d}",
        InstanceCreationTime=f"{now:%H%M%S}",
        Manufacturer=SOFTWARE_NAME,
        ManufacturerModelName=metadata.model_name,
        SoftwareVersions=SOFTWARE_VERSION,
        DeviceSerialNumber="1",
    )
    optional_keywords = [keyword for keyword in _OPTIONAL_STUDY_KEYWORDS if get_string(study, keyword)]
    copy_valid_elements(study, dataset, [*_REQUIRED_STUDY_KEYWORDS, *optional_keywords])
    if metadata.provenance:
        equipment = create_processing_equipment_item(SOFTWARE_NAME, SOFTWARE_VERSION, metadata.provenance)
        dataset.ContributingEquipmentSequence = [equipment]
    return dataset


def add_content_time(dataset: Dataset) -> None:
    """Set ContentDate and ContentTime to the date and time of the series."""
    dataset.ContentDate = dataset.SeriesDate
    dataset.ContentTime = dataset.SeriesTime
