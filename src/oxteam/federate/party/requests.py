"""A party's checks of what the coordinator asks, against the party's own offer and the job that it approved."""

from collections.abc import Sequence

from oxteam.federate.job import FederationJob
from oxteam.federate.layout import EMPTY, NUMBERS, TEXT, WORDS, ColumnBlock, PartyInfo
from oxteam.federate.learn.problem import FitConfig
from oxteam.federate.net.wire import Malformed, Message
from oxteam.federate.tasks import LabelTask

_MAY_BECOME = {NUMBERS: {NUMBERS}, TEXT: {TEXT, WORDS}, WORDS: {WORDS}, EMPTY: {NUMBERS, TEXT, WORDS}}


def check_layout(job: FederationJob, name: str, offer: PartyInfo, blocks: Sequence[ColumnBlock], matched: bool) -> None:
    require(not matched or not (job.split == "samples" or job.epsilon), "match rows, which the job does not allow")
    is_shared = any(block.is_shared for block in blocks)
    require(not is_shared or job.split != "features", "share parameters, which the job does not allow")
    require(len({block.name for block in blocks}) == len(blocks), "have two blocks of one name")
    for block in blocks:
        holders = set(block.holders)
        are_parties = name in holders and len(holders) == len(block.holders) and holders <= set(job.parties)
        require(are_parties, "share columns with somebody who is no party")
        require(not job.secure_aggregation or len(holders) != 2, "have a secure sum of two")
        for column, kind in block.columns.items():
            require(
                kind in _MAY_BECOME.get(offer.columns.get(column, ""), ()),
                f"read {column!r} as {kind}, which is not what this party offered",
            )
    used = sorted(column for block in blocks for column in block.columns)
    require(used == sorted(offer.columns), "use other columns than this party offered")
    spans = sorted(span for block in blocks for span in block.spans)
    are_apart = all(past <= first for (_, past), (first, _) in zip(spans, spans[1:], strict=False))  # noqa: RUF007
    is_within = not (offer.exact_span and spans) or [spans[0][0], spans[-1][1]] == offer.span
    require(bool(spans) == bool(offer.span) and are_apart and is_within, "use other features than this party offered")


def check_tasks(job: FederationJob, offer: PartyInfo, tasks: Sequence[LabelTask], is_scaled: bool) -> None:
    require([task.name for task in tasks] == job.tasks, "predict other labels than the job names")
    for task in (task for task in tasks if task.name in offer.labels):
        own, classes = offer.labels[task.name], [one.casefold() for one in task.classes]
        is_whole = (
            own is not None and {one.casefold() for one in own} <= set(classes) and len(set(classes)) == len(classes)
        )
        require(is_whole or not classes, f"give the label {task.name!r} other classes than it has")
        if is_scaled and not classes and job.label_range:
            low, high = job.label_range
            require((task.centre, task.scale) == ((low + high) / 2, (high - low) / 2), "use another --label-range")


def check_plan(
    job: FederationJob, plan: Message, config: FitConfig, blocks: Sequence[ColumnBlock], matched: bool
) -> None:
    shared = {block.name for block in blocks if block.is_shared}
    require(
        {param.partition("/")[0] for param in config.shares} <= shared,
        "fetch the weights of columns that are not shared",
    )
    require(
        matched or not any(name.startswith(("rows/", "serves/")) for name in plan.arrays),
        "choose among rows that were not matched",
    )
    require(job.rounds in (None, plan.get("rounds", int)), "take other rounds than the job names")
    is_approved = (config.lr, config.seed, config.proximal) == (job.lr, job.seed, job.proximal)
    is_approved &= job.algorithm in ("auto", config.algorithm) and (job.l2 is None or set(config.l2) == {job.l2})
    require(is_approved, "train with other settings than the job names")


def require(condition: object, would: str) -> None:
    if not condition:
        raise Malformed(f"it would {would}")
