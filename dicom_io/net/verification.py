"""The Verification SCU."""

from pynetdicom import build_context
from pynetdicom.sop_class import Verification

from dicom_io.net.association import open_association
from dicom_io.net.errors import PeerConnectionError
from dicom_io.net.settings import Endpoint, LocalSettings
from dicom_io.net.status import SUCCESS


def send_c_echo(settings: LocalSettings, endpoint: Endpoint) -> None:
    """Send a C-ECHO request. Raises `PeerConnectionError` unless the response is a success."""
    with open_association(settings, endpoint, [build_context(Verification)]) as association:
        if not association.is_established or association.send_c_echo().get("Status") != SUCCESS:
            raise PeerConnectionError(f"{endpoint} accepted the association but not the C-ECHO request")
