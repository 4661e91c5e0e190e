"""The set-up for parties that bring their own modules: one shared parameter, some of it perhaps matched by id."""

import time
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from oxteam.errors import UserError, count, some
from oxteam.federate.coordinator import matching
from oxteam.federate.coordinator.layout_text import describe_matches, describe_method
from oxteam.federate.coordinator.plan import FederationPlan
from oxteam.federate.coordinator.setup_messages import SetupMessages
from oxteam.federate.job import FederationJob
from oxteam.federate.layout import MODULE, ColumnBlock, PartyInfo, choose_method
from oxteam.federate.net.server import FederationServer
from oxteam.federate.net.wire import Arrays, Message


def set_up_modules(server: FederationServer, job: FederationJob, infos: Mapping[str, PartyInfo]) -> FederationPlan:
    first, *others = infos
    for name in others:
        if bool(infos[name].samples) != bool(infos[first].samples) or infos[name].has_ids != infos[first].has_ids:
            raise UserError(f"{first} and {name} differ: either all parties bring an OwnModel, and ids, or none does.")
    block, setup = ColumnBlock(MODULE, list(infos), {}, []), SetupMessages(server)
    method = choose_method(job, infos, [block], linked=False)
    keys = {name: info.key for name, info in infos.items()} if job.secure_aggregation else {}
    for name in infos:
        setup.send(name, Message("layout", {"blocks": [asdict(block)], "keys": keys}))
    began, pairs = time.monotonic(), [(first, name) for name in others if infos[first].has_ids]
    matches = matching.match(server, infos, pairs)
    places: Arrays = {first: np.arange(infos[first].rows)} | {name: matches[first, name] for _, name in pairs}
    everywhere = np.min(list(places.values()), axis=0) >= 0
    if not everywhere.any():
        raise UserError(f"No id is at all of {some(list(infos))}. Check that they are written alike.")
    counts, total = matching.match_counts(infos, pairs, matches), sum(info.samples for info in infos.values())
    lines = [f"Layout: a module shared by {some(list(infos), 8)}, with {count(total, 'sample')}."]
    layout = "\n".join([*lines, *describe_matches(infos, counts), describe_method(method)])
    summary = {"layout": layout, "matches": counts, "matching_seconds": time.monotonic() - began, "owners": []}
    server.say(layout)
    shares = {name: info.samples / total for name, info in infos.items()}
    for name in infos:
        fields = {"rounds": method.rounds, "consensus": [], "layout": layout, "common": int(everywhere.sum())}
        arrays = {"common": places[name][everywhere].astype(np.int32)} if infos[name].has_ids else {}
        setup.send(name, Message("plan", fields | {"course": {"shares": {MODULE: shares[name]}}}, arrays))
    params, initial_values = setup.agree({MODULE: shares}, ())
    fingerprints = {name: info.fingerprint for name, info in infos.items()}
    return FederationPlan([block], [], method, params, setup.end(params, initial_values), fingerprints, summary)
