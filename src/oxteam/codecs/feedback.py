"""Error feedback: what compression drops from one message is added to the next, so nothing is lost for good."""

import numpy as np

from oxteam.codecs.quantise import Codec, Encoded, Floats


class ErrorFeedback:
    """For an array of `length` numbers that is sent in spans, each once between commits."""

    def __init__(self, codec: Codec, length: int) -> None:
        self.codec = codec
        self._owed = np.zeros(length, dtype=np.float32)
        self._owed_next = np.zeros(length, dtype=np.float32)

    def encode(self, values: Floats, span: slice) -> tuple[Encoded, Floats]:
        """The bytes to send, and what they decode to."""
        wanted = np.add(values, self._owed[span], out=self._owed_next[span], casting="same_kind")
        encoded = self.codec.encode(wanted)
        decoded = self.codec.decode(encoded, len(wanted))
        wanted -= decoded
        return encoded, decoded

    def commit(self) -> None:
        """What was encoded has been used. Until then, a span can be encoded again with no debt counted twice."""
        self._owed, self._owed_next = self._owed_next, self._owed
