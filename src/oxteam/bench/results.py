"""A benchmark's bench.json: its best results, and saved ones side by side. It needs neither Dask nor torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError

RESULTS, RESULTS_VERSION = "bench.json", 1
_COMPARED = ("graph", "cnn")


def label(results: Mapping[str, Any], device: Mapping[str, Any]) -> str:
    """Names the machine, or the worker if its machine has several."""
    workers = {other["worker"] for other in results["devices"] if other["machine"] == device["machine"]}
    return f"{device['worker' if len(workers) > 1 else 'machine']} {device['device']}"


def best_results(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each network, the team together if it was measured, and the fastest single device."""
    found, devices = [], results["devices"]
    for name in (*_COMPARED, *results.get("own_models", ())):
        for team in (workload for workload in results["together"] if workload["name"] == name):
            peaks = {device["worker"]: device["peak_flops"] for device in reversed(devices)}  # not its TPU's
            known = set(team["shares"]) <= set(peaks)
            peak = sum(peaks[worker] for worker in team["shares"]) if known else None
            found.append(_best_result(team, f"{len(team['shares'])} of the team together", peak))
        alone = [(own, device) for device in devices for own in device["workloads"] if own["name"] == name]
        if alone:
            best, device = max(alone, key=lambda pair: pair[0]["samples_per_second"])
            found.append(_best_result(best, label(results, device), device["peak_flops"]))
    return found


def _best_result(workload: Mapping[str, Any], on: str, peak_flops: float | None) -> dict[str, Any]:
    kept = {key: workload[key] for key in ("framework", "samples_per_second", "epoch")}
    return {"workload": workload["name"], "on": on, "peak_flops": peak_flops, "doubt": workload.get("doubt")} | kept


def compare(paths: Sequence[Path]) -> dict[str, Any]:
    """What `oxteam bench compare --json` prints. `speed` is relative to the first row of the same workload."""
    rows, terms = [], dict[str, dict[str, Any]]()
    for path in paths:
        if not (file := path / RESULTS if path.is_dir() else path).exists():
            raise UserError(f"{file} does not exist. Give the --out folder of `oxteam bench`, or its {RESULTS}.")
        results = storage.read_json(file, RESULTS_VERSION)
        try:
            own = {"size": results["size"], "epoch": results["epoch"], "own_models": results.get("own_models", {})}
            rows += [{"results": str(path)} | row for row in best_results(results)]
        except (KeyError, TypeError) as error:
            raise storage.damaged(file, error) from error
        terms = {key: own[key] | terms.get(key, {}) for key in own}
        if own["size"] != terms["size"] or any(own[key] | terms[key] != terms[key] | own[key] for key in own):
            raise UserError(
                f"{paths[0]} and {path} measured different work. Run `oxteam bench` for both with the same --size, "
                "sizes of an epoch, and models of your own."
            )
    return terms | {"entrants": ranked(rows)}


def ranked(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    first = {row["workload"]: row["samples_per_second"] for row in reversed(rows)}
    in_order = sorted(rows, key=lambda row: (*_COMPARED, *sorted(first)).index(row["workload"]))
    return [{**row, "speed": row["samples_per_second"] / first[row["workload"]]} for row in in_order]
