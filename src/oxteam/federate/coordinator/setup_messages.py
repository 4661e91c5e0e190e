"""The set-up's messages, recorded so that they can be replayed to a party that reconnects."""

from collections.abc import Collection, Mapping

import numpy as np

from oxteam.errors import UserError
from oxteam.federate.coordinator.plan import SharedParam
from oxteam.federate.net.server import FederationServer, validating
from oxteam.federate.net.wire import MAX_MESSAGE, Arrays, Malformed, Message


class SetupMessages:
    def __init__(self, server: FederationServer) -> None:
        self._server, self._connections = server, dict(server.connections)
        self.messages: dict[str, list[Message]] = {name: [] for name in server.connections}

    def send(self, name: str, message: Message) -> None:
        self._server.require_unchanged(self._connections)
        self.messages[name].append(message)
        self._connections[name].send(message)

    def agree(
        self, shares: Mapping[str, dict[str, float]], consensus: Collection[str]
    ) -> tuple[dict[str, SharedParam], Arrays]:
        """Check that holders agree on each shared parameter's size. Where initial values differ, fetch the first's."""
        replies = self._server.gather_all(dict.fromkeys(self._connections, Message("pieces")))
        params, initial_values = {}, {}
        for param, held in shares.items():
            sizes, digests, first = {}, set(), next(iter(held))
            for name in held:
                with validating(name):
                    sizes[name] = int(replies[name].get("sizes", dict).get(param, 0))
                    digests.add(replies[name].get("origins", dict).get(param))
                    if sizes[name] > MAX_MESSAGE // 8:
                        raise Malformed(f"it would share over {MAX_MESSAGE // 8:,} weights")
                if sizes[name] != sizes[first] or sizes[name] < 1:
                    raise UserError(
                        f"{first} and {name} share a sub-model, but {first} has {sizes[first]:,} shared weights and "
                        f"{name} has {sizes[name]:,}. Give them the same module, with something to share."
                    )
            params[param] = SharedParam(sizes[first], param in consensus, held)
            if len(digests) > 1:
                reply = self._server.gather_all({first: Message("origins")}, MAX_MESSAGE)[first]
                with validating(first):
                    initial_values[param] = reply.array(param, np.float32, (sizes[first],))
        return params, initial_values

    def end(
        self, params: Mapping[str, SharedParam], given: Arrays, for_all: Arrays | None = None
    ) -> dict[str, list[Message]]:
        """Record each party's "start" message, which is not sent until the plan is saved."""
        self._server.require_unchanged(self._connections)
        for name, messages in self.messages.items():
            held = {param: values for param, values in given.items() if name in params[param].shares}
            messages.append(Message("start", {}, held | (for_all or {})))
        return self.messages
