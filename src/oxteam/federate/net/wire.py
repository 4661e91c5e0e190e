"""A message is JSON and safetensors, cut into frames. Its size is known, and checked, at the first frame.

Kinds and field names are fixed by `job.PROTOCOL` and stored in plans. party/participant.py maps kinds to methods.
"""

import json
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import safetensors.numpy

Array: TypeAlias = Any  # a NumPy array; NumPy's own types do not survive most arithmetic
Arrays = dict[str, Any]
T = TypeVar("T")

MAX_MESSAGE = 1_000_000_000
SMALL = 1_000_000  # bytes; enough for any message's JSON fields
LARGEST_VALUE = 1e9  # of a prediction or a parameter; inputs and targets are standardised
_FRAME = 1_000_000
_SIZES = struct.Struct("<II")  # of the JSON and of the tensors


class Malformed(Exception):
    """What the other end sent breaks the protocol."""


@dataclass(frozen=True)
class Message:
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    def get(self, name: str, kind: type[T]) -> T:
        if not isinstance(value := self.fields.get(name), kind):
            raise Malformed(f"its {name} is missing or is not of the type {kind.__name__}")
        return value

    def array(self, name: str, dtype: type, shape: tuple[int, ...], largest: float = LARGEST_VALUE) -> Array:
        values = self.arrays.get(name)
        if values is None or values.dtype != dtype or values.shape != shape:
            raise Malformed(f"its {name} is not an array of {np.dtype(dtype)} with the shape {shape}")
        if values.dtype.kind == "f" and not np.abs(values).max(initial=0) <= largest:
            raise Malformed(f"its {name} holds NaN, infinity or a number over {largest:g}")
        return values

    def bits(self, name: str, rows: int, length: int) -> Array:
        """What `pack_bits` made."""
        size = -(-rows * length // 8)
        with suppress(KeyError, zlib.error):
            if len(packed := zlib.decompressobj().decompress(self.arrays[name].tobytes(), size + 1)) == size:
                return np.unpackbits(np.frombuffer(packed, np.uint8), count=rows * length).view(bool).reshape(rows, -1)
        raise Malformed(f"its {name} is not a bitmap of {length:,} rows")


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: values for name, values in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays whose names have `prefix`, without it."""
    return {name.removeprefix(prefix): values for name, values in arrays.items() if name.startswith(prefix)}


def pack_bits(flags: Array) -> Array:
    return np.frombuffer(zlib.compress(np.packbits(flags).tobytes(), 1), np.uint8)


def frames(message: Message) -> list[bytes]:
    head = json.dumps([message.kind, message.fields], separators=(",", ":"), allow_nan=False).encode()
    arrays = {name: np.ascontiguousarray(values) for name, values in message.arrays.items()}
    body = safetensors.numpy.save(arrays) if arrays else b""
    whole = b"".join([_SIZES.pack(len(head), len(body)), head, body])
    return [whole[at : at + _FRAME] for at in range(0, len(whole), _FRAME)]


def messages(incoming: Iterator[bytes], limit: Callable[[], int]) -> Iterator[tuple[Message, int]]:
    """Each whole message with its size. One that the end of the stream cuts short is dropped."""
    for first in incoming:
        if len(first) < _SIZES.size:
            raise Malformed("it is too short to be a message")
        head, body = _SIZES.unpack_from(first)
        if (size := _SIZES.size + head + body) > (most := min(limit(), MAX_MESSAGE)):
            raise Malformed(f"it is oversized: {size:,} bytes, where at most {most:,} are expected")
        parts, held = [first], len(first)
        while held < size:
            if (part := next(incoming, None)) is None:
                return
            parts.append(part)
            held += len(part)
        yield _decode(b"".join(parts)[_SIZES.size :], head), size


def _decode(content: bytes, head: int) -> Message:
    try:
        kind, fields = json.loads(content[:head], parse_constant=_finite, parse_float=_finite)
        if not (isinstance(kind, str) and isinstance(fields, dict)):
            raise TypeError("no kind and fields")
        return Message(kind, fields, safetensors.numpy.load(content[head:]) if len(content) > head else {})
    except Exception as error:
        raise Malformed(f"it cannot be decoded ({error})") from error


def _finite(text: str) -> float:
    if not np.isfinite(number := float(text)):
        raise ValueError(f"it holds {text}")
    return number
