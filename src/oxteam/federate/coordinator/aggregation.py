"""Adding up an array from each of its holders: in the clear, or by secure aggregation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oxteam.federate import secure_aggregation
from oxteam.federate.net.server import FederationServer, PartyLeft, validating
from oxteam.federate.net.wire import Arrays, Message
from oxteam.federate.secure_aggregation import Holders, Units


class SecureSum:
    """The coordinator's part in one masked sum. It begins and ends while no other request is open."""

    def __init__(self, server: FederationServer, holders: Holders, sizes: Mapping[str, int], units: Units) -> None:
        self._server, self._holders, self._sizes, self._units = server, holders, sizes, units
        self._members = sorted({name for own in holders.values() for name in own if name in server.connections})
        self._require_three(self._members)
        self._keys: dict[str, str] = {}
        self._sealed: dict[str, dict[str, str]] = {}
        self._masked: dict[str, Arrays] = {}
        self.connections = {name: server.connections[name] for name in self._members}
        request = Message("deal", {"members": self._members})
        for name, reply in server.gather(dict.fromkeys(self._members, request)).items():
            with validating(name):
                self._keys[name] = reply.get("key", str)
                self._sealed[name] = {member: str(reply.fields["shares"][member]) for member in self._members}
        self._require_three(list(self._keys))

    def takes_part(self, name: str) -> bool:
        """False for a party that has reconnected since the keys were shared, as it has lost its masks."""
        return name in self._keys and self._server.connections.get(name) is self.connections[name]

    def fields(self, name: str) -> dict[str, Any]:
        """What to add to the request that `name` answers with its masked values."""
        return {"dealt": {dealer: [key, self._sealed[dealer][name]] for dealer, key in self._keys.items()}}

    def add(self, name: str, reply: Message) -> None:
        shapes = {one: (self._sizes[one] * len(self._units),) for one, own in self._holders.items() if name in own}
        self._masked[name] = {one: reply.array(one, np.uint64, shape) for one, shape in shapes.items()}

    def finish(self) -> tuple[Arrays, list[str]]:
        """The sums, and who is in them. Raises PartyLeft if too few parties are left to take the masks off."""
        answered = list(self._masked)
        if not secure_aggregation.can_unmask(set(answered), self._members, self._holders):
            raise PartyLeft
        request = Message("reveal", {"answered": answered})
        replies = self._server.gather({name: request for name in answered if self.takes_part(name)})
        if len(replies) < (needed := secure_aggregation.majority(len(self._members))):
            raise PartyLeft
        shares: dict[str, list[tuple[int, bytes]]] = {dealer: [] for dealer in self._keys}
        for name, reply in list(replies.items())[:needed]:
            with validating(name):
                for dealer, held in shares.items():
                    share = int(reply.fields["shares"][dealer], 16).to_bytes(secure_aggregation.SEED_BYTES)
                    held.append((self._members.index(name) + 1, share))
        words = secure_aggregation.unmask(self._masked, self._holders, self._keys, shares)
        return {one: secure_aggregation.from_words(total, self._units) for one, total in words.items()}, answered

    def _require_three(self, present: list[str]) -> None:
        if any(len(set(own) & set(present)) < 3 for own in self._holders.values()):
            raise PartyLeft


def add_up(
    server: FederationServer,
    request: Message,
    holders: Holders,
    sizes: Mapping[str, int],
    secure: bool,
    is_precise: bool = True,
) -> Arrays:
    """Sum arrays when every holder must answer. Unless `is_precise`, they travel as parameters do."""
    names = dict.fromkeys(name for own in holders.values() for name in own)
    units = secure_aggregation.STATISTIC_UNITS if is_precise else secure_aggregation.PARAMETER_UNITS
    max_bytes = 8 * len(units) * sum(sizes.values())
    if secure and names:
        masked = SecureSum(server, holders, sizes, units)
        if not all(map(masked.takes_part, names)):
            raise PartyLeft
        requests = {name: replace(request, fields=request.fields | masked.fields(name)) for name in names}
        for name, reply in server.gather_all(requests, max_bytes).items():
            with validating(name):
                masked.add(name, reply)
        return masked.finish()[0]
    sums = {one: np.zeros(sizes[one]) for one in holders}
    dtype, largest = (np.float64, 1e70) if is_precise else (np.float32, 1e30)
    for name, reply in server.gather_all(dict.fromkeys(names, request), max_bytes).items():
        with validating(name):
            for one in (one for one, own in holders.items() if name in own):
                sums[one] += reply.array(one, dtype, (sizes[one],), largest)
    return sums
