"""Matching records by private set intersection, and telling each party its share of the rows."""

from collections.abc import Mapping

import numpy as np

from oxteam.federate.keys import POINT_BYTES, TAG_BYTES
from oxteam.federate.layout import PartyInfo
from oxteam.federate.net.server import FederationServer, validating
from oxteam.federate.net.wire import Array, Arrays, Message, pack_bits
from oxteam.federate.routes import Matches, Route, match_tags

Pairs = list[tuple[str, str]]


def read_infos(server: FederationServer, parties: tuple[str, ...]) -> dict[str, PartyInfo]:
    while missing := [name for name in parties if name not in server.connections]:
        server.next(missing)
    infos = {}
    for name in parties:
        with validating(name):
            infos[name] = PartyInfo.parse(server.connections[name].hello)
    return infos


def match(server: FederationServer, infos: Mapping[str, PartyInfo], pairs: Pairs) -> Matches:
    """Each list of ids is blinded by its owner and then by the other party. Neither list is ever readable here."""
    both_ways = [*pairs, *((other, one) for one, other in pairs)]
    partners: dict[str, list[str]] = {}
    for one, other in both_ways:
        if infos[one].has_ids:
            partners.setdefault(one, []).append(other)
    points: Arrays = {}
    max_bytes = POINT_BYTES * sum(infos[name].rows for name in partners)
    for name, reply in server.gather_all(dict.fromkeys(partners, Message("blind")), max_bytes).items():
        with validating(name):
            points[name] = reply.array("points", np.uint8, (infos[name].rows, POINT_BYTES))
    requests = {name: Message("blind_again", {}, {one: points[one] for one in partners[name]}) for name in partners}
    tags: dict[tuple[str, str], Array] = {}
    for name, reply in server.gather_all(requests, max_bytes).items():
        with validating(name):
            tags |= {(one, name): reply.array(one, np.uint8, (infos[one].rows, TAG_BYTES)) for one in partners[name]}
    return {
        (one, other): match_tags(tags[one, other], tags[other, one]) if one in partners else np.arange(infos[one].rows)
        for one, other in both_ways
    }


def match_counts(infos: Mapping[str, PartyInfo], pairs: Pairs, matches: Matches) -> list[dict[str, object]]:
    by = {pair: "id" if infos[pair[0]].has_ids else "position" for pair in pairs}
    return [{"parties": list(pair), "rows": int((matches[pair] >= 0).sum()), "by": by[pair]} for pair in pairs]


def bitmaps(party: str, routes: Mapping[str, Route]) -> Arrays:
    """A matched party's rows in each route, as the owner or as a passive party."""
    found = {}
    for name, route in routes.items():
        if route.owner == party:
            found[f"rows/{name}"] = pack_bits([route.rows, route.linked_rows])
        elif party in route.passive_parties:
            found[f"serves/{name}"] = pack_bits(route.passive_parties[party].serves)
    return found
