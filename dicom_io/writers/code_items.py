"""Sequence items that contain coded concepts.

highdicom and pydicom's code dictionary take longer to import than the rest of this package. Workers load them
anyway, but the node and the CLI import the writers without needing them, so each function imports them on first use.
"""

from pydicom import Dataset

from dicom_io.writers.datasets import MAX_SHORT_TEXT_LENGTH


def create_code_item(keyword: str) -> Dataset:
    """Create a code sequence item for a concept of the DCM coding scheme, named by its pydicom keyword."""
    from highdicom.sr import CodedConcept
    from pydicom.sr.codedict import codes

    return CodedConcept.from_code(getattr(codes.DCM, keyword))


def create_processing_equipment_item(manufacturer: str, software_version: str, description: str) -> Dataset:
    """Create an item of the ContributingEquipmentSequence for the software that processed an object."""
    from highdicom import ContributingEquipment
    from pydicom.sr.codedict import codes

    item = ContributingEquipment(manufacturer, codes.DCM.ProcessingEquipment, software_versions=software_version)
    # Assigned separately because the constructor rejects backslashes, which the VR ST allows.
    item.ContributionDescription = description[:MAX_SHORT_TEXT_LENGTH]
    return item
