"""The hash that approved a job of version 1. It covers that release's statement, so no word here may change.

The statement is never shown: disclosure.py has the true one.
"""

import hashlib
import json
import textwrap
from dataclasses import asdict

from oxteam.errors import some
from oxteam.federate.job import FederationJob
from oxteam.federate.layout import PartyInfo
from oxteam.federate.party.table_party import Terms

_OUTPUTS = "An output is computed from the row's columns, and with few columns it can reveal them."
_HINTS = "Now and then, a coarse curvature of the loss along the shared weights: to the coordinator."
_NEVER = "Never sent: a cell of a feature column, or a readable id. All traffic goes through the coordinator, by TLS."
_BULLET = textwrap.TextWrapper(110, initial_indent="  - ", subsequent_indent="    ")


def first_hash(terms: Terms, info: PartyInfo, coordinator: str, parameters: list[str]) -> str:
    job, others = terms.job, ", ".join(name for name in terms.job.parties if name != terms.name) or "none"
    columns = [*info.columns, *([f"{info.span[0]}-{info.span[1] - 1}"] if info.span else [])]
    usual = asdict(FederationJob(job.parties))
    known = {name: value for name, value in asdict(job).items() if name not in ("describe", "version", "min_count")}
    changed = {name.replace("_", "-"): value for name, value in known.items() if value != usual[name]}
    settings = [f"{name} {some(one, 200) if isinstance(one, tuple) else one}" for name, one in changed.items()]
    if job.to:
        sections = _scoring(terms, info)
    else:
        sections = _own(job, info, parameters) if info.samples else _training(job, info)
    table = [f"Columns used: {some(columns, 200) or 'none'}. Sub-model: {info.model}."]
    table += [f"Labels: {', '.join(info.labels) or 'none'}."]
    lines = [
        f"{'Scoring' if job.to else 'Training'} in the federation {terms.federation}, coordinated at {coordinator}.",
        f"This party: {terms.name}. Other parties: {others}.",
        f"Settings: {'; '.join(settings) or 'the defaults'}.",
        *([] if job.to or info.samples else table),
    ]
    for heading, items in sections.items():
        lines += ["", heading, *map(_BULLET.fill, items)]
    lines += ["", _NEVER]
    # In scoring, the trained model has settled these, and a dry run does not open it.
    choices = [] if job.to else [columns, parameters, info.labels, info.model, info.label_epsilon]
    own = [terms.federation, terms.name, info.has_ids, choices]
    return hashlib.sha256(json.dumps([own, known, lines], sort_keys=True).encode()).hexdigest()[:32]


def _matching(info: PartyInfo) -> str:
    if not info.has_ids:
        return "Nothing about ids: the table has none, so rows are matched by their position."
    return (
        "Each id, hashed and blinded with a key that stays here, in a secret order: to the coordinator and to the "
        "party it is matched with. That party learns which of its own rows are here too; the coordinator, how many."
    )


def _scoring(terms: Terms, info: PartyInfo) -> dict[str, list[str]]:
    sections = {"To the coordinator:": ["The number of rows, and whether ids are digits with leading zeros."]}
    sections["If rows must be matched with another party's:"] = [_matching(info)]
    if receivers := ", ".join(name for name in terms.job.to if name != terms.name):
        sections[f"To the coordinator, which adds them up for {receivers}:"] = [
            "This sub-model's output for each matched row: one number, or one a class. " + _OUTPUTS
        ]
    return sections


def _own(job: FederationJob, info: PartyInfo, parameters: list[str]) -> dict[str, list[str]]:
    items = [
        "The number of samples, and each step the training loss.",
        f"Each step, the change in these parameters, which can reveal facts about samples: {some(parameters, 200)}.",
        *(["They are masked, so that it reads only the sum over parties."] if job.secure_aggregation else []),
        *([_HINTS] if job.compress == "loss-aware" else []),
        *([f"{_matching(info)} Only the rows of ids that all parties have are shared."] if info.has_ids else []),
    ]
    return {"To the coordinator, which gives the other parties the average:": items}


def _training(job: FederationJob, info: PartyInfo) -> dict[str, list[str]]:
    general = [
        "The number of rows, the columns' names and whether they hold numbers or text, and whether ids are digits with "
        "leading zeros."
    ]
    if info.labels:
        classes = (f"{task}: {some(names, 10) if names else 'a number'}" for task, names in info.labels.items())
        general.append(f"The labels' names and classes ({'; '.join(classes)}), and how many rows have one.")
        if None in info.labels.values() and not job.label_range:
            general.append("The mean and variance of a label that is a number.")
    if not job.epsilon:
        general.append("Each step, two numbers: the training loss and the penalty on the weights.")
        general += ["At the end, its figures on held-out rows, such as AUC."] if info.labels else []
    sections = {"To the coordinator, which shows the other parties the layout and the figures:": general}
    if job.split != "samples" and not job.epsilon:
        sections["If other parties hold other columns of the same rows:"] = [
            _matching(info),
            "Each step, this sub-model's output for each matched row (one number, or one a class), and at the end its "
            "mean: to the coordinator, which adds them up for the owner of the row's label. " + _OUTPUTS,
            *([_residuals(info)] if info.labels else []),
        ]
    if job.split != "features":
        hints = [_HINTS] if job.compress == "loss-aware" else []
        sections["If other parties hold the same columns:"] = _sharing(job, info) + hints
    return sections


def _residuals(info: PartyInfo) -> str:
    what = (
        "Which rows have a label and which are held out. Each step, a residual for each matched row: to the "
        "coordinator and those parties."
    )
    if info.label_epsilon is None:
        return "No residual: --label-epsilon is not chosen, so this party would stop the run."
    if info.label_epsilon == "off":
        return f"{what} LABEL PROTECTION IS OFF: THE RESIDUALS GIVE AWAY THE LABELS."
    return f"{what} They give away labels that were randomised first, with epsilon {info.label_epsilon}."


def _sharing(job: FederationJob, info: PartyInfo) -> list[str]:
    masked = "masked, so that the coordinator reads only the sum over parties"
    reader = masked if job.secure_aggregation else "which reads them"
    if job.epsilon:
        return [
            f"A noisy histogram of each numeric column, and each step the change in the shared sub-model's weights: "
            f"to the coordinator, {reader}. Together they are differentially private for each row, with epsilon "
            f"{job.epsilon:g} and delta {job.delta:g}."
        ]
    items = [
        f"Each input's count, sum and sum of squares, and each step the shared sub-model's weights: to the "
        f"coordinator, {reader}. The other holders get the totals and the average. These can reveal facts about rows."
    ]
    if info.columns:
        items.append(
            "A keyed hash of each category that two or more rows have. The coordinator cannot read them; the other "
            "holders can test guesses."
        )
    return items
