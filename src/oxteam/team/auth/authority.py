"""The leader's record: its certificate authority, the invites that it gave, and the members that used them."""

import hashlib
import re
import secrets
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from filelock import FileLock

from oxteam import storage, tls
from oxteam.errors import UserError, some
from oxteam.team import INVITE_HOURS
from oxteam.team.install.line import setup_line

REGISTRY_VERSION = 1


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,62}", name):
        raise UserError(f"{name!r} cannot be a machine's name. Use up to 63 letters, digits, dots and dashes.")
    return name


class TeamAuthority:
    """Kept in one private file, which commands may change while the leader runs."""

    def __init__(self) -> None:
        self.folder = storage.state_folder() / "leader"
        self._path = self.folder / "registry.json"

    def exists(self) -> bool:
        return self._path.exists()

    def read(self) -> dict[str, Any]:
        if not self.exists():
            raise UserError("This machine leads no team. Run this on the leader, or start one with `oxteam lead`.")
        return storage.read_json(self._path, REGISTRY_VERSION)

    def open_at(self, host: str, port: int, name: str, installer: str) -> tls.Identity:
        """Record where the leader listens, and its installer's hash, founding the team if need be.

        Returns the leader's own identity.
        """
        if not self.exists():
            ca = tls.Authority.create()
            founded = {"authority": asdict(ca), "identity": asdict(ca.new_identity()), "team": name}
            self._write({"version": REGISTRY_VERSION, **founded, "invites": {}, "members": {}})
        with self._changing() as record:
            record |= {"host": host, "port": port, "name": name, "installer": installer}
        return tls.Identity(**record["identity"])

    def invite(self, hours: float = INVITE_HOURS) -> tls.Invite:
        if not 0 < hours <= 24 * 366:
            raise UserError(f"An invite must last more than no time and at most a year, not {hours} hours.")
        secret = secrets.token_bytes(tls.SECRET_BYTES)
        with self._changing() as record:
            record["invites"] = {key: ends for key, ends in record["invites"].items() if ends > time.time()}
            record["invites"][hashlib.sha256(secret).hexdigest()] = time.time() + 3600 * hours
        return self.invite_with(secret)

    def invite_with(self, secret: bytes) -> tls.Invite:
        record = self.read()
        pin = tls.pin_of(ssl.PEM_cert_to_DER_cert(record["identity"]["certificate"]))
        return tls.Invite(record["host"], record["port"], pin, secret)

    def setup_line(self, invite: str) -> str:
        record = self.read()
        return setup_line(record["host"], record["port"], record.get("installer", ""), invite)

    def check_invite(self, secret: bytes) -> None:
        if self.read()["invites"].get(hashlib.sha256(secret).hexdigest(), 0) < time.time():
            raise UserError("The invite is wrong, has expired or was revoked. Run `oxteam invite` on the leader.")

    def enrol(self, secret: bytes, name: str, public_key: str) -> str:
        """Returns the new member's certificate."""
        with self._changing() as record:
            self.check_invite(secret)
            certificate = tls.Authority(**record["authority"]).issue(public_key)
            member = {"name": check_name(name), "invite": hashlib.sha256(secret).hexdigest(), "revoked": False}
            record["members"][tls.serial_of(certificate)] = member
        return certificate

    def revoke(self, name: str) -> None:
        """Revoke the machine's certificates, and the invites that it used, with which it could enrol again."""
        with self._changing() as record:
            members = [member for member in record["members"].values() if member["name"] == name]
            if not members:
                names = sorted({member["name"] for member in record["members"].values() if not member["revoked"]})
                problem = "is the leader" if name == record["name"] else "is not a member"
                raise UserError(f"{name} {problem}. Those that can be revoked are: {some(names, 30) or 'none'}.")
            for page in ("page", "browser"):
                record.pop(f"{page}_token", None)
            for member in members:
                member["revoked"] = True
                record["invites"].pop(member["invite"], None)

    def page_token(self, page: str = "page") -> str:
        """The secret in the address of "page" (the status page) or "browser". Only a revocation changes it."""
        if (key := f"{page}_token") not in (record := self.read()):
            with self._changing() as record:
                record.setdefault(key, secrets.token_hex(16))
        return str(record[key])

    def revoked(self) -> list[str]:
        return [serial for serial, member in self.read()["members"].items() if member["revoked"]]

    @contextmanager
    def _changing(self) -> Iterator[dict[str, Any]]:
        self.read()
        with FileLock(self.folder / "registry.lock"):
            record = self.read()
            yield record
            self._write(record)

    def _write(self, record: dict[str, Any]) -> None:
        storage.write_json(self._path, record, private=True)
