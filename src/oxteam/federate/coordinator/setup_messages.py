"""What every set-up does: tell the parties what they must be told again after a restart, and agree on shared pieces."""

from collections.abc import Collection, Mapping

import numpy as np

from oxteam.errors import UserError
from oxteam.federate.coordinator.plan import Piece
from oxteam.federate.net.server import Hub, Lost, blaming
from oxteam.federate.net.wire import MAX_MESSAGE, Arrays, Malformed, Message


class Briefing:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._links = hub, dict(hub.links)
        self.messages: dict[str, list[Message]] = {name: [] for name in hub.links}

    def tell(self, name: str, message: Message) -> None:
        self._check()
        self.messages[name].append(message)
        self._links[name].tell(message)

    def agree(
        self, shares: Mapping[str, dict[str, float]], consensus: Collection[str]
    ) -> tuple[dict[str, Piece], Arrays]:
        """The pieces, and for those whose holders began from different weights, the first holder's."""
        replies = self._hub.gather_all(dict.fromkeys(self._links, Message("pieces")))
        pieces, origins = {}, {}
        for piece, held in shares.items():
            sizes, digests, first = {}, set(), next(iter(held))
            for name in held:
                with blaming(name):
                    sizes[name] = int(replies[name].get("sizes", dict).get(piece, 0))
                    digests.add(replies[name].get("origins", dict).get(piece))
                    if sizes[name] > MAX_MESSAGE // 8:
                        raise Malformed(f"it would share over {MAX_MESSAGE // 8:,} weights")
                if sizes[name] != sizes[first] or sizes[name] < 1:
                    raise UserError(
                        f"{first} and {name} share a sub-model, but {first} has {sizes[first]:,} shared weights and "
                        f"{name} has {sizes[name]:,}. Give them the same module, with something to share."
                    )
            pieces[piece] = Piece(sizes[first], piece in consensus, held)
            if len(digests) > 1:
                reply = self._hub.gather_all({first: Message("origins")}, MAX_MESSAGE)[first]
                with blaming(first):
                    origins[piece] = reply.array(piece, np.float32, (sizes[first],))
        return pieces, origins

    def end(self, pieces: Mapping[str, Piece], given: Arrays) -> dict[str, list[Message]]:
        """Adds the start, which is not sent until the plan is saved."""
        self._check()
        for name, messages in self.messages.items():
            messages.append(
                Message("start", {}, {piece: one for piece, one in given.items() if name in pieces[piece].shares})
            )
        return self.messages

    def _check(self) -> None:
        if self._hub.links != self._links:
            raise Lost
