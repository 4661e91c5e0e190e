"""Arrays that are sent again and again. Both ends of a connection keep the same copy of each, which begins at zero."""

import numpy as np

from oxteam.federate.job import Job
from oxteam.federate.net.wire import Array, Arrays, Malformed, Message

_STEP_CURVATURE = 0.04  # about what a party's step adds to a row's own, so that no row counts as wholly flat
_HINT_SPAN = 64  # weights that share one byte of curvature


class Streams:
    def __init__(self, job: Job, relays: bool = False) -> None:
        """`relays`: this is the coordinator's end."""
        self._job, self._plain, self._relays = job, job.compress == job.codec == "none", relays
        self.weighs = job.compress == "loss-aware"  # whether `pack` has a use for curvature
        self._sent: Arrays = {}
        self._received: Arrays = {}
        self._senders: Arrays = {}

    def pack(self, name: str, values: Array, bend: Array = 1.0, whole: bool = False) -> Arrays:
        """What to put in a message. Nothing, if the other end has all that matters.

        Weights travel flat, and rows' values as a matrix. `bend` is the loss's curvature along each value.
        `whole` holds nothing back, for an end that has just come.
        """
        if self._plain:
            values = values.astype(np.float32)
            if np.array_equal(values, self.seen(name, values.shape)):
                return {}
            self._sent[name] = values
            return {name: values}
        from oxteam.codecs import delta, loss_aware

        if name not in self._senders:
            thrift = (
                loss_aware.WEIGHTS if values.ndim == 1 else loss_aware.RELAYED_ROWS if self._relays else loss_aware.ROWS
            )
            rule = delta.new_rule(self._job.compress, self._job.compress_level, thrift)
            self._senders[name] = delta.Sender(values.size, rule, self._job.codec)
        packet = self._senders[name].encode(values.ravel(), np.ravel(bend), whole)
        self._sent[name] = self._senders[name].copy.reshape(values.shape)
        return {} if packet is None else {name: packet}

    def unpack(self, message: Message, name: str, shape: tuple[int, ...]) -> Array:
        if name in message.arrays:
            if not self._plain:
                message = Message(message.kind, {}, {name: self._decoded(name, message.arrays[name], shape)})
            self._received[name] = message.array(name, np.float32, shape)
        return self.last(name, shape)

    def seen(self, name: str, shape: tuple[int, ...]) -> Array:
        """The other end's copy of what is sent from here."""
        return self._sent[name] if name in self._sent else np.zeros(shape, np.float32)

    def last(self, name: str, shape: tuple[int, ...]) -> Array:
        return self._received[name] if name in self._received else np.zeros(shape, np.float32)

    def _decoded(self, name: str, packet: Array, shape: tuple[int, ...]) -> Array:
        from oxteam.codecs import delta

        try:
            return delta.decode(self.last(name, shape).ravel(), packet, self._job.codec).reshape(shape)
        except ValueError as error:
            raise Malformed(f"its {name} cannot be decoded: {error}") from error


def residual_bend(curvature: Array) -> Array:
    """An error e in a residual moves the others' outputs by e / curvature, and so costs e^2 / 2 curvature."""
    return 1 / (curvature + _STEP_CURVATURE)


def pack_hint(piece: str, bend: Array) -> Arrays:
    """A piece's curvature, coarsely and up to a factor, for the coordinator, which has no data to find it from."""
    means = np.add.reduceat(bend, np.arange(0, len(bend), _HINT_SPAN), dtype=np.float64) + 1e-30
    return {f"hint/{piece}": np.minimum(np.log2(means.max() / means), 30).astype(np.uint8)}


def unpack_hint(message: Message, piece: str, size: int) -> Array | None:
    if f"hint/{piece}" not in message.arrays:
        return None
    halvings = message.array(f"hint/{piece}", np.uint8, (-(-size // _HINT_SPAN),))
    return np.repeat(0.5 ** halvings.astype(np.float32), _HINT_SPAN)[:size]
