"""TLS contexts."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

from dicom_io.net.settings import TlsFiles


def _create_context(purpose: ssl.Purpose, files: TlsFiles | None) -> ssl.SSLContext:
    context = ssl.create_default_context(purpose, cafile=files.ca_path if files else None)
    context.verify_mode = ssl.CERT_REQUIRED
    # Strict RFC 5280 checks reject the certificates of many site CAs, such as one from `openssl req -x509`,
    # which has no keyUsage extension. Signatures, validity dates and host names are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if files:
        context.load_cert_chain(files.certificate_path, files.key_path, password="")
    return context


def create_server_context(files: TlsFiles) -> ssl.SSLContext:
    """Create a context that requires TLS 1.2 or later and a client certificate signed by `files.ca_path`."""
    return _create_context(ssl.Purpose.CLIENT_AUTH, files)


def create_client_context(files: TlsFiles | None) -> ssl.SSLContext:
    """Create a client context. Without `files`, it has no certificate and trusts the system's CAs."""
    return _create_context(ssl.Purpose.SERVER_AUTH, files)


def record_socket_errors(context: ssl.SSLContext, errors: list[OSError]) -> None:
    """Append the errors of the sockets of `context` to `errors`.

    pynetdicom catches these errors and reports only that no association was established.
    """

    @contextmanager
    def record_error() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            errors.append(error)
            raise

    class RecordingSocket(ssl.SSLSocket):
        @override
        def do_handshake(self, block: bool = False) -> None:
            with record_error():
                super().do_handshake(block)

        @override
        def recv_into(self, *arguments: Any) -> int:
            with record_error():
                return super().recv_into(*arguments)

        @override
        def send(self, *arguments: Any) -> int:
            try:
                return super().send(*arguments)
            except ConnectionError, ssl.SSLError:
                # In TLS 1.3, the alert that rejects a client certificate follows the handshake and must be read.
                self.recv_into(bytearray(1))
                raise

    context.sslsocket_class = RecordingSocket
