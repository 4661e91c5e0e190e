"""What a user does with stored state, through public commands and functions alone.

Each function works in the current folder, where a release's archive was unpacked, and returns what it was told.
The release itself ran the same functions to give the expected answers.
"""

import csv
import getpass
import io
import json
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from commands import OXTEAM, invoke, started, wait_until
from filelock import FileLock
from safetensors.torch import load_file

import oxteam

FEDERATION_PORT, LEADER_PORT = 19_400, 19_440  # below the ports of other tests, and those that the system hands out


def unpack(archive, folder):
    with tarfile.open(archive) as packed:
        # Without their dates, as a leader deletes old files.
        packed.extractall(folder, filter=lambda member, _: member.replace(mtime=None, uid=None, gid=None, deep=False))


def stored_ports():
    """Approvals and members' credentials name a port, so two runs of these tests must take turns."""
    return FileLock(Path(tempfile.gettempdir(), f"oxteam-release-{getpass.getuser()}.lock"))


@contextmanager
def home(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OXTEAM_HOME", str(Path(name).absolute()))
        yield


def columns_of(text):
    header, *rows = csv.reader(io.StringIO(text))
    return {name: [_number_or_text(row[at]) for row in rows] for at, name in enumerate(header)}


def _number_or_text(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def _result(run, *keys):
    result = json.loads(Path(run, "result.json").read_text())
    return {key: result[key] for key in keys}


def _losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "steps.jsonl").read_text().splitlines()]


def _resume_photographs(team, run):
    stored = json.loads((path := Path(run, "oxteam.json")).read_text())
    stored["recipe"]["weights"] = str(Path("start.safetensors").absolute())  # it has moved with the archive
    path.write_text(json.dumps(stored))
    invoke("train", "images", "--out", run, "--resume", team=team)


def photographs(team, run):
    def predictions():
        return columns_of(invoke("predict", run, "images"))

    stored = predictions()
    _resume_photographs(team, run)
    Path(run, "calibration.safetensors").unlink(missing_ok=True)  # to compare the network's own probabilities
    result = _result(run, "classes", "steps", "best_epoch", "history", "val")
    return {"stored": stored, "resumed": predictions(), "losses": _losses(run), "result": result}


def folds(team):
    _resume_photographs(team, "folds")
    return _result("folds", "out_of_fold", "accuracy")


def fit(team, **options):
    """With all that a checkpoint can hold: buffers, an optimizer, a scheduler, a callback and a history."""
    data, nn = load_file("points.safetensors"), torch.nn
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Tanh(), nn.Linear(4, 3)
    model, best = nn.Sequential(*layers).double(), oxteam.EarlyStopping(patience=None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    result = oxteam.fit(
        model,
        torch.utils.data.TensorDataset(data["x"][:40], data["y"][:40]),
        loss=F.cross_entropy,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 10], 0.5),
        validation=torch.utils.data.TensorDataset(data["x"][40:], data["y"][40:]),
        callbacks=[best],
        **{"epochs": 3, "batch_size": 8, "slice_size": 4, "out": "run", "resume": True, "progress": False} | options,
        team=team,
    )
    weights = {name: tensor.flatten().tolist() for name, tensor in model.state_dict().items()}
    counts = {"samples": sum(result.samples.values()), "best_epoch": best.best_epoch}
    return {"weights": weights, "losses": result.losses, "history": result.history, **counts}


def tracks(team):
    def scores():
        figures = json.loads(invoke("tracks", "score", "run", "events/event0", "--out", "scores.csv", "--json"))
        return {"builder": figures["builder"], **columns_of(Path("scores.csv").read_text())}

    x, edge_index = torch.linspace(-1, 1, 12).view(4, 3), torch.tensor([[0, 1, 2, 0], [1, 2, 3, 3]])
    answers = {"logits": oxteam.graphs.load("run")(x, edge_index)[-1].tolist(), "stored": scores()}
    invoke("tracks", "train", "events", "--out", "run", "--resume", team=team)
    return answers | {"resumed": scores(), "losses": _losses("run"), "result": _result("run", "steps", "held_out")}


def federation_predictions(layout, run="finished"):
    parties = json.loads(Path(layout, "parties.json").read_text())
    tables = {name: columns_of(Path(layout, f"{name}.csv").read_text()) for name in parties}
    oxteam.federate.predict(Path(layout, run), tables, out="predictions.csv", progress=False)
    return {name: values[:12] for name, values in columns_of(Path("predictions.csv").read_text()).items()}


def party_of(layout, name, choices):
    if layout != "own-model":
        return oxteam.federate.Party(Path(layout, f"{name}.csv"), **choices)
    table = columns_of(Path(layout, f"{name}.csv").read_text())
    rows = torch.utils.data.TensorDataset(torch.tensor([table["x0"], table["x1"]]).T, torch.tensor(table["x2"]))
    module = torch.nn.Linear(2, 1)
    module.load_state_dict({"weight": torch.zeros(1, 2), "bias": torch.zeros(1)})
    return oxteam.federate.OwnModel(
        module, rows, step=lambda model, batch: F.mse_loss(model(batch[0])[:, 0], batch[1]), **choices
    )


def run_federation(coordinator, layout, run):
    """Each party joins with its first invite and approval. Returns the result, and each party with its own."""
    kept = json.loads(Path(layout, "parties.json").read_text())
    parties = {name: party_of(layout, name, entry["choices"]) for name, entry in kept.items()}
    with ThreadPoolExecutor(len(parties)) as pool, coordinator:
        joined = [
            pool.submit(
                oxteam.federate.join,
                kept[name]["invite"],
                party,
                approve=kept[name]["approval"],
                run=run / "parties" / name,
                timeout=0,
                progress=False,
            )
            for name, party in parties.items()
        ]
        try:
            result = coordinator.wait()
        except oxteam.UserError as error:
            raise error from next((party.exception() for party in joined if party.done()), None)
        return result, [(party, own.result()) for party, own in zip(parties.values(), joined, strict=True)]


def federation_resumed(layout):
    run = Path(layout, "paused")
    with stored_ports():
        coordinator = oxteam.federate.serve(out=run, resume=True, timeout=30, progress=False)
        result, of_parties = run_federation(coordinator, layout, run)
    rounds = [json.loads(line)["objective"] for line in (run / "rounds.jsonl").read_text().splitlines()]
    if layout == "own-model":
        learnt = [[tensor.tolist() for tensor in party.module.parameters()] for party, _ in of_parties]
    else:  # differential privacy draws fresh noise each time
        learnt = None if layout == "private" else federation_predictions(layout, "paused")
    return {
        **{key: result[key] for key in ("layout", "algorithm", "rounds", "steps", "objective", "figures")},
        "objectives": rounds,
        "parties": [{key: own.get(key) for key in ("weights", "epsilon", "label_epsilon")} for _, own in of_parties],
        "learnt": learnt,
    }


def leader():
    def jobs():
        added_since = "owner", "array_index", "after", "cancelled_by"
        listed = json.loads(invoke("jobs", "--json"))
        return [{key: value for key, value in job.items() if key not in added_since} for job in listed]

    def fetched(job):
        invoke("fetch", job, "--out", out := Path(f"fetched-{job}"))
        return {path.relative_to(out).as_posix(): path.read_text() for path in out.rglob("*") if path.is_file()}

    with stored_ports(), home("leader"), oxteam.Team.lead(host="127.0.0.1", work=False, browsers=False) as team:
        answers = {"status": team.status(), "page token": team.page.split("/")[-2]}
        with home("revoked"), pytest.raises(oxteam.UserError) as refused:
            invoke("jobs")
        answers["refusal"] = str(refused.value)
        with home("member"):
            answers["stored jobs"] = [job | {"reason": job["ended"] and job["reason"]} for job in jobs()]
            with started([*OXTEAM, "join", "leader", "--threads", 1, "--dedicated"], grace=20) as member:
                last = wait_until(lambda: (job := jobs()[-1])["ended"] and job, member)
            answers["queued job"] = {key: last[key] for key in ("state", "machines", "attempts", "exit_code")}
            answers["logs"] = [invoke("logs", job["id"]) for job in jobs()]
            answers["files"] = [fetched(job["id"]) for job in jobs()]
    return answers


LAYOUTS = ("features", "samples", "private")

# Each case's archive, and how it is reopened on a team.
CASES = {
    "photographs": ("photographs", lambda team: photographs(team, "all")),
    "linear-probe": ("photographs", lambda team: photographs(team, "head")),
    "folds": ("photographs", folds),
    "fit": ("fit", fit),
    "tracks": ("tracks", tracks),
    **{
        f"federation-{layout}-{verb}": ("federations-with-test-keys", lambda _, layout=layout, do=do: do(layout))
        for layout in LAYOUTS
        for verb, do in (("predict", federation_predictions), ("resume", federation_resumed))
    },
    "federation-own-model-resume": ("federations-with-test-keys", lambda _: federation_resumed("own-model")),
    "leader": ("team-with-test-keys", lambda _: leader()),
}
