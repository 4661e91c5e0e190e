"""`describe`: each column's counts, mean and spread at each site, and over all the sites."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.federate import sites
from oxteam.federate.coordinator.matching import read_infos
from oxteam.federate.job import FederationJob
from oxteam.federate.net import printable
from oxteam.federate.net.server import FederationServer, PartyLeft, validating
from oxteam.federate.net.wire import SMALL, Message
from oxteam.federate.summary import DESCRIPTION, DESCRIPTION_HEADER, description_text
from oxteam.tables import dates

POOLED, HELD_BACK = "(pooled)", "(too few rows)"

Summary = dict[str, Any]  # one site's of one column, with its number of `rows`


class DescribingRun:
    def __init__(self, server: FederationServer, job: FederationJob, out: Path) -> None:
        self._server, self._job, self._out = server, job, out

    def run(self) -> dict[str, Any]:
        while True:
            with suppress(PartyLeft):
                columns = self._gather()
                break
        description = [entry for name, by_site in columns.items() for entry in _entries(name, by_site)]
        warnings = [warning for name, by_site in columns.items() for warning in _disagreements(name, by_site)[:1]]
        for warning in warnings:
            self._server.warn(warning)
        storage.write_text(self._out / DESCRIPTION, description_text(description))
        result = {"description": description, "warnings": warnings}
        self._server.gather(dict.fromkeys(self._job.parties, Message("finish", result)))
        return result

    def _gather(self) -> dict[str, dict[str, Summary]]:
        infos, columns = read_infos(self._server, self._job.parties), dict[str, dict[str, Summary]]()
        for site, reply in self._server.gather_all(dict.fromkeys(infos, Message("describe")), 64 * SMALL).items():
            with validating(site):
                for name, told in reply.get("columns", dict).items():
                    own: Summary = {"rows": infos[site].rows, "count": int(told.get("count", 0))}
                    if "mean" in told:
                        own |= {
                            "mean": float(told["mean"]),
                            "variance": abs(told["variance"]),
                            "is_date": bool(told["is_date"]),
                        }
                    own["levels"] = {printable(level): int(times) for level, times in told.get("levels", {}).items()}
                    columns.setdefault(printable(name), {})[site] = own
        return columns


def _entries(name: str, by_site: dict[str, Summary]) -> list[dict[str, Any]]:
    told = [own for own in by_site.values() if own["count"]]
    everywhere = by_site | ({POOLED: _pooled(told)} if told else {})
    blank = dict.fromkeys(DESCRIPTION_HEADER) | {"column": name, "level": ""}
    entries = [
        blank | {"site": site} | (_figures(own) if own["count"] else {"level": HELD_BACK})
        for site, own in everywhere.items()
    ]
    for level in sorted({level for own in told for level in own["levels"]}):
        having = {site: own for site, own in everywhere.items() if level in own["levels"]}
        entries += [
            blank
            | {"level": level, "site": site, "count": own["levels"][level], "mean": own["levels"][level] / own["count"]}
            for site, own in having.items()
        ]
    return entries


def _figures(own: Summary) -> dict[str, Any]:
    found = {"count": own["count"], "missing_share": 1 - own["count"] / own["rows"]}
    if "mean" in own:
        found["mean"] = dates.iso(round(own["mean"])) if own["is_date"] else own["mean"]
        found["sd"] = (own["variance"] * own["count"] / (own["count"] - 1)) ** 0.5 if own["count"] > 1 else None
    return found


def _pooled(told: list[Summary]) -> Summary:
    count = sum(own["count"] for own in told)
    pooled = {
        "rows": sum(own["rows"] for own in told),
        "count": count,
        "levels": sum((Counter(own["levels"]) for own in told), Counter[str]()),
    }
    if len({own.get("is_date") for own in told}) > 1 or "mean" not in told[0]:
        return pooled
    mean = sum(own["count"] * own["mean"] for own in told) / count
    variance = sum(own["count"] * (own["variance"] + (own["mean"] - mean) ** 2) for own in told) / count
    return pooled | {"mean": mean, "variance": variance, "is_date": told[0]["is_date"]}


def _disagreements(name: str, by_site: dict[str, Summary]) -> list[str]:
    told = {site: own for site, own in by_site.items() if own["count"]}
    if len({own.get("is_date") for own in told.values()}) > 1:
        return [f"The column {name!r} does not hold the same kind of value at every site: numbers, dates or text."]
    found = sites.categories_disagree(name, {site: set(own["levels"]) for site, own in told.items()})
    for site, own in told.items() if len(told) > 1 else ():
        if "mean" in own:
            others = _pooled([each for each in told.values() if each is not own])
            found += sites.numbers_disagree(
                name, site, *((each["mean"], each["variance"] ** 0.5) for each in (own, others))
            )
    return found
