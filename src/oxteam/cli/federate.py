"""federate run, describe, predict, serve and join."""

import functools
import io
import json
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from oxteam import federate, storage
from oxteam.cli.options import AsJson, Encoding, print_table, stop_on_sigterm
from oxteam.errors import UserError
from oxteam.federate.job import party_name
from oxteam.report.progress import say
from oxteam.team.system.processes import take_standard_input

app = typer.Typer(no_args_is_help=True, help="Train one model on data that its owners cannot share.")

Files = Annotated[list[str], Argument(metavar="[NAME=]FILE...", help="One table a party. NAME defaults to its stem.")]
Resume = Annotated[bool, Option("--resume", help="Go on with the run in RUN.")]
Log = Annotated[bool, Option("--log", help="Keep all that a party sends in its sent.jsonl.")]
LabelEpsilon = Annotated[str | None, Option(metavar="X|off", help="Protect labels with this epsilon, or do not.")]
Columns = Annotated[list[str] | None, Option(metavar="NAME=C,...", help="Use only these of a party's.")]
OwnModels = Annotated[list[str] | None, Option(metavar="NAME=MODEL", help="One party's own: as `join --model`.")]
MinCount = Annotated[
    int | None, Option(metavar="N", help="Hold back summaries and figures that rest on fewer rows.", show_default="5")
]
IdColumns = Annotated[
    list[str] | None,
    Option(
        metavar="C",
        help="The column that rows are matched by. Repeat it for a key of several.",
        show_default="id, or else position",
    ),
]
Categorical = Annotated[list[str] | None, Option(metavar="C", help="A column whose numbers are codes. Repeatable.")]


def _setting(kind: Any, metavar: str, text: str, default: str | bool = False) -> Any:
    return Annotated[kind | None, Option(metavar=metavar, help=text, show_default=default)]


_SETTINGS = {
    "label_column": _setting(list[str], "C", "The column to predict. Repeat it for several tasks.", "label"),
    "id_column": IdColumns,
    "ids": _setting(str, "auto|text|numbers", "As numbers, 007 matches 7.", "auto"),
    "task": _setting(str, "auto|classes|regression", "What kind of label it is.", "auto"),
    "categorical": Categorical,
    "holdout": _setting(str, "SHARE|last:N", "Labelled rows that are kept for the report.", "0.2"),
    "complete_rows": Annotated[bool, Option("--complete-rows", help="Use only rows that have every column.")],
    "model": _setting(str, "linear|mlp|trees", "The sub-model, unless a party chooses its own.", "linear"),
    "algorithm": _setting(str, "auto|sgd|prox|admm|fedavg", "The optimiser.", "auto"),
    "l1": _setting(float, "X", "The L1 penalty, beside the mean loss.", "0, or 1/rows with prox"),
    "l2": _setting(float, "X", "The L2 penalty.", "1/rows"),
    "lr": _setting(float, "X", "A network's learning rate.", "by its kind"),
    "proximal": _setting(float, "X", "The pull towards the shared model, for unlike data.", "0.01"),
    "rounds": _setting(int, "N", "The most rounds.", "until converged; 30 for networks; 150 for trees"),
    "staleness": _setting(int, "N", "Steps that a party may run ahead. 0 is synchronous.", "4 where allowed"),
    "quorum": _setting(int, "N", "Go on while N parties are present.", "all"),
    "seed": _setting(int, "N", "For the held-out rows and the networks.", "0"),
    "compress": _setting(str, "none|loss-aware|significance|topk", "Hold back what matters least.", "none"),
    "compress_level": _setting(float, "X", "The rule's one setting.", "by the rule"),
    "quantise": _setting(str, "none|bf16|int4", "Send fewer bits a number.", "int4 with --compress"),
    "split": _setting(str, "any|features|samples", "The layouts that parties agree to.", "any"),
    "secure_aggregation": Annotated[bool, Option("--secure-aggregation", help="Hide each party's weights in a sum.")],
    "epsilon": _setting(float, "X", "Differential privacy for each row, in a split by samples."),
    "delta": _setting(float, "X", "Its delta.", "1e-6"),
    "clip": _setting(float, "X", "Its bound on a row's gradient.", "1"),
    "label_range": _setting(str, "LOW,HIGH", "The bounds of a numeric label that is to be protected."),
    "min_count": MinCount,
}


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` a flag for each of the job's settings, which it gets as one dict of those that were given."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        settings = {name: value for name in _SETTINGS if (value := given.pop(name)) is not None and value is not False}
        with suppress(KeyError, ValueError):
            settings["holdout"] = float(settings["holdout"])
        if "label_range" in settings:
            try:
                settings["label_range"] = [float(bound) for bound in settings["label_range"].split(",")]
            except ValueError as error:
                raise UserError("--label-range must be two numbers, as in 0,100.") from error
        stop_on_sigterm()
        command(settings=settings, **given)

    own = [one for one in signature(command).parameters.values() if one.name != "settings"]
    flags = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=False if kind.__origin__ is bool else None, annotation=kind)
        for name, kind in _SETTINGS.items()
    ]
    wrapper.__signature__ = Signature([*own, *flags])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {one.name: one.annotation for one in (*own, *flags)}
    return wrapper


@app.command()
@_with_settings
def run(
    files: Files,
    out: Annotated[Path, Option(metavar="RUN", help="The folder for the run, and each party's own.")],
    settings: dict[str, Any],
    label_epsilon: LabelEpsilon = None,
    columns: Columns = None,
    no_labels: Annotated[list[str] | None, Option(metavar="NAME", help="Ignore a party's labels.")] = None,
    party_model: OwnModels = None,
    encoding: Encoding = None,
    resume: Resume = False,
    log: Log = False,
    as_json: AsJson = False,
) -> None:
    """Train on this machine: a coordinator, and one process a file."""
    unlabelled = dict.fromkeys(no_labels or (), False)
    parties = _parties(files, columns=_by_name(columns), model=_by_name(party_model), labels=unlabelled)
    options: dict[str, Any] = {"label_epsilon": label_epsilon, "encoding": encoding, "log": log}
    _show(federate.run(parties, out=out, resume=resume, **options, **settings), as_json)
    say(f"Each party's model and report.html are in {out / 'parties'}.")


@app.command()
def describe(
    files: Files,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for description.csv.")],
    min_count: MinCount = None,
    id_column: IdColumns = None,
    categorical: Categorical = None,
    columns: Columns = None,
    encoding: Encoding = None,
    log: Log = False,
    as_json: AsJson = False,
) -> None:
    """Counts, means, spreads and missing shares, by site and pooled. Across organisations: serve --describe."""
    stop_on_sigterm()
    parties = _parties(files, columns=_by_name(columns))
    settings: dict[str, Any] = {"min_count": min_count, "id_column": id_column, "categorical": categorical}
    _show(federate.describe(parties, out=out, log=log, encoding=encoding, **settings), as_json)


@app.command()
def predict(
    run: Annotated[Path, Argument(metavar="RUN", help="The folder of `federate run`.")],
    files: Files,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    to: Annotated[str | None, Option(metavar="PARTY", help="Whose rows.", show_default="the label owners'")] = None,
    party_model: OwnModels = None,
    encoding: Encoding = None,
    log: Log = False,
    as_json: AsJson = False,
) -> None:
    """Score new rows on this machine, with one process a file."""
    stop_on_sigterm()
    parties = _parties(files, model=_by_name(party_model))
    _show(federate.predict(run, parties, out=out, to=to, log=log, encoding=encoding), as_json)


@app.command()
@_with_settings
def serve(
    settings: dict[str, Any],
    parties: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="The parties to invite.")] = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="The coordinator's folder.")] = None,
    listen: Annotated[str | None, Option(metavar="ADDR", help="HOST[:PORT].", show_default="found, port 7400")] = None,
    advertise: Annotated[str | None, Option(metavar="ADDR", help="What parties dial, if that differs.")] = None,
    invites: Annotated[Path | None, Option(metavar="DIR", help="Write each invite to DIR/NAME too.")] = None,
    predict: Annotated[Path | None, Option(metavar="RUN", help="Score new rows with this run's model.")] = None,
    to: Annotated[list[str] | None, Option(metavar="PARTY", help="Who gets the predictions.")] = None,
    describe: Annotated[bool, Option("--describe", help="Only summarise the columns.")] = False,
    timeout: Annotated[float | None, Option(metavar="S", help="Give up after S seconds of silence.")] = None,
    resume: Resume = False,
    as_json: AsJson = False,
) -> None:
    """Coordinate parties on other machines, and print the line that each joins with."""
    where: dict[str, Any] = {"listen": listen, "advertise": advertise, "timeout": timeout, "describe": describe or None}
    coordinator = federate.serve(parties or (), out=out, resume=resume, predict=predict, to=to, **where, **settings)
    with coordinator:
        say("Give each party its own line:")
        for name, invite in coordinator.invites.items():
            if invites:
                storage.write_text(invites / name, invite + "\n", private=True)
            print(f"{name}: oxteam federate join {invite} FILE", file=sys.stderr if as_json else None, flush=True)
        _show(coordinator.wait(), as_json)


@app.command()
def join(
    invite: Annotated[str, Argument(metavar="INVITE", help="This party's invite, or a file that holds it.")],
    file: Annotated[Path, Argument(metavar="FILE", help="Its table: CSV, xlsx, Parquet or LIBSVM.")],
    columns: Annotated[str, Option(metavar="C,...", help="Use only these; for LIBSVM, FIRST-LAST.")] = "",
    no_labels: Annotated[bool, Option("--no-labels", help="Ignore this table's labels.")] = False,
    model: Annotated[str | None, Option(metavar="linear|mlp|trees|FILE.py:FUNCTION", help="Its own sub-model.")] = None,
    personal: Annotated[str, Option(metavar="NAME,...", help="Parts of its module that are never shared.")] = "",
    label_epsilon: LabelEpsilon = None,
    encoding: Encoding = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would be sent, and its hash. Send nothing.")] = False,
    approve: Annotated[str | None, Option(metavar="HASH", help="Join only the job that has this hash.")] = None,
    yes: Annotated[bool, Option("--yes", help="Approve the job unread.")] = False,
    run: Annotated[
        Path | None, Option("--run", metavar="RUN", help="Its folder.", show_default="NAME-federated")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="For predictions.", show_default="in RUN")] = None,
    timeout: Annotated[float, Option(metavar="S", help="How long to dial a silent coordinator.")] = 600,
    proxy: Annotated[str | None, Option(metavar="URL|none", help="An HTTP proxy.", show_default="https_proxy")] = None,
    log: Log = False,
    as_json: AsJson = False,
    attached: Annotated[bool, Option("--attached", hidden=True)] = False,
) -> None:
    """Take part with one table, in training or in scoring. The same command resumes."""
    stop_on_sigterm()
    if attached:  # to `run` or `predict`, which sends the invite and holds the pipe open while it lives
        pipe = take_standard_input()
        invite, yes, timeout = pipe.readline().decode(), True, 0
        threading.Thread(target=_end_with_input, args=(pipe,), daemon=True).start()
    choices: dict[str, Any] = {"columns": columns, "model": model, "personal": personal, "label_epsilon": label_epsilon}
    party = federate.Party(file, labels=not no_labels, encoding=encoding, **choices)
    if dry_run:
        disclosed = federate.dry_run(invite, party, proxy=proxy)
        print(json.dumps(disclosed) if as_json else disclosed["statement"])
        return
    approval = approve if approve is not None else yes or _ask
    result = federate.join(
        invite,
        party,
        approve=approval,
        run=run,
        out=out,
        log=log,
        timeout=timeout,
        progress="readings" if attached else True,
        proxy=proxy,
    )
    _show(result, as_json)


def _end_with_input(pipe: io.FileIO) -> None:
    pipe.read()
    signal.raise_signal(signal.SIGINT)


def _ask(statement: str) -> bool:
    if not sys.stdin.isatty():
        return False
    say(statement)
    return typer.confirm("Take part?", err=True)


def _by_name(given: list[str] | None) -> dict[str, str]:
    if unnamed := [one for one in given or () if "=" not in one]:
        raise UserError(f"Say whose it is, as in NAME={unnamed[0]}.")
    return dict(one.split("=", 1) for one in given or ())


def _parties(files: list[str], **choices: dict[str, Any]) -> dict[str, Any]:
    paths: dict[str, str] = {}
    for given in files:
        name, path = given.split("=", 1) if "=" in given and not Path(given).exists() else (party_name(given), given)
        if name in paths:
            raise UserError(f"Two files would both be the party {name}. Name them, as in NAME=FILE.")
        paths[name] = path
    if strangers := {name for chosen in choices.values() for name in chosen} - paths.keys():
        raise UserError(f"There is no party {min(strangers)}; the parties are {', '.join(paths)}.")
    return {
        name: federate.Party(path, **{choice: chosen[name] for choice, chosen in choices.items() if name in chosen})
        for name, path in paths.items()
    }


def _show(result: dict[str, Any], as_json: bool) -> None:
    from oxteam.federate.net import printable
    from oxteam.federate.summary import DESCRIPTION_HEADER, HEADER, cells, figure_rows

    if as_json:
        print(json.dumps(result))
    elif "description" in result:
        print_table(
            DESCRIPTION_HEADER,
            [[*map(printable, row)] for row in cells(result["description"], DESCRIPTION_HEADER, digits=5)],
            all_left=True,
        )
    elif "figures" in result:
        moving = " The objective was still moving; more --rounds would help." if result["converged"] is False else ""
        say(f"Trained in {result['rounds']} rounds and {result['seconds']['training']:.1f} s.{moving}")
        if result["absent"]:
            say(f"Absent at the end, and left with an earlier model: {', '.join(result['absent'])}.")
        if result["figures"]:
            print_table(HEADER, figure_rows(result["figures"]))
    else:
        for name, rows in result.get("rows", {}).items():
            print(f"{name}: {', '.join(f'{number:,} {status}' for status, number in rows.items())}")
        if "out" in result:
            say(f"Wrote {result['out']}.")
