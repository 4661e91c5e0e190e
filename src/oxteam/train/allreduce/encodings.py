"""What a bucket of gradients is sent as: itself, or with fewer bits."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from oxteam.codecs import CODECS, ErrorFeedback
from oxteam.train.allreduce.buckets import Gradients

Values = NDArray[Any]


class Piece(NamedTuple):
    """One array to sum."""

    bucket: int
    shard: int  # which tree it travels on
    phase: int = 0


class Exact:
    """The all-reduce calls these methods, in this order."""

    def __init__(self, gradients: Gradients) -> None:
        self._own, self._total, self._buckets = gradients.own.numpy(), gradients.total.numpy(), gradients.buckets

    def begin(self, shards: int, is_new_team: bool) -> None:
        self._shards = shards

    def start(self, bucket: int) -> dict[Piece, Values]:
        """This trainer's part of each of the bucket's pieces."""
        pieces = (Piece(bucket, shard) for shard in range(self._shards))
        return {piece: self._own[self._span(piece)] for piece in pieces}

    def decode(self, piece: Piece, sent: Values) -> Values:
        """What a child sent."""
        return sent

    def room_for(self, piece: Piece) -> Values | None:
        """Where to add up its parts."""
        return self._total[self._span(piece)]

    def encode(self, piece: Piece, values: Values) -> Values:
        """For the parent."""
        return values

    def conclude(self, piece: Piece, total: Values) -> Values:
        """At the root: the sum, as it is to be sent down."""
        return total

    def accept(self, piece: Piece, sent: Values, is_root: bool) -> dict[Piece, Values]:
        """Use the sum. Returns this trainer's part of any pieces that follow from it."""
        if not is_root:
            self._total[self._span(piece)] = self.decode(piece, sent)
        return {}

    def commit(self) -> None:
        """The step stands. Until then, it may be summed again."""

    def _span(self, piece: Piece) -> slice:
        whole, shards = self._buckets[piece.bucket], self._shards
        start, stop = ((whole.stop - whole.start) * shard // shards for shard in (piece.shard, piece.shard + 1))
        return slice(whole.start + start, whole.start + stop)


class Quantised(Exact):
    """A trainer encodes each shard once a step, whether for its parent or as the root, and keeps the error."""

    def __init__(self, gradients: Gradients, codec: str) -> None:
        super().__init__(gradients)
        self._feedback = ErrorFeedback(CODECS[codec], len(self._own))

    def decode(self, piece: Piece, sent: Values) -> Values:
        span = self._span(piece)
        return self._feedback.codec.decode(sent, span.stop - span.start)

    def encode(self, piece: Piece, values: Values) -> Values:
        return self._feedback.encode(values, self._span(piece))[0]

    def conclude(self, piece: Piece, total: Values) -> Values:
        sent, total[:] = self._feedback.encode(total, self._span(piece))
        return sent

    def commit(self) -> None:
        self._feedback.commit()
