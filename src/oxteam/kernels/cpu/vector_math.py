"""exp, log, sin and cos on whole vectors, which the C library cannot do. Each is within two units in the last place.

The argument is brought near zero, where a Taylor series is enough.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from oxteam.kernels.cpu.builder import Builder, Operand, literal

_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494") / 2
_LOG_2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
_LARGEST_ANGLE = 1e6  # beyond it, the C library reduces the angle


class VectorMath:
    def __init__(self, b: Builder, x: Operand) -> None:
        self._b, self._x = b, x
        self._is_double = x.element == "double"
        self._info = np.finfo(np.float64 if self._is_double else np.float32)
        self._whole = f"i{self._info.bits}"

    def exp(self) -> Operand:
        b, x, info = self._b, self._x, self._info
        limit = (info.maxexp + info.nmant + 8) * math.log(2)  # past which the result is zero or infinite
        x = b.select(b.op("fcmp ule", x, limit), x, limit)
        x = b.select(b.op("fcmp uge", x, -limit), x, -limit)
        r, doublings = self._reduced(x, _LOG_2, 2, 32 if self._is_double else 12)
        tail = self._polynomial(r, [1 / math.factorial(n) for n in range(2, 14 if self._is_double else 8)])
        result = b.op("fadd", b.op("fadd", r, b.op("fmul", b.op("fmul", r, r), tail)), 1)
        half = b.op("ashr", doublings, 1)
        for part in half, b.op("sub", doublings, half):  # in two, as 2**n alone may not be a normal float
            power = b.op("shl", b.op("add", part, info.maxexp - 1), info.nmant)
            result = b.op("fmul", result, b.cast("bitcast", power, x.element))
        return result

    def log(self) -> Operand:
        b, x, info = self._b, self._x, self._info
        is_tiny = b.op("fcmp olt", x, float(info.smallest_normal))
        bits = b.cast("bitcast", b.select(is_tiny, b.op("fmul", x, 2.0**info.nmant), x), self._whole)
        root_half = int(np.array(0.5**0.5, info.dtype).view(f"int{info.bits}"))
        doublings = b.op("ashr", b.op("sub", bits, root_half), info.nmant)
        f = b.op("fsub", b.cast("bitcast", b.op("sub", bits, b.op("shl", doublings, info.nmant)), x.element), 1)
        n = b.cast("sitofp", b.cast("trunc", doublings, "i32"), x.element)
        n = b.select(is_tiny, b.op("fsub", n, info.nmant), n)
        s = b.op("fdiv", f, b.op("fadd", f, 2))  # log(1 + f) is 2 atanh(s)
        z = b.op("fmul", s, s)
        tail = b.op("fmul", z, self._polynomial(z, [2 / k for k in range(3, 23 if self._is_double else 11, 2)]))
        result = b.op("fsub", f, b.op("fmul", s, b.op("fsub", f, tail)))
        for part in reversed(_parts(_LOG_2, 2, 32 if self._is_double else 12)):
            result = b.op("fadd", result, b.op("fmul", n, part))
        odd = b.select(b.op("fcmp ult", x, 0), literal(math.nan, x.element, x.lanes), x)
        odd = b.select(b.op("fcmp une", x, 0), odd, -math.inf)
        return b.select(b.op("and", b.op("fcmp ogt", x, 0), b.op("fcmp olt", x, math.inf)), result, odd)

    def sine(self, quarter_turns: int, from_library: Callable[[], Operand]) -> Operand:
        b, x, terms = self._b, self._x, 9 if self._is_double else 5
        r, quarters = self._reduced(b.cast("fpext", x, "double"), _HALF_PI, 4 if self._is_double else 2, 32)
        r = b.cast("fptrunc", r, x.element)
        quarters = b.op("add", b.cast("trunc", quarters, self._whole), quarter_turns)
        z = b.op("fmul", r, r)
        odd = self._polynomial(z, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, terms)])
        sine = b.op("fadd", r, b.op("fmul", b.op("fmul", r, z), odd))
        cosine = self._polynomial(z, [(-1) ** k / math.factorial(2 * k) for k in range(terms + 1)])
        chosen = b.cast("bitcast", b.select(b.op("icmp eq", b.op("and", quarters, 1), 0), sine, cosine), self._whole)
        sign = b.op("shl", b.op("and", quarters, 2), self._info.bits - 2)
        b.store(result := b.slot(x.element, x.lanes), b.cast("bitcast", b.op("xor", chosen, sign), x.element))
        is_far = b.op("fcmp ogt", b.intrinsic("fabs", x), _LARGEST_ANGLE)
        with b.rarely(b.any(is_far)):
            b.store(result, b.select(is_far, from_library(), b.load(result)))
        return b.load(result)

    def _reduced(self, x: Operand, step: Fraction, parts: int, bits: int) -> tuple[Operand, Operand]:
        """`x` less the nearest multiple of `step`, and which multiple that is."""
        b, whole = self._b, "i64" if x.element == "double" else "i32"
        # Adding this rounds to a whole number, which is then in the sum's lowest bits.
        shift = literal(1.5 * 2.0 ** (52 if x.element == "double" else 23), x.element, x.lanes)
        shifted = b.op("fadd", b.op("fmul", x, float(1 / step)), shift)
        multiple = b.op("fsub", shifted, shift)
        for part in _parts(step, parts, bits):
            x = b.op("fsub", x, b.op("fmul", multiple, part))
        return x, b.op("sub", b.cast("bitcast", shifted, whole), b.cast("bitcast", shift, whole))

    def _polynomial(self, x: Operand, coefficients: Sequence[float]) -> Operand:
        result = literal(coefficients[-1], x.element, x.lanes)
        for coefficient in reversed(coefficients[:-1]):
            result = self._b.op("fadd", self._b.op("fmul", result, x), coefficient)
        return result


def _parts(number: Fraction, count: int, bits: int) -> list[float]:
    """Floats that add up to it. All but the last are short, so that their multiples are exact."""
    parts = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        parts.append(number // unit * unit)
        number -= parts[-1]
    return [*map(float, parts), float(number)]
