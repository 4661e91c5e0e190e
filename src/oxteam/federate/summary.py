"""A run's figures as rows of text, for the terminal and for reports."""

from typing import Any

HEADER = ("labels of", "task", "held out", "figure", "alone", "joint")


def figure_rows(figures: list[dict[str, Any]]) -> list[list[str]]:
    return [
        [
            *(entry["party"], entry["task"], f"{entry['rows']:,}", name.replace("_", " ")),
            f"{entry['alone'][name]:.4f}" if name in entry["alone"] else "-",
            f"{'~' if entry.get('estimated') else ''}{joint:.4f}",
        ]
        for entry in figures
        for name, joint in entry["joint"].items()
    ]
