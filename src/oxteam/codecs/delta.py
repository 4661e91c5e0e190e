"""Sparse delta coding of an array that is sent repeatedly.

Both ends hold the same copy of the array. The delta is the true array minus that copy, so whatever is left out or
rounded away stays in the next delta. A packet is a deflated bitmap of the entries that it has, and their quantised
deltas.
"""

import itertools
import math
import struct
import zlib
from collections.abc import Callable

import numpy as np

from oxteam.codecs.loss_aware import WEIGHTS, LossAwareRule, SendPolicy
from oxteam.codecs.quantise import CODECS, Codec, Encoded, Floats

_HEAD = struct.Struct("<I")  # the bitmap's deflated length
_EXACT = Codec(4, lambda values: values.view(np.uint8), lambda encoded, length: encoded.view(np.float32))


# (delta, values, curvature) to a mask of the entries to send. A rule serves one array, and may keep state.
Rule = Callable[[Floats, Floats, Floats | float], Floats]
LEVELS = {"none": 0, "significance": 1.0, "topk": 0.2, "loss-aware": 1.0}


def new_rule(name: str, level: float | None = None, policy: SendPolicy = WEIGHTS) -> Rule:
    level, transfers = level or LEVELS[name], itertools.count(1)

    def everything(delta: Floats, values: Floats, curvature: Floats | float) -> Floats:
        return np.ones(len(delta), bool)

    def significance(delta: Floats, values: Floats, curvature: Floats | float) -> Floats:
        """Gaia (Hsieh et al., NSDI 2017): a change relative to the value, over a threshold that falls."""
        return np.greater(np.abs(delta), np.abs(values) * (level / math.sqrt(next(transfers))))

    def topk(delta: Floats, values: Floats, curvature: Floats | float) -> Floats:
        chosen, count = np.zeros(len(delta), bool), math.ceil(min(level, 1) * len(delta))
        chosen[np.argpartition(np.abs(delta), -count)[-count:]] = True
        return chosen

    if name == "loss-aware":
        return LossAwareRule(level, policy)
    return {"none": everything, "significance": significance, "topk": topk}[name]


class DeltaEncoder:
    def __init__(self, length: int, rule: Rule, codec: str) -> None:
        self.copy = np.zeros(length, np.float32)
        self._rule, self._codec = rule, codec

    def encode(self, values: Floats, curvature: Floats | float = 1.0, whole: bool = False) -> Encoded | None:
        """None if nothing is worth sending. `curvature` is the loss's curvature along each entry, up to a factor."""
        delta = values.astype(np.float32) - self.copy
        if not (moved := delta != 0).any():
            return None
        chosen = self._rule(delta, values, curvature) | whole  # called even if `whole`, as it keeps state
        if not (chosen := chosen & moved).any():
            return None
        codec = CODECS.get(self._codec, _EXACT)
        encoded = codec.encode(delta[chosen])
        self.copy = _apply_delta(self.copy, chosen, codec, encoded)
        bitmap = _deflate(np.packbits(chosen))
        return np.frombuffer(_HEAD.pack(len(bitmap)) + bitmap + _deflate(encoded), np.uint8)


def decode(copy: Floats, packet: Encoded, codec: str) -> Floats:
    """The receiver's next copy. Raises ValueError for a packet that `DeltaEncoder` did not make."""
    try:
        content = packet.tobytes()
        end = _HEAD.size + _HEAD.unpack_from(content)[0]
        chosen = np.unpackbits(_inflate(content[_HEAD.size : end], -(-len(copy) // 8)), count=len(copy)).view(bool)
        chosen_codec = CODECS.get(codec, _EXACT)
        size = len(chosen_codec.encode(np.zeros(chosen.sum(), np.float32)))
        return _apply_delta(copy, chosen, chosen_codec, _inflate(content[end:], size))
    except (struct.error, zlib.error) as error:
        raise ValueError(str(error)) from error


def _apply_delta(copy: Floats, chosen: Floats, codec: Codec, encoded: Encoded) -> Floats:
    moved = copy.copy()
    moved[chosen] += codec.decode(encoded, int(chosen.sum()))
    return moved


def _deflate(content: Encoded) -> bytes:
    """Run lengths and Huffman codes only: searching such bytes for repeats is slow, and gains nothing."""
    deflater = zlib.compressobj(wbits=-15, strategy=zlib.Z_RLE)
    return deflater.compress(content.tobytes()) + deflater.flush()


def _inflate(content: bytes, size: int) -> Encoded:
    found = zlib.decompressobj(wbits=-15).decompress(content, size + 1)
    if len(found) != size:
        raise ValueError(f"it unpacks to {len(found):,} bytes or more, not {size:,}")
    return np.frombuffer(bytearray(found), np.uint8)
