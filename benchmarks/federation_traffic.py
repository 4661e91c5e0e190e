"""Bytes on the wire until a run is within 0.002 AUC of the uncompressed run's final quality, over three seeds.

    python benchmarks/federation_traffic.py [PLOT.svg]

Parties are threads, over real sockets through a relay that counts every byte from the first handshake. Rounds are
synchronous. A round's quality is that of the weights that the parties held in it, found afterwards on the test set.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

import numpy as np
from federation_lab import Meter, a9a, adult, census_shards, outputs_of, scratch
from sklearn.metrics import roc_auc_score

from oxteam import UserError, federate
from oxteam.federate.coordinator.rounds import Rounds
from oxteam.federate.party.member import Member

SEEDS, FEWEST_ROUNDS, MOST_ROUNDS = range(3), 10, 80
LEVELS = {"topk": (0.003, 0.01, 0.03, 0.1, 0.3), "significance": (0.3, 0.6, 1, 1.5)}
METHODS = {"uncompressed": {}, "int4 alone": {"quantise": "int4"}, "loss-aware": {"compress": "loss-aware"}}
METHODS |= {f"{rule} {one}": {"compress": rule, "compress_level": one} for rule in LEVELS for one in LEVELS[rule]}


def by_samples(folder, seed):
    parties, (x, y) = census_shards(folder, 4, seed)
    return parties, {"model": "mlp"}, lambda states: roc_auc_score(y, outputs_of(states["clinic0"], x))


def by_features(folder, seed):
    """Each seed leaves out another tenth of the rows, as ADMM itself draws nothing."""
    lines, (x, y) = adult("a9a").read_text().splitlines(keepends=True), a9a("a9a.t")
    (folder / "rows").write_text("".join(line for at, line in enumerate(lines) if at % 10 != seed))
    parties = {"a": {"data": folder / "rows", "columns": "1-66"}, "b": {"data": folder / "rows", "columns": "67-123"}}
    return (
        parties,
        {},
        lambda held: roc_auc_score(y, outputs_of(held["a"], x[:, :66]) + outputs_of(held["b"], x[:, 66:])),
    )


def curve(out, parties, quality, target, **settings):
    """(bytes, quality) after each round of a whole run, which is cut short once it has reached `target`."""
    points, states, step, play = [], {}, Member._step, Rounds.play

    def watched_step(member, request):
        reply = step(member, request)
        states[member._terms.name] = member._trainer.learner.state()
        return reply

    def watched_play(loop, turn):
        objective = play(loop, turn)
        points.append((meter.until(), quality(states)))
        if len(points) == MOST_ROUNDS or (len(points) >= FEWEST_ROUNDS and max(auc for _, auc in points) >= target):
            raise UserError("Seen enough.")
        return objective

    with Meter() as meter, patch.object(Member, "_step", watched_step), patch.object(Rounds, "play", watched_play):
        settings |= {"listen": meter.back, "advertise": meter.front, "holdout": 0, "staleness": 0, "progress": False}
        with ThreadPoolExecutor(4) as pool, federate.serve(list(parties), out=out, timeout=60, **settings) as server:
            for name, choices in parties.items():
                party = federate.Party(label_epsilon="off", **choices)
                pool.submit(federate.join, server.invites[name], party, approve=True, run=out / name, progress=False)
            with suppress(UserError):
                server.wait()
    return np.array(points)


def measure(split):
    curves, sizes = {name: [] for name in METHODS}, {name: [] for name in METHODS}
    for seed in SEEDS:
        with scratch() as folder:
            parties, settings, quality = split(folder, seed)
            target = np.inf
            for name, method in METHODS.items():
                points = curve(folder / name, parties, quality, target, seed=seed, **settings, **method)
                curves[name].append(points)
                target = target if method else points[-1, 1] - 0.002
                reached = points[points[:, 1] >= target]
                sizes[name].append(reached[0, 0] if len(reached) else np.inf)
    for name, found in sizes.items():
        ratio, each = np.mean(sizes["uncompressed"]) / np.mean(found), np.round(np.divide(found, 1000))
        print(f"{split.__name__}, {name}: {np.mean(found) / 1000:.0f} kB, {ratio:.1f} x fewer, by seed {each}")
    best = [
        min((name for name in sizes if name.startswith(rule)), key=lambda name: np.mean(sizes[name])) for rule in LEVELS
    ]
    return {name: curves[name] for name in ("uncompressed", *best, "loss-aware")}


def plot(path, panels):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for (name, runs), colour in zip(curves.items(), ("#5a6675", "#d9730d", "#3a9a5c", "#2563a8"), strict=True):
            for seed, points in enumerate(runs):
                axes.plot(points[:, 0] / 1000, points[:, 1], color=colour, linewidth=1, label=None if seed else name)
        target = np.mean([points[-1, 1] for points in curves["uncompressed"]]) - 0.002
        axes.axhline(target, color="black", linestyle=":", linewidth=1)
        axes.set(title=title, xscale="log", xlabel="kB on the wire", ylabel="AUC", ylim=(target - 0.01, target + 0.004))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    measured = {
        "By samples: an MLP at four clinics": measure(by_samples),
        "By features: a9a, 66 + 57": measure(by_features),
    }
    if sys.argv[1:]:
        plot(sys.argv[1], measured)
