"""Finding tracks in raw hits, and the published measure of them."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from commands import succeed
from hits import write_event
from PIL import Image

from oxteam import UserError, graphs
from oxteam.graphs import published, sources
from oxteam.graphs.assembly import assemble
from oxteam.graphs.finder import TrackFinder
from oxteam.graphs.model_file import TrackingModel
from oxteam.graphs.recipe import Cuts
from oxteam.graphs.trackml import Hits, read_hits
from oxteam.graphs.triplets import Triplets, triplets_of


def test_the_published_measure_of_a_worked_example(tmp_path):
    particles = [  # pt, eta, its hits' layers, and their tracks
        (2.0, 0, [0, 1, 2, 3], [1, 1, 1, 0]),  # found
        (2.0, 0, [0, 1, 2, 3], [2, 2, 0, 0]),  # only half of it, so a fake
        (0.5, 0, [0, 1, 2], [2, 0, 0]),  # slow, and lost
        (0.5, 0, [0, 1, 2], [3, 3, 3]),  # slow, and found
        (2.0, 4.5, [0, 1, 2], [4, 4, 4]),  # too far forward
        (2.0, 0, [0, 0, 1], [5, 5, 5]),  # two layers
        (2.0, 0, [0, 0, 1, 1, 2, 2, 3], [6, 7, 6, 7, 6, 7, 6]),  # found, and cloned
    ]
    rows = [(n, pt, eta, *hit) for n, (pt, eta, *hits) in enumerate(particles, 1) for hit in zip(*hits, strict=True)]
    owners, pt, eta, layers, tracks = map(
        np.array, zip(*rows, *[(0, 0, 0, layer, 8) for layer in range(3)], strict=True)
    )
    (event,) = sources.read([write_event(tmp_path)], Cuts())
    event = replace(event, hits=Hits(np.arange(len(owners)), None, layers, owners, pt, eta))
    outcomes = published.outcomes([event], [tracks])
    assert list(outcomes.figures(0.9).values()) == [0.9, 3, 2, 2, 2 / 3, 2 / 4]
    assert list(outcomes.figures(0.1).values()) == [0.1, 5, 3, 2, 3 / 5, 2 / 5]
    assert outcomes.figures(3)["efficiency"] is None


def test_features_ignore_turns_and_mirrors(tmp_path):
    hits = read_hits(write_event(tmp_path))
    r, phi, z = hits.positions.T
    moved = replace(hits, positions=np.stack([r, (1.0 - phi + np.pi) % (2 * np.pi) - np.pi, -z], 1))
    before, after = (triplets_of(Path(), each) for each in (hits, moved))
    assert before.truth(hits.particles).sum() == 2 * 40
    orders = [np.lexsort(each.hits) for each in (before, after)]
    np.testing.assert_allclose(before.features[orders[0]], after.features[orders[1]], atol=1e-4)


def test_the_best_chain_takes_its_hits_and_their_twins_and_a_rival_gets_none():
    scored = {(0, 1, 2): 0.9, (1, 2, 3): 0.9, (4, 1, 2): 0.8, (5, 6, 3): 0.95, (7, 8, 9): 0.6, (10, 11, 12): 0.4}
    hits = np.array(list(scored)).T
    pairs = np.stack([hits[0] * 13 + hits[1], hits[1] * 13 + hits[2]])
    found = assemble(Triplets(hits, pairs, np.zeros(6), None), np.array(list(scored.values())), 13, 0.5)
    assert found.tolist() == [1, 1, 1, 1, 1, 0, 0, 2, 2, 2, 0, 0, 0]


@pytest.mark.slow
def test_a_run_finds_tracks_without_their_truth(tmp_path):
    for seed in range(2):
        write_event(tmp_path, f"event{seed}", seed=seed, particles=150, noise=0)
    run, out = tmp_path / "run", tmp_path / "out" / "s.csv"
    flags = "--epochs", 1, "--sectors", 1, "--threads", 1
    assert "particles above 0.9 GeV" in succeed("tracks", "train", tmp_path, "--out", run, *flags).stdout
    assert "Tracks in held-out events" in (run / "report.html").read_text()
    out.parent.mkdir()
    score = "tracks", "score", run, tmp_path / "event1", "--out", out, "--json"
    figures = json.loads(succeed(*score, "--min-pt", 0).stdout)
    assert figures["published"]["particles"] == 150
    assert figures["published"]["efficiency"] > 0.95 and figures["published"]["fake_rate"] < 0.05
    assert Image.open(figures["files"]["plots"]).width > 1500

    tracks = Path(figures["files"]["tracks"]).read_text()
    (tmp_path / "event1-truth.csv").unlink()
    assert json.loads(succeed(*score).stdout)["published"] is None
    assert Path(figures["files"]["tracks"]).read_text() == tracks

    shutil.copy(run / "model.safetensors", out.parent)
    assert isinstance(graphs.load(out.parent), graphs.InteractionNetwork)
    with pytest.raises(UserError, match=r"finder\.safetensors is missing"):
        TrackingModel.read(out.parent)


def test_an_event_with_no_triplets_has_no_tracks(tmp_path):
    path = write_event(tmp_path, particles=1, noise=0)
    path.write_text("\n".join(path.read_text().splitlines()[:3]))
    (event,) = sources.read([path], Cuts())
    assert TrackFinder.trained([event], 0) is None
    assert TrackFinder().tracks(event, 0.5).tolist() == [0, 0]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_most_fast_particles_of_a_real_event_are_found():
    if not (folder := Path(os.environ.get("OXTEAM_DATA", "unset"), "trackml", "pixel")).is_dir():
        pytest.skip("OXTEAM_DATA does not name a folder with trackml/ in it")
    first, second = sources.read(sources.find([folder]), Cuts())
    figures = published.outcomes([second], [TrackFinder.trained([first], 0).tracks(second, 0.5)]).figures(0.9)
    assert figures["efficiency"] > 0.95 and figures["fake_rate"] < 0.05
