"""Counter-based random numbers, written in the subset itself. Plain Python runs the same lines on arrays.

The bits are those of Threefry-2x32 with 20 rounds (Salmon et al., 2011). Floats are made of them by + - * /
and sqrt alone, which every CPU rounds alike.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Words = tuple[Any, Any]  # two uint32
BAD_RANGE = "Random integers need low < high, and at most 2**32 numbers between them."


def drawn(call: Callable[..., Any], distribution: Callable[..., Any], seed: Any, counters: Sequence[Any]) -> Any:
    """Each counter, encrypted, is the key for the next. The last go first, as they are often the same for all cells."""
    key = call(words_of, seed)
    for counter in (DISTRIBUTIONS.index(distribution), *reversed(counters)):
        key = call(threefry, key, call(words_of, counter))
    return key


def words_of(number: Any) -> Words:
    bits = np.int64(number | 0)  # which refuses a float
    return np.uint32(bits), np.uint32(bits >> 32)


def threefry(key: Words, counter: Words) -> Words:
    k0, k1 = key
    k2 = k0 ^ k1 ^ 0x1BD11BDA
    x, y = _four_rounds(counter[0] + k0, counter[1] + k1, 13, 15, 26, 6)
    x, y = _four_rounds(x + k1, y + (k2 + 1), 17, 29, 16, 24)
    x, y = _four_rounds(x + k2, y + (k0 + 2), 13, 15, 26, 6)
    x, y = _four_rounds(x + k0, y + (k1 + 3), 17, 29, 16, 24)
    x, y = _four_rounds(x + k1, y + (k2 + 4), 13, 15, 26, 6)
    return x + k2, y + (k0 + 5)


def uniform(words: Words) -> Any:
    return _fraction(words[0])


def normal(words: Words) -> Any:
    """By the Box-Muller transform, with half a turn of the sine in place of a whole turn of the cosine."""
    x = np.int32(words[1] & 0xFFFFFF) * (math.pi / 2**24) - math.pi / 2
    z = x * x
    sine = 1 / 362880 + z * (-1 / 39916800 + z * (1 / 6227020800 - z * (1 / 1307674368000)))
    sine = x * (1 + z * (-1 / 6 + z * (1 / 120 + z * (-1 / 5040 + z * sine))))
    return np.sqrt(-2 * _log(_fraction(words[0]))) * sine


def integers(words: Words, most: Any) -> Any:
    """From 0 to the uint32 `most`: the whole part of (most + 1) times the words, read as a 64-bit fraction."""
    count = most + 1
    low = words[0] * count
    carry = np.uint32(low + _upper_product(words[1], count) < low)
    return np.where(count == 0, words[0], _upper_product(words[0], count) + carry)


DISTRIBUTIONS = (uniform, normal, integers)  # each has a stream of its own


def _four_rounds(x: Any, y: Any, a: int, b: int, c: int, d: int) -> Words:
    x, y = _round(x, y, a)
    x, y = _round(x, y, b)
    x, y = _round(x, y, c)
    return _round(x, y, d)


def _round(x: Any, y: Any, by: int) -> Words:
    x = x + y
    return x, (y << by | y >> (32 - by)) ^ x


def _fraction(word: Any) -> Any:
    """Strictly between 0 and 1. It is cut to 24 significant bits, so that a float32 holds it exactly."""
    odd = word >> 1 | 1
    dropped = odd >> 24
    dropped = dropped | dropped >> 1
    dropped = dropped | dropped >> 2
    return np.int32(odd & ~(dropped | dropped >> 4)) * 2.0**-31


def _log(x: Any) -> Any:
    """Of 2**-31 to 1, within 1e-12."""
    x, halvings = _doubled(x, 0.0, 16)
    x, halvings = _doubled(x, halvings, 8)
    x, halvings = _doubled(x, halvings, 4)
    x, halvings = _doubled(x, halvings, 2)
    x, halvings = _doubled(x, halvings, 1)
    s = (x - 1) / (x + 1)
    z = s * s
    series = 2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11 + z * (2 / 13))))))
    return s * series - halvings * 0.6931471805599453


def _doubled(x: Any, halvings: Any, times: int) -> tuple[Any, Any]:
    is_small = x < 1.4142135381698608 / 2**times  # the root of 2 as a float32, so that both precisions agree
    return np.where(is_small, x * 2**times, x), np.where(is_small, halvings + times, halvings)


def _upper_product(a: Any, b: Any) -> Any:
    """The upper word of a 64-bit product, which a GPU does not have."""
    a0, a1, b0, b1 = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16)
