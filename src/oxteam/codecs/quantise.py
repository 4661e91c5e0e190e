"""Fewer bits for each number. The encoded bytes are little-endian, as all supported machines are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]
Encoded = NDArray[np.uint8]

_BLOCK = 128  # numbers that share a scale
_LEVELS = 7  # on each side of zero
_kernel = numba.njit(cache=True, nogil=True)


@dataclass(frozen=True)
class Codec:
    bytes_per_number: float
    encode: Callable[[Floats], Encoded]
    decode: Callable[[Encoded, int], Floats]  # given how many numbers there are


def _encode_bf16(values: Floats) -> Encoded:
    bits = values.astype(np.float32).view(np.uint32)
    bits[np.isnan(values)] = 0x7FC00000  # rounding another NaN's bits could carry into its sign, or leave infinity
    bits += 0x7FFF + ((bits >> 16) & 1)  # round to nearest, and ties to even
    return (bits >> 16).astype(np.uint16).view(np.uint8)


def _decode_bf16(encoded: Encoded, length: int) -> Floats:
    return (encoded.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _encode_int4(values: Floats) -> Encoded:
    """Each block's float32 scale, then two numbers a byte."""
    blocks = -(-len(values) // _BLOCK)
    padded = np.zeros(blocks * _BLOCK, dtype=np.float32)
    padded[: len(values)] = values
    encoded = np.empty(blocks * (4 + _BLOCK // 2), dtype=np.uint8)
    _pack(padded.reshape(blocks, _BLOCK), *_parts(encoded, blocks))
    return encoded


def _decode_int4(encoded: Encoded, length: int) -> Floats:
    values = np.empty((-(-length // _BLOCK), _BLOCK), dtype=np.float32)
    _unpack(values, *_parts(encoded, len(values)))
    return values.reshape(-1)[:length]


def _parts(encoded: Encoded, blocks: int) -> tuple[Floats, Encoded]:
    scales = np.require(encoded[: 4 * blocks].view(np.float32), requirements="A")
    return scales, encoded[4 * blocks :].reshape(blocks, _BLOCK // 2)


@_kernel
def _pack(values: Floats, scales: Floats, pairs: Encoded) -> None:
    half = _BLOCK // 2
    for block in range(len(values)):
        row, largest = values[block], np.uint32(0)
        bits = row.view(np.uint32)
        for at in range(_BLOCK):  # compared as integers: that vectorises, and a NaN is then the largest
            largest = max(largest, np.uint32(bits[at] & 0x7FFFFFFF))
        scales[block] = np.uint32(largest).view(np.float32) / np.float32(_LEVELS)
        inverse = np.float32(1) / scales[block] if scales[block] > 1e-36 else np.float32(0)
        for at in range(half):
            low = np.int32(row[at] * inverse + np.float32(_LEVELS + 0.5))
            high = np.int32(row[half + at] * inverse + np.float32(_LEVELS + 0.5))
            pairs[block, at] = low | (high << 4)


@_kernel
def _unpack(values: Floats, scales: Floats, pairs: Encoded) -> None:
    half = _BLOCK // 2
    for block in range(len(values)):
        for at in range(half):
            pair = np.int32(pairs[block, at])
            values[block, at] = np.float32((pair & 15) - _LEVELS) * scales[block]
            values[block, half + at] = np.float32((pair >> 4) - _LEVELS) * scales[block]


CODECS = {"bf16": Codec(2, _encode_bf16, _decode_bf16), "int4": Codec(0.5 + 4 / _BLOCK, _encode_int4, _decode_int4)}
