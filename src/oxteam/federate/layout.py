"""From who holds which columns and labels to the blocks, the tasks and the optimiser. Pure functions."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from oxteam.errors import UserError, some
from oxteam.federate.job import Job
from oxteam.federate.net.wire import Malformed, Message
from oxteam.federate.tasks import MAX_CLASSES, Task
from oxteam.tables.rows import MAX_ROWS

NUMBERS, TEXT, EMPTY = "numbers", "text", "empty"
MODULE = "module"  # the one block of parties that bring modules of their own
MAX_FEATURES = 10_000_001
MAX_CATEGORIES = 2000  # of one column at one party; rarer ones are all zeros


@dataclass(frozen=True)
class Offer:
    """All that a party says of itself when it joins."""

    rows: int
    key: str  # public, for what other parties seal to it
    fingerprint: str  # keyed: tells only whether the party has come back with the same data and choices
    model: str
    columns: dict[str, str] = field(default_factory=dict)  # name to NUMBERS, TEXT or EMPTY
    span: list[int] = field(default_factory=list)  # of sparse features: the first index, and one past the last
    exact_span: bool = False  # it was chosen, and not read off the indices that happen to occur
    labels: dict[str, list[str] | None] = field(default_factory=dict)  # to its classes, or None if they are numbers
    label_epsilon: float | str | None = None
    has_ids: bool = False
    padded_ids: int = 0  # the length of ids that are digits with a leading zero
    bare_ids: int = 0  # the shortest, where all are digits and none has a leading zero
    samples: int = 0  # of a party with a module of its own and no table, whose `rows` are its ids

    @classmethod
    def parse(cls, hello: Message) -> Self:
        offer = cls(**hello.fields)
        for name, kind in {
            "rows": int,
            "samples": int,
            "padded_ids": int,
            "bare_ids": int,
            "key": str,
            "fingerprint": str,
        }.items():
            hello.get(name, kind)
        classes = [classes for classes in offer.labels.values() if classes is not None]
        if not (
            0 < offer.rows <= MAX_ROWS
            and offer.samples >= 0
            and len(bytes.fromhex(offer.key)) == 32
            and offer.model in ("linear", "mlp", "module")
            and set(offer.columns.values()) <= {NUMBERS, TEXT, EMPTY}
            and all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in classes)
            and (
                offer.span == []
                or (range(MAX_FEATURES).index(offer.span[0]) < range(MAX_FEATURES + 1).index(*offer.span[1:]))
            )
            and (offer.label_epsilon in (None, "off") or float(offer.label_epsilon or 0) > 0)
        ):
            raise Malformed("its description of its table is out of bounds")
        return offer


@dataclass(frozen=True)
class Block:
    """Columns that the same parties hold. It has one sub-model, which several holders share."""

    name: str
    holders: list[str]
    columns: dict[str, str]  # name to NUMBERS or TEXT
    spans: list[list[int]]

    def describe(self) -> str:
        return some([*self.columns, *(f"{first}-{past - 1}" for first, past in self.spans)], 6)


def find_blocks(offers: Mapping[str, Offer]) -> list[Block]:
    holders: dict[str, list[str]] = defaultdict(list)
    for name, offer in offers.items():
        for column in offer.columns:
            holders[column].append(name)
    groups: dict[tuple[str, ...], tuple[dict[str, str], list[list[int]]]] = defaultdict(lambda: ({}, []))
    for column in sorted(holders):
        kinds = {offers[name].columns[column]: name for name in holders[column]}
        if NUMBERS in kinds and TEXT in kinds:
            raise UserError(
                f"The column {column!r} holds numbers at {kinds[NUMBERS]} but text at {kinds[TEXT]}. "
                "Mend it, rename one of them, or name it in --categorical."
            )
        groups[tuple(holders[column])][0][column] = TEXT if TEXT in kinds else NUMBERS
    spans = _widened_spans(offers)
    for first, past in itertools.pairwise(sorted({edge for span in spans.values() for edge in span})):
        if inside := tuple(name for name, span in spans.items() if span[0] <= first < span[1]):
            groups[inside][1].append([first, past])
    if not groups:
        raise UserError("No party has a column to learn from, besides ids and labels.")
    places = {name: at for at, name in enumerate(offers)}
    ordered = sorted(groups, key=lambda names: [places[name] for name in names])
    for names in ordered:
        if other := next((name for name in names if offers[name].model != offers[names[0]].model), None):
            raise UserError(
                f"{names[0]} and {other} share columns, and so a sub-model, but {names[0]} chose "
                f"{offers[names[0]].model} and {other} chose {offers[other].model}. Give them the same --model."
            )
    return [Block(f"block{at}", list(names), *groups[names]) for at, names in enumerate(ordered, 1)]


def _widened_spans(offers: Mapping[str, Offer]) -> dict[str, list[int]]:
    """Sparse files whose indices overlap have the same features, though a rare one may not occur in each."""
    spans = {name: offer.span for name, offer in offers.items() if offer.span}
    loose = [name for name in spans if not offers[name].exact_span]
    for _ in loose:
        for one, other in itertools.combinations(loose, 2):
            (first, past), (other_first, other_past) = spans[one], spans[other]
            if first < other_past and other_first < past:
                spans[one] = spans[other] = [min(first, other_first), max(past, other_past)]
    return spans


def find_tasks(job: Job, offers: Mapping[str, Offer]) -> list[Task]:
    tasks = []
    for task in job.tasks:
        held = {name: offer.labels[task] for name, offer in offers.items() if task in offer.labels}
        if not held:
            columns = "; ".join(f"{name} has {some(list(offer.columns), 8)}" for name, offer in offers.items())
            raise UserError(f"No party has labels in a column {task!r}: {columns}. Check --label-column.")
        spellings = {one.casefold(): one for classes in reversed(held.values()) for one in classes or ()}
        if measured := [name for name, classes in held.items() if classes is None]:
            if worded := [name for name, classes in held.items() if not all(map(_is_number, classes or ()))]:
                raise UserError(f"The label {task!r} is a number at {measured[0]} but text at {worded[0]}. Mend one.")
            tasks.append(Task(task))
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
        tasks.append(Task(task, tuple(sorted(spellings.values(), key=float if numeric else str.casefold))))
    return tasks


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def find_pairs(job: Job, offers: Mapping[str, Offer], blocks: list[Block], owners: list[str]) -> list[tuple[str, str]]:
    """The parties whose rows must be matched: an owner of labels, and one with columns that the owner lacks."""
    pairs = []
    for one, other in itertools.combinations(offers, 2):
        sides = {(one in block.holders, other in block.holders) for block in blocks}
        if not ((one in owners and (False, True) in sides) or (other in owners and (True, False) in sides)):
            continue
        alike = one in owners and other in owners and (True, True) in sides
        if alike and (job.split == "samples" or job.epsilon or not (offers[one].has_ids and offers[other].has_ids)):
            continue
        if job.split == "samples" or job.epsilon:
            setting = "--epsilon protects" if job.epsilon else "--split samples allows"
            raise UserError(f"{one} and {other} hold different columns, but {setting} only a split by samples.")
        _check_ids(job, one, other, offers)
        pairs.append((one, other))
    return pairs


def _check_ids(job: Job, one: str, other: str, offers: Mapping[str, Offer]) -> None:
    for first, second in ((one, other), (other, one)):
        if offers[first].has_ids and not offers[second].has_ids:
            raise UserError(f"{first} has ids and {second} has none, so their rows cannot be matched. Add the column.")
        if job.ids == "auto" and 0 < offers[second].bare_ids < offers[first].padded_ids:
            raise UserError(
                f"The ids of {first} have leading zeros and those of {second} have none, as when a spreadsheet drops "
                "them. Give --ids numbers to match 007 with 7, or --ids text to keep them apart."
            )
    if not offers[one].has_ids and offers[one].rows != offers[other].rows:
        raise UserError(
            f"With no ids, rows are matched by position, but {one} has {offers[one].rows:,} and {other} "
            f"{offers[other].rows:,}. Give --id-column."
        )


def check_sharing(job: Job, shared: list[Block]) -> None:
    if job.secure_aggregation and not shared:
        raise UserError("No parties share a column, so --secure-aggregation has nothing to protect. Leave it out.")
    for block in shared:
        about = f"{some(block.holders)} share the columns {block.describe()}"
        if job.split == "features":
            raise UserError(f"{about}, which --split features does not allow. Leave them to one, with --columns.")
        if job.secure_aggregation and len(block.holders) < 3:
            raise UserError(f"Only {about}, and secure aggregation needs three.")


def by_consensus(algorithm: str) -> bool:
    """Whether linear parties send their view of a shared piece, dual included, and not the move that they made."""
    return algorithm != "fedavg"


def piece_name(block: str, task: int, linear: bool) -> str:
    """Tasks have nothing in common in a linear sub-model. In a network they share the hidden layers."""
    return f"{block}/{task}" if linear else block


@dataclass(frozen=True)
class Method:
    algorithm: str
    staleness: int
    rounds: int  # at most
    convex: bool


def choose_method(job: Job, offers: Mapping[str, Offer], blocks: list[Block], linked: bool) -> Method:
    """`linked`: some row is spread over parties."""
    networks = sorted({name for block in blocks for name in block.holders if offers[name].model != "linear"})
    convex = not networks and not job.epsilon
    algorithm = job.algorithm
    if algorithm == "auto":
        algorithm = "admm" if convex else "prox" if job.l1 else "sgd" if linked or job.staleness else "fedavg"
    if algorithm == "admm" and networks:
        raise UserError(f"ADMM fits linear sub-models, and that of {networks[0]} is not one. Use --algorithm sgd.")
    if algorithm == "fedavg" and all(len(block.holders) == 1 for block in blocks) and len(offers) > 1:
        raise UserError("No two parties share a column, so FedAvg has nothing to average. Use --algorithm sgd or admm.")
    in_step = algorithm == "fedavg" or (algorithm == "admm" and linked)
    if in_step and job.staleness:
        raise UserError(f"Here {algorithm} works in synchronous rounds. Leave out --staleness, or use --algorithm sgd.")
    synchronous = in_step or job.secure_aggregation or job.epsilon
    staleness = job.staleness if job.staleness is not None else 0 if synchronous else 4
    return Method(
        algorithm, staleness, job.rounds or (30 if not convex else 200 if algorithm == "fedavg" else 1000), convex
    )
