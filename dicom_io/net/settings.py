"""The addresses, certificates and limits of DICOM connections."""

from dataclasses import dataclass, field
from pathlib import Path

MAX_PDU_BYTES = 1 << 20
MAX_CONNECT_SECONDS = 10.0


@dataclass(frozen=True)
class TlsFiles:
    """The PEM files of the local side, and of the certificate authority that signed the peers' certificates."""

    certificate_path: Path
    key_path: Path
    ca_path: Path


@dataclass(frozen=True)
class LocalSettings:
    """The AE title and the limits of the local application entity."""

    ae_title: str
    timeout_seconds: float
    max_object_mb: int

    @property
    def connect_timeout_seconds(self) -> float:
        """The timeout for a TCP connection or a TLS handshake."""
        return min(self.timeout_seconds, MAX_CONNECT_SECONDS)


@dataclass(frozen=True)
class Endpoint:
    """A remote SCP. Without `tls`, associations are not encrypted."""

    ae_title: str
    host: str
    port: int
    tls: TlsFiles | None = None

    def __str__(self) -> str:
        return f"{self.ae_title} ({self.host}:{self.port})"


@dataclass(frozen=True)
class WebEndpoint:
    """A DICOMweb service. Without `tls`, HTTPS uses the system's certificate authorities and no client certificate."""

    url: str = field(repr=False)  # can contain a token
    authorization: str | None = field(default=None, repr=False)
    tls: TlsFiles | None = None


@dataclass(frozen=True)
class AllowedCaller:
    """A peer that may request associations. `host` is an address, a network or a host name."""

    name: str
    ae_title: str
    host: str
    requires_tls: bool
