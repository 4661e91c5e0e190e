"""Functions that kernels may call, written in the subset itself, so that no back end has to know them."""

import math

import numpy as np


def float_mod(x: float, y: float) -> float:
    rest = math.fmod(x, y)
    if rest == 0:
        return math.copysign(0.0, y)
    return rest + y if (rest < 0) != (y < 0) else rest


def float_floordiv(x: float, y: float) -> float:
    if y == 0:
        return x / y
    # From the remainder, since x / y may round up to a whole number: 1 // 0.1 is 9.
    return float(np.rint((x - float_mod(x, y)) / y)) if math.isfinite(y) else -1.0 if x * y < 0 else x / y


def int_power(base: int, exponent: int, one: int) -> int:
    result = one
    while exponent:
        if exponent & 1:
            result *= base
        exponent >>= 1
        if exponent:
            base *= base
    return result


def quotient_and_rest(x: float, y: float) -> tuple[float, float]:
    return x // y, x % y


def gcd(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return abs(a)


def lcm(a: int, b: int) -> int:
    return abs(a // gcd(a, b) * b) if a and b else 0


def factorial(n: int) -> int:
    assert n >= 0, "The factorial of a negative number is not defined."
    result = 1
    for factor in range(2, n + 1):
        result *= factor
    return result


def isqrt(n: int) -> int:
    assert n >= 0, "The whole square root of a negative number is not defined."
    root, lower = n, n - n // 2
    while lower < root:
        root, lower = lower, (lower + n // lower) // 2
    return root


def minimum(x: float, y: float) -> float:
    return y if y < x or math.isnan(y) else x


def maximum(x: float, y: float) -> float:
    return y if y > x or math.isnan(y) else x


def fmin(x: float, y: float) -> float:
    return y if y < x or math.isnan(x) else x


def fmax(x: float, y: float) -> float:
    return y if y > x or math.isnan(x) else x


def clip(a: float, a_min: float, a_max: float) -> float:
    return minimum(maximum(a, a_min), a_max)


def sign(x: float) -> float:
    return 1 if x > 0 else -1 if x < 0 else x


def where(condition: bool, x: float, y: float) -> float:
    return x if condition else y


def square(x: float) -> float:
    return x * x


def radians(x: float) -> float:
    return x * (math.pi / 180)


def degrees(x: float) -> float:
    return x * (180 / math.pi)


def isfinite(x: float) -> bool:
    return not math.isnan(x) and not math.isinf(x)


def isclose(a: float, b: float, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    return a == b or (isfinite(a - b) and abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol))


def logaddexp(x: float, y: float) -> float:
    return x + math.log(2) if x == y else maximum(x, y) + math.log1p(math.exp(-abs(x - y)))


def heaviside(x: float, at_zero: float) -> float:
    return 1.0 if x > 0 else 0.0 if x < 0 else at_zero if x == 0 else x


def truncated_rest(x: float, y: float) -> float:
    return abs(x) % abs(y) * sign(x)


def rounded_to(x: float, digits: int) -> float:
    return float(np.rint(x * 10.0**digits)) / 10.0**digits


def logical_and(x: float, y: float) -> bool:
    return bool(x) & bool(y)


def logical_or(x: float, y: float) -> bool:
    return bool(x) | bool(y)


def colour_level(level: float) -> int:
    """From 0 to 1, as a byte."""
    return 0 if math.isnan(level) else int(min(max(level, 0.0), 1.0) * 255 + 0.5)


def lost_in_sum(a: float, b: float, total: float) -> float:
    """Exactly what was rounded off in `total = a + b` (Knuth's two-sum)."""
    of_b = total - a
    return (a - (total - of_b)) + (b - of_b)


def corrected(total: float, error: float) -> float:
    return total + error if isfinite(total) else total
