"""How a party's table was read, in words for its owner alone."""

import numpy as np

from oxteam.errors import count, some
from oxteam.federate.party.dataset import PartyDataset
from oxteam.tables import dates
from oxteam.tables.reading import DATES, EMPTY, UNIQUE, WORDS, ReadColumn


def describe_readings(dataset: PartyDataset) -> list[str]:
    table = dataset.table
    ids = some([table.columns[key].name for key in dataset.id_keys])
    guess = " (by its name, and as no two rows have the same)" * bool(dataset.guessed_id)
    lines = [f"{count(table.rows, 'row')}, with {f'ids in {ids}{guess}' if ids else 'no ids'}"]
    for labels in dataset.labels.values():
        kind = f"the classes {some(labels.classes, 8)}" if labels.classes else "a number"
        lacking = [f"{count(missing, 'row')} without one"] if (missing := int((~labels.present).sum())) else []
        lines.append(
            f"{labels.read.column.name}: the label, {'; '.join([kind, *lacking, *labels.read.reading.remarks])}"
        )
    if dataset.span:
        lines.append(f"sparse features {dataset.span[0]} to {dataset.span[1] - 1}")
    for key in dataset.columns:
        read = dataset.read(key)
        lines.append(f"{read.column.name}: {'; '.join([*_content(read, table.rows), *read.reading.remarks])}")
    used = {*dataset.id_keys, *dataset.labels, *dataset.columns}
    unused = [column.name for key, column in table.columns.items() if key not in used and table.sparse is None]
    return lines + [
        f"left out: {what}" for what in (*table.dropped, *([f"{some(unused, 20)}, by choice"] if unused else []))
    ]


def _content(read: ReadColumn, rows: int) -> list[str]:
    kind = read.reading.kind
    if kind == EMPTY:
        return ["empty"]
    if read.numbers is not None:
        bounds = np.nanmin(read.numbers), np.nanmax(read.numbers)
        low, high = map(dates.iso, bounds) if kind == DATES else (f"{bound:,.10g}" for bound in bounds)
        found, missing = [f"{kind} from {low} to {high}"], int(np.isnan(read.numbers).sum())
    else:
        codes, values = read.categories()
        counts, is_value = np.bincount(codes, minlength=len(values)), np.array([*map(bool, values)])
        commonest = [values[at][:20] for at in np.argsort(-counts, kind="stable") if values[at]]
        found, missing = [f"categories ({some(commonest, 4)})"], int(counts[~is_value].sum())
        if kind == WORDS:
            found = ["free text, in which each common word is an input"]
        elif kind == UNIQUE:
            found = ["LEFT OUT, as every row has another value"]
        elif 2 * (alone := int((counts[is_value] == 1).sum())) > rows:
            found.append(f"{count(alone, 'row')} have one that no other has, from which nothing is learnt")
    return found + [f"{missing:,} missing"] * bool(missing)
