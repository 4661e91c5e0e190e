"""Results as rows of text, for the terminal and for the page. What was not measured is left blank."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from oxteam.bench.config import title_of, unit_of
from oxteam.bench.disturbance import impossible
from oxteam.bench.results import label
from oxteam.errors import size_in_words

Figures = Mapping[str, Any]


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def _table(by_column: Iterable[Mapping[str, str]]) -> TextTable:
    """Without the columns that are blank in every row."""
    rows = list(by_column)
    header = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return TextTable(header, [[row[name] for name in header] for row in rows])


def _number(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value >= 0.01 else f"{value:.6f}".rstrip("0").rstrip(".")


def duration(seconds: float) -> str:
    unit, size = next(((u, s) for u, s in (("h", 3600), ("min", 60), ("s", 1)) if seconds >= 2 * s), ("ms", 1e-3))
    return f"{_number(seconds / size)} {unit}"


def _if(value: float | None, form: Callable[[float], str]) -> str:
    return "" if value is None else form(value)


def _giga(value: float) -> str:
    return _number(value / 1e9)


def _trust(figures: Figures) -> str:
    return "in doubt" if figures.get("doubt") else ""


def doubts(results: Figures) -> list[str]:
    """Why each measurement that is marked cannot be trusted, though it was repeated."""
    of_devices = [(f"The peak of {label(results, device)}", device) for device in results["devices"]]
    of_steps = [(f"The step of {names['network']} on {names['on']}", own) for names, own in _each(results)]
    return [f"{what} is in doubt: {each['doubt']}." for what, each in of_devices + of_steps if each.get("doubt")]


def title(workload: Figures) -> str:
    return title_of(workload.get("workload") or workload["name"]) + (", JAX" if workload["framework"] == "jax" else "")


def _each(results: Figures) -> Iterator[tuple[dict[str, str], Figures]]:
    for device in results["devices"]:
        for workload in device["workloads"]:
            yield {"network": title(workload), "on": label(results, device)}, workload


def devices(results: Figures) -> TextTable:
    return _table(
        {
            "device": label(results, device),
            "hardware": device["hardware"],
            "threads": _if(device["threads"], str),
            "peak GFLOPS": _giga(device["peak_flops"]),
            "in half precision": ", ".join(f"{_giga(peak)} ({by})" for by, peak in device["half_peak_flops"].items()),
            "memory GB/s": _giga(device["bandwidth"]),
            "trust": _trust(device),
        }
        for device in results["devices"]
    )


def steps(results: Figures) -> TextTable:
    return _table(
        {
            **names,
            "step": duration(own["step_seconds"]["median"]),
            "10% to 90%": " to ".join(duration(own["step_seconds"][key]) for key in ("p10", "p90")),
            "throughput": f"{_number(own['samples_per_second'])} {unit_of(own['name'])}/s",
            "memory": _if(own["peak_memory"], size_in_words),
            "of peak": "?" if impossible(own["utilisation"]) else f"{own['utilisation']:.0%}",
            "roofline": _if(own["roofline_seconds"], duration),
            "trust": _trust(own),
        }
        for names, own in _each(results)
    )


def precisions(results: Figures) -> TextTable:
    def row(own: Figures) -> dict[str, str]:
        half, size = own["half"], "{images} images of {pixels} px" if own["name"] == "cnn" else "{edges:,} edges"
        return {
            "float32": duration(half["float32_seconds"]),
            "half": duration(half["seconds"]),
            "type": half["type"],
            "speed in half": f"{_number(half['speedup'])} x",
            "emulated, so on": "" if half["size"] == results["size"] else size.format(**half["size"]),
        }

    return _table([names | row(own) for names, own in _each(results) if own["half"]])


def kinds(results: Figures) -> TextTable:
    def row(own: Figures) -> dict[str, str]:
        step = own["step_seconds"]["median"]
        parts = own["kinds"] | {"sum": sum(own["kinds"].values())}
        return {kind: f"{seconds / step:.0%}" for kind, seconds in parts.items()}

    return _table([names | row(own) for names, own in _each(results) if own["kinds"]])


def operators(workload: Figures) -> TextTable:
    return _table(
        {
            "operator": short_name(operator),
            "calls": f"{operator['calls']:,}",
            "time": duration(operator["seconds"]),
            "G ops/s": _giga(operator["operations"] / operator["seconds"]),
            "GB/s": _giga(operator["bytes"] / operator["seconds"]),
        }
        for operator in notable(workload)
    )


def short_name(operator: Figures) -> str:
    return str(operator["name"]) if len(operator["name"]) < 30 else f"{operator['name'][:27]}..."


def notable(workload: Figures) -> list[Figures]:
    """The operators that take at least a thousandth of the step."""
    least = workload["step_seconds"]["median"] / 1000
    return [operator for operator in workload["operators"] if operator["bytes"] and operator["seconds"] >= least]


def _epoch(epoch: Figures) -> dict[str, str]:
    return {
        "epoch": duration(epoch["seconds"]),
        "price": _if(epoch["price"], _number),
        "energy": _if(epoch["joules"], lambda joules: f"{_number(joules / 3600)} Wh ({epoch['energy_source']})"),
    }


def epochs(results: Figures) -> TextTable:
    return _table([names | _epoch(own["epoch"]) for names, own in _each(results)])


def side_by_side(best_results: Sequence[Figures]) -> TextTable:
    return _table(
        {"network": title(each), "results": each.get("results", ""), "on": each["on"]}
        | {"peak GFLOPS": _if(each["peak_flops"], _giga), "speed": f"{each['speed']:.2f} x"}
        | _epoch(each["epoch"])
        | {"trust": _trust(each)}
        for each in best_results
    )
