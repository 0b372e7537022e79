"""The sections of config.yaml."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address, ip_network
from itertools import combinations
from pathlib import Path
from typing import Annotated, Self

from pydantic import AnyHttpUrl, Field, SecretStr, field_validator, model_validator

from daemon.config.routes import ImageInput, Role, Route
from daemon.config.values import (
    AeTitle,
    ConfigProblem,
    Directory,
    Duration,
    File,
    Host,
    KeyPath,
    Name,
    Port,
    PositiveDuration,
    Section,
    format_suggestion,
)


class CertificateConfig(Section):
    """The PEM files for TLS with certificates on both sides."""

    certificate: File
    key: File
    ca: File
    """The certificate authority that signed the certificates of the peers."""


class TlsConfig(CertificateConfig):
    """TLS for DICOM associations and DICOMweb."""

    port: Port | None = None
    """The port on which the node listens for TLS. Without it, TLS is used for outgoing connections only."""


class NodeConfig(Section):
    """The node's application entity, storage and limits."""

    ae_title: AeTitle = "REGFUSE"
    host: Host = "127.0.0.1"
    port: Port = 11112
    data_directory: Directory = Field(Path("data"), alias="data_dir", validate_default=True)
    """The directory of the database and, by default, of the images. It must be on a local disk."""
    image_directory: Directory | None = Field(None, alias="image_dir")
    """Another directory for the spool, results and cache, such as one that Dask workers share."""
    tls: TlsConfig | None = None
    uid_root: Annotated[str, Field(pattern=r"^[12](\.(0|[1-9]\d*))+$", max_length=40)] | None = None
    """The site's root for new UIDs. Without it, UIDs are derived from UUIDs."""
    max_object_mb: Annotated[int, Field(ge=1)] = 2048
    max_associations: Annotated[int, Field(ge=1, le=500)] = 32
    disk_reserve_gb: Annotated[float, Field(ge=0)] = 5.0
    """With less free space, the node refuses new instances."""
    network_timeout: PositiveDuration = timedelta(seconds=60)


def _is_overlapping(first_host: str, second_host: str) -> bool:
    """Return whether two addresses, networks or host names can match one caller. Names are not resolved."""
    hosts = [host.lower().removesuffix(".") for host in (first_host, second_host)]
    first, second = ["127.0.0.1" if host == "localhost" else host for host in hosts]
    try:
        return ip_network(first).overlaps(ip_network(second))
    except ValueError:
        return first == second


class PeerConfig(Section):
    """A DICOM peer (ae_title and host), or a DICOMweb destination (dicomweb)."""

    ae_title: AeTitle | None = None
    host: str | None = None
    """An IP address or host name. A peer that only sends may be a network, such as 192.0.2.0/24."""
    port: Port | None = None
    """Required to send to the peer or to retrieve from it."""
    tls: bool = False
    """Require TLS in both directions, with the certificates under node.tls."""
    commitment: bool = False
    """Count an instance as delivered only after Storage Commitment."""
    dicomweb: AnyHttpUrl | None = None
    """The base URL of a STOW-RS service."""
    authorization: SecretStr | None = None
    """The Authorization header for the STOW-RS service."""

    @property
    def is_destination(self) -> bool:
        """Whether the node can send to this peer."""
        return bool(self.port or self.dicomweb)

    @field_validator("host")
    @classmethod
    def _validate_host(cls, host: str | None) -> str | None:
        if host is not None and not re.fullmatch(r"[\w.-]*[a-zA-Z][\w.-]*", host):
            ip_network(host)
        return host

    @model_validator(mode="after")
    def _validate_protocol(self) -> Self:
        if self.dicomweb and (self.ae_title or self.host or self.port or self.commitment):
            raise ValueError("a dicomweb peer takes no ae_title, host, port or commitment")
        if self.dicomweb and self.tls and self.dicomweb.scheme != "https":
            raise ValueError("with tls, the dicomweb URL must start with https")
        if not self.dicomweb and not (self.ae_title and self.host):
            raise ValueError("a peer needs ae_title and host, or else dicomweb")
        if self.port and "/" in (self.host or ""):
            raise ValueError("a peer with a port needs a single host, not a network")
        return self


class WorkersConfig(Section):
    """The processes that compute cases."""

    count: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of cases of each workflow that are computed concurrently. Each uses all cores of its machine."""
    timeout: PositiveDuration = timedelta(minutes=10)
    max_attempts: int = Field(default=3, alias="attempts", ge=1, le=1000)
    """The number of attempts for a case whose worker crashes or hangs."""
    dask: Annotated[str, Field(pattern=r"^tls://\S+:\d+$")] | None = None
    """The tls:// address of a Dask scheduler, whose workers replace the local processes."""
    tls: CertificateConfig | None = None
    """The certificates for the connection to the Dask scheduler."""

    @model_validator(mode="after")
    def _require_tls_for_dask(self) -> Self:
        if bool(self.dask) != bool(self.tls):
            raise ValueError("dask and tls must be given together, because tasks contain patient data")
        return self


class DeliveryConfig(Section):
    """Retries for a destination that is unavailable or has not committed an instance."""

    first_retry: PositiveDuration = timedelta(seconds=5)
    """The first retry interval, which doubles up to longest_retry."""
    longest_retry: PositiveDuration = timedelta(minutes=10)
    alert_after: Duration = timedelta(hours=1)
    """The time after which an undelivered case raises an alert. Retries continue."""
    commitment_timeout: PositiveDuration = timedelta(minutes=10)
    """The time without a Storage Commitment report after which the node requests commitment again."""


class RetentionConfig(Section):
    """How long data are kept."""

    finished: Duration = timedelta(days=30)
    """For the results and inputs of a case that has ended. Late contours can be mapped for this long."""
    unusable: Duration = timedelta(days=1)
    """For series that no route accepts."""


class SupervisionConfig(Section):
    """The timeouts of the supervisor."""

    stall_timeout: Annotated[Duration, Field(ge=timedelta(seconds=2))] = timedelta(seconds=60)
    """A service thread or worker process that shows no progress for this long is restarted."""
    failure_timeout: Duration = timedelta(seconds=60)
    """A service that keeps failing for this long is reported, and the node exits unless the cause is external."""


class HttpConfig(Section):
    """The address of /health and /metrics."""

    host: Host = "127.0.0.1"
    port: Port = 8104


class ConsoleConfig(Section):
    """The address of the review console and its API."""

    host: Host = "127.0.0.1"
    port: Port = 8105
    certificate: File | None = None
    """With key, enables HTTPS. Required unless host is a loopback address."""
    key: File | None = None

    @property
    def url(self) -> str:
        """The base URL for a browser."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.key else 'http'}://{host}:{self.port}"

    @model_validator(mode="after")
    def _require_tls_beyond_loopback(self) -> Self:
        is_loopback = self.host == "localhost"
        with suppress(ValueError):
            is_loopback = ip_address(self.host).is_loopback
        if bool(self.certificate) != bool(self.key):
            raise ValueError("certificate and key must be given together")
        if not (is_loopback or self.key):
            raise ValueError(f"the console shows patient data, so on {self.host} it needs a certificate and a key")
        return self


class Config(Section):
    """The whole of config.yaml. The workflow registry narrows `routes` to the route types of the workflows."""

    node: NodeConfig = Field(default={}, validate_default=True)
    peers: dict[Name, PeerConfig] = {}
    routes: Annotated[tuple[Route, ...], Field(min_length=1)]
    workers: WorkersConfig = WorkersConfig()
    delivery: DeliveryConfig = DeliveryConfig()
    retention: RetentionConfig = RetentionConfig()
    supervision: SupervisionConfig = SupervisionConfig()
    http: HttpConfig | None = None
    """Without this section, /health and /metrics are not served."""
    console: ConsoleConfig | None = None
    """Without this section, the console is not served."""
    webhook: AnyHttpUrl | None = None
    """The URL that receives a POST for each alert."""

    def get_route(self, name: str) -> Route | None:
        """Return the route called `name`, if there is one."""
        return next((route for route in self.routes if route.name == name), None)

    def _iter_peer_problems(self, name: str, path: KeyPath, *required_keys: str) -> Iterator[ConfigProblem]:
        """Check that the peer exists and has one of `required_keys`, if any are given."""
        if name not in self.peers:
            yield path, f'there is no peer "{name}"; {format_suggestion(name, list(self.peers))}'
        elif required_keys and not any(getattr(self.peers[name], key) for key in required_keys):
            yield path, f'peer "{name}" needs a port for this'

    def _iter_input_problems(self, image_input: ImageInput, path: KeyPath) -> Iterator[ConfigProblem]:
        for name in image_input.senders:
            yield from self._iter_peer_problems(name, (*path, "from"))
        if fetch := image_input.fetch:
            yield from self._iter_peer_problems(fetch.peer, (*path, "fetch"), "port")
            if image_input.senders and fetch.peer not in image_input.senders:
                yield (*path, "fetch"), f'retrieved series would not be accepted: add "{fetch.peer}" to "from"'

    def _iter_ambiguous_peers(self) -> Iterator[ConfigProblem]:
        """Check that an AE title and an address identify one peer, since a caller provides nothing else."""
        for (first_name, first), (name, peer) in combinations(self.peers.items(), 2):
            if first.ae_title == peer.ae_title and first.host and peer.host and _is_overlapping(first.host, peer.host):
                message = (
                    f'peers "{first_name}" ({first.host}) and "{name}" ({peer.host}) have the ae_title '
                    f'"{peer.ae_title}" and overlapping hosts, so their associations cannot be distinguished; '
                    f'merge them: keep one peer with the settings of both, and use its name in "from", "fetch" and '
                    f'"send"; if they are different devices, give each its own host or ae_title'
                )
                yield ("peers", name), message

    def iter_problems(self) -> Iterator[ConfigProblem]:
        """Yield the invalid references between sections, each with its key path."""
        yield from self._iter_ambiguous_peers()
        for name, peer in self.peers.items():
            if peer.tls and not self.node.tls:
                yield ("peers", name, "tls"), "this requires node.tls, with the certificate of the node"
        for index, route in enumerate(self.routes):
            if route is not self.get_route(route.name):
                yield ("routes", index, "name"), f'there is already a route "{route.name}"'
            for path, message in route.iter_problems():
                yield ("routes", index, *path), message
            for name in route.send:
                yield from self._iter_peer_problems(name, ("routes", index, "send", name), "port", "dicomweb")
            for role in Role:
                image_input = route.inputs.get_image_input(role)
                yield from self._iter_input_problems(image_input, ("routes", index, "inputs", role.value))
