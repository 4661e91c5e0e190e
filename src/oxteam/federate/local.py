"""`run` and `predict`: a coordinator and all its parties on this machine, over the real protocol on loopback."""

import csv
import io
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.federate.coordinator.plan import FederationPlan
from oxteam.federate.coordinator.scoring import load_plan, parties_needed
from oxteam.federate.coordinator.serve import Coordinator, serve
from oxteam.federate.job import FORMAT_VERSION, StrPath, party_name
from oxteam.federate.party.folder import RESULT, trained_encoding
from oxteam.federate.party.options import Party, as_party
from oxteam.report.progress import say
from oxteam.tables.encoding import DEFAULT_ENCODING

Data = Mapping[str, Any] | Sequence[Any]
PARTIES = "parties"  # holds a folder for each party
_LOOPBACK = "127.0.0.1:0"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def run(
    data: Data,
    *,
    out: StrPath,
    resume: bool = False,
    label_epsilon: float | str | None = None,
    log: bool = False,
    progress: bool = True,
    encoding: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train on `data`, a name to each party's `Party` or table, or a list of paths. Returns the result."""
    parties = _named(data, label_epsilon=label_epsilon, encoding=encoding)
    folders = {name: Path(out, PARTIES, name) for name in parties}
    with serve(list(parties), out=out, resume=resume, listen=_LOOPBACK, progress=progress, **settings) as coordinator:
        finished = resume and all((folder / RESULT).exists() for folder in folders.values())
        options = {name: {"run": folders[name], "log": log, "progress": progress and "readings"} for name in parties}
        result = _run_parties(coordinator, {} if finished else parties, options)
    # A party that protects its labels reports only estimates to the coordinator, so take its own figures.
    present = (name for name in parties if name not in result["absent"])
    own = [storage.read_json(folders[name] / RESULT, FORMAT_VERSION) for name in present]
    figures = [entry for one in own for entry in one["figures"] if entry["party"] == one["party"]]
    warnings = dict.fromkeys(warning for one in (result, *own) for warning in one.get("warnings", ()))
    return result | {"figures": figures, "warnings": [*warnings]}


def describe(
    data: Data, *, out: StrPath, log: bool = False, progress: bool = True, encoding: str | None = None, **settings: Any
) -> dict[str, Any]:
    """Summarise each column of `data`, by party and pooled, into description.csv in the folder `out`."""
    parties = _named(data, encoding=encoding)
    with serve(list(parties), out=out, describe=True, listen=_LOOPBACK, progress=progress, **settings) as coordinator:
        shown = {"log": log, "progress": progress and "readings"}
        return _run_parties(
            coordinator, parties, {name: {"run": Path(out, PARTIES, name), **shown} for name in parties}
        )


def predict(
    run: StrPath,
    data: Data,
    *,
    out: StrPath,
    to: str | None = None,
    log: bool = False,
    progress: bool = True,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Score the rows of the label owners among `data`, or those of `to`, into the CSV file `out`."""
    plan = load_plan(Path(run))
    parties = _match_to_trained_parties(_named(data, encoding=encoding), plan, Path(run))
    receivers = [to] if to else [name for name in parties if name in plan.summary["owners"]] or [next(iter(parties))]
    if to and to not in parties:
        raise UserError(f"--to names {to}, which has no file here.")
    if any(one.has_file and Path(one.data).resolve() == Path(out).resolve() for one in parties.values()):
        raise UserError(f"{out} is one of the tables to score. Give another --out.")
    parties = {name: parties[name] for name in parties_needed(plan, receivers) if name in parties}
    with (
        tempfile.TemporaryDirectory() as scratch,
        serve(list(parties), predict=run, to=receivers, listen=_LOOPBACK, progress=progress) as coordinator,
    ):
        options = {
            name: {"run": Path(run, PARTIES, name), "out": Path(scratch, name), "log": log, "progress": False}
            for name in parties
        }
        result = _run_parties(coordinator, parties, options)
        texts = [Path(scratch, name).read_bytes().decode() for name in receivers]
    storage.write_text(Path(out), texts[0] if len(texts) == 1 else _merged(texts, bool(result["matches"])))
    return result


def _named(data: Data, **defaults: Any) -> dict[str, Any]:
    if isinstance(data, str | os.PathLike):
        data = [data]
    if not isinstance(data, Mapping):
        stems = [party_name(path) for path in data]
        if len(set(stems)) < len(stems):
            raise UserError("Two files have the same name. Name their parties, as in NAME=FILE.")
        data = dict(zip(stems, data, strict=True))
    return {name: as_party(one, **defaults) for name, one in data.items()}


def _match_to_trained_parties(parties: dict[str, Party], plan: FederationPlan, run: Path) -> dict[str, Party]:
    """A table with a name that no party had goes to the party whose columns it has."""
    found = {name: party for name, party in parties.items() if name in plan.setup_messages}
    for name, party in parties.items():
        if name in plan.setup_messages:
            continue
        from oxteam.federate.party.dataset import open_table

        unclaimed = [one for one in plan.setup_messages if one not in found]
        trained = (trained_encoding(run / PARTIES / one) for one in unclaimed)
        encoding = party.encoding or next(filter(None, trained), None)
        table = open_table(replace(party, encoding=encoding))
        held = {one: [block for block in plan.blocks if one in block.holders] for one in unclaimed}
        titles, is_sparse = table.columns.keys(), table.sparse is not None
        in_table = [block for block in plan.blocks if block.columns.keys() <= titles and bool(block.spans) == is_sparse]
        fits = [one for one, blocks in held.items() if blocks and all(block in in_table for block in blocks)]
        if not fits or any(held[one] != held[fits[0]] for one in fits):
            names = ", ".join(plan.setup_messages)
            raise UserError(
                f"Cannot tell whose table {name} is. Give it as NAME=FILE; the parties of {run} are {names}."
            )
        # Where the reader took its default, it has said so already. Naming it keeps the party from saying so again.
        found[fits[0]] = party if encoding else replace(party, encoding=DEFAULT_ENCODING)
    return found


def _merged(texts: list[str], same_people: bool) -> str:
    """Several receivers' predictions as one table. A row that more than one of them has is kept once."""
    merged, seen = io.StringIO(), set[str]()
    for at, text in enumerate(texts):
        rows = list(csv.reader(io.StringIO(text, newline="")))[bool(at) :]
        csv.writer(merged, lineterminator="\n").writerows(row for row in rows if not (same_people and row[0] in seen))
        seen |= {row[0] for row in rows[not at :]}
    return merged.getvalue()


def _run_parties(coordinator: Coordinator, parties: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Each party is a process, unless its data or its model is an object of this one."""
    failures: dict[str, Exception] = {}
    processes: dict[str, subprocess.Popen[str]] = {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    environment = dict.fromkeys(_THREAD_VARIABLES, str(max(1, cores // max(len(parties), 1)))) | dict(os.environ)

    def run_party(name: str) -> None:
        try:
            if name in processes:
                _supervise(
                    processes[name], coordinator.invites[name], f"{name}: " if options[name]["progress"] else None
                )
            else:
                from oxteam.federate.party.join import join

                join(coordinator.invites[name], parties[name], approve=True, timeout=0, proxy="none", **options[name])
        except Exception as error:
            failures[name] = error
            coordinator._server.interrupt(UserError(f"{name} stopped."))

    threads = [threading.Thread(target=run_party, args=(name,), daemon=True) for name in parties]
    try:
        for name, party in parties.items():
            if isinstance(party, Party) and party.has_file and isinstance(party.model, str | None):
                command = _command(party, options[name])
                processes[name] = subprocess.Popen(
                    command, env=environment, text=True, errors="replace", stdin=PIPE, stdout=DEVNULL, stderr=PIPE
                )
        for thread in threads:
            thread.start()
        try:
            return coordinator.wait()
        except UserError as error:
            _stop_parties(processes, threads)
            for name, failure in failures.items():  # a party's own error says more than it tells the coordinator
                if not isinstance(failure, UserError):
                    raise failure from None
                if str(error).startswith((f"{name} stopped", f"{name} cannot go on")):
                    raise UserError(f"{name}: {failure}") from error
            raise
    finally:
        coordinator.close()
        _stop_parties(processes, threads)


def _command(party: Party, options: dict[str, Any]) -> list[str]:
    flags = {"run": options["run"], "out": options.get("out"), "model": party.model, "encoding": party.encoding}
    flags |= {"columns": ",".join(party.columns), "personal": ",".join(party.personal)}
    flags["label-epsilon"] = party.label_epsilon
    arguments = [f"--{flag}={value}" for flag, value in flags.items() if value]
    arguments += ["--log"] * options["log"] + ["--no-labels"] * (not party.labels)
    arguments += ["--", "-", os.fspath(party.data)]
    return [sys.executable, "-m", "oxteam", "federate", "join", "--attached", "--proxy=none", *arguments]


def _supervise(process: "subprocess.Popen[str]", invite: str, readings: str | None) -> None:
    """Send the invite by pipe, as other users can see a command line. The party ends when that pipe closes.

    Its notes are passed on, and so are the lines that begin with `readings`.
    """
    assert process.stdin
    assert process.stderr
    with suppress(OSError):  # it has ended already, and its reason is read below
        print(invite, file=process.stdin, flush=True)
    stderr = ""
    for line in process.stderr:
        is_note = "--encoding" in line or line.startswith(("Warning: ", readings or "Warning: "))
        if is_note and not (line.startswith("oxteam: ") or "oxteam: " in stderr):
            say(line.rstrip())
        else:
            stderr += line
    if process.wait():
        message = stderr.strip().rpartition("oxteam: ")[2]
        raise UserError(message or f"Its process ended with the code {process.returncode}.")


def _stop_parties(processes: dict[str, "subprocess.Popen[str]"], threads: list[threading.Thread]) -> None:
    for process in processes.values():
        try:
            process.wait(3)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    for thread in threads:
        if thread.ident:
            thread.join(10)
    for process in processes.values():
        with suppress(OSError):
            process.__exit__(None, None, None)
