"""The check of the pynetdicom version, and the patch that protects responses."""

import time

import pynetdicom
import pytest
from pynetdicom import build_context
from pynetdicom.dimse_primitives import C_ECHO
from pynetdicom.dul import DULServiceProvider
from pynetdicom.sop_class import Verification

from daemon.tools.mock_peers import LOOPBACK_HOST, MockTps
from dicom_io.net.association import open_association
from dicom_io.net.pynetdicom_patches import UnsupportedPynetdicomError, check_pynetdicom
from dicom_io.net.settings import Endpoint, LocalSettings


def test_the_installed_version_passes_the_check():
    check_pynetdicom()


def test_another_minor_version_fails_the_check(monkeypatch):
    monkeypatch.setattr(pynetdicom, "__version__", "3.1.0")
    with pytest.raises(UnsupportedPynetdicomError, match=r"3\.1\.0 is not supported"):
        check_pynetdicom()


def test_a_missing_internal_attribute_fails_the_check(monkeypatch):
    monkeypatch.delattr(DULServiceProvider, "_is_transport_event")
    with pytest.raises(UnsupportedPynetdicomError, match="lacks _is_transport_event"):
        check_pynetdicom()


def test_a_response_remains_queued_until_the_requester_reads_it(tmp_path):
    request = C_ECHO()
    request.MessageID = 1
    request.AffectedSOPClassUID = Verification
    settings = LocalSettings("REGFUSE", timeout_seconds=60, max_object_mb=10)
    with MockTps(tmp_path) as tps:
        endpoint = Endpoint("TPS", LOOPBACK_HOST, tps.port)
        with open_association(settings, endpoint, [build_context(Verification)]) as association:
            association.dimse_timeout = 2
            association.dimse.send_msg(request, 1)
            time.sleep(0.3)
            _, response = association.dimse.get_msg(block=True)
            assert response.Status == 0
