"""Finds tracks in raw hits. Small networks score triplets, first alone and then beside their neighbours and rivals."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from oxteam import storage
from oxteam.errors import UserError
from oxteam.graphs.assembly import assemble, best_of
from oxteam.graphs.detector import Floats
from oxteam.graphs.events import Event, Flags, Integers
from oxteam.graphs.recipe import FINDER
from oxteam.graphs.triplets import Triplets, triplets_of
from oxteam.report.progress import Progress
from oxteam.train.core.batches import derive_seed, generators_kept, seed_generators

_VERSION = 1
_STAGES, _FEATURES, _CONTEXT, _HIDDEN = 3, 20, 14, 64
_MOST_EVENTS = 8
_STEPS, _PASSES, _BATCH, _RATE = 4000, 30, 512, 5e-3
_NO_TRIPLET = -12.0  # as a logit


class TrackFinder(nn.ModuleList):
    def __init__(self) -> None:
        super().__init__(_classifier(_FEATURES + _CONTEXT * (stage > 0)) for stage in range(_STAGES))

    @classmethod
    def trained(cls, events: Sequence[Event], seed: int) -> Self | None:
        """None unless they have hits, with a true triplet among them."""
        with_hits = [(event.path, event.hits) for event in events if event.hits][:_MOST_EVENTS]
        found = [(triplets_of(path, hits), hits.particles) for path, hits in with_hits]
        truth = np.concatenate(
            [np.empty(0, bool), *(each.truth(owners) for each, owners in found if owners is not None)]
        )
        if not truth.any():
            return None
        with generators_kept(), Progress() as progress:
            seed_generators(derive_seed(seed, "finder"))
            finder, inputs = cls(), [triplets.features for triplets, _ in found]
            for stage in progress.track("learning triplets", list(finder), _STAGES):
                _fit(stage, np.concatenate(inputs), truth)
                inputs = [_with_context(each, _logits(stage, x)) for (each, _), x in zip(found, inputs, strict=True)]
        return finder

    def tracks(self, event: Event, threshold: float) -> Integers:
        """Each hit's track, from 1, or 0. It looks at no truth."""
        assert event.hits
        triplets = triplets_of(event.path, event.hits)
        logits = _logits(self[0], triplets.features)
        for stage in list(self)[1:]:
            logits = _logits(stage, _with_context(triplets, logits))
        return assemble(triplets, torch.from_numpy(logits).double().sigmoid().numpy(), len(event.hit_ids), threshold)

    def save(self, run: Path) -> None:
        storage.write_tensors(run / FINDER, self.state_dict(), {"version": _VERSION})

    @classmethod
    def read(cls, run: Path) -> Self:
        if not (run / FINDER).exists():
            raise UserError(f"{run / FINDER} is missing. Keep it beside the model, with which `tracks train` wrote it.")
        weights, _ = storage.read_tensors(run / FINDER, _VERSION)
        with torch.device("meta"):  # draws no random numbers
            finder = cls()
        try:
            finder.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise storage.damaged(run / FINDER, error) from error
        return finder


def _classifier(inputs: int) -> nn.Module:
    hidden = [layer for size in (inputs, _HIDDEN, _HIDDEN) for layer in (nn.Linear(size, _HIDDEN), nn.SiLU())]
    return nn.Sequential(*hidden, nn.Linear(_HIDDEN, 1), nn.Flatten(0))


def _fit(classifier: nn.Module, features: Floats, truth: Flags) -> None:
    x, y = torch.from_numpy(features), torch.from_numpy(truth).float()
    steps = min(_STEPS, _PASSES * -(-len(x) // _BATCH))
    optimizer = torch.optim.AdamW(classifier.parameters(), _RATE, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, total_steps=steps)
    for rows in torch.randint(len(x), (steps, _BATCH)):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(classifier(x[rows]), y[rows]).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()


@torch.no_grad()
def _logits(classifier: nn.Module, features: Floats) -> Floats:
    return torch.cat([classifier(rows) for rows in torch.from_numpy(features).split(16384)]).numpy()


def _with_context(triplets: Triplets, logits: Floats) -> Floats:
    """The features, and the scores of the best triplets that continue each one or compete for its hits."""
    (inner, outer), pairs = triplets.pairs, triplets.pairs.max(initial=0) + 1
    scores = np.append(logits.clip(_NO_TRIPLET, None), _NO_TRIPLET)
    curvature = np.append(triplets.curvature, 1.0)
    starting, ending = (best_of(each, logits, pairs) for each in (inner, outer))
    before, after = ending[inner], starting[outer]
    further = np.append(before, -1)[before], np.append(after, -1)[after]
    at_hit = np.full(triplets.hits.max(initial=0) + 1, _NO_TRIPLET)
    chain = scores[:-1] + np.maximum(scores[before], 0) + np.maximum(scores[after], 0)
    best_chain = at_hit.copy()
    for hits in triplets.hits:
        np.maximum.at(at_hit, hits, logits)
        np.maximum.at(best_chain, hits, chain)
    context = [
        scores[:-1],
        *(scores[other] for other in (before, after, *further)),
        *(scores[other] - scores[:-1] for other in (starting[inner], ending[outer])),
        *(at_hit[triplets.hits] - scores[:-1]),
        (best_chain[triplets.hits].max(0) - chain) / 2,
        (best_chain[triplets.hits].min(0) - chain) / 2,
        *(2 * np.log(abs(curvature[other] - curvature[:-1]).clip(2e-6, 2e-3) / 1e-4) for other in (before, after)),
    ]
    return np.hstack([triplets.features, np.stack(context, 1, dtype=np.float32) / 4])
