"""The set-up for parties that bring modules of their own: one shared piece, and perhaps rows of it matched by id."""

import time
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from oxteam.errors import UserError, count, some
from oxteam.federate.coordinator import matching
from oxteam.federate.coordinator.layout_text import describe_matches, describe_method
from oxteam.federate.coordinator.plan import Plan
from oxteam.federate.coordinator.setup_messages import Briefing
from oxteam.federate.job import Job
from oxteam.federate.layout import MODULE, Block, Offer, choose_method
from oxteam.federate.net.server import Hub
from oxteam.federate.net.wire import Arrays, Message


def set_up_modules(hub: Hub, job: Job, offers: Mapping[str, Offer]) -> Plan:
    first, *others = offers
    for name in others:
        if bool(offers[name].samples) != bool(offers[first].samples) or offers[name].has_ids != offers[first].has_ids:
            raise UserError(f"{first} and {name} differ: either all parties bring an OwnModel, and ids, or none does.")
    block, briefing = Block(MODULE, list(offers), {}, []), Briefing(hub)
    method = choose_method(job, offers, [block], linked=False)
    keys = {name: offer.key for name, offer in offers.items()} if job.secure_aggregation else {}
    for name in offers:
        briefing.tell(name, Message("layout", {"blocks": [asdict(block)], "keys": keys}))
    began, pairs = time.monotonic(), [(first, name) for name in others if offers[first].has_ids]
    matches = matching.match(hub, offers, pairs)
    places: Arrays = {first: np.arange(offers[first].rows)} | {name: matches[first, name] for _, name in pairs}
    everywhere = np.min(list(places.values()), axis=0) >= 0
    if not everywhere.any():
        raise UserError(f"No id is at all of {some(list(offers))}. Check that they are written alike.")
    counts, total = matching.match_counts(offers, pairs, matches), sum(offer.samples for offer in offers.values())
    lines = [f"Layout: a module shared by {some(list(offers), 8)}, with {count(total, 'sample')}."]
    layout = "\n".join([*lines, *describe_matches(offers, counts), describe_method(method)])
    shown = {"layout": layout, "matches": counts, "matching_seconds": time.monotonic() - began, "owners": []}
    hub.say(layout)
    shares = {name: offer.samples / total for name, offer in offers.items()}
    for name in offers:
        told = {"rounds": method.rounds, "consensus": [], "layout": layout, "common": int(everywhere.sum())}
        arrays = {"common": places[name][everywhere].astype(np.int32)} if offers[name].has_ids else {}
        briefing.tell(name, Message("plan", told | {"course": {"shares": {MODULE: shares[name]}}}, arrays))
    pieces, origins = briefing.agree({MODULE: shares}, ())
    fingerprints = {name: offer.fingerprint for name, offer in offers.items()}
    return Plan([block], [], method, pieces, briefing.end(pieces, origins), fingerprints, shown)
