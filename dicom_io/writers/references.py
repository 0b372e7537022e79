"""References from a written object to other instances."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydicom import DataElement, Dataset
from pydicom.tag import Tag

from dicom_io.readers.headers import Header
from dicom_io.writers.datasets import create_dataset
from dicom_io.writers.files import InstanceFile

_SOP_CLASS_UID_TAG = Tag("ReferencedSOPClassUID")
_SOP_INSTANCE_UID_TAG = Tag("ReferencedSOPInstanceUID")


def create_instance_reference(instance: Header | InstanceFile, **attributes: Any) -> Dataset:
    """Create a sequence item with the SOP Instance Reference Macro and any further `attributes`."""
    item = create_dataset(**attributes)
    # A case has thousands of references and the UIDs are copied unchanged, so validation is skipped.
    item.add(DataElement(_SOP_CLASS_UID_TAG, "UI", instance.sop_class_uid, already_converted=True))
    item.add(DataElement(_SOP_INSTANCE_UID_TAG, "UI", instance.sop_instance_uid, already_converted=True))
    return item


def create_instance_references(instances: Iterable[Header], **attributes: Any) -> list[Dataset]:
    """Create one reference for each instance, all with the same further `attributes`."""
    return [create_instance_reference(instance, **attributes) for instance in instances]


def add_common_instance_references(dataset: Dataset, referenced_series: Iterable[Sequence[Header]]) -> None:
    """Add the Common Instance Reference module, which lists the series of other studies in a separate sequence."""
    items_by_study_uid: dict[str, list[Dataset]] = {}
    for instances in referenced_series:
        item = create_dataset(
            SeriesInstanceUID=instances[0].series_instance_uid,
            ReferencedInstanceSequence=create_instance_references(instances),
        )
        items_by_study_uid.setdefault(instances[0].study_instance_uid, []).append(item)
    if same_study_items := items_by_study_uid.pop(dataset.StudyInstanceUID, None):
        dataset.ReferencedSeriesSequence = same_study_items
    if items_by_study_uid:
        dataset.StudiesContainingOtherReferencedInstancesSequence = [
            create_dataset(StudyInstanceUID=study_uid, ReferencedSeriesSequence=items)
            for study_uid, items in items_by_study_uid.items()
        ]
