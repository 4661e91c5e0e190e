"""`join`: read the job, approve it, and answer requests until the end, dialling again when the line drops."""

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from oxteam import tls
from oxteam.errors import UserError
from oxteam.federate.job import PROTOCOL, Job
from oxteam.federate.net import address, printable, teller
from oxteam.federate.net.client import Line, Unreachable, read_invite
from oxteam.federate.net.wire import Malformed, Message
from oxteam.federate.party.disclosure import disclose
from oxteam.federate.party.folder import LOG, PREDICTIONS, Folder
from oxteam.federate.party.options import Party, Refusal, as_party
from oxteam.federate.party.own_model import OwnTrainer
from oxteam.federate.party.participant import Member
from oxteam.federate.party.scoring import Scorer
from oxteam.federate.party.table_party import Site, Terms
from oxteam.federate.party.training import TableTrainer

Place = str | os.PathLike[str]


class Stopped(UserError):
    """The coordinator ended the run."""


def dry_run(invite: Place, data: Any, *, timeout: float = 10) -> dict[str, str]:
    """What joining would send and to whom, as `statement`, and the `hash` to approve. Nothing of the data is sent."""
    dialler = _Dialler(read_invite(os.fspath(invite)), timeout, lambda _: None)
    line, terms = dialler.dial()
    line.close()
    party = as_party(data)
    site = Site(party, terms, bytes(32)) if isinstance(party, Party) else OwnTrainer(party, terms, bytes(32))
    statement, digest = _disclose(terms, site, dialler.address)
    return {"statement": statement, "hash": digest}


def join(
    invite: Place,
    data: Any,
    *,
    approve: str | bool | Callable[[str], bool] = False,
    run: Place | None = None,
    out: Place | None = None,
    log: bool = False,
    timeout: float = 600,
    progress: bool = True,
) -> dict[str, Any]:
    """Take part in a federation with `data`: a `Party`, what that takes, or an `OwnModel`. Returns its result.

    `approve` is the hash from `dry_run`, True for any job, or a function that is shown the statement.
    """
    say = teller(progress)
    party, dialler = as_party(data), _Dialler(read_invite(os.fspath(invite)), timeout, say)
    line, terms = dialler.dial()
    path = Path(terms.name + "-federated" if run is None else run)
    with closing(line):
        worker: Member | Scorer
        site: Site | OwnTrainer
        if terms.job.to and isinstance(party, Party):
            site = worker = Scorer(party, terms, path, path / PREDICTIONS if out is None else Path(out))
        else:
            folder = Folder(path, terms.federation, terms.name)
            trainer = (
                TableTrainer(party, terms, folder)
                if isinstance(party, Party)
                else OwnTrainer(party, terms, folder.secret)
            )
            site, worker = trainer, Member(trainer, terms, folder, say)
        _require_approval(approve, *_disclose(terms, site, dialler.address))
        try:
            while not _converse(line, worker, path / LOG if log else None):
                say("The line to the coordinator dropped.")
                worker.save()
                time.sleep(0.1)
                line, again = dialler.dial()
                if again != terms:
                    raise UserError("The coordinator came back with another job. Join again to approve it.")
        finally:
            line.close()
            worker.save()
    assert worker.result is not None
    return worker.result


def _disclose(terms: Terms, site: Site | OwnTrainer, coordinator: str) -> tuple[str, str]:
    return disclose(terms, site.offer(), coordinator, site.shared_names() if isinstance(site, OwnTrainer) else [])


def _require_approval(approve: str | bool | Callable[[str], bool], statement: str, digest: str) -> None:
    if isinstance(approve, str):
        if approve.strip().lower() != digest:
            raise UserError("The job, or this party's settings, are not those that were approved. See --dry-run.")
    elif not (approve(statement) if callable(approve) else approve):
        raise UserError(
            f"The job is not approved, so nothing was sent. Read it with --dry-run, then give --approve {digest}; "
            "or give --yes to approve it unread."
        )


def _converse(line: Line, worker: Member | Scorer, log: Path | None) -> bool:
    """Whether the work was finished before the line dropped."""
    hello, handlers = worker.greet()
    requests = line.requests()
    line.send(hello, log)
    try:
        try:
            for request in requests:
                if request.kind == "stop":
                    raise Stopped(f"The coordinator ended the run. {printable(request.get('reason', str))}")
                if request.kind not in handlers:
                    raise Malformed(f"{request.kind[:40]!r} is no part of this job")
                if reply := handlers[request.kind](request):
                    line.send(reply, log)
                if worker.result is not None:
                    break
        except Malformed as error:
            raise Refusal(f"It refused a request of the coordinator: {error}.") from error
    except Unreachable:
        line.close()
        return False
    except Refusal as refusal:
        line.send(Message("refusal", {"reason": refusal.public}), log)
        line.hang_up(requests)
        raise
    line.hang_up(requests)
    return True


class _Dialler:
    def __init__(self, invite: tls.Invite, timeout: float, say: Callable[[str], None]) -> None:
        self._invite, self._timeout, self._say = invite, timeout, say
        self.address = address(invite.host, invite.port)

    def dial(self) -> tuple[Line, Terms]:
        began, pause, told = time.monotonic(), 0.05, False
        while True:
            try:
                return self._attempt()
            except Unreachable as error:
                if time.monotonic() - began > self._timeout:
                    raise UserError(
                        f"The coordinator at {self.address} does not answer ({error}). Check that it runs, and that "
                        "this machine may reach that port. Then join again."
                    ) from error
                if not told:
                    self._say(f"Waiting for the coordinator at {self.address}.")
            time.sleep(pause)
            pause, told = min(pause * 1.5, 2), True

    def _attempt(self) -> tuple[Line, Terms]:
        line = Line(self._invite)
        try:
            with suppress(Malformed, TypeError):
                told = line.terms()
                if told.get("protocol", int) == PROTOCOL:
                    job = Job.of(**told.get("job", dict))
                    if (name := told.get("name", str)) in job.parties:
                        return line, Terms(told.get("federation", str), name, job)
            raise UserError("The coordinator speaks another version of the protocol. Install the same oxteam as it.")
        except BaseException:
            line.close()
            raise
