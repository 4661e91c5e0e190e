"""Bytes on the wire until a run is within 0.002 AUC of the uncompressed run's final quality, over three seeds.

    python benchmarks/federation_traffic.py [SPLIT...] [--plot FILE.svg]

Parties are threads, over real sockets through a relay that counts every byte from the first handshake. Rounds are
synchronous. A round's quality is that of the weights that the parties held in it, on the test set.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import numpy as np
from federation_lab import Meter, a9a, adult, census_shards, outputs_of, scratch, shards
from sklearn.metrics import roc_auc_score

from oxteam import federate
from oxteam.federate.coordinator.rounds import RoundLoop
from oxteam.federate.party.participant import Participant

SEEDS, LINEAR_ROUNDS = range(3), 80
LEVELS = {"topk": (0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3), "significance": (0.3, 0.6, 1, 1.5, 3)}
METHODS = {"uncompressed": {}, "int4 alone": {"quantise": "int4"}, "loss-aware": {"compress": "loss-aware"}}
METHODS |= {f"{rule} {one}": {"compress": rule, "compress_level": one} for rule in LEVELS for one in LEVELS[rule]}


def by_samples(folder, seed, by_age=False):
    if by_age:
        parties = {name: one | {"columns": "1-123"} for name, one in shards(folder, 4, seed, unlike=True).items()}
        x, y = a9a("a9a.t")
    else:
        parties, (x, y) = census_shards(folder, 4, seed)
    return parties, {"model": "mlp"}, lambda states: roc_auc_score(y, outputs_of(states["clinic0"], x))


def by_features(ranges, folder, seed, algorithm="admm"):
    """The first party's labels count. Each seed leaves out another tenth of the rows, as ADMM itself draws nothing."""
    lines, (x, y) = adult("a9a").read_text().splitlines(keepends=True), a9a("a9a.t")
    (folder / "rows").write_text("".join(line for at, line in enumerate(lines) if at % 10 != seed))
    parties = {f"from{first}": {"data": folder / "rows", "columns": f"{first}-{last}"} for first, last in ranges}
    inputs = {f"from{first}": x[:, first - 1 : last] for first, last in ranges}

    def quality(states):
        return roc_auc_score(y, sum(outputs_of(states[name], own) for name, own in inputs.items()))

    return parties, {"algorithm": algorithm, "rounds": LINEAR_ROUNDS}, quality


SPLITS = {
    "samples": by_samples,
    "features": partial(by_features, [(1, 66), (67, 123)]),
    "samples-by-age": partial(by_samples, by_age=True),
    "features-reversed": partial(by_features, [(67, 123), (1, 66)]),
    "features-three": partial(by_features, [(1, 40), (41, 82), (83, 123)]),
    "features-sgd": partial(by_features, [(1, 40), (41, 123)], algorithm="sgd"),
}


def curve(out, parties, quality, **settings):
    """(bytes, quality) after each round of a whole run."""
    points, states, step, run_round = [], {}, Participant._step, RoundLoop.run_round

    def watched_step(participant, request):
        reply = step(participant, request)
        states[participant._terms.name] = participant._trainer.learner.state()
        return reply

    def watched_round(loop, round_number):
        objective = run_round(loop, round_number)
        points.append((meter.until(), quality(states)))
        return objective

    with (
        Meter() as meter,
        patch.object(Participant, "_step", watched_step),
        patch.object(RoundLoop, "run_round", watched_round),
    ):
        settings |= {"listen": meter.back, "advertise": meter.front, "holdout": 0, "staleness": 0, "progress": False}
        with ThreadPoolExecutor(4) as pool, federate.serve(list(parties), out=out, timeout=60, **settings) as server:
            for name, choices in parties.items():
                party = federate.Party(label_epsilon="off", **choices)
                pool.submit(federate.join, server.invites[name], party, approve=True, run=out / name, progress=False)
            server.wait()
    return np.array(points)


def costs(points, target):
    """The kB until `target` is first reached, and the kB and rounds until it is reached for good."""
    reached = points[:, 1] >= target
    first, lasting = reached.argmax(), len(points) - np.logical_and.accumulate(reached[::-1]).sum()
    for_good = (points[lasting, 0] / 1000, lasting + 1) if reached[-1] else (np.inf, np.inf)
    return points[first, 0] / 1000 if reached.any() else np.inf, *for_good


def measure(split):
    """Prints every method's costs. Returns the curves to plot: each baseline's at its best level."""
    curves, found = {name: [] for name in METHODS}, {name: [] for name in METHODS}
    for seed in SEEDS:
        with scratch() as folder:
            parties, settings, quality = SPLITS[split](folder, seed)
            for name, method in METHODS.items():
                curves[name].append(curve(folder / name, parties, quality, seed=seed, **settings, **method))
                found[name].append(costs(curves[name][-1], curves["uncompressed"][-1][-1, 1] - 0.002))
    means = {name: np.mean(own, axis=0) for name, own in found.items()}
    for name, (first, lasting, rounds) in means.items():
        each, ratio = " ".join(f"{one[0]:.0f}" for one in found[name]), means["uncompressed"][0] / first
        print(f"{split}, {name}: first {first:.1f} kB ({each}), {ratio:.1f} x fewer;", end=" ")
        print(f"for good {lasting:.0f} kB in {rounds:.0f} rounds", flush=True)
    best = [min((name for name in means if name.startswith(rule)), key=lambda name: means[name][0]) for rule in LEVELS]
    return {name: curves[name] for name in ("uncompressed", *best, "loss-aware")}


def plot(path, panels):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(4.75 * len(panels), 3.6), layout="constrained")
    for axes, (split, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for (name, runs), colour in zip(curves.items(), ("#5a6675", "#d9730d", "#3a9a5c", "#2563a8"), strict=True):
            for seed, points in enumerate(runs):
                axes.plot(points[:, 0] / 1000, points[:, 1], color=colour, linewidth=1, label=None if seed else name)
        target = np.mean([points[-1, 1] for points in curves["uncompressed"]]) - 0.002
        axes.axhline(target, color="black", linestyle=":", linewidth=1)
        axes.set(title=f"By {split}", xscale="log", xlabel="kB on the wire", ylabel="AUC")
        axes.set_ylim(target - 0.01, target + 0.004)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splits", nargs="*", default=["samples", "features"], help=", ".join(SPLITS))
    parser.add_argument("--plot")
    options = parser.parse_args()
    measured = {split: measure(split) for split in options.splits}
    if options.plot:
        plot(options.plot, measured)
