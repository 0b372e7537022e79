"""The stored forms of case keys and case inputs."""

import json

import pytest

from daemon.domain.case import CaseInputs
from daemon.domain.case_key import CaseKey


@pytest.mark.parametrize(("moving_key", "expected"), [("T2", "head/1.2.3/T2"), ("", "head/1.2.3/")])
def test_a_case_key_is_stored_as_its_parts_between_slashes(moving_key, expected):
    assert CaseKey("head", "1.2.3", moving_key).serialize() == expected
    parsed_key = CaseKey.parse(expected)
    assert parsed_key.route_name == "head"
    assert parsed_key.frame_of_reference_uid == "1.2.3"
    assert parsed_key.moving_key == moving_key


def test_a_case_key_with_slashes_in_its_uids_equals_its_parsed_form():
    key = CaseKey("liver", "1.2/3", "4.5/6")
    assert CaseKey.parse(key.serialize()) in {key}


def test_case_inputs_keep_their_stored_keys():
    stored = {
        "fingerprint": "f",
        "series": {"fixed": "1.2"},
        "labels": {"fixed": "CT series 1"},
        "fingerprints": {"1.2": "g"},
        "attached": {"dose": ["d"]},
        "attached_series": ["1.3"],
        "notes": ["a note"],
    }
    inputs = CaseInputs.model_validate_json(json.dumps(stored))
    assert json.loads(inputs.model_dump_json(exclude_defaults=True)) == stored
