"""Interval analysis: which rows of each array a tile may read. It may name too many, but never too few."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from oxteam.kernels import ir
from oxteam.kernels.ir import Assign, Atom, Const, Program, Var
from oxteam.kernels.liveness import dependencies
from oxteam.kernels.spans import Spans

_ANY = Spans.of((-(2**63), 2**63))
_MOST_RUNS = 8
_MOST_CHANGES = 6  # after which a variable is widened to any value, so that the analysis ends

Bounds = tuple[int, int]  # both included


@lru_cache(maxsize=4096)
def rows_read(program: Program, given: tuple[int | None, ...], shape: tuple[int, ...], rows: range) -> list[Spans]:
    """`given` has the values of `program.given`, with None for each that is not an int."""
    known: dict[Atom, Spans] = {
        **{var: Spans.of((n, n + 1)) for var, n in zip(program.given, given, strict=True) if n is not None},
        **{var: Spans.of((0, extent)) for var, extent in zip(program.cell, shape, strict=True)},
        program.cell[0]: Spans.of(rows),
    }

    def values(atom: Atom) -> Spans:
        if atom.type != "int":
            return _ANY
        return Spans.of((int(atom.value), int(atom.value) + 1)) if isinstance(atom, Const) else known.get(atom, Spans())

    loads, assigns = _index_arithmetic(program)
    changes, is_settled = Counter[Var](), False
    while not is_settled:
        is_settled = True
        for assign in assigns:
            before = values(assign.target)
            if (after := _coarse(before | _result(assign.op, [values(arg) for arg in assign.args]))) != before:
                changes[assign.target] += 1
                known[assign.target] = after if changes[assign.target] <= _MOST_CHANGES else _ANY
                is_settled = False
    read = []
    for number, array in enumerate(program.arrays):
        length = known[array.shape[0]].runs[0][0]
        indices = Spans.union(values(load.args[0]) for load in loads if load.array == number)
        read.append((indices | indices.shifted(length)) & Spans.of((0, length)))
    return read


@lru_cache(maxsize=256)
def _index_arithmetic(program: Program) -> tuple[list[Assign], list[Assign]]:
    every = ir.assignments(program.body)
    loads = [assign for assign in every if assign.op == "load"]
    needed = dependencies(program.body, [load.args[0] for load in loads])
    return loads, [assign for assign in every if assign.target in needed and assign.target.type == "int"]


def _coarse(spans: Spans) -> Spans:
    spans &= _ANY  # a value outside 64 bits raises
    return spans if len(spans.runs) <= _MOST_RUNS else Spans.of((spans.runs[0][0], spans.runs[-1][1]))


def _result(op: str, args: Sequence[Spans]) -> Spans:
    if op in ("copy", "select"):
        return Spans.union(args[-2:])
    if op in ("load", "to_int"):
        return _ANY
    operands = itertools.product(*([(start, stop - 1) for start, stop in spans.runs] for spans in args))
    return Spans.of(*((low, high + 1) for bounds in operands for low, high in _bounds(op, *bounds)))


def _bounds(op: str, a: Bounds, b: Bounds = (0, 0), c: Bounds = (0, 0)) -> list[Bounds]:
    def extremes(results: Sequence[int]) -> list[Bounds]:
        return [(min(results), max(results))]

    match op:
        case "add" | "offset":
            return [(a[0] + b[0], a[1] + b[1])]
        case "sub":
            return [(a[0] - b[1], a[1] - b[0])]
        case "neg":
            return [(-a[1], -a[0])]
        case "abs":
            return [(max(0, a[0], -a[1]), max(-a[0], a[1]))]
        case "min":
            return [(min(a[0], b[0]), min(a[1], b[1]))]
        case "max":
            return [(max(a[0], b[0]), max(a[1], b[1]))]
        case "within":
            return [(min(b[0], c[0] + 1), max(b[1], c[1] - 1))]
        case "mul":
            return extremes([x * y for x in a for y in b])
        case "floordiv" if b[0] > 0 or b[1] < 0:
            return extremes([x // y for x in a for y in b])
        case "shl" | "shr" if 0 <= b[0] <= b[1] < 64:
            return extremes([x << y if op == "shl" else x >> y for x in a for y in b])
        case "mod" if 0 < b[0] == b[1] and a[1] - a[0] < b[0]:
            low, high = a[0] % b[0], a[1] % b[0]
            return [(low, high)] if low <= high else [(0, high), (low, b[0] - 1)]
        case "mod":
            return [(min(0, b[0] + 1), max(0, b[1] - 1))]
    return [(-(2**63), 2**63)]
