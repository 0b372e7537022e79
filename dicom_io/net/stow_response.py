"""The classification of STOW-RS responses by their Store Instances Response Module (PS3.18 Annex I)."""

import codecs
import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from xml.etree import ElementTree

from dicom_io.net.status import STORAGE_STATUSES, SendOutcome, SendResult, StatusTable, classify_failure, format_status

_RETRIEVE_URL = "00081190"
_WARNING_REASON = "00081196"
_FAILURE_REASON = "00081197"
_FAILED_SOP_SEQUENCE = "00081198"
_REFERENCED_SOP_SEQUENCE = "00081199"
_OTHER_FAILURES_SEQUENCE = "0008119A"
_MODULE_TAGS = {_RETRIEVE_URL, _FAILED_SOP_SEQUENCE, _REFERENCED_SOP_SEQUENCE, _OTHER_FAILURES_SEQUENCE}

_SUCCESS_STATUSES = (HTTPStatus.OK, HTTPStatus.ACCEPTED)
_REFUSAL_STATUSES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.CONFLICT,
    HTTPStatus.CONTENT_TOO_LARGE,
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
)
# PS3.18 I.2.2 allows additional Failure Reasons. These two are those of Microsoft's DICOM server.
_ALREADY_STORED = 0xB00E
_BEING_STORED = 0xB00F
_OUTCOMES_BY_ADDITIONAL_REASON = {_ALREADY_STORED: SendOutcome.STORED, _BEING_STORED: SendOutcome.RETRYABLE_FAILURE}
_FAILURE_REASONS: StatusTable = {
    **STORAGE_STATUSES,
    0xC122: ("Failure", "Transfer Syntax Not Supported"),
    _ALREADY_STORED: ("Failure", "Instance Already Stored"),
    _BEING_STORED: ("Failure", "Instance Is Being Stored"),
}
_OUTCOMES_BY_SEVERITY = (SendOutcome.STORED, SendOutcome.RETRYABLE_FAILURE, SendOutcome.REFUSED)

# The values of each attribute, by tag. The values of a sequence are `_Attributes`.
type _Attributes = dict[str, list[Any]]


@dataclass(frozen=True)
class _ResponseModule:
    failure_reasons: list[int | None]  # one for each failure; None if its item has no Failure Reason
    warning_reasons: list[int]


def _convert_json(json_object: dict[str, Any]) -> _Attributes:
    return {
        tag.upper(): [
            _convert_json(value) if attribute.get("vr") == "SQ" else value for value in attribute.get("Value") or ()
        ]
        for tag, attribute in json_object.items()
    }


def _convert_xml(element: ElementTree.Element) -> _Attributes:
    return {
        attribute.attrib["tag"].upper(): [
            *(_convert_xml(item) for item in attribute.findall("{*}Item")),
            *(value.text for value in attribute.findall("{*}Value")),
        ]
        for attribute in element.findall("{*}DicomAttribute")
    }


def _decode_body(body: bytes) -> _Attributes:
    if body.startswith(b"<"):  # some services ignore the Accept header
        return _convert_xml(ElementTree.fromstring(body))
    document = json.loads(body)
    if isinstance(document, list):
        (document,) = document
    return _convert_json(document)


def _get_code(item: _Attributes, tag: str) -> int | None:
    values = item.get(tag)
    return int(values[0]) if values else None


def _parse_response_module(body: bytes) -> _ResponseModule | None:
    """Return None if `body` is anything else, such as the login page of a proxy."""
    try:
        attributes = _decode_body(body)
        if _MODULE_TAGS.isdisjoint(attributes):
            return None
        failed_items = [*attributes.get(_FAILED_SOP_SEQUENCE, ()), *attributes.get(_OTHER_FAILURES_SEQUENCE, ())]
        warning_reasons = [_get_code(item, _WARNING_REASON) for item in attributes.get(_REFERENCED_SOP_SEQUENCE, ())]
        return _ResponseModule(
            failure_reasons=[_get_code(item, _FAILURE_REASON) for item in failed_items],
            warning_reasons=[reason for reason in warning_reasons if reason],
        )
    except Exception:  # a body of another structure can raise almost any type of exception
        return None


def _classify_failure_reason(reason: int | None, http_status: str) -> SendResult:
    if reason is None:
        return SendResult(SendOutcome.REFUSED, f"{http_status} with a failure that has no Failure Reason")
    outcome = _OUTCOMES_BY_ADDITIONAL_REASON.get(reason) or classify_failure(reason)
    return SendResult(outcome, f"{http_status} with Failure Reason {format_status(reason, _FAILURE_REASONS)}")


def classify_stow_response(status_code: int, body: bytes) -> SendResult:
    """Classify the response to a STOW-RS request that contained one instance. The result has no received text."""
    http_status = f"HTTP {status_code}"
    if status_code not in (*_SUCCESS_STATUSES, *_REFUSAL_STATUSES):
        return SendResult(SendOutcome.RETRYABLE_FAILURE, http_status)
    body = body.removeprefix(codecs.BOM_UTF8).strip()
    module = _parse_response_module(body)
    if module and module.failure_reasons:
        results = [_classify_failure_reason(reason, http_status) for reason in module.failure_reasons]
        return max(results, key=lambda result: _OUTCOMES_BY_SEVERITY.index(result.outcome))
    if status_code in _REFUSAL_STATUSES:
        return SendResult(SendOutcome.REFUSED, http_status)
    if not body:
        return SendResult(SendOutcome.STORED, f"{http_status} without a response body")
    if module is None:
        description = f"{http_status} with a body that is not a STOW-RS response; check dicomweb and authorization"
        return SendResult(SendOutcome.RETRYABLE_FAILURE, description)
    if module.warning_reasons:
        warning = format_status(module.warning_reasons[0])
        return SendResult(SendOutcome.STORED, f"{http_status} with Warning Reason {warning}")
    if status_code == HTTPStatus.ACCEPTED:
        return SendResult(SendOutcome.STORED, f"{http_status}: stored with warnings")
    return SendResult(SendOutcome.STORED)
