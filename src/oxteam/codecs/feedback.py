"""Error feedback: what compression drops from one message is added to the next, so nothing is lost for good."""

import numpy as np

from oxteam.codecs.quantise import Codec, Encoded, Floats


class ErrorFeedback:
    """For an array of `length` numbers that is sent in spans, each once between commits."""

    def __init__(self, codec: Codec, length: int) -> None:
        self.codec = codec
        self._error = np.zeros(length, dtype=np.float32)
        self._next_error = np.zeros(length, dtype=np.float32)

    def encode(self, values: Floats, span: slice) -> tuple[Encoded, Floats]:
        """The bytes to send, and what they decode to."""
        corrected = np.add(values, self._error[span], out=self._next_error[span], casting="same_kind")
        encoded = self.codec.encode(corrected)
        decoded = self.codec.decode(encoded, len(corrected))
        corrected -= decoded
        return encoded, decoded

    def commit(self) -> None:
        """Keep the errors of what was encoded. Until this call, a span can be encoded again, as after a failed step."""
        self._error, self._next_error = self._next_error, self._error
