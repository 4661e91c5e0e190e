"""`oxteam tracks train`: from a checked setup to a finished run."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from oxteam import storage
from oxteam.errors import count, some
from oxteam.graphs import dataset, metrics, published, report
from oxteam.graphs.dataset import GraphDataset
from oxteam.graphs.detector import Floats
from oxteam.graphs.events import Graph
from oxteam.graphs.finder import TrackFinder
from oxteam.graphs.model_file import TrackingModel
from oxteam.graphs.network import InteractionNetwork
from oxteam.graphs.recipe import MIN_PT
from oxteam.graphs.run_setup import TrackingSetup
from oxteam.graphs.scoring import score_graphs
from oxteam.report.progress import say
from oxteam.team.team import Team, handle_of
from oxteam.train.checkpoint import run_folder
from oxteam.train.checkpoint.run_folder import REPORT, RESULT, RESULT_VERSION
from oxteam.train.core.batches import derive_seed, generators_kept, seed_generators
from oxteam.train.fit import fit
from oxteam.train.lr_schedule import one_cycle
from oxteam.train.result import Result, describe_workers

_CLIP = 1.0
_MOST_JUDGED = 8  # held-out events in which tracks are found for the report


def train(setup: TrackingSetup, team: Team) -> dict[str, Any]:
    """Returns what it writes to result.json. The last epoch is kept, so validation chooses nothing."""
    recipe, out = setup.recipe, setup.options.out
    with generators_kept():
        seed_generators(derive_seed(recipe.seed, "weights"))
        network = InteractionNetwork(recompute=setup.options.recompute)
    held_out = sorted({event.collision for event in setup.held_out})
    with (
        run_folder.locked(out),
        handle_of(team).showing(out, "InteractionNetwork"),
        handle_of(team).cluster.leasing(say),
    ):
        setup.prepare_folder()
        say(
            f"{count(len(setup.training), 'graph')} of {sum(graph.edges for graph in setup.training):,} edges to train "
            f"on, and {len(setup.validation):,} to validate{f' ({some(held_out, 3)})' if held_out else ''}."
        )
        result = _fit(network, setup, team)
        finder = TrackFinder.trained(setup.training_events, recipe.seed)
        TrackingModel(network, recipe, sorted({event.from_hits for event in setup.events}), finder).save(out)
        judged = [event for event in setup.held_out if event.hits][:_MOST_JUDGED] if finder else []
        outcomes = published.outcomes(judged, [finder.tracks(each, metrics.THRESHOLD) for each in judged if finder])
        scores = score_graphs(network, setup.validation, team, None)
        summary = {
            "version": RESULT_VERSION,
            "recipe": asdict(recipe),
            "training_graphs": len(setup.training),
            "held_out": held_out,
            "builder": metrics.builder_metrics(setup.events),
            "steps": len(result.losses),
            "epochs": len(result.history),
            "seconds": result.elapsed,
            "workers": describe_workers(result),
            "history": result.history,
            "val": metrics.edge_metrics(setup.validation, scores, metrics.THRESHOLD) if scores else None,
            "published": outcomes.figures(MIN_PT) if outcomes else None,
        }
        storage.write_json(out / RESULT, summary)
        report.write(out / REPORT, summary, setup, scores, outcomes)
    return summary


def _fit(network: InteractionNetwork, setup: TrackingSetup, team: Team) -> Result:
    """Learns from standardised coordinates, and leaves a network that takes them as they are."""
    recipe, options = setup.recipe, setup.options
    every = np.concatenate([graph.x for graph in setup.training])
    mean, spread = every.mean(0, dtype=np.float64), every.std(0, dtype=np.float64)
    spread[spread < 1e-6] = 1.0

    def standardised(graphs: Sequence[Graph]) -> GraphDataset:
        return GraphDataset([replace(graph, x=((graph.x - mean) / spread).astype(np.float32)) for graph in graphs])

    optimizer = torch.optim.Adam(network.parameters(), recipe.lr, betas=(0.9, 0.99), fused=True)
    result = fit(
        network,
        standardised(setup.training),
        step=dataset.augmented_step if recipe.augment else dataset.step,
        collate_fn=dataset.collate_one,
        optimizer=optimizer,
        scheduler=one_cycle(optimizer, recipe.epochs * -(-len(setup.training) // recipe.batch_size)),
        clip_grad_norm=_CLIP,
        epochs=recipe.epochs,
        max_steps=options.max_steps,
        batch_size=recipe.batch_size,
        slice_size=1,
        seed=recipe.seed,
        validation=standardised(setup.validation) if setup.validation else None,
        metrics={"auc": lambda logits, truth: metrics.auc(logits.numpy(), truth.numpy())} if setup.validation else None,
        team=team,
        out=options.out,
        resume=options.resume,
    )
    _fold_in_standardisation(network.node_encoder.first, mean, spread)
    return result


@torch.no_grad()
def _fold_in_standardisation(layer: torch.nn.Linear, mean: Floats, spread: Floats) -> None:
    weight = layer.weight / torch.from_numpy(spread)
    layer.bias.sub_(weight @ torch.from_numpy(mean))
    layer.weight.copy_(weight)
