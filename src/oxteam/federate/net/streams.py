"""Arrays that are sent again and again. Both ends of a connection keep the same copy of each, which begins at zero."""

import numpy as np

from oxteam.federate.net.wire import Array, Arrays, Message


class Streams:
    def __init__(self) -> None:
        self._sent: Arrays = {}
        self._received: Arrays = {}

    def pack(self, name: str, values: Array) -> Arrays:
        """What to put in a message. Nothing, if the other end has it all."""
        values = values.astype(np.float32)
        if np.array_equal(values, self._sent[name]) if name in self._sent else not values.any():
            return {}
        self._sent[name] = values
        return {name: values}

    def unpack(self, message: Message, name: str, shape: tuple[int, ...]) -> Array:
        if name in message.arrays:
            self._received[name] = message.array(name, np.float32, shape)
        return self.last(name, shape)

    def last(self, name: str, shape: tuple[int, ...]) -> Array:
        return self._received[name] if name in self._received else np.zeros(shape, np.float32)
