"""A run's figures as rows of text, for the terminal and for reports."""

from typing import Any

from oxteam.tables import csv_text

DESCRIPTION = "description.csv"
HEADER = ("labels of", "task", "held out", "figure", "alone", "joint")
DESCRIPTION_HEADER = ("column", "level", "site", "count", "missing_share", "mean", "sd")
_TITLES = {"observed_over_expected": "observed / expected"}


def figure_rows(figures: list[dict[str, Any]]) -> list[list[str]]:
    rows = []
    for entry in figures:
        about = [entry["party"], entry["task"], _held_out(entry)]
        for name in (name for name in entry["joint"] if name not in ("auc_low", "auc_high")):
            joint = "~" * bool(entry.get("estimated")) + _figure(entry["joint"], name)
            rows.append([*about, _TITLES.get(name, name.replace("_", " ")), _figure(entry["alone"], name), joint])
        if note := entry.get("note"):
            rows.append([*about, "auc" if entry["joint"] else "all", "-", note])
    return rows


def cells(entries: list[dict[str, Any]], header: tuple[str, ...], digits: int) -> list[list[str]]:
    def cell(value: object) -> str:
        return "" if value is None else f"{value:.{digits}g}" if isinstance(value, float) else str(value)

    return [[cell(entry[key]) for key in header] for entry in entries]


def description_text(description: list[dict[str, Any]]) -> str:
    return csv_text([DESCRIPTION_HEADER, *cells(description, DESCRIPTION_HEADER, digits=10)])


def _held_out(entry: dict[str, Any]) -> str:
    counts = list(entry.get("events", {}).items())
    shown = ", ".join(f"{rows:,} of class {name}" for name, rows in (counts[1:] if len(counts) == 2 else counts[:5]))
    return f"{entry['rows']:,} ({shown}{', ...' * (len(counts) > 5)})" if shown else f"{entry['rows']:,}"


def _figure(figures: dict[str, float], name: str) -> str:
    interval = (
        f" ({figures['auc_low']:.3f} to {figures['auc_high']:.3f})" if name == "auc" and "auc_low" in figures else ""
    )
    return f"{figures[name]:.4f}{interval}" if name in figures else "-"
