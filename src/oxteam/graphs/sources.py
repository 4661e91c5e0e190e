"""From the paths that a user typed to events."""

from collections.abc import Sequence
from pathlib import Path

from oxteam.errors import UserError
from oxteam.graphs import building, heptrkx, trackml
from oxteam.graphs.events import Event, stem
from oxteam.graphs.recipe import Cuts
from oxteam.report.progress import Progress

_KINDS = "Give TrackML events (NAME-hits.csv, gzipped or not), HEP.TrkX graphs (.npz), or folders of them."


def find(paths: Sequence[Path]) -> list[Path]:
    """Each event's hits file and each graph file, once. An event may be named by any of its files, or their prefix."""
    try:
        files = list({file.resolve(): file for path in paths for file in _files_of(path)}.values())
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error
    by_name: dict[str, Path] = {}
    for file in files:
        if (first := by_name.setdefault(stem(file), file)) != file:
            raise UserError(f"{first} and {file} would both be called {stem(file)}. Rename one, or leave it out.")
    return files


def read(files: Sequence[Path], cuts: Cuts, encoding: str | None = None) -> list[Event]:
    def read_event(file: Path) -> Event:
        if _is_graph(file):
            return heptrkx.read_graph(file)
        return building.build(file, trackml.read_hits(file, encoding), cuts)

    with Progress() as progress:
        return [read_event(file) for file in progress.track("reading events", files, len(files))]


def is_among(path: Path, files: Sequence[Path]) -> bool:
    """Whether `path` is one of `files`, or of the files that go with them."""
    return path.exists() and any(
        own.samefile(file) for own in (path, trackml.sibling(path, "hits")) if own for file in files
    )


def _is_graph(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _part(path: Path) -> str | None:
    return match["part"].lower() if (match := trackml.PART.fullmatch(path.name)) else None


def _files_of(path: Path) -> list[Path]:
    if path.is_dir():
        # macOS leaves a hidden "._" twin of each file on other systems' disks.
        shown = (file for file in sorted(path.rglob("*")) if "/." not in f"/{file.relative_to(path).as_posix()}")
        if not (files := [file for file in shown if _is_graph(file) or _part(file) == "hits"]):
            raise UserError(f"{path} holds no events. {_KINDS}")
        return files
    if not path.exists():
        if path.parent.is_dir() and (hits := trackml.sibling(path.with_name(f"{path.name}-hits.csv"), "hits")):
            return [hits]
        raise UserError(f"{path} does not exist. {_KINDS}")
    if _part(path) in (None, "hits"):
        return [path]
    if hits := trackml.sibling(path, "hits"):
        return [hits]
    raise UserError(f"{path} has no hits file beside it. {_KINDS}")
