"""This machine's credentials for a team: enrolling with an invite, storing them, and contacting the leader."""

import itertools
import json
import os
import re
import socket
import ssl
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from oxteam import storage, tls
from oxteam.errors import UserError, some
from oxteam.team.auth import versions
from oxteam.team.auth.authority import check_name
from oxteam.team.auth.enrol_server import LINE_BYTES, NameTaken
from oxteam.team.net import addresses, discovery
from oxteam.timeouts import TIMEOUTS

MEMBERSHIP_VERSION = 1


class LeaderUnreachable(UserError):
    pass


class Seen(NamedTuple):
    """This machine's address: as it knows it, and as the leader sees it. A router between the two may change it."""

    own_host: str
    by_leader: str


@dataclass
class Membership:
    """`host` and `port` are the leader's, and follow it."""

    team: str
    name: str
    host: str
    port: int
    pin: str
    identity: tls.Identity

    def __post_init__(self) -> None:
        self._interface: str | None = None  # through which the leader was last reached

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        known = {key: value for key, value in stored.items() if key != "version"}
        known["identity"] = tls.Identity(**stored["identity"])
        return cls(**known)

    def save(self) -> None:
        content = {"version": MEMBERSHIP_VERSION, **asdict(self)}
        path = _file(self.pin, self.name)
        with FileLock(storage.private_folder(path.parent) / ".saving", mode=0o600):
            storage.write_json(path, content, private=True)

    def leader(self) -> tuple[str, int]:
        return self.host, self.port

    def greet(self, to_work: bool = False) -> Seen:
        """Contact the enrolment server, wherever it now is, and store its address."""
        request, context = {"name": self.name, "to_work": to_work}, self.identity.context(server=False)
        places = _places(self.pin, self.leader(), self._interface)
        answer, own_host, (self.host, self.port) = _find_and_ask(places, self.pin, context, request)
        self._interface = addresses.interface_of(own_host)
        if any(each.leader() != self.leader() for each in stored() if (each.pin, each.name) == (self.pin, self.name)):
            with suppress(UserError, OSError):  # a full disk need not stop the work
                self.save()
        return Seen(own_host, answer["host"])


def machine_name() -> str:
    return re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0]).strip("-")[:50] or "machine"


def stored() -> list[Membership]:
    """The most recently used first."""
    files = sorted(storage.state_folder().glob("teams/*/*.json"), key=lambda file: -file.stat().st_mtime)
    return [Membership.from_json(storage.read_json(file, MEMBERSHIP_VERSION)) for file in files]


def is_known() -> bool:
    return bool(os.environ.get("OXTEAM_TEAM") or stored())


def for_driver(team: str | None) -> Membership:
    """A membership of `team` that the leader accepts: one that this machine has, or else a new one."""
    invite, known = _resolve(team or os.environ.get("OXTEAM_TEAM"))
    for membership in known:
        try:
            membership.greet()
            return membership
        except UserError as error:
            if isinstance(error, LeaderUnreachable) or (invite is None and membership is known[-1]):
                raise
    assert invite is not None
    for name in _names(None):
        with suppress(NameTaken):
            return _enrol(invite, name)
    raise AssertionError


def for_worker(team: str, wanted_name: str | None, cleanup: ExitStack) -> Membership:
    """As `for_driver`, under a name that no other worker has. `cleanup` holds this machine's lock on the name."""
    invite, known = _resolve(team)
    if wanted_name is None and invite is None:
        wanted_name = known[0].name
    for name in _names(wanted_name):
        with ExitStack() as attempt:
            try:
                lock_name(invite.pin.hex() if invite else known[0].pin, name, attempt)
                membership = _rejoin_or_enrol(name, known, invite)
            except NameTaken:
                if wanted_name:
                    raise
                continue
            cleanup.push(attempt.pop_all())
            return membership
    raise AssertionError


def lock_name(pin: str, name: str, cleanup: ExitStack) -> None:
    lock = FileLock(storage.private_folder(_file(pin, name).parent) / f"{name}.lock", mode=0o600, thread_local=False)
    try:
        cleanup.enter_context(lock.acquire(blocking=False))
    except Timeout:
        raise NameTaken(f"{name} is already at work on this machine. Stop it, or choose another --name.") from None


def _rejoin_or_enrol(name: str, known: list[Membership], invite: tls.Invite | None) -> Membership:
    if membership := next((membership for membership in known if membership.name == name), None):
        try:
            membership.greet(to_work=True)
            membership.save()
            return membership
        except UserError as error:
            if isinstance(error, LeaderUnreachable | NameTaken) or invite is None:
                raise
    if invite is None:
        raise UserError(f"This machine has not joined as {name}. Give an invite: run `oxteam invite` on the leader.")
    return _enrol(invite, name)


def _resolve(team: str | None) -> tuple[tls.Invite | None, list[Membership]]:
    """The invite, if `team` is one, and this machine's memberships of that team."""
    every = stored()
    if team and (invite := tls.Invite.find(team)):
        same_team = (membership for membership in every if membership.pin == invite.pin.hex())
        return invite, [replace(membership, host=invite.host, port=invite.port) for membership in same_team]
    chosen = [membership for membership in every if team in (None, "", membership.team)]
    names = sorted({membership.team for membership in every})
    if not chosen:
        known = f"This machine is in: {some(names)}." if names else "This machine has joined no team."
        problem = f"{team!r} is not an invite, a file that holds one, or a known team. " if team else ""
        raise UserError(f"{problem}{known} Start one with `oxteam lead`, or give an invite from its leader.")
    if len({membership.pin for membership in chosen}) > 1:
        raise UserError(f"This machine is in several teams ({some(names)}). Give --team with a name or an invite.")
    return None, chosen


def _names(wanted: str | None) -> Iterator[str]:
    base = check_name(wanted or machine_name())
    return itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))


def _enrol(invite: tls.Invite, name: str) -> Membership:
    key = tls.new_key()
    request = {"name": name, "secret": invite.secret.hex(), "public_key": tls.public_part(key)}
    pin = invite.pin.hex()
    answer, _, place = _find_and_ask(_places(pin, (invite.host, invite.port)), pin, None, request)
    identity = tls.Identity(answer["authority"], answer["certificate"], key)
    membership = Membership(answer["team"], name, *place, pin, identity)
    membership.save()
    return membership


def _places(pin: str, last: tuple[str, int], interface: str | None = None) -> Iterator[tuple[str, int]]:
    """Where the leader may be. Another process may have stored its new address, or been given it in an invite."""
    yield last
    yield from (each.leader() for each in stored() if each.pin == pin)
    yield from discovery.search(pin, addresses.on_the_network_of(last[0], interface))


def _find_and_ask(
    places: Iterable[tuple[str, int]], pin: str, context: ssl.SSLContext | None, request: dict[str, Any]
) -> tuple[Any, str, tuple[str, int]]:
    """The answer, this machine's address, and the leader's."""
    failures: dict[tuple[str, int], UserError] = {}
    for place in (each for each in places if each not in failures):
        try:
            answer, own_host = _ask_leader(*place, pin, context, request)
        except UserError as error:
            failures[place] = error
            continue
        if "refusal" in answer:
            raise (NameTaken if answer["name_taken"] else UserError)(answer["refusal"])
        return answer, own_host, place
    raise next(iter(failures.values()))


def _ask_leader(
    host: str, port: int, pin: str, context: ssl.SSLContext | None, request: dict[str, Any]
) -> tuple[Any, str]:
    try:
        with tls.connect_pinned(host, port, bytes.fromhex(pin), TIMEOUTS.enrolment, context) as connection:
            connection.sendall(json.dumps(request | {"versions": versions.installed()}).encode() + b"\n")
            with connection.makefile("rb") as answers:
                return json.loads(answers.readline(LINE_BYTES)), connection.getsockname()[0]
    except tls.PinMismatch as error:
        problem = f"The machine at {host}:{port} is not the leader that gave this invite."
        raise UserError(f"{problem} Ask the leader for a new one.") from error
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "no answer"
        raise LeaderUnreachable(
            f"Cannot reach the leader at {host}:{port} ({reason}). Check that `oxteam lead` is running there, that "
            f"both machines are on one network, and that the leader's firewall admits TCP port {port}. If the leader "
            "has several addresses, give it --host. If its address has changed, give a new invite here."
            + f" {addresses.LOCAL_NETWORK_ON_A_MAC}"
            * (sys.platform == "darwin")
        ) from error


def _file(pin: str, name: str) -> Path:
    return storage.state_folder() / "teams" / pin[:16] / f"{name}.json"
