"""Verification of peers that require TLS, and peers that cannot be distinguished."""

import socket
import ssl
from contextlib import contextmanager, nullcontext

import pytest
import yaml
from pynetdicom import AE
from pynetdicom.sop_class import Verification

from daemon.config.loading import ConfigError
from daemon.config.schema import PeerConfig
from daemon.services.peers import verify_peer
from daemon.tools.mock_peers import LOOPBACK_HOST
from daemon.workflows.registry import load_node_config, validate_config
from dicom_io.net.errors import PeerConnectionError
from tests.support.certificates import create_self_signed_certificate, create_signed_certificates
from tests.support.config import create_config_values
from tests.support.webhook import serve_webhook


def create_tls_peer(protocol, port):
    if protocol == "DIMSE":
        return PeerConfig(ae_title="TPS", host=LOOPBACK_HOST, port=port, tls=True)
    return PeerConfig(dicomweb=f"https://{LOOPBACK_HOST}:{port}", tls=True)


@contextmanager
def start_tls_server(protocol, tls_context):
    """Yield the port of a Verification SCP or of an HTTPS server."""
    if protocol == "DICOMweb":
        with serve_webhook(tls_context) as server:
            yield server.server_port
        return
    scp = AE("TPS")
    scp.add_supported_context(Verification)
    server = scp.start_server((LOOPBACK_HOST, 0), block=False, ssl_context=tls_context)
    try:
        yield server.server_address[1]
    finally:
        scp.shutdown()


@pytest.mark.parametrize("protocol", ["DIMSE", "DICOMweb"])
def test_a_tls_peer_is_not_contacted_before_the_node_has_loaded_its_certificates(protocol):
    with socket.create_server((LOOPBACK_HOST, 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(PeerConnectionError, match="only after a restart"):
            verify_peer(validate_config(create_config_values(port)), create_tls_peer(protocol, port))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.integration
@pytest.mark.parametrize("protocol", ["DIMSE", "DICOMweb"])
@pytest.mark.parametrize(
    ("side_with_other_ca", "cause"),
    [(None, None), ("node", "TLS certificate verification failed: "), ("peer", "TLS error: tlsv1 alert unknown ca")],
)
def test_certificates_from_a_plain_openssl_ca_are_accepted_and_a_tls_error_names_its_cause(
    tmp_path, protocol, side_with_other_ca, cause
):
    ca_path, node_files, peer_files = create_signed_certificates(tmp_path, "node", "peer")
    node_key_path, node_certificate_path = node_files
    peer_key_path, peer_certificate_path = peer_files
    trusted_ca_paths = {"node": ca_path, "peer": ca_path}
    if side_with_other_ca:
        _, trusted_ca_paths[side_with_other_ca] = create_self_signed_certificate(tmp_path, "other")
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.verify_mode = ssl.CERT_REQUIRED
    server_context.load_verify_locations(trusted_ca_paths["peer"])
    server_context.load_cert_chain(peer_certificate_path, peer_key_path)
    with start_tls_server(protocol, server_context) as port:
        values = create_config_values(port)
        values["node"]["tls"] = {
            "key": node_key_path,
            "certificate": node_certificate_path,
            "ca": trusted_ca_paths["node"],
        }
        with pytest.raises(PeerConnectionError, match=cause) if cause else nullcontext():
            verify_peer(validate_config(values), create_tls_peer(protocol, port))


def load_config_with_peers(directory, first_host, second_host, second_ae_title="TPS"):
    values = create_config_values(tps_port=1, outputs=["deformed_mr"])
    values["peers"]["tps"]["host"] = first_host
    values["peers"]["export"] = {"ae_title": second_ae_title, "host": second_host}
    path = directory / "config.yaml"
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return load_node_config(path)


@pytest.mark.parametrize(
    "hosts",
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.1", "127.0.0.0/24"),
        ("localhost", "127.0.0.1"),
        ("::1", "0:0:0:0:0:0:0:1"),
        ("tps.invalid", "TPS.invalid."),
    ],
)
def test_peers_with_one_ae_title_and_overlapping_hosts_are_a_config_error(tmp_path, hosts):
    with pytest.raises(ConfigError, match=r'line \d+: peers.export: peers "tps" .* and "export" .*merge them'):
        load_config_with_peers(tmp_path, *hosts)


@pytest.mark.parametrize(
    ("host", "ae_title"),
    [("127.0.0.2", "TPS"), ("127.0.1.0/24", "TPS"), ("::/120", "TPS"), ("tps.invalid", "TPS"), ("127.0.0.1", "TPS2")],
)
def test_peers_that_differ_in_ae_title_or_host_are_valid(tmp_path, host, ae_title):
    assert load_config_with_peers(tmp_path, "127.0.0.1", host, ae_title).peers["export"].host == host
