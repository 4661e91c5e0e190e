"""What a party's model file says beside its weights, and what it tells about rows that are new to it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from oxteam.errors import count
from oxteam.federate.job import FORMAT_VERSION, NEWEST_VERSION
from oxteam.federate.party.table_party import TableParty
from oxteam.federate.tasks import LabelTask
from oxteam.tables.reading import DATES


def describe_model(party: TableParty, tasks: Sequence[LabelTask], is_exact: bool) -> dict[str, Any]:
    dataset, recipes = party.dataset, {block: asdict(each) for block, each in party.preprocessors.items()}
    recipes = {
        block: {key: one for key, one in recipe.items() if key != "words" or one} for block, recipe in recipes.items()
    }
    has_words = any("words" in recipe for recipe in recipes.values())
    is_newer = (
        has_words or party.kind == "trees" or any(each.kind == DATES or each.kept for each in dataset.readings.values())
    )
    return {
        "version": NEWEST_VERSION if is_newer else FORMAT_VERSION,
        "model": party.kind,
        "exact": is_exact,
        "tasks": [asdict(task) for task in tasks],
        "blocks": [asdict(block) for block in party.blocks],
        "recipes": recipes,
        "readings": {name: asdict(each) | {"remarks": []} for name, each in dataset.readings.items()},
        "ranges": _usual_ranges(party),
    }


def _usual_ranges(party: TableParty) -> dict[str, list[float]]:
    """A standard deviation beyond this party's values, and at least four from the mean, for the other holders' sake."""
    found = {}
    for name, (mean, scale, _) in (each for one in party.preprocessors.values() for each in one.numbers.items()):
        values = np.append(np.asarray(party.dataset.numbers(name)), [mean - 3 * scale, mean + 3 * scale])
        found[name] = [float(np.nanmin(values) - scale), float(np.nanmax(values) + scale)]
    return found


def unfamiliar(party: TableParty, ranges: dict[str, list[float]]) -> list[str]:
    """`ranges` are those that `describe_model` stored. A model of an earlier release has none."""
    dataset, found = party.dataset, []
    for preprocessor in party.preprocessors.values():
        for name, (mean, scale, _) in preprocessor.numbers.items():
            (low, high), values = (
                ranges.get(name, (mean - 10 * scale, mean + 10 * scale)),
                np.asarray(dataset.numbers(name)),
            )
            if rows := int(((values < low) | (values > high)).sum()):
                found.append(f"{dataset.title(name)} is far outside the training's range in {count(rows, 'row')}")
            elif np.isnan(values).all() and not preprocessor.numbers[name][2]:
                found.append(f"{dataset.title(name)} is empty, as it never was in training")
        for name, tokens in preprocessor.categories.items():
            if (
                tokens
                and name not in preprocessor.words
                and (rows := int(preprocessor.unknown_rows(dataset, name).sum()))
            ):
                found.append(
                    f"{dataset.title(name)} has a category that is unseen, or was too rare to learn, in "
                    f"{count(rows, 'row')}"
                )
    return found
