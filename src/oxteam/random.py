"""Random numbers that depend on a seed and some counters alone, in a kernel or in plain Python.

The same arguments always give the same number, so each draw needs counters of its own, such as the cell and the step.
In plain Python the counters may be arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oxteam.errors import UserError
from oxteam.kernels.language import generator

__all__ = ["integers", "normal", "uniform"]


def uniform(seed: ArrayLike, *counters: ArrayLike) -> Any:
    """A float between 0 and 1, and never either."""
    return _shaped(generator.uniform(_words(generator.uniform, seed, counters)), seed, *counters)


def normal(seed: ArrayLike, *counters: ArrayLike) -> Any:
    """A float from the normal distribution with mean 0 and standard deviation 1."""
    return _shaped(generator.normal(_words(generator.normal, seed, counters)), seed, *counters)


def integers(seed: ArrayLike, *counters: ArrayLike, low: ArrayLike = 0, high: ArrayLike = 2**31) -> Any:
    """A whole number from `low` up to, but not including, `high`."""
    first, stop = _whole(low), _whole(high)
    if np.any((stop <= first) | ((stop - 1 - first) >> 32 != 0)):
        raise UserError(generator.BAD_RANGE)
    drawn = generator.integers(_words(generator.integers, seed, counters), (stop - 1 - first).astype(np.uint32))
    return _shaped(first + drawn, seed, *counters, low, high)


def _words(distribution: Callable[..., Any], seed: ArrayLike, counters: Sequence[ArrayLike]) -> generator.Words:
    def call(function: Callable[..., Any], *args: Any) -> Any:
        return function(*map(_whole, args)) if function is generator.words_of else function(*args)

    return generator.drawn(call, distribution, seed, counters)  # type: ignore[no-any-return]


def _whole(number: ArrayLike) -> NDArray[np.int64]:
    """As an array, since NumPy's scalars warn when they wrap."""
    if (array := np.atleast_1d(number)).dtype.kind not in "biu":
        raise UserError(f"A seed or a counter is a whole number of up to 64 bits, not {number!r}.")
    return array.astype(np.int64)


def _shaped(drawn: NDArray[Any], *arguments: ArrayLike) -> Any:
    return drawn if any(map(np.ndim, arguments)) else drawn.item()


# What a kernel compiles in place of each.
for _function, _distribution in zip((uniform, normal, integers), generator.DISTRIBUTIONS, strict=True):
    vars(_function)["__kernel_function__"] = _distribution
