"""`oxteam tracks train`: from a plan to a finished run."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from oxteam import storage
from oxteam.errors import count, some
from oxteam.graphs import dataset, metrics, report
from oxteam.graphs.dataset import Graphs
from oxteam.graphs.detector import Floats
from oxteam.graphs.events import Graph
from oxteam.graphs.model_file import Model
from oxteam.graphs.network import InteractionNetwork
from oxteam.graphs.run_setup import Plan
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


def train(plan: Plan, team: Team) -> dict[str, Any]:
    """Returns what it writes to result.json. The last epoch is kept, so validation chooses nothing."""
    recipe, out = plan.recipe, plan.request.out
    with generators_kept():
        seed_generators(derive_seed(recipe.seed, "weights"))
        network = InteractionNetwork(recompute=plan.request.recompute)
    held_out = sorted({event.collision for event in plan.held_out})
    with run_folder.locked(out), handle_of(team).cluster.leasing(say):
        plan.claim_folder()
        say(
            f"{count(len(plan.training), 'graph')} of {sum(graph.edges for graph in plan.training):,} edges to train "
            f"on, and {len(plan.validation):,} to validate{f' ({some(held_out, 3)})' if held_out else ''}."
        )
        result = _fit(network, plan, team)
        Model(network, recipe, sorted({event.from_hits for event in plan.events})).save(out)
        scores = score_graphs(network, plan.validation, team, None)
        summary = {
            "version": RESULT_VERSION,
            "recipe": asdict(recipe),
            "training_graphs": len(plan.training),
            "held_out": held_out,
            "builder": metrics.of_builder(plan.events),
            "steps": len(result.losses),
            "epochs": len(result.history),
            "seconds": result.elapsed,
            "workers": describe_workers(result),
            "history": result.history,
            "val": metrics.of_edges(plan.validation, scores, metrics.THRESHOLD) if scores else None,
        }
        storage.write_json(out / RESULT, summary)
        report.write(out / REPORT, summary, plan, scores)
    return summary


def _fit(network: InteractionNetwork, plan: Plan, team: Team) -> Result:
    """Learns from standardised coordinates, and leaves a network that takes them as they are."""
    recipe, request = plan.recipe, plan.request
    every = np.concatenate([graph.x for graph in plan.training])
    mean, spread = every.mean(0, dtype=np.float64), every.std(0, dtype=np.float64)
    spread[spread < 1e-6] = 1.0

    def standardised(graphs: Sequence[Graph]) -> Graphs:
        return Graphs([replace(graph, x=((graph.x - mean) / spread).astype(np.float32)) for graph in graphs])

    optimizer = torch.optim.Adam(network.parameters(), recipe.lr, betas=(0.9, 0.99), fused=True)
    result = fit(
        network,
        standardised(plan.training),
        step=dataset.step,
        collate_fn=dataset.only,
        optimizer=optimizer,
        scheduler=one_cycle(optimizer, recipe.epochs * -(-len(plan.training) // recipe.batch_size)),
        clip_grad_norm=_CLIP,
        epochs=recipe.epochs,
        max_steps=request.max_steps,
        batch_size=recipe.batch_size,
        slice_size=1,
        seed=recipe.seed,
        validation=standardised(plan.validation) if plan.validation else None,
        metrics={"auc": lambda logits, truth: metrics.auc(logits.numpy(), truth.numpy())} if plan.validation else None,
        team=team,
        out=request.out,
        resume=request.resume,
    )
    _absorb(network.node_encoder.first, mean, spread)
    return result


@torch.no_grad()
def _absorb(layer: torch.nn.Linear, mean: Floats, spread: Floats) -> None:
    weight = layer.weight / torch.from_numpy(spread)
    layer.bias.sub_(weight @ torch.from_numpy(mean))
    layer.weight.copy_(weight)
