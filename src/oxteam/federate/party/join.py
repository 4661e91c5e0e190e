"""`join`: read the job, approve it, and answer requests until the end, reconnecting when the connection drops."""

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from oxteam import storage, tls
from oxteam.errors import UserError
from oxteam.federate.job import PROTOCOL, FederationJob, StrPath
from oxteam.federate.net import address, printable, status_printer
from oxteam.federate.net.client import CoordinatorUnreachable, FederationClient, read_invite
from oxteam.federate.net.wire import Malformed, Message
from oxteam.federate.party.describing import TableDescriber
from oxteam.federate.party.disclosure import disclose
from oxteam.federate.party.folder import LOG, PREDICTIONS, PartyFolder, trained_encoding
from oxteam.federate.party.options import Party, Refusal, as_party
from oxteam.federate.party.own_model import OwnTrainer
from oxteam.federate.party.participant import Participant
from oxteam.federate.party.readings import describe_readings
from oxteam.federate.party.scoring import TableScorer
from oxteam.federate.party.table_party import TableParty, Terms
from oxteam.federate.party.training import TableTrainer
from oxteam.report.progress import say

_READINGS_SHOWN = 100

Handler = Participant | TableScorer | TableDescriber


def dry_run(
    invite: StrPath, data: Any, *, timeout: float = 10, encoding: str | None = None, proxy: str | None = None
) -> dict[str, str]:
    """What joining would send and to whom, as `statement`, and the `hash` to approve. Nothing of the data is sent."""
    invitation = read_invite(os.fspath(invite))
    client, terms = _connect(invitation, proxy, timeout, lambda _: None)
    client.close()
    party = as_party(data, encoding=encoding)
    own = TableParty(party, terms, bytes(32)) if isinstance(party, Party) else OwnTrainer(party, terms, bytes(32))
    statement, digest = _disclose(terms, own, invitation)
    return {"statement": statement, "hash": digest}


def join(
    invite: StrPath,
    data: Any,
    *,
    approve: str | bool | Callable[[str], bool] = False,
    run: StrPath | None = None,
    out: StrPath | None = None,
    log: bool = False,
    timeout: float = 600,
    progress: bool | Literal["readings"] = True,
    encoding: str | None = None,
    proxy: str | None = None,
) -> dict[str, Any]:
    """Take part in a federation with `data`: a `Party`, what that takes, or an `OwnModel`. Returns its result.

    `approve` is the hash from `dry_run`, True for any job, or a function that is shown the statement.
    With `progress="readings"`, it says only how its table was read.
    """
    status = status_printer(progress and progress != "readings")
    party, invitation = as_party(data, encoding=encoding), read_invite(os.fspath(invite))
    client, terms = _connect(invitation, proxy, timeout, status)
    path = Path(terms.name + "-federated" if run is None else run)
    with closing(client):
        handler: Handler
        own: TableParty | OwnTrainer
        if terms.job.to and isinstance(party, Party):
            out = path / PREDICTIONS if out is None else Path(out)
            own = handler = TableScorer(_with_trained_encoding(party, path), terms, path, out)
        elif terms.job.describe and isinstance(party, Party):
            own = handler = TableDescriber(party, terms, storage.private_folder(path))
        else:
            folder = PartyFolder(path, terms.federation, terms.name)
            trainer = (
                TableTrainer(_with_trained_encoding(party, path), terms, folder)
                if isinstance(party, Party)
                else OwnTrainer(party, terms, folder.secret)
            )
            own, handler = trainer, Participant(trainer, terms, folder, status)
        _require_approval(approve, *_disclose(terms, own, invitation))
        if progress and (readings := _readings(own)):
            shown = readings[:_READINGS_SHOWN] + ["and more, which --dry-run lists"] * bool(readings[_READINGS_SHOWN:])
            say("\n".join(printable(f"{terms.name}: {line}") for line in shown))
        try:
            while not _answer_requests(client, handler, path / LOG if log else None):
                status("The line to the coordinator dropped.")
                handler.save()
                time.sleep(0.1)
                client, again = _connect(invitation, proxy, timeout, status)
                if again != terms:
                    raise UserError("The coordinator came back with another job. Join again to approve it.")
        finally:
            client.close()
            handler.save()
    assert handler.result is not None
    return handler.result


def _with_trained_encoding(party: Party, run: Path) -> Party:
    """Read otherwise, the table's categories would silently differ from those that the model knows."""
    if party.encoding or not party.has_file or not (encoding := trained_encoding(run)):
        return party
    say(f"{party.data} is read with --encoding {encoding}, as in training, unless it is Unicode.")
    return replace(party, encoding=encoding)


def _disclose(terms: Terms, own: TableParty | OwnTrainer, invite: tls.Invite) -> tuple[str, str]:
    parameters = own.shared_names() if isinstance(own, OwnTrainer) else []
    return disclose(terms, own.info(), address(invite.host, invite.port), parameters, _readings(own))


def _readings(own: TableParty | OwnTrainer) -> list[str]:
    if isinstance(own, TableTrainer):
        return own.readings
    return [] if isinstance(own, OwnTrainer) or own.job.to else describe_readings(own.dataset)


def _require_approval(approve: str | bool | Callable[[str], bool], statement: str, digest: str) -> None:
    if isinstance(approve, str):
        if approve.strip().lower() != digest:
            raise UserError("The job, or this party's settings, are not those that were approved. See --dry-run.")
    elif not (approve(statement) if callable(approve) else approve):
        raise UserError(
            f"The job is not approved, so nothing was sent. Read it with --dry-run, then give --approve {digest}; "
            "or give --yes to approve it unread."
        )


def _answer_requests(client: FederationClient, handler: Handler, log: Path | None) -> bool:
    """Returns whether the work was finished before the connection dropped."""
    hello, handlers = handler.start_session()
    requests = client.requests()
    client.send(hello, log)
    try:
        try:
            for request in requests:
                if request.kind == "stop":
                    raise UserError(f"The coordinator ended the run. {printable(request.get('reason', str))}")
                if request.kind not in handlers:
                    raise Malformed(f"{request.kind[:40]!r} is no part of this job")
                if reply := handlers[request.kind](request):
                    client.send(reply, log)
                if handler.result is not None:
                    break
        except Malformed as error:
            raise Refusal(f"It refused a request of the coordinator: {error}.") from error
    except CoordinatorUnreachable:
        client.close()
        return False
    except Refusal as refusal:
        client.send(Message("refusal", {"reason": refusal.public}), log)
        client.finish_sending(requests)
        raise
    client.finish_sending(requests)
    return True


def _connect(
    invite: tls.Invite, proxy: str | None, timeout: float, status: Callable[[str], None]
) -> tuple[FederationClient, Terms]:
    where = address(invite.host, invite.port)
    began, pause, announced = time.monotonic(), 0.05, False
    while True:
        try:
            client = FederationClient(invite, proxy)
            return client, _read_terms(client)
        except CoordinatorUnreachable as error:
            if time.monotonic() - began > timeout:
                raise UserError(
                    f"The coordinator at {where} does not answer ({error}). Check that it runs, and that "
                    "this machine may reach that port, if need be by --proxy. Then join again."
                ) from error
            if not announced:
                status(f"Waiting for the coordinator at {where}.")
        time.sleep(pause)
        pause, announced = min(pause * 1.5, 2), True


def _read_terms(client: FederationClient) -> Terms:
    """Closes `client` if it fails."""
    try:
        with suppress(Malformed, TypeError):
            announced = client.terms()
            if announced.get("protocol", int) == PROTOCOL:
                job = FederationJob.of(**announced.get("job", dict))
                if (name := announced.get("name", str)) in job.parties:
                    return Terms(announced.get("federation", str), name, job)
        raise UserError("The coordinator speaks another version of the protocol. Install the same oxteam as it.")
    except BaseException:
        client.close()
        raise
