"""Conversion of the config to the settings of `dicom_io.net`, and verification of peers."""

from daemon.config.schema import Config, NodeConfig, PeerConfig, TlsConfig
from dicom_io.net.dicomweb import verify_web_service
from dicom_io.net.errors import PeerConnectionError
from dicom_io.net.settings import Endpoint, LocalSettings, TlsFiles, WebEndpoint
from dicom_io.net.verification import send_c_echo


def create_local_settings(node: NodeConfig) -> LocalSettings:
    """Create the settings of the node's application entity."""
    return LocalSettings(node.ae_title, node.network_timeout.total_seconds(), node.max_object_mb)


def create_tls_files(tls: TlsConfig) -> TlsFiles:
    """Collect the paths of the node's certificate, key and certificate authority."""
    return TlsFiles(certificate_path=tls.certificate, key_path=tls.key, ca_path=tls.ca)


def _get_required_tls_files(node: NodeConfig, peer: PeerConfig) -> TlsFiles | None:
    if not peer.tls:
        return None
    if node.tls is None:
        raise PeerConnectionError("the peer requires TLS, and node.tls takes effect only after a restart")
    return create_tls_files(node.tls)


def create_endpoint(node: NodeConfig, peer: PeerConfig) -> Endpoint:
    """Create the endpoint of a peer that has a port. Raises `PeerConnectionError` rather than omit required TLS."""
    assert peer.ae_title and peer.host and peer.port
    return Endpoint(peer.ae_title, peer.host, peer.port, _get_required_tls_files(node, peer))


def create_web_endpoint(node: NodeConfig, peer: PeerConfig) -> WebEndpoint:
    """Create the endpoint of a DICOMweb peer. Raises `PeerConnectionError` rather than omit required TLS."""
    authorization = peer.authorization.get_secret_value() if peer.authorization else None
    return WebEndpoint(str(peer.dicomweb), authorization, _get_required_tls_files(node, peer))


def check_peer_unchanged(config: Config, name: str, peer: PeerConfig) -> None:
    """Raise `PeerConnectionError` if a reload has changed the peer, which may now require TLS."""
    if config.peers.get(name) != peer:
        raise PeerConnectionError(f'the settings of peer "{name}" changed during the transfer')


def verify_peer(config: Config, peer: PeerConfig) -> None:
    """Send a C-ECHO request, or a DICOMweb query that stores nothing. Raises `PeerConnectionError`."""
    settings = create_local_settings(config.node)
    if peer.dicomweb:
        verify_web_service(create_web_endpoint(config.node, peer), settings.timeout_seconds)
    else:
        send_c_echo(settings, create_endpoint(config.node, peer))
