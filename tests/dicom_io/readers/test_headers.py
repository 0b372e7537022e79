import json
from datetime import datetime

import pytest

from dicom_io.readers.headers import Acquisition, Frame, Header, Patient

# As existing databases store it. Every field differs from its default, so that a renamed key cannot go unnoticed.
STORED_JSON = """{
    "sop_uid": "1.2.1", "sop_class": "1.2.840.10008.5.1.4.1.1.4", "series_uid": "1.2.2", "study_uid": "1.2.3",
    "frame_uid": "1.2.4",
    "patient": {"id": "P1", "issuer": "Hospital", "name": "Doe^Jane", "birth_date": "19700102", "sex": "F"},
    "modality": "MR", "description": "T2 FLAIR", "series_number": 5, "instance_number": 6,
    "acquired": "2024-03-04T05:06:07", "own_result": true,
    "frames": [{
        "number": 7, "position_mm": [1.0, 2.0, 3.0], "orientation": [1.0, 0.0, 0.0, 0.0, 1.0, 0.0],
        "pixel_spacing_mm": [0.5, 0.75], "size": [256, 192], "thickness_mm": 3.0, "slope": 2.0, "intercept": -10.0,
        "echo_ms": 91.0, "image_type": ["ORIGINAL", "PRIMARY"]
    }],
    "acquisition": {
        "sequence": ["SE", "IR"], "repetition_ms": 9000.0, "echo_ms": 90.0, "inversion_ms": 2500.0,
        "flip_degrees": 150.0
    },
    "apex_mm": [4.0, 5.0, 6.0], "whole_dose": true, "roi_names": ["Brain"], "roi_frame_uids": ["1.2.5"],
    "listed_images": {"1.2.6": ["1.2.7"]}
}"""
HEADER = Header(
    sop_instance_uid="1.2.1",
    sop_class_uid="1.2.840.10008.5.1.4.1.1.4",
    series_instance_uid="1.2.2",
    study_instance_uid="1.2.3",
    frame_of_reference_uid="1.2.4",
    patient=Patient(id="P1", issuer="Hospital", name="Doe^Jane", birth_date="19700102", sex="F"),
    modality="MR",
    series_description="T2 FLAIR",
    series_number=5,
    instance_number=6,
    acquired_at=datetime(2024, 3, 4, 5, 6, 7),
    is_self_generated=True,
    frames=(
        Frame(
            index=7,
            position_mm=(1, 2, 3),
            orientation=(1, 0, 0, 0, 1, 0),
            pixel_spacing_mm=(0.5, 0.75),
            shape=(256, 192),
            thickness_mm=3,
            rescale_slope=2,
            rescale_intercept=-10,
            echo_time_ms=91,
            image_type=("ORIGINAL", "PRIMARY"),
        ),
    ),
    acquisition=Acquisition(
        scanning_sequence=("SE", "IR"),
        repetition_time_ms=9000,
        echo_time_ms=90,
        inversion_time_ms=2500,
        flip_angle_degrees=150,
    ),
    apex_mm=(4, 5, 6),
    is_plan_dose=True,
    roi_names=("Brain",),
    roi_frame_of_reference_uids=("1.2.5",),
    referenced_instances={"1.2.6": ("1.2.7",)},
)


def test_stored_json_is_parsed_into_the_expected_fields():
    assert Header.model_validate_json(STORED_JSON) == HEADER


def test_header_is_serialized_with_the_stored_keys():
    assert json.loads(HEADER.model_dump_json(exclude_defaults=True)) == json.loads(STORED_JSON)


@pytest.mark.parametrize("record", [HEADER, HEADER.patient, HEADER.frames[0], HEADER.acquisition])
def test_stored_json_covers_every_field(record):
    assert len(record.model_dump(exclude_defaults=True)) == len(type(record).model_fields)


def test_patient_is_serialized_with_the_keys_of_the_api():
    assert HEADER.patient.model_dump() == json.loads(STORED_JSON)["patient"]
