"""Whether matched rows are the same people, by the columns and labels that both parties have."""

from collections.abc import Mapping

import numpy as np

from oxteam.errors import UserError, some
from oxteam.federate.job import FederationJob
from oxteam.federate.keys import POINT_BYTES, TAG_BYTES
from oxteam.federate.layout import PartyInfo
from oxteam.federate.net.server import FederationServer, validating
from oxteam.federate.net.wire import Array, Message, pack_bits
from oxteam.federate.routes import Matches, match_tags

_MOST_ROWS, _FEWEST_ROWS, _MOST_COLUMNS = 120, 10, 40
_AGREES, _UNRELATED = 0.9, 0.4  # as a share of the way from chance to full agreement
_TELLS_NOTHING = 0.85  # unrelated rows agree as often as this


def check_matches(
    server: FederationServer,
    job: FederationJob,
    infos: Mapping[str, PartyInfo],
    pairs: list[tuple[str, str]],
    matches: Matches,
) -> list[str]:
    """Returns warnings. Raises if nothing that a pair shares agrees better than by chance."""
    warnings = []
    for one, other in pairs:
        agreement = _compare(server, job, infos, one, other, matches)
        scores = {
            name: (same - chance) / (1 - chance)
            for name, (same, chance) in agreement.items()
            if chance < _TELLS_NOTHING
        }
        both_label = bool(infos[one].labels.keys() & infos[other].labels.keys())
        if scores and max(scores.values()) < _UNRELATED and (len(scores) > 1 or both_label or not infos[one].has_ids):
            by, cure = (
                ("id", "If they are different people, give --split samples, or ids that differ between the sites.")
                if infos[one].has_ids
                else ("position", "Give --id-column.")
            )
            raise UserError(
                f"The rows of {one} and {other} that match by {by} do not seem to be the same people: they agree no "
                f"better than by chance in {some(list(scores))}. {cure} If those columns mean different things, "
                "rename them."
            )
        warnings += [
            f"The column {name!r} differs between {one} and {other} in {1 - same:.0%} of the matched rows that were "
            "compared, and each row is given only one party's value. If they mean different things, rename one."
            for name, (same, _) in agreement.items()
            if scores.get(name, same) < _AGREES
        ]
    return warnings


def _compare(
    server: FederationServer, job: FederationJob, infos: Mapping[str, PartyInfo], one: str, other: str, matches: Matches
) -> dict[str, tuple[float, float]]:
    """For each column: the share of matched rows that agree, and the share of mismatched ones that do."""
    columns = [name for name in infos[one].comparable if name in infos[other].comparable][:_MOST_COLUMNS]
    sample = np.flatnonzero(matches[one, other] >= 0)
    sample = sample[:: -(-len(sample) // _MOST_ROWS) or 1]
    if not columns or len(sample) < (fewest := max(_FEWEST_ROWS, job.min_count)):
        return {}
    requests, shape = {}, (3 * len(columns), len(sample))
    for name, rows in ((one, sample), (other, matches[one, other][sample])):
        chosen = pack_bits(np.isin(np.arange(infos[name].rows), rows))
        requests[name] = Message("compare", {"columns": columns, "shifts": name == one}, {"rows": chosen})

    def exchange(requests: Mapping[str, Message], key: str, width: int) -> list[Array]:
        found = []
        for name, reply in server.gather_all(requests, width * shape[0] * shape[1]).items():
            with validating(name):
                found.append(reply.array(key, np.uint8, (*shape, width)))
        return found

    points = exchange(requests, "points", POINT_BYTES)
    again = {
        name: Message("compare_again", {}, {"points": own}) for name, own in zip((other, one), points, strict=True)
    }
    counts = np.array(
        [(match_tags(*lists) >= 0).sum() for lists in zip(*exchange(again, "tags", TAG_BYTES), strict=True)]
    )
    by_column = zip(columns, counts.reshape(-1, 3).tolist(), strict=True)
    return {name: (same / known, chance / known) for name, (same, chance, known) in by_column if known >= fewest}
