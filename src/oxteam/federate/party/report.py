"""A party's report: alone against joint."""

from pathlib import Path
from typing import Any

from oxteam.federate.summary import figure_rows
from oxteam.report.page import write_page


def write_report(path: Path, result: dict[str, Any]) -> None:
    title = f"{result['party']}: alone and in the federation"
    write_page(
        path, "oxteam.federate.party", "report.html", title=title, run=result, rows=figure_rows(result["figures"])
    )
