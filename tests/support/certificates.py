"""TLS certificates for the loopback address, created with openssl."""

import subprocess

from daemon.tools.mock_peers import LOOPBACK_HOST
from tests.support.requirements import find_program


def _run_openssl(directory, arguments):
    command = [find_program("openssl"), *arguments.split()]
    subprocess.run(command, cwd=directory, check=True, capture_output=True, timeout=60)


def create_self_signed_certificate(directory, name):
    """Return the (key, certificate) paths of a certificate that is its own CA."""
    _run_openssl(
        directory,
        f"req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} -addext subjectAltName=IP:{LOOPBACK_HOST} "
        f"-keyout {name}.key -out {name}.crt",
    )
    return directory / f"{name}.key", directory / f"{name}.crt"


def create_signed_certificates(directory, *names):
    """Return the CA path, then a (key, certificate) pair for each name, with openssl's defaults: no keyUsage."""
    _, ca_path = create_self_signed_certificate(directory, "ca")
    (directory / "extensions").write_text(f"subjectAltName=IP:{LOOPBACK_HOST}")
    key_pairs = []
    for name in names:
        _run_openssl(directory, f"req -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.csr")
        _run_openssl(
            directory, f"x509 -req -in {name}.csr -CA ca.crt -CAkey ca.key -days 2 -extfile extensions -out {name}.crt"
        )
        key_pairs.append((directory / f"{name}.key", directory / f"{name}.crt"))
    return ca_path, *key_pairs
