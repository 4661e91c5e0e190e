"""Adding up an array from each of its holders: in the clear, or by secure aggregation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oxteam.federate import secure_aggregation
from oxteam.federate.net.server import Hub, Lost, blaming
from oxteam.federate.net.wire import Arrays, Message
from oxteam.federate.secure_aggregation import Holders


class SecureSum:
    """The coordinator's part in one masked sum. It begins and ends while no other request is open."""

    def __init__(self, hub: Hub, holders: Holders, sizes: Mapping[str, int], units: tuple[float, ...]) -> None:
        self._hub, self._holders, self._sizes, self._units = hub, holders, sizes, units
        self._members = sorted({name for own in holders.values() for name in own if name in hub.links})
        self._require_three(self._members)
        self._keys: dict[str, str] = {}
        self._sealed: dict[str, dict[str, str]] = {}
        self._masked: dict[str, Arrays] = {}
        self.links = {name: hub.links[name] for name in self._members}
        for name, reply in hub.gather(
            dict.fromkeys(self._members, Message("deal", {"members": self._members}))
        ).items():
            with blaming(name):
                self._keys[name] = reply.get("key", str)
                self._sealed[name] = {member: str(reply.fields["shares"][member]) for member in self._members}
        self._require_three(list(self._keys))

    def takes_part(self, name: str) -> bool:
        """One that has come back since the dealing has lost its masks."""
        return name in self._keys and self._hub.links.get(name) is self.links[name]

    def fields(self, name: str) -> dict[str, Any]:
        """For the request that `name` answers with its masked term."""
        return {"dealt": {dealer: [key, self._sealed[dealer][name]] for dealer, key in self._keys.items()}}

    def add(self, name: str, reply: Message) -> None:
        shapes = {one: (self._sizes[one] * len(self._units),) for one, own in self._holders.items() if name in own}
        self._masked[name] = {one: reply.array(one, np.uint64, shape) for one, shape in shapes.items()}

    def finish(self) -> tuple[Arrays, list[str]]:
        """The sums, and who is in them. Raises Lost if too few parties are left to take the masks off."""
        answered = list(self._masked)
        if not secure_aggregation.can_unmask(set(answered), self._members, self._holders):
            raise Lost
        request = Message("reveal", {"answered": answered})
        replies = self._hub.gather({name: request for name in answered if self.takes_part(name)})
        if len(replies) < (needed := secure_aggregation.majority(len(self._members))):
            raise Lost
        shares: dict[str, list[tuple[int, bytes]]] = {dealer: [] for dealer in self._keys}
        for name, reply in list(replies.items())[:needed]:
            with blaming(name):
                for dealer, held in shares.items():
                    share = int(reply.fields["shares"][dealer], 16).to_bytes(secure_aggregation.SEED_BYTES)
                    held.append((self._members.index(name) + 1, share))
        words = secure_aggregation.unmask(self._masked, self._holders, self._keys, shares)
        return {one: secure_aggregation.from_words(total, self._units) for one, total in words.items()}, answered

    def _require_three(self, present: list[str]) -> None:
        if any(len(set(own) & set(present)) < 3 for own in self._holders.values()):
            raise Lost


def add_up(hub: Hub, kind: str, holders: Holders, sizes: Mapping[str, int], secure: bool) -> Arrays:
    """Over all the holders, for the set-up."""
    names = dict.fromkeys(name for own in holders.values() for name in own)
    room = 8 * len(secure_aggregation.STATISTIC_UNITS) * sum(sizes.values())
    if secure and names:
        masked = SecureSum(hub, holders, sizes, secure_aggregation.STATISTIC_UNITS)
        if not all(map(masked.takes_part, names)):
            raise Lost
        for name, reply in hub.gather_all({name: Message(kind, masked.fields(name)) for name in names}, room).items():
            with blaming(name):
                masked.add(name, reply)
        return masked.finish()[0]
    sums = {one: np.zeros(sizes[one]) for one in holders}
    for name, reply in hub.gather_all(dict.fromkeys(names, Message(kind)), room).items():
        with blaming(name):
            for one in (one for one, own in holders.items() if name in own):
                sums[one] += reply.array(one, np.float64, (sizes[one],), largest=1e70)
    return sums
