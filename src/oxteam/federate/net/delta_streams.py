"""Arrays that are sent repeatedly. Both ends of a connection keep the same copy of each, which begins at zero."""

import numpy as np

from oxteam.federate.job import FederationJob
from oxteam.federate.net.wire import Array, Arrays, Malformed, Message

_STEP_CURVATURE = 0.04  # roughly what a party's step adds to a row's curvature; keeps the inverse finite
_HINT_SPAN = 64  # weights that share one byte of curvature


class DeltaStreams:
    def __init__(self, job: FederationJob, relays: bool = False) -> None:
        """`relays`: this is the coordinator's end."""
        self._job, self._plain, self._relays = job, job.compress == job.codec == "none", relays
        self.uses_curvature = job.compress == "loss-aware"  # whether `pack` has a use for curvature
        self._sent: Arrays = {}
        self._received: Arrays = {}
        self._encoders: Arrays = {}

    def pack(self, name: str, values: Array, curvature: Array = 1.0, whole: bool = False) -> Arrays:
        """The arrays to put in a message: none if the other end's copy is close enough.

        Weights are flat, and rows' values are a matrix. `curvature` is the loss's, along each value. `whole` sends
        every entry, for an end that has just connected.
        """
        if self._plain:
            values = values.astype(np.float32)
            if np.array_equal(values, self.seen(name, values.shape)):
                return {}
            self._sent[name] = values
            return {name: values}
        from oxteam.codecs import delta, loss_aware

        if name not in self._encoders:
            for_rows = loss_aware.RELAYED_ROWS if self._relays else loss_aware.ROWS
            policy = loss_aware.WEIGHTS if values.ndim == 1 else for_rows
            rule = delta.new_rule(self._job.compress, self._job.compress_level, policy)
            self._encoders[name] = delta.DeltaEncoder(values.size, rule, self._job.codec)
        packet = self._encoders[name].encode(values.ravel(), np.ravel(curvature), whole)
        self._sent[name] = self._encoders[name].copy.reshape(values.shape)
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


def residual_curvature(curvature: Array) -> Array:
    """An error e in a residual shifts the passive parties' outputs by e / curvature, and costs e^2 / (2 curvature)."""
    return 1 / (curvature + _STEP_CURVATURE)


def pack_hint(param: str, curvature: Array) -> Arrays:
    """A coarse summary of a parameter's curvature, for the coordinator, which has no data to compute it from."""
    means = np.add.reduceat(curvature, np.arange(0, len(curvature), _HINT_SPAN), dtype=np.float64) + 1e-30
    return {f"hint/{param}": np.minimum(np.log2(means.max() / means), 30).astype(np.uint8)}


def unpack_hint(message: Message, param: str, size: int) -> Array | None:
    if f"hint/{param}" not in message.arrays:
        return None
    halvings = message.array(f"hint/{param}", np.uint8, (-(-size // _HINT_SPAN),))
    return np.repeat(0.5 ** halvings.astype(np.float32), _HINT_SPAN)[:size]
