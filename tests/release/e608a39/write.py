"""Has release e608a39 write this folder's archives and answers. ../README.md says how to run it."""

import csv
import json
import shutil
import tarfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import reopen
import timm
import torch
from commands import invoke, wait_until
from PIL import Image
from reopen import home
from safetensors.torch import save_file

import oxteam
from oxteam.federate.coordinator.rounds import Rounds
from oxteam.graphs import training as tracks_training

HERE = Path(__file__).parent.absolute()
SCRATCH = Path("/tmp/oxteam-release")  # runs record some absolute paths
LIVE = 8  # channels a layer. The others start at zero and stay there, so that the files compress.


def photographs(team):
    random = np.random.default_rng(0)
    for name, colour in {"grass": (90, 130, 90), "soil": (130, 100, 80), "żwir": (100, 100, 130)}.items():
        Path("images", name).mkdir(parents=True)
        for number in range(7):
            pixels = random.normal(random.normal(colour, 12), 30, (12, 12, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"images/{name}/{number}.png")
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", zero_init_last=False).requires_grad_(False)
    for tensor in network.parameters():
        tensor[LIVE:] = 0
        if tensor.ndim > 1:
            tensor[:, LIVE:] = 0
            tensor[:LIVE] /= tensor[:LIVE].flatten(1).norm(dim=1).view(-1, *[1] * (tensor.ndim - 1))
    save_file(network.state_dict(), "start.safetensors")
    train = "train images --model test_resnet --weights start.safetensors --image-size 32 --epochs 3"
    train += " --batch-size 9 --slice-size 9"
    invoke(*train.split(), "--out", "all", "--max-steps", 3, "--lr", 0.03, "--class-weights", "balanced", team=team)
    invoke(*train.split(), "--out", "head", "--max-steps", 3, "--tune", "head", "--mask", "exg", team=team)
    invoke(*train.split(), "--out", "folds", "--folds", 2, "--tune", "head", team=team)
    for name in ("fold-2.safetensors", "result.json", "predictions.csv"):  # as if it had stopped after the first
        Path("folds", name).unlink()


def fit(team):
    x = torch.randn(52, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    save_file({"x": x, "y": x[:, :3].argmax(1)}, "points.safetensors")
    reopen.fit(team, max_steps=7)


def tracks(team):
    random, layers = np.random.default_rng(0), {2: 32, 4: 72, 6: 116, 8: 172}
    Path("events").mkdir()
    for event in range(3):
        particles = random.uniform((0, -4e-4, -50, 0.2), (0.06, 4e-4, 50, 0.6), (5, 4))
        rows = [
            (r * np.cos(phi + slope * r), r * np.sin(phi + slope * r), z0 + rise * r, 8, layer, number)
            for number, (phi, slope, z0, rise) in enumerate(particles, 1)
            for layer, r in layers.items()
        ]
        hits = dict(zip(["x", "y", "z", "volume_id", "layer_id", "particle_id"], zip(*rows, strict=True), strict=True))
        ids = {"hit_id": range(1, len(rows) + 1)}
        write_csv(f"events/event{event}-truth.csv", ids | {"particle_id": hits.pop("particle_id")})
        write_csv(f"events/event{event}-hits.csv", ids | hits)

    @torch.no_grad()
    def pruned(**options):
        network = oxteam.graphs.InteractionNetwork(**options)
        for mlp in (network.node_encoder, network.edge_encoder, network.node_update, network.edge_update):
            mlp.first.weight[LIVE:] = mlp.second.weight[:, LIVE:] = mlp.second.weight[2 * LIVE :] = 0
            mlp.second.weight *= 5
        network.output.weight *= 10
        return network

    with patch.object(tracks_training, "InteractionNetwork", pruned):
        flags = "--sectors 1 --z0 120 --epochs 4 --batch-size 1 --max-steps 3"
        invoke("tracks", "train", "events", "--out", "run", *flags.split(), team=team)


def write_csv(path, table):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([list(table), *zip(*table.values(), strict=True)])


def federations(_):
    random = np.random.default_rng(0)
    x, soil = random.normal(size=(150, 4)).round(3), random.choice(["clay", "loam", "sand"], 150)
    y = (x @ [1, -1, 0.5, 1] + (soil == "clay") + random.logistic(size=150) > 0).astype(int)
    table = {"id": np.array([f"p{row}" for row in range(150)]), "soil": soil, "y": y}
    table |= {f"x{at}": x[:, at] for at in range(4)}

    def cut(columns, rows=slice(None)):
        return {name: table[name][rows] for name in ["id", *columns.split()]}

    def thirds(columns):
        return {f"clinic{at}": (cut(columns, slice(at, None, 3)), {}) for at in range(3)}

    bank, shop = (cut("x0 x1 y"), {"label_epsilon": 3}), (cut("x2 x3 soil", slice(None, 9, -1)), {})
    federation("features", {"bank": bank, "shop": shop})
    federation("samples", thirds("x0 x1 x2 soil y"), model="mlp", compress="loss-aware")
    federation("private", thirds("x0 x1 x3 y"), epsilon=8, secure_aggregation=True)
    own = {name: (rows, {"personal": ["bias"]}) for name, (rows, _) in thirds("x0 x1 x2").items()}
    federation("own-model", own, label_column=None)


def federation(layout, parties, **settings):
    Path(layout).mkdir()
    address = f"127.0.0.1:{reopen.FEDERATION_PORT}"
    settings = {"label_column": "y", "rounds": 6, "staleness": 0, "listen": address} | settings
    play = Rounds.play

    def interrupted(rounds, turn):
        if turn == 3:
            raise KeyboardInterrupt
        return play(rounds, turn)

    for run, playing in ((Path(layout, "finished"), play), (Path(layout, "paused"), interrupted)):
        coordinator, kept = oxteam.federate.serve(list(parties), out=run, progress=False, **settings), {}
        for name, (table, choices) in parties.items():
            write_csv(f"{layout}/{name}.csv", table)
            invite = coordinator.invites[name]
            approval = oxteam.federate.dry_run(invite, reopen.party_of(layout, name, choices))["hash"]
            kept[name] = {"invite": invite, "approval": approval, "choices": choices}
        Path(layout, "parties.json").write_text(json.dumps(kept, indent=2))
        with patch.object(Rounds, "play", playing), suppress(KeyboardInterrupt):
            reopen.run_federation(coordinator, layout, run)


def leader(_):
    def submit(script, *flags):
        with chdir("project"):
            return invoke("submit", *flags, "--", "sh", "-c", script).strip()

    Path("project").mkdir()
    Path("project/seeds.txt").write_text("lupin\noak\n")
    place = {"host": "127.0.0.1", "port": reopen.LEADER_PORT, "name": "leader", "browsers": False}
    with home("leader"):
        with oxteam.Team.lead(**place, threads=1, device="cpu") as team:
            for name in ("member", "revoked"):
                invite = team.invite()
                with home(name):
                    invoke("join", invite, "--name", name, "--service")  # which only enrols
            team.revoke("revoked")
            assert team.page  # its token is made on first use
            submit("mkdir out; sort -r seeds.txt | tee out/sorted.txt", "--name", "sorting", "--memory", "200MB")
            submit("echo no luck; exit 3", "--time", "5m")
            invoke("cancel", submit("true", "--nodes", 5))
            wait_until(lambda: all(job["ended"] for job in json.loads(invoke("jobs", "--json"))))
        with oxteam.Team.lead(**place, work=False):
            submit("head -n 1 seeds.txt | tee first.txt", "--priority", 2, "--retries", 1)
    shutil.rmtree("project")


def pack(folder, archive):
    def anonymous(member):
        unread = member.name.endswith((".lock", ".html", "/cache"))
        return None if unread else member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as packed:
        packed.add(folder, ".", filter=anonymous)


def main():
    writers = {"photographs": photographs, "fit": fit, "tracks": tracks}
    writers |= {"federations-with-test-keys": federations, "team-with-test-keys": leader}
    SCRATCH.mkdir()
    (HERE / "answers").mkdir(exist_ok=True)
    with home(SCRATCH / "home"), oxteam.Team.local(2, threads=1, device="cpu") as team:
        for archive, write in writers.items():
            (SCRATCH / archive).mkdir()
            with chdir(SCRATCH / archive):
                write(team)
            pack(SCRATCH / archive, HERE / f"{archive}.tar.xz")
            shutil.rmtree(SCRATCH / archive)
        for case, (archive, opening) in reopen.CASES.items():
            reopen.unpack(HERE / f"{archive}.tar.xz", SCRATCH / case)
            with chdir(SCRATCH / case):
                (HERE / "answers" / f"{case}.json").write_text(json.dumps(opening(team)) + "\n")
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
