"""How a higher layer adds a web page to the leader, for clients that are not members: the browsers' gateway."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from cryptography import x509

from oxteam.errors import UserError
from oxteam.team.net.rpc import Service

BROWSERS = "oxteam.kernels.browser.gateway:Gateway"


class PagePlugin(Protocol):
    package: str  # that has its page's files
    services: Mapping[str, Service]  # for members
    handlers: Mapping[str, tuple[Any, dict[str, Any]]]  # Tornado's, by their names after the token
    settings: Mapping[str, Any]

    def list_clients(self) -> list[dict[str, Any]]: ...  # for the status page


def own_certificate(certificate: Path, key: Path | None) -> tuple[ssl.SSLContext, str | None]:
    """A context that shows the user's certificate, and the host name that it is for, if it has a plain one."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
        extensions = x509.load_pem_x509_certificate(certificate.read_bytes()).extensions
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot use the certificate {certificate} with the key {key or 'in it'} ({error}). "
            "Both must be PEM files, and the key must be that certificate's and have no password."
        ) from error
    others = (e.value for e in extensions if isinstance(e.value, x509.SubjectAlternativeName))
    names = (name for other in others for name in other.get_values_for_type(x509.DNSName))
    return context, next((name for name in names if "*" not in name), None)
