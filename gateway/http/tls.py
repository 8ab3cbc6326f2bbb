"""The certificate with which a gateway serves HTTPS."""

from __future__ import annotations

import ssl
from typing import NoReturn

from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError


def tls_context(settings: GatewaySettings) -> ssl.SSLContext | None:
    """`None` for plain HTTP. Raises `SetupError`, which names the file at fault."""
    certificate, key = settings.ssl_certfile, settings.ssl_keyfile
    if certificate is None:
        if key:
            raise SetupError("--ssl-keyfile needs its certificate; give --ssl-certfile too")
        return None

    def refuse_passphrase() -> NoReturn:  # OpenSSL would wait for one at the terminal.
        raise SetupError(
            f"The private key in {key or certificate} has a passphrase; "
            "give a copy without one, which `openssl pkey` writes"
        )

    # OpenSSL has one error for both files, so the certificate is first read alone.
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(certificate)
    except ssl.SSLError:
        raise SetupError(f"--ssl-certfile {certificate} holds no certificate in PEM form") from None
    except OSError as error:
        raise SetupError(f"Cannot read --ssl-certfile {certificate}: {error.strerror}") from None

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = "its private key is not that of the first certificate in --ssl-certfile"
        elif error.reason in (None, "PEM_LIB"):
            problem = "it holds no private key in PEM form; give one with --ssl-keyfile"
        else:
            problem = f"OpenSSL refuses the key or its certificate ({error.reason})"
        raise SetupError(f"Cannot serve HTTPS with {key or certificate}: {problem}") from None
    except OSError as error:
        raise SetupError(f"Cannot read --ssl-keyfile {key}: {error.strerror}") from None
    return context
