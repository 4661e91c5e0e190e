"""The pages of `oxteam bench` and `oxteam bench compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oxteam.bench import charts, tables
from oxteam.bench.results import best_results, label, ranked
from oxteam.report.page import write_page


def write(path: Path, results: Mapping[str, Any]) -> None:
    details = [
        {
            "label": label(results, device),
            "kinds": charts.time_by_kind(profiled),
            "workloads": [(tables.title(own), charts.roofline(device, own), tables.operators(own)) for own in profiled],
        }
        for device in results["devices"]
        if (profiled := [workload for workload in device["workloads"] if workload["operators"]])
    ]
    team = tables.side_by_side(ranked(best_results(results))) if results["together"] else None
    values = {"title": f"Benchmark of {results['name']}", "results": results, "team": team, "details": details}
    write_page(path, __package__, "report.html", tables=tables, **values)


def write_comparison(path: Path, comparison: Mapping[str, Any]) -> None:
    table = tables.side_by_side(comparison["entrants"])
    write_page(path, __package__, "comparison.html", title="Benchmarks side by side", results=comparison, rows=table)
