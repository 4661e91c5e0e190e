"""A page in one file. Templates escape all text."""

import base64
from pathlib import Path

import jinja2

from oxteam import storage


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def write_page(path: Path, package: str, template: str, **values: object) -> None:
    """Fill in `package`'s `template`, which extends page.html."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in (package, "oxteam.report")])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = lambda share: f"{share:.1%}"
    environment.filters["thousands"] = lambda number: f"{number:,.0f}"
    storage.write_text(path, environment.get_template(template).render(values))
