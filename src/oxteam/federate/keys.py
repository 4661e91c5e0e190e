"""A party's keys, all derived from one secret, so that it answers the same after a restart."""

import hashlib
import hmac
import os
from collections.abc import Iterable

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV

from oxteam.federate.net.wire import Array, Malformed

POINT_BYTES, TAG_BYTES = 32, 12
_NONCE_BYTES = 12


def derive(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, purpose.encode(), "sha256")


def random_words(key: bytes, length: int) -> Array:
    """AES in counter mode, as 64-bit words."""
    return np.frombuffer(Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(8 * length)), "<u8")


def encrypt_name(key: bytes, column: str, name: str) -> str:
    """The same at every holder of `key`, so that the coordinator can join their lists, though not read them."""
    content = name.encode(errors="replace") + b"\1"
    return AESSIV(key).encrypt(content.ljust(-(-len(content) // 32) * 32, b"\0"), [column.encode()]).hex()


def decrypt_name(key: bytes, column: str, token: str) -> str:
    try:
        return AESSIV(key).decrypt(bytes.fromhex(token), [column.encode()]).rstrip(b"\0")[:-1].decode()
    except (InvalidTag, ValueError) as error:
        raise Malformed("a category was altered") from error


class KeyPair:
    def __init__(self, seed: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(derive(seed, "X25519"))
        self.public = self._private.public_key().public_bytes_raw().hex()

    def agree(self, public: str) -> bytes:
        return self._private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))

    def seal(self, public: str, content: bytes) -> str:
        """For one other party. The coordinator passes it on, and cannot read it."""
        nonce = os.urandom(_NONCE_BYTES)
        return (nonce + self._cipher(public).encrypt(nonce, content, None)).hex()

    def unseal(self, public: str, sealed: str) -> bytes:
        content = bytes.fromhex(sealed)
        try:
            return self._cipher(public).decrypt(content[:_NONCE_BYTES], content[_NONCE_BYTES:], None)
        except InvalidTag as error:
            raise Malformed("what another party sealed was altered") from error

    def blind(self, ids: Iterable[str], salt: str) -> Array:
        """The first half of Diffie-Hellman set intersection: each id's hash, times this key."""
        return _rows(self._times(hashlib.sha256(f"{salt}{one}".encode()).digest() for one in ids), POINT_BYTES)

    def blind_again(self, points: Array) -> Array:
        """The second half. The two keys commute, so an id that both parties hold gives the same tag at both."""
        products = self._times(map(bytes, points))
        return _rows((hashlib.sha256(product).digest()[:TAG_BYTES] for product in products), TAG_BYTES)

    def _cipher(self, public: str) -> AESGCM:
        return AESGCM(derive(self.agree(public), "seal"))

    def _times(self, points: Iterable[bytes]) -> Iterable[bytes]:
        return map(self._private.exchange, map(X25519PublicKey.from_public_bytes, points))


def _rows(items: Iterable[bytes], width: int) -> Array:
    return np.frombuffer(b"".join(items), np.uint8).reshape(-1, width)
