"""Which files travel with a job, and where they lie in its folder."""

import os
import re
import shutil
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from oxteam import storage
from oxteam.errors import UserError, size_in_words, some
from oxteam.report.progress import say
from oxteam.team.jobs.file_transfer import FileTree
from oxteam.team.transfer.fetch import Stamp, stamp_of

Rules = list[tuple[Path, GitIgnoreSpec]]
Stamps = dict[Path, Stamp | None]

KEPT_DAYS = 30  # jobs' files, after their last use
UNSENT = "unsent"  # in a machine's cache
_MARKS_OF_A_RUN = ("steps.jsonl", "oxteam.json")
_NEVER = (".git", "__pycache__")


@dataclass(frozen=True)
class FolderLimit:
    size: int
    files: int
    cure: str = ""


WORKING_FOLDER = FolderLimit(
    200_000_000, 20_000, "Name what the job does not need in .gitignore, and pass data as --data."
)
DATA = FolderLimit(100_000_000_000, 500_000, "Keep so much on a disk that the machines share.")
WRITTEN = FolderLimit(20_000_000_000, 100_000)


def pack(folder: Path, extras: Sequence[Path], command: Sequence[str]) -> tuple[FileTree, list[str], list[str]]:
    """The job's files, where each of `extras` lies among them, and `command` with its paths changed to match."""
    tree, places = FileTree(), []
    extras = [Path(os.path.abspath(extra)) for extra in extras]  # noqa: PTH100  # links keep their names
    keys_and_caches = storage.state_folder().resolve(), storage.cache_folder().resolve()
    passed_over = {*extras, *keys_and_caches}
    try:
        _add(tree, "", folder, _walk(folder, _rules_above(folder), passed_over), WORKING_FOLDER)
    except UserError:
        tree, runs = FileTree(), list[Path]()
        _add(tree, "", folder, _walk(folder, _rules_above(folder), passed_over, runs=runs), WORKING_FOLDER)
        named = [Path(os.path.abspath(word.rpartition("=")[2])) for word in command]  # noqa: PTH100
        for run in runs:
            if any(path.is_relative_to(run) for path in named):
                _add(tree, run.relative_to(folder).as_posix(), run, _walk(run, None, passed_over), DATA)
            else:
                say(f"The run in {run.relative_to(folder)} is not sent, for its size. If the job needs it, use --data.")
    for extra in extras:
        if not extra.exists():
            raise UserError(f"{extra} does not exist. Check the path.")
        places.append(extra.relative_to(folder).as_posix() if extra.is_relative_to(folder) else extra.name)
        if not extra.is_relative_to(folder) and places[-1] in (*places[:-1], *tree.files, *tree.folders):
            raise UserError(
                f"{extra} would be called {extra.name} in the job's folder, as something else is. Rename one."
            )
        _add(tree, places[-1], extra, _walk(extra, None, set()), DATA)
    moved, sent = [*zip(extras, places, strict=True), (folder, ".")], {*tree.files, *tree.folders}
    program, *arguments = command
    if Path(os.path.abspath(program)).parent == Path(sys.executable).parent:  # noqa: PTH100
        program = Path(program).name  # each machine has its own Python
    if sys.platform == "win32" and not Path(program).parent.parts and program not in sent:
        program = re.sub(r"(?i)\.exe$", "", program)  # Windows finds it without, and no other system with
    return tree, places, [_moved(word, moved, sent) for word in (program, *arguments)]


def stamps(folder: Path) -> Stamps:
    return {path: stamp_of(path) for path in _walk(folder, None, set(), follow=False) if path.is_file()}


def written_since(folder: Path, before: Stamps) -> tuple[FileTree, str | None]:
    """The new and changed files, the smallest first if they pass the limit; and why any are left out."""
    sizes = {path: stamp[0] for path, stamp in stamps(folder).items() if stamp and stamp != before.get(path)}
    tree, total, too_large, unreadable = FileTree(), 0, [], []
    for path in sorted(sizes, key=sizes.__getitem__):
        name = path.relative_to(folder).as_posix()
        if not os.access(path, os.R_OK):
            unreadable.append(name)
        elif (total := total + sizes[path]) > WRITTEN.size or len(tree.files) == WRITTEN.files:
            too_large.append(f"{name} ({size_in_words(sizes[path])})")
        else:
            tree.files[name] = path
    tree.files = dict(sorted(tree.files.items()))
    limit = f"the limit of {size_in_words(WRITTEN.size)} and {WRITTEN.files:,} files"
    reasons = [f"{some(too_large[::-1])} would pass {limit}"] * bool(too_large)
    return tree, "; ".join(reasons + [f"{some(unreadable)} cannot be read"] * bool(unreadable)) or None


def set_aside(folder: Path, before: Stamps, job: int) -> Path:
    """Keep what a job wrote for `KEPT_DAYS`, as not all of it reached the leader. Returns where it now is."""
    home = storage.private_folder(storage.cache_folder() / UNSENT)
    for earlier in home.iterdir():
        if earlier.stat().st_mtime < time.time() - KEPT_DAYS * 86_400:
            shutil.rmtree(earlier, ignore_errors=True)
    for path, stamp in before.items():
        if stamp_of(path) == stamp:
            with suppress(OSError):
                path.unlink()
    os.utime(folder)
    return folder.rename(home / f"job-{job}-{uuid.uuid4().hex[:8]}")


def _add(tree: FileTree, place: str, root: Path, paths: Iterable[Path], limit: FolderLimit) -> None:
    sizes: Counter[str] = Counter()
    total = 0
    for number, path in enumerate(paths, 1):
        inner = path.parts[len(root.parts) :]
        name = "/".join(filter(None, (place, *inner)))
        if path.is_dir():
            tree.folders.append(name)
        elif path.is_file():
            tree.files[name] = path
            sizes[inner[0] if inner else path.name] += (size := path.stat().st_size)
            total += size
        if total > limit.size or number > limit.files:
            largest = [f"{name} ({size_in_words(size)})" for name, size in sizes.most_common(3)]
            raise UserError(
                f"{root} holds over {size_in_words(limit.size)} or {limit.files:,} files, the limit. "
                f"The largest so far: {some(largest)}. {limit.cure}"
            )


def _walk(
    path: Path,
    rules: Rules | None,
    passed_over: set[Path],
    follow: bool = True,
    above: tuple[Path, ...] = (),
    runs: list[Path] | None = None,
) -> Iterator[Path]:
    """`path` and all beneath it. With `rules`, less what git would ignore, and virtual environments.

    If `runs` is given, the folders of training runs are put there instead.
    """
    if runs is not None and above and path.is_dir() and any((path / mark).is_file() for mark in _MARKS_OF_A_RUN):
        runs.append(path)
        return
    yield path
    if not path.is_dir() or (target := path.resolve()) in above or (not follow and above and path.is_symlink()):
        return
    rules = None if rules is None else [*rules, *_rules_in(path)]
    try:
        children = sorted(path.iterdir())
    except OSError as error:
        raise UserError(f"Cannot list {path}: {error.strerror}. Mend that, or name it in .gitignore.") from error
    for child in children:
        if child.name not in _NEVER and child not in passed_over and not (rules is not None and _ignored(child, rules)):
            yield from _walk(child, rules, passed_over, follow, (*above, target), runs)


def _ignored(path: Path, rules: Rules) -> bool:
    ending = "/" * path.is_dir()
    for base, spec in reversed(rules):  # the nearest file decides
        if (ignored := spec.check_file(path.relative_to(base).as_posix() + ending).include) is not None:
            return ignored
    return bool(ending) and any(os.path.exists(path / mark) for mark in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110


def _rules_in(folder: Path) -> Rules:
    if not (file := folder / ".gitignore").is_file():
        return []
    return [(folder, GitIgnoreSpec.from_lines(file.read_text("utf-8-sig", "surrogateescape").splitlines()))]


def _rules_above(folder: Path) -> Rules:
    """Those of the repository that `folder` lies in, unless they would ignore it whole."""
    rules: Rules = []
    for inner, parent in zip((folder, *folder.parents), folder.parents, strict=False):
        if (inner / ".git").exists():
            return [] if _ignored(folder, rules) else rules
        rules = [*_rules_in(parent), *rules]
    return []


def _moved(word: str, moved: Sequence[tuple[Path, str]], sent: set[str]) -> str:
    """Rewrite an argument (or `--flag=path`) that names a sent file by an outside path, to its path in the job."""
    flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
    if not (Path(value).is_absolute() or value.startswith("..")):
        # Only on Windows can a sent file's name differ by its slashes, and there the forward one works too.
        is_sent = os.sep in value and Path(value).as_posix() in sent
        return flag + equals + value.replace(os.sep, "/") if is_sent else word
    path = Path(os.path.abspath(value))  # noqa: PTH100
    for source, place in moved:
        if path.is_relative_to(source) and (name := Path(place, path.relative_to(source)).as_posix()) in sent:
            return f"{flag}{equals}./{name}"
    return word
