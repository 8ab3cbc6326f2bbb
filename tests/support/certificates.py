"""Certificates for servers on loopback."""

import shlex
import subprocess


def self_signed(folder, *names):
    """The files of a certificate for 127.0.0.1 and any other `names`, and of its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = shlex.split(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        f"-addext subjectAltName={','.join(['IP:127.0.0.1', *names])}"
    )
    subprocess.run([*request, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key
