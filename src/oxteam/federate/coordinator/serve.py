"""`serve`: the listener, the invites, and the folder that lets a coordinator resume."""

import os
import re
import ssl
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from oxteam import storage, tls
from oxteam.errors import UserError
from oxteam.federate.coordinator.describing import DescribingRun
from oxteam.federate.coordinator.scoring import ScoringRun, load_plan, parties_needed
from oxteam.federate.coordinator.training import CHECKPOINT, PLAN, RESULT, TrainingRun
from oxteam.federate.job import NEWEST_VERSION, PROTOCOL, FederationJob, StrPath
from oxteam.federate.net import status_printer
from oxteam.federate.net.server import FederationServer
from oxteam.team.net.addresses import own_addresses

DEFAULT_PORT = 7400
IDENTITY = "federation.json"


class Coordinator(AbstractContextManager["Coordinator"]):
    """It listens from the moment it is made. `invites` has each party's; `wait` does the work."""

    def __init__(
        self, server: FederationServer, work: TrainingRun | ScoringRun | DescribingRun, invites: dict[str, str]
    ) -> None:
        self._server, self._work, self.invites = server, work, invites

    def wait(self) -> dict[str, Any]:
        """Train or score to the end, and return the result."""
        try:
            return self._work.run()
        except UserError as error:
            self._server.close(str(error))
            raise
        finally:
            self.close()

    def close(self) -> None:
        """Stop listening. Parties that are not done keep dialling for a while, in case the run is resumed."""
        self._server.close(None)

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve(
    parties: Sequence[str] = (),
    *,
    out: StrPath | None = None,
    resume: bool = False,
    predict: StrPath | None = None,
    listen: str | None = None,
    advertise: str | None = None,
    timeout: float | None = None,
    progress: bool = True,
    **settings: Any,
) -> Coordinator:
    """Coordinate the training of `parties` into `out`, or with `predict` and `to`, the scoring of new rows."""
    if (out is None) == (predict is None) or bool(settings.get("to")) != (predict is not None):
        raise UserError("Give either --out RUN, to train, or --predict RUN with --to PARTY, to score new rows.")
    folder = Path(out or predict or ".")
    if predict is not None:
        job, identity = _scoring_job(folder, parties, settings)
    else:
        job, identity = _training_job(folder, parties, settings, resume)
    host, port = _host_and_port(listen or identity.get("listen") or own_addresses()[0], DEFAULT_PORT)
    advertise = advertise or identity.get("advertise")
    if host in ("0.0.0.0", "::") and not advertise:
        raise UserError(f"Parties cannot dial {host}. Give --advertise, with the name or address that they reach.")
    secrets = identity["secrets"]
    server = FederationServer(secrets, status_printer(progress), timeout)
    work = (ScoringRun if job.to else DescribingRun if job.describe else TrainingRun)(server, job, folder)
    authority = tls.Authority(**identity["authority"])
    terms = {"protocol": PROTOCOL, "federation": identity["federation"], "job": asdict(job)}
    port = server.listen(host, port, authority, terms)
    try:
        pin = tls.pin_of(ssl.PEM_cert_to_DER_cert(authority.certificate))
        dialled = _host_and_port(advertise or f"[{host}]", port)
        invites = {name: tls.Invite(*dialled, pin, bytes.fromhex(secret)).token() for name, secret in secrets.items()}
        if not (job.to or job.describe):
            where = {
                "version": NEWEST_VERSION,
                "listen": f"[{host}]:{port}",
                "advertise": advertise,
                "job": asdict(job),
            }
            storage.write_json(folder / IDENTITY, identity | where, private=True)
    except BaseException:
        server.close(None)
        raise
    return Coordinator(server, work, invites)


def _new_identity(federation: str, job: FederationJob) -> dict[str, Any]:
    secrets = {name: os.urandom(tls.SECRET_BYTES).hex() for name in job.parties}
    authority = asdict(tls.Authority.create())
    return {"federation": federation, "authority": authority, "secrets": secrets}


def _training_job(
    out: Path, parties: Sequence[str], settings: dict[str, Any], resume: bool
) -> tuple[FederationJob, dict[str, Any]]:
    if resume and (out / IDENTITY).exists():
        identity = storage.read_json(out / IDENTITY, NEWEST_VERSION)
        given = {name: value for name, value in (settings | {"parties": parties or None}).items() if value is not None}
        stored, job = asdict(FederationJob.stored(identity["job"])), FederationJob.stored(identity["job"], **given)
        for name, value in asdict(job).items():
            if value != stored[name] and (out / PLAN).exists():
                flag = name.replace("_", "-")
                raise UserError(f"{out} began with {flag} {stored[name]}, not {value}. Resume with the same.")
        if job.parties == stored["parties"]:
            return job, identity
    elif any((out / name).exists() for name in (PLAN, CHECKPOINT, RESULT)):
        raise UserError(f"{out} holds a run already. Give --resume to go on with it, or another --out.")
    job = FederationJob.of(parties=parties, **settings)
    return job, _new_identity(os.urandom(8).hex(), job)


def _scoring_job(run: Path, parties: Sequence[str], settings: dict[str, Any]) -> tuple[FederationJob, dict[str, Any]]:
    plan, trained = load_plan(run), storage.read_json(run / IDENTITY, NEWEST_VERSION)
    if others := [name for name, value in settings.items() if name != "to" and value is not None]:
        raise UserError(f"Scoring takes its settings from {run}. Leave out --{others[0].replace('_', '-')}.")
    job = FederationJob.stored(trained["job"], to=settings["to"])
    if strangers := set(parties) - set(job.parties):
        raise UserError(f"{min(strangers)} took no part in {run}, whose parties are {', '.join(job.parties)}.")
    named = [name for name in job.parties if name in (*parties, *job.to)]
    present = named if parties else parties_needed(plan, list(job.to))
    job = replace(job, parties=tuple(present), quorum=None, secure_aggregation=False)
    return job, _new_identity(trained["federation"], job)


def _host_and_port(given: str, port: int) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([\w:.-]+)\]|([\w.-]+))(?::(\d{1,5}))?", given)
    if not found or int(found[3] or 0) > 65535:
        raise UserError(f"{given!r} is not an address. Give HOST or HOST:PORT, with an IPv6 address in brackets.")
    return found[1] or found[2], port if found[3] is None else int(found[3])
