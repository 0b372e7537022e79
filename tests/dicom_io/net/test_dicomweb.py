"""STOW-RS requests, and the classification of their responses."""

import json
from email import message_from_bytes
from io import BytesIO
from itertools import repeat

import httpx
import pytest
from pydicom import dcmread, uid

from dicom_io.net.dicomweb import store_instance
from dicom_io.net.status import SendOutcome, SendResult
from dicom_io.net.stow_response import classify_stow_response
from tests.support.dicom_files import list_dicom_files
from tests.support.stow_service import LOGIN_PAGE, SUCCESS_BODY, create_failure_body

XML_TEMPLATE = """<?xml version="1.0"?><NativeDicomModel xmlns="http://dicom.nema.org/PS3.19/models/NativeDICOM">
<DicomAttribute tag="{}" vr="SQ"><Item number="1">
<DicomAttribute tag="{}" vr="US"><Value number="1">{}</Value></DicomAttribute>
</Item></DicomAttribute></NativeDicomModel>"""


def classify_body(status_code, body):
    return classify_stow_response(status_code, body.encode())


@pytest.mark.parametrize(
    ("status_code", "expected"),
    [
        *[(status_code, SendOutcome.STORED) for status_code in (200, 202)],
        *[(status_code, SendOutcome.REFUSED) for status_code in (400, 409, 413, 415)],
        *[(status_code, SendOutcome.RETRYABLE_FAILURE) for status_code in (302, 401, 403, 404, 500, 503)],
    ],
)
def test_the_status_code_determines_the_outcome_of_a_response_without_a_body(status_code, expected):
    result = classify_body(status_code, "")
    assert result.outcome == expected
    assert f"HTTP {status_code}" in result.description


@pytest.mark.parametrize("status_code", [200, 202, 409])
@pytest.mark.parametrize(
    ("failure_reason", "expected"),
    [
        (0xC000, SendOutcome.REFUSED),
        (0xB000, SendOutcome.REFUSED),
        (0xA700, SendOutcome.RETRYABLE_FAILURE),
        (0xB00F, SendOutcome.RETRYABLE_FAILURE),
        (0x0111, SendOutcome.STORED),
        (0xB00E, SendOutcome.STORED),
    ],
)
def test_the_failure_reason_determines_the_outcome_in_each_encoding(status_code, failure_reason, expected):
    json_body = create_failure_body(failure_reason)
    bodies = [
        json_body,
        f"\ufeff[{json_body}]",
        json_body.replace("00081198", "0008119A"),
        XML_TEMPLATE.format("00081198", "00081197", failure_reason),
    ]
    for body in bodies:
        result = classify_body(status_code, body)
        assert result.outcome == expected
        assert f"Failure Reason 0x{failure_reason:04X}" in result.description


def test_a_failure_without_a_failure_reason_is_a_refusal():
    assert classify_body(202, json.dumps({"00081198": {"vr": "SQ", "Value": [{}]}})).outcome == SendOutcome.REFUSED


def test_a_duplicate_does_not_hide_another_failure():
    assert classify_body(409, create_failure_body(0x0111, 0xC000, 0x0111)).outcome == SendOutcome.REFUSED


@pytest.mark.parametrize("status_code", [200, 202])
@pytest.mark.parametrize(
    "body",
    [LOGIN_PAGE, "<html><body/></html>", '{"error": "log in"}', "{}", "null", create_failure_body(0xC000)[:-5]],
    ids=["HTML", "well-formed HTML", "other JSON", "empty data set", "no data set", "truncated JSON"],
)
def test_a_success_status_with_another_kind_of_body_is_retried(status_code, body):
    assert classify_body(status_code, body).outcome == SendOutcome.RETRYABLE_FAILURE


@pytest.mark.parametrize(
    "body",
    [
        json.dumps({"00081198": {"vr": "SQ"}}),
        create_failure_body(),
        json.dumps({"00081190": {"vr": "UR", "Value": ["studies/2.25.100081198"]}}),
    ],
    ids=["FailedSOPSequence without a value", "empty FailedSOPSequence", "the digits of the tag within a UID"],
)
def test_http_202_without_a_failed_instance_is_a_warning(body):
    assert classify_body(202, body) == SendResult(SendOutcome.STORED, "HTTP 202: stored with warnings")


def test_a_warning_reason_is_shown_with_its_meaning():
    result = classify_body(202, XML_TEMPLATE.format("00081199", "00081196", 0xB000))
    assert result == SendResult(SendOutcome.STORED, "HTTP 202 with Warning Reason 0xB000 (Coercion of Data Elements)")


def test_an_endless_body_is_truncated_and_retried(series_factory):
    path = list_dicom_files(series_factory.write_series("CT"))[0]
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=repeat(b"x" * 4096)))
    with httpx.Client(base_url="http://127.0.0.1/dicom-web", transport=transport) as client:
        assert store_instance(client, path.read_bytes()).outcome == SendOutcome.RETRYABLE_FAILURE


def test_an_instance_is_posted_as_one_part_in_explicit_vr(series_factory):
    path = list_dicom_files(series_factory.write_series("CT"))[0]
    requests = []

    def handle_request(request):
        requests.append(request)
        return httpx.Response(200, text=SUCCESS_BODY)

    with httpx.Client(base_url="http://127.0.0.1/dicom-web", transport=httpx.MockTransport(handle_request)) as client:
        assert store_instance(client, path.read_bytes()) == SendResult(SendOutcome.STORED)
    (request,) = requests
    assert request.url.path == "/dicom-web/studies"
    message = message_from_bytes(f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode() + request.content)
    (part,) = message.get_payload()
    dataset = dcmread(BytesIO(part.get_payload(decode=True)))
    assert dataset.file_meta.TransferSyntaxUID == uid.ExplicitVRLittleEndian
    assert dataset.PixelData == dcmread(path).PixelData
