"""Matching records by private set intersection, and telling each party its share of the rows."""

from collections.abc import Mapping

import numpy as np

from oxteam.federate.keys import POINT_BYTES, TAG_BYTES
from oxteam.federate.layout import Offer
from oxteam.federate.net.server import Hub, blaming
from oxteam.federate.net.wire import Array, Arrays, Message, pack_bits
from oxteam.federate.routes import Matches, Route, match_tags


def read_offers(hub: Hub, parties: tuple[str, ...]) -> dict[str, Offer]:
    hub.wait_for(parties)
    offers = {}
    for name in parties:
        with blaming(name):
            offers[name] = Offer.parse(hub.links[name].hello)
    return offers


def match(hub: Hub, offers: Mapping[str, Offer], pairs: list[tuple[str, str]]) -> Matches:
    """Each list of ids is blinded by its owner and then by the other party. Neither list is ever readable here."""
    both_ways = [*pairs, *((other, one) for one, other in pairs)]
    partners: dict[str, list[str]] = {}
    for one, other in both_ways:
        if offers[one].has_ids:
            partners.setdefault(one, []).append(other)
    points: Arrays = {}
    room = POINT_BYTES * sum(offers[name].rows for name in partners)
    for name, reply in hub.gather_all(dict.fromkeys(partners, Message("blind")), room).items():
        with blaming(name):
            points[name] = reply.array("points", np.uint8, (offers[name].rows, POINT_BYTES))
    requests = {
        name: Message("blind_again", {}, {one: points[one] for one in others}) for name, others in partners.items()
    }
    tags: dict[tuple[str, str], Array] = {}
    for name, reply in hub.gather_all(requests, room).items():
        with blaming(name):
            tags |= {(one, name): reply.array(one, np.uint8, (offers[one].rows, TAG_BYTES)) for one in partners[name]}
    return {
        (one, other): match_tags(tags[one, other], tags[other, one]) if one in partners else np.arange(offers[one].rows)
        for one, other in both_ways
    }


def match_counts(
    offers: Mapping[str, Offer], pairs: list[tuple[str, str]], matches: Matches
) -> list[dict[str, object]]:
    return [
        {
            "parties": list(pair),
            "rows": int((matches[pair] >= 0).sum()),
            "by": "id" if offers[pair[0]].has_ids else "position",
        }
        for pair in pairs
    ]


def bitmaps(party: str, routes: Mapping[str, Route]) -> Arrays:
    """A matched party's rows in each route, as the owner or as a helper."""
    found = {}
    for name, route in routes.items():
        if route.owner == party:
            found[f"rows/{name}"] = pack_bits([route.rows, route.helped])
        elif party in route.helpers:
            found[f"serves/{name}"] = pack_bits(route.helpers[party].serves)
    return found
