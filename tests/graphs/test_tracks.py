"""`oxteam tracks`, and sharing out rows of unequal cost."""

import csv
import gzip
import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from commands import refusal
from graph_peers import Textbook
from hits import make_hits, write_event, write_graph
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import oxteam
from oxteam import UserError, cli
from oxteam.graphs.synthetic import generate
from oxteam.train.core.batches import Batches, cut, relative_costs
from oxteam.train.planner.load_balance import Throughput, share_out
from oxteam.vision.classifier import Classifier

FLAGS = ("--epochs", 6, "--processes", 2)


@pytest.fixture(scope="module")
def tracks(team_of):
    """The command, in this process and on the shared teams."""

    def run(*words):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cli.tracks, "open_team", lambda team, processes, *rest: nullcontext(team_of(processes)))
            return CliRunner().invoke(cli.app, ["tracks", *map(str, words)], catch_exceptions=False).stdout

    return run


def sample(seed):
    """Unequal graphs, far from standardised, whose truth is easy to learn."""
    x, edge_index, _ = generate(20 + 4 * seed, 30 + 9 * seed, seed)
    return 50 + 20 * x, edge_index, x[edge_index[0], 2] > 0


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    for seed in range(9):
        write_graph(folder / f"event{seed // 3}_g{seed % 3}.npz", *sample(seed))
    write_graph(folder / "event0_g9.npz", np.zeros((3, 3)), [[], []], [])
    return folder


@pytest.fixture(scope="module")
def run(tracks, graphs, tmp_path_factory):
    tracks("train", graphs, "--out", out := tmp_path_factory.mktemp("run"), *FLAGS)
    return out


def rows_of(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_training_holds_out_the_last_event_and_learns(run):
    result = json.loads((run / "result.json").read_text())
    assert (result["held_out"], result["training_graphs"], result["steps"]) == (["event2"], 6, 18)
    assert [worker["samples"] for worker in result["workers"]] == [18, 18]
    assert result["val"]["auc"] > 0.9
    assert result["val"]["auc"] == pytest.approx(result["history"][-1]["val_auc"], abs=2e-3)  # as saved, and as trained
    assert f"{result['val']['auc']:.4f}" in (run / "report.html").read_text()


def test_scores_are_the_saved_networks(tracks, run, graphs, tmp_path):
    odd = write_graph(tmp_path / "=a,b.npz", *sample(8))
    printed = json.loads(tracks("score", run, odd, graphs / "event0_g9.npz", "--out", tmp_path / "s.csv", "--json"))
    (x, edge_index, truth), textbook = sample(8), Textbook()
    textbook.load_state_dict(load_file(run / "model.safetensors"))
    expected = textbook(x, edge_index)[-1].detach()
    torch.testing.assert_close(oxteam.graphs.load(run)(x, edge_index)[-1], expected, atol=1e-3, rtol=1e-3)

    header, *rows = rows_of(tmp_path / "s.csv")
    assert header == ["graph", "source", "target", "score"]
    assert [row[:3] for row in rows] == [
        ["'=a,b", str(source), str(target)] for source, target in edge_index.T.tolist()
    ]
    scores = [float(row[3]) for row in rows]
    assert scores == pytest.approx(expected.sigmoid().tolist(), abs=1e-4)
    assert printed["auc"] == pytest.approx(roc_auc_score(truth, scores))
    assert len(rows_of(tmp_path / "s-tracks.csv")) == 1 + len(x) + 3  # isolated nodes too
    assert Image.open(tmp_path / "s-event.png").width > 1000


def test_the_commands_for_photographs_know_that_it_is_not_theirs(run):
    with pytest.raises(UserError, match="another kind"):
        Classifier.load(run)


def test_a_graph_with_no_edges_scores_to_an_empty_table(tracks, run, graphs, tmp_path):
    assert "0 scored" in tracks("score", run, graphs / "event0_g9.npz", "--out", tmp_path / "s.csv")
    assert len(rows_of(tmp_path / "s.csv")) == 1


@pytest.mark.slow
def test_a_resumed_run_on_one_worker_is_the_same_model(tracks, run, graphs, tmp_path):
    tracks("train", graphs, "--out", tmp_path, "--epochs", 6, "--processes", 1, "--max-steps", 4, "--recompute")
    for flags, complaint in [
        ((), "already holds a run"),
        (("--resume", "--lr", 1), "started with --lr 0.002"),
        (("--resume", "--val", graphs / "event0_g0.npz"), "its graphs were not these"),
    ]:
        with pytest.raises(UserError, match=complaint):
            tracks("train", graphs, "--out", tmp_path, *flags)
    tracks("train", graphs, "--out", tmp_path, "--resume", "--processes", 1)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path, run)), atol=1e-3, rtol=0)


def test_from_hits_to_scores_by_hit_id_with_the_runs_cuts_and_no_truth(tracks, tmp_path):
    flags = "--encoding", "cp1250", "--sectors", 2, "--phi-slope", 0.001, "--z0", 130, "--epochs", 1, "--processes", 2
    hits, title = write_event(tmp_path, zipped=True), "Źródło\n".encode("cp1250")  # Windows-1252 lacks its first byte
    hits.write_bytes(gzip.compress(title + gzip.decompress(hits.read_bytes())))
    printed = tracks("train", hits, "--out", tmp_path / "run", *flags)
    assert "builder: efficiency 1.0000" in printed
    blind = write_event(tmp_path, "new", truth=False, seed=1)
    figures = json.loads(
        tracks("score", tmp_path / "run", blind, "--out", tmp_path / "s.csv", "--json", "--processes", 2)
    )
    assert (figures["auc"], figures["builder"], figures["tracks"]["efficiency"]) == (None, None, None)
    segments = {("new-hits", str(row[0]), str(row[0] + 3)) for row in make_hits(seed=1)[0] if row[5] != 8}
    assert segments <= {tuple(row[:3]) for row in rows_of(tmp_path / "s.csv")}

    score = "score", tmp_path / "run", hits, "--out", tmp_path / "s.csv"
    assert "builder: efficiency 1.0000" in tracks(*score, "--encoding", "cp1250")
    with pytest.raises(UserError, match="not text in cp1252"):
        tracks(*score)
    with pytest.raises(UserError, match="no truth for"):
        tracks("train", blind, "--out", tmp_path / "other")
    with pytest.raises(UserError, match="part of the data"):
        tracks("score", tmp_path / "run", tmp_path / "event1", "--out", tmp_path / "event1-truth.csv.gz")
    with pytest.raises(UserError, match="holds no model"):
        tracks("score", tmp_path, blind, "--out", tmp_path / "s.csv")


def test_a_mistake_ends_the_real_command_before_anything_is_written(tmp_path):
    (tmp_path / "e-hits.csv").write_text("hit_id,x,y\n1,2,3\n")
    assert "has no column z" in refusal("tracks", "train", tmp_path, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


class Weighty(torch.utils.data.TensorDataset):
    def __init__(self, costs):
        super().__init__(torch.zeros(len(costs), 1), torch.zeros(len(costs), 1))
        self.row_costs = lambda: costs


def test_slices_are_shared_out_by_their_cost():
    costs = relative_costs(Weighty([1, 1, 6, 1, 1, 1, 1]))
    for speeds, expected in [((1, 1), [[2], [0, 1, 3, 4, 5, 6]]), ((3, 1), [[0, 1, 3], [2, 4, 5, 6]])]:
        team = {name: Throughput() for name in "ab"}
        for throughput, seconds in zip(team.values(), speeds, strict=True):
            throughput.record(1, seconds, 0)
        shares = share_out(cut(range(7), 1, costs=costs), team)
        assert [[piece.index for piece in share] for share in shares.values()] == expected
    assert Batches(7, 4, 1, 0, False, costs=costs).trial_micro_batch().rows == (2,)
    with pytest.raises(UserError, match="a number above 0 for each of its 2 rows"):
        relative_costs(Weighty([1, 0]))


def test_fit_gives_the_costly_row_a_worker_to_itself(team_of, tmp_path):
    dataset = torch.utils.data.TensorDataset(torch.zeros(5, 1), torch.zeros(5, 1))
    dataset.row_costs = lambda: [1, 1, 9, 1, 1]
    options = {"batch_size": 5, "slice_size": 1, "team": team_of(2), "progress": False}
    result = oxteam.fit(torch.nn.Linear(1, 1), dataset, loss=torch.nn.MSELoss(), **options)
    assert sorted(result.samples.values()) == [1, 4]
