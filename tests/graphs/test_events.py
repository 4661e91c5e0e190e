"""Reading events and building their graphs."""

import itertools
import math
import os
import re
from pathlib import Path

import numpy as np
import pytest
from hits import make_hits, write_event, write_graph

from oxteam import UserError
from oxteam.graphs import building, detector, metrics, sources
from oxteam.graphs.events import Event, Graph
from oxteam.graphs.recipe import Cuts


def read(path, **cuts):
    (event,) = sources.read(sources.find([path]), Cuts(**cuts))
    return event


def pairs(event):
    return list(map(tuple, event.hit_ids[event.whole.edge_index].T.tolist()))


@pytest.mark.parametrize(("phi_slope", "z0", "sectors"), [(0.0006, 100, 16), (0.01, 60, 3), (1, 300, 1)])
def test_edges_and_figures_are_those_of_trying_every_pair(tmp_path, phi_slope, z0, sectors, monkeypatch):
    monkeypatch.setattr(building, "_PAIRS_AT_ONCE", 500)
    (rows, momenta), edges, segments = make_hits(), {}, []
    for (one, x1, y1, z1, _, inner, owner), (two, x2, y2, z2, _, outer, other) in itertools.product(rows, rows):
        if outer == inner + 2:
            dr, turn = math.hypot(x2, y2) - math.hypot(x1, y1), math.atan2(x1 * y2 - x2 * y1, x1 * x2 + y1 * y2)
            if abs(turn / dr) <= phi_slope and abs(z1 - math.hypot(x1, y1) * (z2 - z1) / dr) <= z0:
                edges[one, two] = owner == other != 0
            if owner == other != 0:
                segments.append(((one, two) in edges, momenta[owner] > 1))

    event = read(write_event(tmp_path), phi_slope=phi_slope, z0=z0, sectors=sectors)
    assert sorted(zip(pairs(event), event.whole.truth, strict=True)) == sorted(edges.items())
    assert metrics.builder_metrics([event]) == pytest.approx(
        {
            "efficiency": np.mean([kept for kept, _ in segments]),
            "efficiency_above_1_gev": np.mean([kept for kept, fast in segments if fast]),
            "purity": np.mean(list(edges.values())),
        }
    )
    # The sectors hold the same edges in the same order, around their own centres, and mirrored to rise in z.
    ends, whole = np.concatenate([g.x[g.edge_index] for g in event.graphs], 1), event.whole.x[event.whole.edge_index]
    np.testing.assert_allclose(1000 * abs(ends[..., ::2]), abs(whole[..., ::2]), rtol=1e-5)
    assert (abs(ends[0, :, 1]) <= 1).all() and (ends[1, :, 2] >= ends[0, :, 2]).all()


def test_barrels_join_disks_unless_a_layer_lies_between(tmp_path):
    named = {tuple((detector.LAYERS[at].volume, detector.LAYERS[at].number) for at in p) for p in detector.neighbours()}
    assert {((8, 8), (13, 2)), ((8, 2), (7, 14)), ((9, 2), (9, 4))} <= named
    assert not {((8, 2), (8, 6)), ((9, 4), (9, 2)), ((7, 14), (9, 2))} & named
    # Both lines point at the centre. The steeper passes through the second barrel on its way to the disk.
    lines = ["hit_id,x,y,z,volume_id,layer_id", "1,32,0,384,8,2", "2,50,0,600,9,2", "3,0,32,160,8,2", "4,0,120,600,9,2"]
    (tmp_path / "hits.csv").write_text("\n".join(lines))
    assert pairs(read(tmp_path / "hits.csv")) == [(1, 2)]


FORMATS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "a title, capitals and CRLF": lambda text: f"Run 7\n\n{text.upper()}".replace("\n", "\r\n").encode("utf-8-sig"),
    "another order": lambda text: "\n".join(
        ",".join(line.split(",")[::-1]) for line in [text.split()[0], *text.split()[:0:-1]]
    ).encode(),
}


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_file_in_another_format(tmp_path, file_format):
    clean = read(path := write_event(tmp_path))
    for file in tmp_path.iterdir():
        file.write_bytes(FORMATS[file_format](file.read_text()))
    assert (pairs(resaved := read(path)), resaved.built) == (pairs(clean), clean.built)


def test_an_event_is_found_once_by_any_of_its_names_and_needs_no_truth(tmp_path):
    (tmp_path / "blind").mkdir()
    path, blind = write_event(tmp_path, zipped=True), write_event(tmp_path / "blind", "event2", truth=False)
    (tmp_path / "._event1-hits.csv").write_bytes(b"\0")
    assert sources.find([tmp_path / "event1", *tmp_path.glob("event*"), tmp_path]) == [path, blind]
    assert pairs(read(path)) == pairs(read(blind)) and read(blind).whole.truth is None


@pytest.mark.parametrize(
    ("part", "old", "new", "complaint"),
    [
        ("hits", ",z,", ",height,", "has no column z"),
        ("hits", r"\n8,[^,]*", "\n8,NaN", "line 3: x is 'NaN', not a finite number"),
        ("hits", r"\n8,[^,]*", "\n8,", "line 3: x is '', not a number"),
        ("hits", r"\n8,", "\n5,", "line 3: hit_id 5 occurs twice"),
        ("hits", r",8,2\n", ",8,3\n", "line 2: the TrackML detector has no layer 3 in volume 8"),
        ("hits", r",8,2\n", ",5,8,2\n", "line 2: it has more cells than the header"),
        ("hits", r"(?s).*", "", "has no column hit_id"),
        ("truth", r"\n8,\d+", "", "lacks hit_id 8"),
        ("particles", r"(?s)\n.*", "\n", "has none of the particles of event1-truth.csv"),
        ("truth", r"\n8,\d+", "\n8,4.61401E+18", "particle_id is '4.61401E.18', not a whole number"),
    ],
)
def test_bad_events(tmp_path, part, old, new, complaint):
    path, file = write_event(tmp_path), tmp_path / f"event1-{part}.csv"
    file.write_text(re.sub(old, new, file.read_text(), count=1))
    with pytest.raises(UserError, match=complaint):
        read(path)


def test_limits_and_damage(tmp_path, monkeypatch):
    path = write_event(tmp_path, zipped=True)
    monkeypatch.setattr(building, "MAX_EDGES", 10)
    with pytest.raises(UserError, match="over 10 edges"):
        read(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match="Cannot read"):
        read(path)
    with pytest.raises(UserError, match="Cannot read"):
        read(path.rename(tmp_path / "graph.npz"))


GRAPH = np.arange(15).reshape(5, 3), [[3, 0, 1], [1, 1, 2]], [1, 0, 1]


def test_a_graph_file_keeps_its_edges_order_and_its_isolated_nodes(tmp_path):
    graph = read(write_graph(tmp_path / "g.npz", *GRAPH)).whole
    assert (graph.x.tolist(), graph.edge_index.tolist(), graph.truth.tolist()) == (GRAPH[0].tolist(), *GRAPH[1:])


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"Ri_cols": None}, "lacks Ri_cols"),
        ({"Ri_rows": [1, 1, 5]}, "edge 2 names node 5, which does not exist"),
        ({"Ro_cols": [0, 0, 2]}, "each of the 3 edges once"),
        ({"X": np.where(GRAPH[0] == 7, np.nan, 0)}, "node 2 has a NaN"),
        ({"X": np.zeros((5, 2))}, r"must be \(nodes, 3\)"),
        ({"y": [1, 0]}, "a 0 or a 1 for each"),
        ({"y": np.array([{}])}, "Cannot read"),
    ],
)
def test_bad_graph_files(tmp_path, changes, complaint):
    with pytest.raises(UserError, match=complaint):
        read(write_graph(tmp_path / "g.npz", *GRAPH, **changes))


def test_tracks_and_figures_of_a_worked_example():
    edge_index = np.array([[0, 1, 3, 4, 2, 7, 8, 5], [1, 2, 4, 5, 6, 8, 9, 7]])
    graph = Graph(np.zeros((11, 3)), edge_index, np.array([1, 1, 1, 1, 0, 1, 1, 0], bool))
    scores = np.array([0.9, 0.8, 0.7, 0.2, 0.6, 0.95, 0.5, 0.1])
    found = metrics.tracks(graph, scores >= 0.5)
    assert found.tolist() == [1, 1, 1, 0, 0, 0, 1, 2, 2, 2, 0]
    event = Event(Path("g.npz"), np.arange(11), graph, [graph], False)
    assert metrics.track_metrics([event], [found]) == {"found": 2, "efficiency": 2 / 3, "purity": 1.0}
    edges = metrics.edge_metrics([graph], [scores], 0.5)
    assert [edges[key] for key in ("auc", "precision", "recall")] == pytest.approx([10 / 12, 5 / 6, 5 / 6])


@pytest.mark.slow
def test_the_builder_keeps_the_fast_particles_of_a_real_event():
    if not (folder := Path(os.environ.get("OXTEAM_DATA", "unset"), "trackml", "small")).is_dir():
        pytest.skip("OXTEAM_DATA does not name a folder with trackml/ in it")
    built = metrics.builder_metrics([read(folder)])
    assert built["efficiency_above_1_gev"] > 0.95 and built["purity"] > 0.6
