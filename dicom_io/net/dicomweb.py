"""The DICOMweb client: STOW-RS (PS3.18 10.5) and a connectivity check."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from io import BytesIO

import httpx
from pydicom import dcmread, uid

from dicom_io.net.errors import PeerConnectionError, format_connection_error
from dicom_io.net.settings import WebEndpoint
from dicom_io.net.status import SendResult
from dicom_io.net.stow_response import classify_stow_response
from dicom_io.net.tls import create_client_context

_NO_ACCESS_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_MAX_RESPONSE_BYTES = 1 << 20


@contextmanager
def open_web_client(endpoint: WebEndpoint, timeout_seconds: float) -> Iterator[httpx.Client]:
    """Open a client for a DICOMweb service. Transport errors in the block become `PeerConnectionError`."""
    headers = {"Accept": "application/dicom+json"}
    if endpoint.authorization is not None:
        headers["Authorization"] = endpoint.authorization
    try:
        with httpx.Client(
            base_url=endpoint.url,
            headers=headers,
            timeout=timeout_seconds,
            verify=create_client_context(endpoint.tls),
            trust_env=False,  # a proxy from the environment must not receive patient data
        ) as client:
            yield client
    except (httpx.HTTPError, OSError) as error:
        raise PeerConnectionError(f"no response from the DICOMweb service: {format_connection_error(error)}") from error


def verify_web_service(endpoint: WebEndpoint, timeout_seconds: float) -> None:
    """Send a query that stores nothing. Raises `PeerConnectionError` if the service is unavailable."""
    try:
        with open_web_client(endpoint, timeout_seconds) as client:
            status_code = client.get("studies", params={"limit": 1, "StudyInstanceUID": "1.2"}).status_code
    except httpx.InvalidURL as error:
        raise PeerConnectionError(str(error)) from error
    # Other errors are ignored, because a service that supports only STOW-RS may refuse the query itself.
    if status_code in _NO_ACCESS_STATUSES or status_code >= HTTPStatus.BAD_GATEWAY:
        raise PeerConnectionError(f"the DICOMweb service responded with HTTP {status_code}")


def _encode_explicit_vr(content: bytes) -> bytes:
    dataset = dcmread(BytesIO(content))
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    buffer = BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _read_body(response: httpx.Response) -> bytes:
    """Read the body, and truncate it once it exceeds `_MAX_RESPONSE_BYTES`."""
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > _MAX_RESPONSE_BYTES:
            break
    return bytes(body)


def store_instance(client: httpx.Client, content: bytes) -> SendResult:
    """Send one uncompressed DICOM file by STOW-RS, re-encoded because DICOMweb forbids implicit VR."""
    boundary = secrets.token_hex(16)
    parts = [
        f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode(),
        _encode_explicit_vr(content),
        f"\r\n--{boundary}--\r\n".encode(),
    ]
    headers = {"Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}'}
    with client.stream("POST", "studies", content=b"".join(parts), headers=headers) as response:
        return classify_stow_response(response.status_code, _read_body(response))
