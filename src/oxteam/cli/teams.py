"""lead, join, invite, revoke, status and plan."""

import json
import platform
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from oxteam import storage
from oxteam.cli import options
from oxteam.cli.options import AsJson, Device, TeamName, choice, print_table, stop_on_sigterm
from oxteam.errors import size_in_words
from oxteam.report.progress import say
from oxteam.team import INVITE_HOURS
from oxteam.vision.recipe import ClassifierRecipe

app = typer.Typer()

_TRUST = "Members of a team can run code on each other's machines. Invite only people whom you trust."

Name = Annotated[str | None, Option("--name", metavar="NAME", help="This machine's name.", show_default="its own")]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="Be one worker with N threads.", show_default="all")]


@app.command()
def lead(
    host: Annotated[str | None, choice("ADDR", "The address that others dial.", "found")] = None,
    port: Annotated[int | None, choice("N", "The port that members dial.", 7340)] = None,
    invite_file: Annotated[Path | None, Option(metavar="FILE", help="Write the invite here too.")] = None,
    name: Name = None,
    threads: Threads = None,
    device: Device = None,
    no_work: Annotated[bool, Option("--no-work", help="Lead without computing.")] = False,
    share_page: Annotated[bool, Option("--share-page", help="Serve the status page to the network, by TLS.")] = False,
    no_browsers: Annotated[bool, Option("--no-browsers", help="Admit no browser as a worker.")] = False,
    certificate: Annotated[Path | None, Option(metavar="FILE", help="Your own, to show to browsers (PEM).")] = None,
    key: Annotated[Path | None, Option(metavar="FILE", help="That certificate's key, if it is apart.")] = None,
) -> None:
    """Start a team, and print the line that other machines join it with."""
    from oxteam.team.net import addresses
    from oxteam.team.team import Team

    stop_on_sigterm()
    node: dict[str, Any] = {"name": name, "threads": threads, "device": device, "work": not no_work}
    web: dict[str, Any] = {"share_page": share_page, "certificate": certificate, "key": key}
    with suppress(KeyboardInterrupt), Team.lead(host=host, port=port, browsers=not no_browsers, **node, **web) as team:

        def show_links() -> str | None:
            say(f"Status page: {team.page}")
            if team.browser_link:
                say(f"To lend a browser's GPU to kernels, open: {team.browser_link}")
            return team.page

        def invite_others() -> None:
            token = team.invite()
            if invite_file:
                storage.write_text(invite_file, token + "\n", private=True)
            say(f"On each other machine, within {INVITE_HOURS:.0f} hours, run:")
            print(f"oxteam join {token}", flush=True)
            _show_setup_line(token)

        where = team.status()
        say(f"Leading the team {where['team']} at {(address := where['leader'])}. {_TRUST}")
        line = addresses.firewall_line(platform.system(), int(address.rpartition(":")[2]))
        say(f"Only this machine needs an open port. If others cannot reach it: {line}")
        page = show_links()
        invite_others()
        present = set(team.workers)
        while not threading.Event().wait(0.5):
            if address != (address := team.status()["leader"]):
                say(f"This machine's address has changed. Now leading at {address}. Members on its subnet follow.")
                page = show_links()
                invite_others()
            elif page != team.page:
                say("The links have changed, after a revocation.")
                page = show_links()
            before, present = present, set(team.workers)
            for worker in sorted(before ^ present):
                say(f"{worker} has {'joined' if worker in present else 'left'}.")


@app.command()
def join(
    invite: Annotated[str, Argument(metavar="INVITE", help="The token, a file that holds it, or a known team's name.")],
    name: Name = None,
    threads: Threads = None,
    device: Device = None,
    cores: Annotated[int | None, Option(min=1, metavar="N", help="Give at most N cores.", show_default="all")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Give at most this, such as 8GB.")] = None,
    dedicated: Annotated[bool, Option("--dedicated", help="Work at full priority, and never step aside.")] = False,
    service: Annotated[bool, Option("--service", help="Enrol, and print a file that joins at boot.")] = False,
) -> None:
    """Work for a team until stopped. Its members can run code on this machine."""
    from oxteam.team.auth import credentials
    from oxteam.team.node import supervisor
    from oxteam.team.node.autostart import service_file
    from oxteam.team.system.limits import NodeLimits, parse_size

    if service:
        limits = NodeLimits(threads, device, cores, parse_size(memory), dedicated)
        with ExitStack() as cleanup:
            membership = credentials.for_worker(invite, name, cleanup)
        flags = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in vars(limits).items() if value]
        command = [sys.executable, "-m", "oxteam", "join", membership.team, f"--name={membership.name}", *flags]
        text, advice = service_file(sys.platform, command)
        print(text, end="")
        say(advice)
        return
    stop_on_sigterm()
    with suppress(KeyboardInterrupt):
        supervisor.join(
            invite, name=name, threads=threads, device=device, cores=cores, memory=memory, dedicated=dedicated
        )


@app.command()
def invite(hours: Annotated[float, Option(metavar="H", help="How long it lasts.")] = INVITE_HOURS) -> None:
    """Print a new invite. Run it on the leader."""
    from oxteam.team.auth.authority import TeamAuthority

    token = TeamAuthority().invite(hours).token()
    say(f"{_TRUST}\nFor {hours:g} hours, any machine can run `oxteam join` with:")
    print(token, flush=True)
    _show_setup_line(token)


def _show_setup_line(token: str) -> None:
    from oxteam.team.auth.authority import TeamAuthority

    say("Or, on one that has only uv (https://docs.astral.sh/uv), paste this into sh or PowerShell:")
    say(TeamAuthority().setup_line(token))


@app.command()
def revoke(name: Annotated[str, Argument(metavar="NAME", help="A machine, as `oxteam status` names it.")]) -> None:
    """Cut a machine off, and void the invite that it used. Run it on the leader."""
    from oxteam.team import leader

    leader.revoke(name)
    print(f"{name} is revoked, and so is the invite that it joined with. `oxteam invite` makes a new one.")


@app.command()
def status(team: TeamName = None, as_json: AsJson = False) -> None:
    """List a team's workers."""
    from oxteam.team.team import Team

    with Team.connect(team) as connected:
        found = connected.status()
    if as_json:
        print(json.dumps(found))
        return
    print(f"team {found['team']}, led at {found['leader']}\n")
    rows = [
        (w["name"], w["machine"], w["device"] or "auto", w["threads"], size_in_words(w["memory"]), w["system"])
        for w in found["workers"]
    ]
    print_table(("worker", "machine", "device", "threads", "memory", "system"), rows)


@app.command()
def plan(
    model: Annotated[str, Option(metavar="NAME", help="Any timm model.")] = ClassifierRecipe.model,
    image_size: Annotated[int | None, Option(min=1, metavar="N", show_default="the model's own")] = None,
    batch_size: Annotated[int, Option(min=1, metavar="N")] = ClassifierRecipe.batch_size,
    slice_size: Annotated[int | None, Option(min=1, metavar="N", show_default="up to 32")] = None,
    sync_every: options.SyncEvery = None,
    compress: options.Compress = None,
    team: TeamName = None,
    as_json: AsJson = False,
) -> None:
    """Measure a team, and forecast how fast it would train a model."""
    sync_config = options.parse_sync_config(sync_every, compress, None)
    slice_size = slice_size or ClassifierRecipe.slice_size
    recipe = ClassifierRecipe(
        model, pretrained=False, image_size=image_size, batch_size=batch_size, slice_size=slice_size
    )
    with options.open_team(team, None, None) as chosen:
        from oxteam.vision.plan import plan_training

        outline = plan_training(recipe, sync_config, chosen)
    if as_json:
        print(json.dumps(outline))
    else:
        _print_plan(outline)


def _print_plan(outline: dict[str, Any]) -> None:
    speed, step = outline["samples_per_second"], outline["step_seconds"]
    print(f"{speed:,.1f} images/s, {step:.2f} s a step. The bottleneck is {outline['bottleneck']}.\n")
    rows = [
        (w["name"], w["samples"], f"{w['alone']:,.1f}", f"{w['adds']:,.1f}", f"{w['link_megabits'] or 0:,.0f}")
        for w in outline["workers"]
    ]
    print_table(("worker", "images a step", "images/s alone", "images/s that it adds", "link, Mbit/s"), rows)
    for worker in outline["workers"]:
        if worker["left_out"]:
            print(f"{worker['name']} is left out: {worker['left_out']}.")
    print()
    changes = [(each["change"], each["samples_per_second"]) for each in outline["what_if"]]
    gains = [(name, f"{new:,.1f}", f"{new / speed - 1:+.0%}") for name, new in changes]
    print_table(("with", "images/s", "gain"), gains)
