import subprocess
import sys

import pytest

from dicom_io.writers.code_items import create_code_item, create_processing_equipment_item


@pytest.mark.parametrize(
    ("keyword", "value", "meaning"),
    [
        ("SpatialResampling", "113085", "Spatial resampling"),
        ("SourceImageForImageProcessingOperation", "121322", "Source image for image processing operation"),
        ("FrameOfReferenceIdentity", "125021", "Frame of Reference Identity"),
        ("ImageContentBasedAlignment", "125024", "Image Content-based Alignment"),
        ("DeformedForRegistration", "125027", "Deformed for Registration"),
        ("SourceDeformableSpatialRegistration", "125028", "Source Deformable Spatial Registration"),
    ],
)
def test_code_item_has_the_value_and_meaning_of_the_standard(keyword, value, meaning):
    attributes = {element.keyword: element.value for element in create_code_item(keyword)}
    assert attributes == {"CodeValue": value, "CodingSchemeDesignator": "DCM", "CodeMeaning": meaning}


def test_contribution_description_keeps_backslashes_and_is_truncated():
    item = create_processing_equipment_item("regfuse", "1.0", "a\\b" + "c" * 2000)
    assert item.ContributionDescription == "a\\b" + "c" * 1021
    assert item.PurposeOfReferenceCodeSequence[0].CodeValue == "109102"


@pytest.mark.integration
def test_importing_the_writers_does_not_load_highdicom_or_the_code_dictionary():
    script = "import sys, dicom_io.writers.series_metadata, dicom_io.writers.registrations; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert {"highdicom", "pydicom.sr"}.isdisjoint(result.stdout.split())
