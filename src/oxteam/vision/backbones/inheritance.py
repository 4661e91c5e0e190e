"""Keeping what an earlier run's head learnt of each class, when classes are added, dropped or reordered."""

import torch
from torch import nn

from oxteam.vision.backbones import layers
from oxteam.vision.data.labels import meaning_of
from oxteam.vision.data.splits import Classes


@torch.no_grad()
def copy_head(earlier: nn.Module, known: Classes, network: nn.Module, classes: Classes) -> list[int]:
    """Returns the classes that the earlier network knew."""
    rows = _earlier_rows(known, classes)
    if rows:
        for name in layers.head_tensors(network):
            old, new = earlier.get_parameter(name), network.get_parameter(name)
            # A new class starts as the mean of the old ones, so it wins no image from them before it has learnt.
            new.copy_(old[[*rows.values()]].mean(0))
            new[[*rows]] = old[[*rows.values()]]
    return sorted(rows)


def _earlier_rows(known: Classes, classes: Classes) -> dict[int, int]:
    """By name first: a table that numbers its species may number them anew when one is added."""
    by_name = {meaning_of(name): row for row, name in enumerate(known.names)}
    by_label = {meaning_of(label): row for row, label in enumerate(known.labels)}
    rows = {at: by_name[meaning_of(name)] for at, name in enumerate(classes.names) if meaning_of(name) in by_name}
    for at, (label, name) in enumerate(zip(classes.labels, classes.names, strict=True)):
        row = by_label.get(meaning_of(label))
        if at not in rows and row is not None and row not in rows.values():
            named_by_both = name != label and known.names[row] != known.labels[row]
            if not named_by_both:
                rows[at] = row
    return rows
