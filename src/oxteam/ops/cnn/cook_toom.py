"""The matrices of Winograd's minimal filtering (Lavin and Gray, arXiv:1509.09308), and code that applies them.

Along one axis, `outputs` results of a filter of `taps` weights take `outputs + taps - 1` multiplications:
`result = inverse @ ((filter @ weights) * (input @ pixels))`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oxteam.ops.cnn.codegen.builder import Builder

Matrix = list[list[float]]

# Where the polynomials are evaluated, besides at infinity. ±3/4 and ±3/2 have half the error of the usual ±1 and ±2.
_POINTS = {1: (), 4: (0, 1, -1), 5: (0, 1, -1, 2), 6: (0, 0.75, -0.75, 1.5, -1.5), 8: (0, 1, -1, 0.5, -0.5, 2, -2)}


class Axis(NamedTuple):
    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def input(self) -> Matrix:
        finite = _POINTS[self.points]
        roots = [*([other for other in finite if other != point] for point in finite), finite]
        rows = [np.polynomial.polynomial.polyfromroots(each).tolist() for each in roots]
        return [[*row, *[0.0] * (self.points - len(row))] for row in rows]

    def filter(self) -> Matrix:
        finite = _POINTS[self.points]
        divisors = [*(math.prod(point - other for other in finite if other != point) for point in finite), 1]
        return [
            [each / divisor for each in row] for row, divisor in zip(self._powers(self.taps), divisors, strict=True)
        ]

    def inverse(self) -> Matrix:
        return transposed(self.gradient())

    def gradient(self) -> Matrix:
        """Takes the result's gradient to that of the products."""
        return self._powers(self.outputs)

    def filter_gradient(self) -> Matrix:
        return transposed(self.filter())

    def _powers(self, count: int) -> Matrix:
        rows = [[float(point**power) for power in range(count)] for point in _POINTS[self.points]]
        return [*rows, [*[0.0] * (count - 1), 1.0]]


def transposed(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]


def transform(f: Builder, vertical: Matrix, horizontal: Matrix, tile: Sequence[Any]) -> list[Any]:
    """`vertical @ tile @ horizontal.T`. Tiles are given row by row, and hold vectors of channels."""
    width = len(horizontal[0])
    rows = [_apply(f, horizontal, tile[start : start + width]) for start in range(0, len(tile), width)]
    return [value for row in transposed([_apply(f, vertical, column) for column in transposed(rows)]) for value in row]


def _apply(f: Builder, matrix: Matrix, values: Sequence[Any]) -> list[Any]:
    """Points come in pairs of opposite sign. Their rows, or columns, differ only in signs, and so share their work."""
    rows, values = [list(row) for row in matrix], list(values)
    for at in _pairs(transposed(matrix)):
        values[at : at + 2] = values[at] + values[at + 1], values[at] - values[at + 1]
        for row in rows:
            row[at : at + 2] = (row[at] + row[at + 1]) / 2, (row[at] - row[at + 1]) / 2
    results = {}
    for at in _pairs(rows):
        both = list(zip(rows[at], rows[at + 1], strict=True))
        even, odd = (_combine(f, [(one + sign * other) / 2 for one, other in both], values) for sign in (1, -1))
        results[at], results[at + 1] = even + odd, even - odd
    return [results[at] if at in results else _combine(f, row, values) for at, row in enumerate(rows)]


def _pairs(rows: Matrix) -> list[int]:
    return [
        at
        for at in range(1, len(rows) - 1, 2)
        if np.array_equal(np.abs(rows[at]), np.abs(rows[at + 1]))
        and abs(np.dot(rows[at], rows[at + 1])) < np.dot(rows[at], rows[at])
    ]


def _combine(f: Builder, weights: Sequence[float], values: Sequence[Any]) -> Any:
    terms = sorted((term for term in zip(weights, values, strict=True) if term[0]), key=lambda term: term[0] != 1)
    total = terms[0][1] * terms[0][0]
    for weight, value in terms[1:]:
        total = f.fma(value, weight, total)
    return total
