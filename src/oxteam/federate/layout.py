"""From who holds which columns and labels to the blocks, the tasks and the optimiser. Pure functions."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from oxteam.errors import UserError, some
from oxteam.federate.job import MODELS, FederationJob
from oxteam.federate.net.wire import Malformed, Message
from oxteam.federate.privacy import DEFAULT_ROUNDS
from oxteam.federate.tasks import MAX_CLASSES, LabelTask
from oxteam.tables.rows import MAX_ROWS

NUMBERS, TEXT, WORDS, EMPTY = "numbers", "text", "words", "empty"
MODULE = "module"  # the one block of parties that bring modules of their own
BOOSTING, TREE_ROUNDS = "boosting", 150
MAX_FEATURES = 10_000_001
MAX_CATEGORIES = 2000  # of one column at one party; rarer categories are encoded as all zeros


@dataclass(frozen=True)
class PartyInfo:
    """All that a party says of itself when it joins."""

    rows: int
    key: str  # its public key, with which other parties encrypt to it
    fingerprint: str  # a keyed hash: shows only whether a party that reconnects has the same data and options
    model: str
    columns: dict[str, str] = field(default_factory=dict)  # name to NUMBERS, TEXT, WORDS or EMPTY
    span: list[int] = field(default_factory=list)  # of sparse features: the first index, and one past the last
    exact_span: bool = False  # the span was given with --columns, not taken from the indices that occur
    labels: dict[str, list[str] | None] = field(default_factory=dict)  # to its classes, or None if they are numbers
    label_epsilon: float | str | None = None
    has_ids: bool = False
    guessed_id: str = ""  # the column, if the job names none and the party took this one for its name
    padded_ids: int = 0  # the length of ids that are digits with a leading zero
    bare_ids: int = 0  # the shortest, where all are digits and none has a leading zero
    samples: int = 0  # of a party with a module of its own and no table, whose `rows` are its ids

    @property
    def comparable(self) -> list[str]:
        """What a match may be checked by."""
        labels = [*self.labels] if self.label_epsilon in (None, "off") else []
        return [*labels, *(name for name, kind in self.columns.items() if kind != EMPTY)]

    @classmethod
    def parse(cls, hello: Message) -> Self:
        info = cls(**hello.fields)
        for name in ("rows", "samples", "padded_ids", "bare_ids"):
            hello.get(name, int)
        for name in ("key", "fingerprint", "guessed_id"):
            hello.get(name, str)
        classes = [classes for classes in info.labels.values() if classes is not None]
        if not (
            0 < info.rows <= MAX_ROWS
            and info.samples >= 0
            and len(bytes.fromhex(info.key)) == 32
            and info.model in (*MODELS, "module")
            and set(info.columns.values()) <= {NUMBERS, TEXT, WORDS, EMPTY}
            and all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in classes)
            and (info.span == [] or _is_span(*info.span))
            and (info.label_epsilon in (None, "off") or float(info.label_epsilon or 0) > 0)
        ):
            raise Malformed("its description of its table is out of bounds")
        return info


def _is_span(first: int, past: int) -> bool:
    return range(MAX_FEATURES).index(first) < range(MAX_FEATURES + 1).index(past)  # raises if out of range


@dataclass(frozen=True)
class ColumnBlock:
    """Columns that the same parties hold. It has one sub-model, which several holders share."""

    name: str
    holders: list[str]
    columns: dict[str, str]  # name to NUMBERS, TEXT or WORDS
    spans: list[list[int]]

    @property
    def is_shared(self) -> bool:
        return len(self.holders) > 1

    @property
    def has_shared_text(self) -> bool:
        """Its holders then need a common key, to encrypt the categories alike."""
        return self.is_shared and not {TEXT, WORDS}.isdisjoint(self.columns.values())

    def describe(self) -> str:
        return some([*self.columns, *(f"{first}-{past - 1}" for first, past in self.spans)], 6)


def find_blocks(infos: Mapping[str, PartyInfo]) -> list[ColumnBlock]:
    holders: dict[str, list[str]] = defaultdict(list)
    for name, info in infos.items():
        for column in info.columns:
            holders[column].append(name)
    groups: dict[tuple[str, ...], tuple[dict[str, str], list[list[int]]]] = defaultdict(lambda: ({}, []))
    for column in sorted(holders):
        kinds = {infos[name].columns[column]: name for name in holders[column]}
        text = WORDS if WORDS in kinds else TEXT
        if NUMBERS in kinds and text in kinds:
            raise UserError(
                f"The column {column!r} holds numbers at {kinds[NUMBERS]} but text at {kinds[text]}. "
                "Mend it, rename one of them, or name it in --categorical."
            )
        groups[tuple(holders[column])][0][column] = text if text in kinds else NUMBERS
    spans = _widened_spans(infos)
    for first, past in itertools.pairwise(sorted({edge for span in spans.values() for edge in span})):
        if inside := tuple(name for name, span in spans.items() if span[0] <= first < span[1]):
            groups[inside][1].append([first, past])
    if not groups:
        raise UserError("No party has a column to learn from, besides ids and labels.")
    places = {name: at for at, name in enumerate(infos)}
    ordered = sorted(groups, key=lambda names: [places[name] for name in names])
    for names in ordered:
        if other := next((name for name in names if infos[name].model != infos[names[0]].model), None):
            raise UserError(
                f"{names[0]} and {other} share columns, and so a sub-model, but {names[0]} chose "
                f"{infos[names[0]].model} and {other} chose {infos[other].model}. Give them the same --model."
            )
    return [ColumnBlock(f"block{at}", list(names), *groups[names]) for at, names in enumerate(ordered, 1)]


def _widened_spans(infos: Mapping[str, PartyInfo]) -> dict[str, list[int]]:
    """Sparse files whose indices overlap have the same features, though a rare one may not occur in each."""
    spans = {name: info.span for name, info in infos.items() if info.span}
    loose = [name for name in spans if not infos[name].exact_span]
    for _ in loose:
        for one, other in itertools.combinations(loose, 2):
            (first, past), (other_first, other_past) = spans[one], spans[other]
            if first < other_past and other_first < past:
                spans[one] = spans[other] = [min(first, other_first), max(past, other_past)]
    return spans


def find_tasks(job: FederationJob, infos: Mapping[str, PartyInfo]) -> list[LabelTask]:
    tasks = []
    for task in job.tasks:
        held = {name: info.labels[task] for name, info in infos.items() if task in info.labels}
        if not held:
            columns = "; ".join(f"{name} has {some(list(info.columns), 8)}" for name, info in infos.items())
            raise UserError(f"No party has labels in a column {task!r}: {columns}. Check --label-column.")
        spellings = {one.casefold(): one for classes in reversed(held.values()) for one in classes or ()}
        if measured := [name for name, classes in held.items() if classes is None]:
            if worded := [name for name, classes in held.items() if not all(map(_is_number, classes or ()))]:
                raise UserError(f"The label {task!r} is a number at {measured[0]} but text at {worded[0]}. Mend one.")
            tasks.append(LabelTask(task))
            continue
        if not 2 <= len(spellings) <= MAX_CLASSES:
            raise UserError(
                f"The label {task!r} has {len(spellings)} classes at {some(list(held))}; it needs 2 to {MAX_CLASSES}."
            )
        sets = {name: {one.casefold() for one in classes or ()} for name, classes in held.items()}
        for one, other in itertools.combinations(sets, 2):
            both_binary = len(sets[one]) == len(sets[other]) == 2 and len(spellings) <= 4
            if job.task == "auto" and both_binary and sets[one] != sets[other]:
                raise UserError(
                    f"The label {task!r} is {' or '.join(sorted(sets[one]))} at {one}, but "
                    f"{' or '.join(sorted(sets[other]))} at {other}. Spell the classes alike, or give "
                    "--task classes if they do differ."
                )
        numeric = all(map(_is_number, spellings))
        tasks.append(LabelTask(task, tuple(sorted(spellings.values(), key=float if numeric else str.casefold))))
    return tasks


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def without_lone_guesses(infos: Mapping[str, PartyInfo]) -> dict[str, PartyInfo]:
    """A column that only looks like ids is of no use if another table has none: rows then match by position."""
    if all(info.has_ids for info in infos.values()):
        return dict(infos)
    return {name: replace(info, has_ids=False) if info.guessed_id else info for name, info in infos.items()}


def unused_guesses(infos: Mapping[str, PartyInfo], matched: Collection[str]) -> list[str]:
    return [
        f"{name} seems to have ids in {info.guessed_id!r}, but another party has none, so rows are matched by their "
        "position. Make sure that the tables have the same order, or give each the column and --id-column."
        for name, info in infos.items()
        if name in matched and info.guessed_id and not info.has_ids
    ]


def find_pairs(
    job: FederationJob, infos: Mapping[str, PartyInfo], blocks: list[ColumnBlock], owners: list[str]
) -> list[tuple[str, str]]:
    """The parties whose rows must be matched: an owner of labels, and one with columns that the owner lacks."""
    pairs = []
    for one, other in itertools.combinations(infos, 2):
        sides = {(one in block.holders, other in block.holders) for block in blocks}
        if not ((one in owners and (False, True) in sides) or (other in owners and (True, False) in sides)):
            continue
        alike = one in owners and other in owners and (True, True) in sides
        have_ids = all(infos[name].has_ids and not infos[name].guessed_id for name in (one, other))
        if alike and (job.split == "samples" or job.epsilon or not have_ids):
            continue
        if job.split == "samples" or job.epsilon:
            setting = "--epsilon protects" if job.epsilon else "--split samples allows"
            raise UserError(f"{one} and {other} hold different columns, but {setting} only a split by samples.")
        _check_ids(job, one, other, infos)
        pairs.append((one, other))
    return pairs


def _check_ids(job: FederationJob, one: str, other: str, infos: Mapping[str, PartyInfo]) -> None:
    for first, second in ((one, other), (other, one)):
        if infos[first].has_ids and not infos[second].has_ids:
            raise UserError(f"{first} has ids and {second} has none, so their rows cannot be matched. Add the column.")
        if job.ids == "auto" and 0 < infos[second].bare_ids < infos[first].padded_ids:
            raise UserError(
                f"The ids of {first} have leading zeros and those of {second} have none, as when a spreadsheet drops "
                "them. Give --ids numbers to match 007 with 7, or --ids text to keep them apart."
            )
    if infos[one].has_ids and infos[one].guessed_id != infos[other].guessed_id:
        ours, theirs = (infos[name].guessed_id or "id" for name in (one, other))
        raise UserError(
            f"{one} seems to have its ids in {ours!r}, and {other} in {theirs!r}. If those are the same ids, give the "
            "columns one name. Otherwise give --id-column, or delete both to match by position."
        )
    if not infos[one].has_ids and infos[one].rows != infos[other].rows:
        raise UserError(
            f"With no ids, rows are matched by position, but {one} has {infos[one].rows:,} and {other} "
            f"{infos[other].rows:,}. Give --id-column."
        )


def check_sharing(job: FederationJob, shared: list[ColumnBlock]) -> None:
    if job.secure_aggregation and not shared:
        raise UserError("No parties share a column, so --secure-aggregation has nothing to protect. Leave it out.")
    for block in shared:
        about = f"{some(block.holders)} share the columns {block.describe()}"
        if job.split == "features":
            raise UserError(f"{about}, which --split features does not allow. Leave them to one, with --columns.")
        if job.secure_aggregation and len(block.holders) < 3:
            raise UserError(f"Only {about}, and secure aggregation needs three.")


def by_consensus(algorithm: str) -> bool:
    """Whether linear parties send their estimate of a shared parameter plus its dual, instead of their update."""
    return algorithm != "fedavg"


def param_name(block: str, task: int, linear: bool) -> str:
    """A linear sub-model has a parameter for each task. A network has one for all, as they share its hidden layers."""
    return f"{block}/{task}" if linear else block


@dataclass(frozen=True)
class Method:
    algorithm: str
    staleness: int
    rounds: int  # at most
    convex: bool


def choose_method(
    job: FederationJob, infos: Mapping[str, PartyInfo], blocks: list[ColumnBlock], linked: bool
) -> Method:
    """`linked`: several parties compute outputs for the same row."""
    networks = sorted({name for block in blocks for name in block.holders if infos[name].model != "linear"})
    convex, has_trees = not networks and not job.epsilon, any(infos[name].model == "trees" for name in networks)
    if shared := next(
        (block for block in blocks if block.is_shared and infos[block.holders[0]].model == "trees"), None
    ):
        _check_shared_trees(job, shared, is_alone=len(blocks) == 1 and not linked)
        return Method(BOOSTING, 0, job.rounds or TREE_ROUNDS, False)
    algorithm = job.algorithm
    if algorithm == "auto":
        algorithm = "admm" if convex else "prox" if job.l1 else "sgd" if linked or job.staleness else "fedavg"
    if algorithm == "admm" and networks:
        raise UserError(f"ADMM fits linear sub-models, and that of {networks[0]} is not one. Use --algorithm sgd.")
    if algorithm == "fedavg" and not any(block.is_shared for block in blocks) and len(infos) > 1:
        raise UserError("No two parties share a column, so FedAvg has nothing to average. Use --algorithm sgd or admm.")
    in_step = algorithm == "fedavg" or (algorithm == "admm" and linked)
    if in_step and job.staleness:
        raise UserError(f"Here {algorithm} works in synchronous rounds. Leave out --staleness, or use --algorithm sgd.")
    synchronous = in_step or job.secure_aggregation or job.epsilon or has_trees
    staleness = job.staleness if job.staleness is not None else 0 if synchronous else 4
    default_rounds = (
        TREE_ROUNDS if has_trees else DEFAULT_ROUNDS if not convex else 200 if algorithm == "fedavg" else 1000
    )
    return Method(algorithm, staleness, job.rounds or default_rounds, convex)


def _check_shared_trees(job: FederationJob, block: ColumnBlock, is_alone: bool) -> None:
    if not is_alone:
        raise UserError(
            f"{some(block.holders)} share the columns {block.describe()}. Trees can be shared only if every party has "
            "the same columns and its own labels. Choose columns with --columns, or give these parties another --model."
        )
    unfit = {"algorithm": job.algorithm != "auto", "staleness": job.staleness, "quorum": job.quorum, "l1": job.l1}
    unfit |= {"compress": job.compress != "none", "quantise": job.codec != "none"}
    if flags := [name for name, is_given in unfit.items() if is_given]:
        raise UserError(f"Shared trees are grown from every party's exact histograms. Leave out --{flags[0]}.")
