"""What a job would have a party send, and to whom, in words and as a hash that can be approved."""

import hashlib
import json
import textwrap
from dataclasses import asdict, dataclass, field

from oxteam.errors import some
from oxteam.federate.job import FederationJob
from oxteam.federate.layout import TEXT, WORDS, PartyInfo
from oxteam.federate.party.first_approvals import first_hash
from oxteam.federate.party.table_party import Terms

_BULLET = textwrap.TextWrapper(110, initial_indent="  - ", subsequent_indent="    ")
_MATCHED = "the other party learns which of its own people are in this table too"
_OUTPUTS = "a score can give away the values that it was computed from, above all if there are few columns"


@dataclass
class _Statement:
    leaves: list[str] = field(default_factory=list)  # the summary's three parts
    seen_by: list[str] = field(default_factory=list)
    risks: list[str] = field(default_factory=list)
    details: dict[str, list[str]] = field(default_factory=dict)  # by heading


def disclose(
    terms: Terms, info: PartyInfo, coordinator: str, parameters: list[str], readings: list[str]
) -> tuple[str, str]:
    """The statement and its hash, which covers every setting of the job and of the party, but not the rows.

    `parameters` are those that a party with a module of its own would share.
    """
    job, others = terms.job, ", ".join(name for name in terms.job.parties if name != terms.name)
    told = _Statement(
        seen_by=[
            f"The coordinator, at {coordinator}, passes on all messages and can read them. Outsiders cannot, as "
            "they are encrypted."
        ]
    )
    if job.describe:
        _describing(told, job)
    elif job.to:
        _scoring(told, terms, info)
    elif info.samples:
        _own_module(told, job, info, parameters)
    else:
        _training(told, job, info, bool(others))
    told.seen_by += [f"The other parties, {others}, get what is listed for them below."] * bool(others)
    columns = [*info.columns, *([f"{info.span[0]}-{info.span[1] - 1}"] if info.span else [])]
    usual = asdict(FederationJob(job.parties))
    changed = {name.replace("_", "-"): value for name, value in asdict(job).items() if value != usual[name]}
    settings = [f"{name} {some(one, 200) if isinstance(one, tuple) else one}" for name, one in changed.items()]
    about = [f"Federation {terms.federation}. Settings: {'; '.join(settings) or 'the defaults'}."]
    if not (job.to or info.samples):
        about.append(f"Columns used: {some(columns, 200) or 'none'}.")
        about += [] if job.describe else [f"Sub-model: {info.model}. Labels: {', '.join(info.labels) or 'none'}."]
    purpose = "summarise its columns" if job.describe else "make predictions" if job.to else "train a model"
    lines = [
        f"{terms.name} is asked to {purpose}{f' with {others}' if others else ''}. Its data itself stays here, and "
        "so do its readable ids."
    ]
    summary = {"WHAT LEAVES": told.leaves, "WHO SEES IT": told.seen_by, "THE RISK": told.risks}
    lines += _sections(summary | {"The job:": about} | told.details)
    # In scoring, the trained model has settled these, and a dry run does not open it.
    choices = [] if job.to else [columns, parameters, info.labels, info.model, info.label_epsilon, info.guessed_id]
    own = [terms.federation, terms.name, info.has_ids, choices]
    digest = hashlib.sha256(json.dumps([own, asdict(job), lines], sort_keys=True).encode()).hexdigest()[:32]
    digest = first_hash(terms, info, coordinator, parameters) if job.version == 1 else digest
    lines += _sections({"How the table was read. This is not sent, and the hash does not cover it:": readings})
    return "\n".join([*lines, "", f"Hash: {digest}"]), digest


def _sections(sections: dict[str, list[str]]) -> list[str]:
    return [line for heading, items in sections.items() if items for line in ("", heading, *map(_BULLET.fill, items))]


def _matching(info: PartyInfo) -> str:
    if not info.has_ids:
        return "Nothing about ids: the table has none, so rows are matched by their position."
    return (
        "Each id, hashed and blinded with a key that stays here, in a secret order: to the coordinator and to the "
        "party it is matched with. That party learns which of its own rows are here too; the coordinator, how many."
    )


def _shape(info: PartyInfo, with_columns: bool = True) -> str:
    facts = ["The number of rows"]
    facts += ["the columns' names, and whether each holds numbers or text, or is empty"] * bool(
        with_columns and info.columns
    )
    facts += ["the lowest and highest feature index"] * bool(with_columns and info.span)
    facts += [f"the name of the id column, {info.guessed_id}"] * bool(info.guessed_id)
    facts += ["if ids are digits, their length and whether they have leading zeros"] * info.has_ids
    return "; ".join(facts) + ". These are exact."


def _describing(told: _Statement, job: FederationJob) -> None:
    told.leaves.append(
        "For each column, how many values it has, their mean and spread, and its categories by name with their counts."
    )
    told.risks.append(
        f"Low. A column or a category with fewer than {job.min_count} values is held back. An extreme value still "
        "shows in a mean, and a small count can sometimes be found by subtraction."
    )
    told.details["To the coordinator and every party:"] = [
        "The number of rows, the columns' names, and the figures above, marked with this party's name."
    ]


def _scoring(told: _Statement, terms: Terms, info: PartyInfo) -> None:
    told.details["To the coordinator:"] = [_shape(info, with_columns=False)]
    if len(terms.job.parties) > 1 and terms.job.split != "samples":
        told.leaves.append("If rows must be matched with another party's, their ids, scrambled.")
        told.risks += [f"In matching, {_MATCHED}."] * info.has_ids
        told.details["If rows must be matched with another party's:"] = [_matching(info)]
        if receivers := ", ".join(name for name in terms.job.to if name != terms.name):
            told.leaves.append("A score for each matched person.")
            told.risks.append(f"High for those people: {_OUTPUTS}.")
            told.details[f"To the coordinator, which adds them up for {receivers}:"] = [
                "This sub-model's output for each matched row: one number, or one a class."
            ]
    told.leaves = told.leaves or ["The size of the table. The predictions are made here."]
    told.risks = told.risks or ["Low: nothing about any one person leaves."]


def _own_module(told: _Statement, job: FederationJob, info: PartyInfo, parameters: list[str]) -> None:
    told.leaves.append("The model's weights, as training on this data changes them.")
    told.risks.append("Moderate: weights can show whether a person was in the data, and with few samples, much more.")
    told.details["To the coordinator, which gives the other parties the average:"] = [
        "The number of samples, and each step the training loss.",
        f"Each step, the change in these parameters, which can reveal facts about samples: {some(parameters, 200)}.",
        *_masks_and_hints(job),
        *([f"{_matching(info)} Only the rows of ids that all parties have are shared."] if info.has_ids else []),
    ]


def _masks_and_hints(job: FederationJob) -> list[str]:
    masks = ["These sums and weights are masked, so that the coordinator reads only their total over parties."]
    hints = ["Now and then, a coarse curvature of the loss along the shared weights."]
    return masks * job.secure_aggregation + hints * (job.compress == "loss-aware")


def _training(told: _Statement, job: FederationJob, info: PartyInfo, has_others: bool) -> None:
    general = [_shape(info)]
    if info.labels:
        classes = (f"{task}: {some(names, 10) if names else 'a number'}" for task, names in info.labels.items())
        general.append(
            f"The labels' names and classes ({'; '.join(classes)}), and how many rows train and are held out."
        )
        if None in info.labels.values() and not job.label_range:
            general.append("The mean and variance of a label that is a number.")
    if not job.epsilon:
        general.append("Each step, two numbers: the training loss and the penalty on the weights.")
        figures = (
            f"At the end, figures on held-out rows, such as AUC, unless they rest on fewer than {job.min_count} rows."
        )
        general += [figures] * bool(info.labels)
    told.leaves.append(
        "The size of the table and the names of its columns"
        + (" and classes." if job.epsilon else ", and how well the model fits.")
    )
    told.details["To the coordinator, which shows the other parties the layout and the figures:"] = general
    by_features = has_others and job.split != "samples" and not job.epsilon
    by_samples = has_others and job.split != "features"
    if by_features:
        _by_features(
            told,
            info,
            "If another party has other columns about the same people"
            if by_samples
            else "For people whom another party has too",
        )
    if by_samples:
        _by_samples(
            told,
            job,
            info,
            "If another party has the same columns" if by_features else "For the columns that other parties have too",
        )
    if by_features and by_samples:
        told.risks.append(
            "This job allows both kinds of exchange. To rule one out, ask the coordinator for --split samples or "
            "--split features."
        )
    told.risks = told.risks or ["Low: nothing about any one person leaves."]


def _by_features(told: _Statement, info: PartyInfo, when: str) -> None:
    told.leaves.append(f"{when}: their ids, scrambled, and a score for each person at each step.")
    told.risks.append(f"High for people who are matched: {_MATCHED + ', and ' if info.has_ids else ''}{_OUTPUTS}.")
    items = [
        _matching(info),
        "For a column or an unprotected label that both have, blinded lists from which the coordinator counts how many "
        "of up to 120 matched rows agree, and not which.",
        "Each step, this sub-model's output for each matched row (one number, or one a class), and at the end its "
        "mean and its intercept: to the coordinator, which adds them up for the owner of the row's label.",
    ]
    if info.labels and info.label_epsilon is None:
        items.append("No residual: --label-epsilon is not chosen, so this party would stop the run.")
    elif info.labels:
        told.leaves.append(f"{when}: the model's error for each person.")
        items.append(
            "Which rows have a label and which are held out. Each step, a residual for each matched row: to the "
            "coordinator and those parties."
        )
        told.risks.append(
            "LABEL PROTECTION IS OFF: THE RESIDUALS GIVE AWAY THE LABELS."
            if info.label_epsilon == "off"
            else f"The errors give away labels that were first randomised, with epsilon {info.label_epsilon}, so "
            "that any one may be untrue."
        )
    told.details[f"{when}:"] = items


def _by_samples(told: _Statement, job: FederationJob, info: PartyInfo, when: str) -> None:
    least = job.min_count
    if job.epsilon:
        told.leaves.append(f"{when}: histograms and the model's weights, with noise added to both.")
        told.risks.append(
            f"Low. Those are differentially private, with epsilon {job.epsilon:g} and delta {job.delta:g}, for "
            "adding or "
            "removing one row. A person with several rows has less protection, and the exact facts below have none."
        )
        items = ["A noisy histogram of each numeric column, and each step the noisy change in the shared weights."]
    else:
        items = [
            f"Each numeric column's count, sum and sum of squares. One with fewer than {least} values is held back, "
            "and counts as missing."
        ]
        if {TEXT, WORDS} & set(info.columns.values()):
            how = (
                "as a keyed hash, at which they can guess"
                if job.version == 1
                else "encrypted so that they can read it and the coordinator cannot"
            )
            items.append(
                f"Each category, or word of free text, that {max(least, 2)} or more rows have: to the other "
                f"holders, {how}."
            )
        if info.model == "trees":
            told.leaves.append(f"{when}: totals of each column, and sums of the model's errors over groups of people.")
            exposed = "the total over parties" if job.secure_aggregation else "this party's own sums"
            told.risks.append(
                f"{'Moderate' if job.secure_aggregation else 'High'}: a group may be a single person, whose label "
                "and rough "
                f"values the coordinator can then read from {exposed}."
                + " --secure-aggregation lessens that."
                * (not job.secure_aggregation)
            )
            items.append(f"Each numeric column's distribution, as the means of groups of {least} or more values.")
            items.append(
                "For each branch of each tree, sums of gradients by the bins of each column. The other parties get "
                "only the trees and the bins."
            )
        else:
            told.leaves.append(f"{when}: totals of each column, and the model's weights as training changes them.")
            told.risks.append(
                "Moderate: totals and weights can show whether a person was in the data, and with few rows, much more."
            )
            items.append(
                "Each input's sum of squares, and each step the shared weights. The other holders get the totals "
                "and the average."
            )
            if job.l2 == 0 and info.model == "linear" and job.version > 1:
                items.append(
                    "For standard errors, sums of the products of each two inputs. The other holders get the totals."
                )
    told.details[f"{when}, to the coordinator:"] = items + _masks_and_hints(job)
