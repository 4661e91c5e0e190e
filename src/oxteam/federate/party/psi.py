"""A party's half of private set intersection."""

from collections.abc import Sequence

import numpy as np

from oxteam.federate.keys import POINT_BYTES, KeyPair, derive, random_words
from oxteam.federate.net.wire import Malformed, Message


class PsiParty:
    def __init__(self, rows: int, ids: Sequence[str] | None, secret: bytes, salt: str) -> None:
        """Without `ids` it refuses to take part, and the rows keep their order."""
        self._ids, self._keys, self._salt = ids, KeyPair(derive(secret, "matching")), salt
        # order[i] is the row of the table that is sent in position i.
        self.order = np.arange(rows) if ids is None else np.argsort(random_words(derive(secret, "order"), rows))

    def answer(self, request: Message) -> Message:
        if (ids := self._ids) is None:
            raise Malformed("it asks for ids that need no matching")
        if request.kind == "blind":
            return Message("blind", {}, {"points": self._keys.blind((ids[row] for row in self.order), self._salt)})
        lists = {name: request.array(name, np.uint8, (len(one), POINT_BYTES)) for name, one in request.arrays.items()}
        return Message("blind_again", {}, {name: self._keys.blind_again(points) for name, points in lists.items()})
