"""Writing the registration report as an Encapsulated PDF."""

from dicom_io.readers.series import ImageSeries
from dicom_io.writers.files import InstanceFile, save_instance
from dicom_io.writers.series_metadata import SeriesMetadata, add_content_time, create_series_dataset


def write_encapsulated_pdf(
    pdf: bytes, fixed: ImageSeries, metadata: SeriesMetadata, reserved_instance: InstanceFile
) -> None:
    """Write `pdf` in the study of `fixed`, with the path and the UIDs of `reserved_instance`."""
    dataset = create_series_dataset(fixed.attributes, reserved_instance.sop_class_uid, "DOC", metadata)
    add_content_time(dataset)
    dataset.SOPInstanceUID = reserved_instance.sop_instance_uid
    dataset.SeriesInstanceUID = reserved_instance.series_instance_uid
    dataset.ConversionType = "WSD"
    dataset.BurnedInAnnotation = "YES"
    dataset.AcquisitionDateTime = None
    dataset.DocumentTitle = "Registration report"
    dataset.ConceptNameCodeSequence = []
    dataset.MIMETypeOfEncapsulatedDocument = "application/pdf"
    dataset.EncapsulatedDocumentLength = len(pdf)
    dataset.EncapsulatedDocument = pdf + bytes(len(pdf) % 2)
    save_instance(dataset, reserved_instance.path)
