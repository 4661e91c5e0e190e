"""Certificates, invites, and the check that keeps revoked members out."""

import base64
import datetime
import hashlib
import socket
import ssl
import struct
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from oxteam.errors import UserError

SECRET_BYTES = 16
_PIN_BYTES = 20
_INVITE_PREFIX = "oxteam1"
_INVITE_HEAD = struct.Struct(f">{_PIN_BYTES}s{SECRET_BYTES}sH")
_PEM = serialization.Encoding.PEM


def new_key() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()


def public_part(key: str) -> str:
    return str(_private(key).public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode())


def serial_of(certificate: str) -> str:
    return f"{x509.load_pem_x509_certificate(certificate.encode()).serial_number:x}"


def peer_serial(connection: ssl.SSLSocket | ssl.SSLObject) -> str | None:
    """Of the peer's certificate, if it showed one that was verified."""
    certificate = connection.getpeercert()
    return f"{int(str(certificate['serialNumber']), 16):x}" if certificate else None


def pin_of(der_certificate: bytes) -> bytes:
    return hashlib.sha256(der_certificate).digest()[:_PIN_BYTES]


class PinMismatch(Exception):
    """The server's certificate is not the one that the invite names."""


def connect_pinned(
    host: str,
    port: int,
    pin: bytes,
    timeout: float,
    context: ssl.SSLContext | None = None,
    alpn: Sequence[str] = (),
    dial: Callable[[tuple[str, int], float], socket.socket] = socket.create_connection,
) -> ssl.SSLSocket:
    """A connection on which nothing has been sent yet, to the server whose certificate has `pin`.

    `context` holds the certificate of a client that has one.
    """
    if context is None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the pin is checked instead
    if alpn:
        context.set_alpn_protocols(alpn)
    try:
        connection = context.wrap_socket(dial((host, port), timeout))
    except ssl.SSLCertVerificationError as error:
        raise PinMismatch from error
    if pin_of(connection.getpeercert(binary_form=True) or b"") != pin:
        connection.close()
        raise PinMismatch
    return connection


@dataclass(frozen=True)
class Identity:
    """One member's proof of who it is, as PEM."""

    authority: str
    certificate: str
    key: str = field(repr=False)

    def context(self, server: bool) -> ssl.SSLContext:
        """Both ends show a certificate of the authority. Names are not checked: machines are dialled by address."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.authority)
        if server:
            context.num_tickets = 0
        with tempfile.TemporaryDirectory() as private:  # ssl reads keys from files only
            (both := Path(private, "identity.pem")).write_text(self.key + self.certificate)
            context.load_cert_chain(both)
        return context


@dataclass(frozen=True)
class Authority:
    certificate: str
    key: str = field(repr=False)

    @classmethod
    def create(cls) -> Self:
        key = new_key()
        return cls(_certify(_AUTHORITY_NAME, public_part(key), key, is_authority=True), key)

    def issue(self, public_key: str) -> str:
        # A certificate names nobody, as every port shows it to whoever connects. Its serial number tells whose it is.
        return _certify("oxteam member", public_key, self.key, is_authority=False)

    def new_identity(self) -> Identity:
        key = new_key()
        return Identity(self.certificate, self.issue(public_part(key)), key)


_AUTHORITY_NAME = "oxteam authority"


def _private(key: str) -> Any:
    return serialization.load_pem_private_key(key.encode(), None)


def _certify(subject: str, public_key: str, signing_key: str, is_authority: bool) -> str:
    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    public: Any = serialization.load_pem_public_key(public_key.encode())
    # Valid whatever a desktop's clock says. Membership ends by revocation.
    always = datetime.datetime(2000, 1, 1), datetime.datetime(2100, 1, 1)
    issuer, serial = name(_AUTHORITY_NAME), x509.random_serial_number()
    builder = x509.CertificateBuilder(issuer, name(subject), public, serial, *always)
    builder = builder.add_extension(x509.BasicConstraints(is_authority, None), critical=True)
    return builder.sign(_private(signing_key), hashes.SHA256()).public_bytes(_PEM).decode()


@dataclass(frozen=True)
class Invite:
    """Where a leader is, how to know that it is the right one, and a secret that buys a certificate."""

    host: str
    port: int
    pin: bytes
    secret: bytes = field(repr=False)

    def token(self) -> str:
        """Letters and digits only, so that a double click selects it and no shell or mail program mangles it."""
        body = _INVITE_HEAD.pack(self.pin, self.secret, self.port) + self.host.encode()
        body += zlib.crc32(body).to_bytes(4, "big")
        return _INVITE_PREFIX + base64.b32encode(body).decode().rstrip("=").lower()

    @classmethod
    def find(cls, given: str) -> Self | None:
        """The invite that `given` is, or names a file of. None if it is neither."""
        text = given
        with suppress(OSError, ValueError), Path(given).open("rb") as file:
            text = file.read(4096).decode(errors="ignore").replace("\0", "")  # Windows may have saved it as UTF-16
        _, prefix, letters = "".join(text.split()).lower().rpartition(_INVITE_PREFIX)
        if not prefix or len(letters) < _INVITE_HEAD.size // 2 or "/" in letters:
            return None
        with suppress(ValueError, struct.error):
            body = base64.b32decode(letters.upper() + "=" * (-len(letters) % 8))
            if zlib.crc32(body[:-4]).to_bytes(4, "big") == body[-4:]:
                pin, secret, port = _INVITE_HEAD.unpack(body[: _INVITE_HEAD.size])
                return cls(body[_INVITE_HEAD.size : -4].decode(), port, pin, secret)
        raise UserError(
            "The invite is damaged or cut short. Copy all of it again, or run `oxteam invite` on the leader."
        )


class Guard:
    """Refuses revoked certificates during the handshake, before a byte is read, and cuts their open connections."""

    def __init__(self) -> None:
        self.revoked: frozenset[str] = frozenset()
        self._open: weakref.WeakKeyDictionary[ssl.SSLSocket, str | None] = weakref.WeakKeyDictionary()
        guard = self

        class GuardedSocket(ssl.SSLSocket):
            def do_handshake(self, block: bool = False) -> None:
                super().do_handshake(block)
                guard._open[self] = serial = peer_serial(self)
                if serial in guard.revoked:
                    raise ssl.SSLError(ssl.SSL_ERROR_SSL, "the peer's certificate is revoked")

        self._socket_class = GuardedSocket

    def protect(self, context: ssl.SSLContext) -> ssl.SSLContext:
        context.sslsocket_class = self._socket_class
        return context

    def revoke(self, serials: Iterable[str]) -> None:
        self.revoked |= frozenset(serials)
        for reference in self._open.keyrefs():
            if (connection := reference()) is not None and self._open.get(connection) in self.revoked:
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, which another thread is using
