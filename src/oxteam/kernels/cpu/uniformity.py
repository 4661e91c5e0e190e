"""Uniformity analysis: how each variable varies across a block of cells, and where their control flow diverges.

A block has a few rows, each a vector of columns. A value that is uniform along a row is computed once for the row, and
one that is uniform down the rows once for all of them. A matrix product thus keeps its sums in registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

from oxteam.kernels.ir import Assign, Atom, Exit, If, LabelledBlock, Program, Statement
from oxteam.kernels.liveness import Live, Liveness


class Across(IntEnum):
    """How a value differs from one column to the next."""

    UNIFORM = 0
    LINEAR = 1  # it rises by one, so only the first column's value is stored
    VARYING = 2


@dataclass(frozen=True)
class Variation:
    by_row: bool = False
    across: Across = Across.UNIFORM

    def __bool__(self) -> bool:
        return self.by_row or bool(self.across)

    def __or__(self, other: "Variation") -> "Variation":
        """The variation of a value that depends on both."""
        return Variation(self.by_row or other.by_row, Across.VARYING if self.across or other.across else Across.UNIFORM)


INVARIANT = Variation()
# For each place where masked-out cells wait: the variables that they will read, and how those cells are distributed.
Waiting = tuple[tuple[Live, Variation], ...]
# From the outside in: each enclosing block's label (None for an `if`), and its divergence.
Enclosing = tuple[tuple[int | None, Variation], ...]


class Uniformity:
    def __init__(self, program: Program, row_axis: int | None, column_axis: int | None) -> None:
        self._of: dict[Atom, Variation] = {}
        if row_axis is not None:
            self._of[program.cell[row_axis]] = Variation(by_row=True)
        if column_axis is not None:
            self._of[program.cell[column_axis]] = Variation(across=Across.LINEAR)
        self.divergence: dict[int, Variation] = {}  # by label: how the cells vary that exit to it at different times
        self.masked: set[Assign] = set()  # assignments that must preserve the values of masked-out cells
        self._live = Liveness(program)
        self._is_settled = False
        while not self._is_settled:
            self._is_settled = True
            self._visit(program.body, (), ())

    def of(self, atom: Atom) -> Variation:
        return self._of.get(atom, INVARIANT)

    def of_result(self, assign: Assign) -> Variation:
        variations = [self.of(arg) for arg in (assign.args[:1] if assign.op == "within" else assign.args)]
        variation, patterns = reduce(Variation.__or__, variations, INVARIANT), [each.across for each in variations]
        stays_linear = {
            **dict.fromkeys(("copy", "within"), ([Across.LINEAR],)),
            **dict.fromkeys(("add", "offset"), ([Across.LINEAR, Across.UNIFORM], [Across.UNIFORM, Across.LINEAR])),
            "sub": ([Across.LINEAR, Across.UNIFORM],),
        }
        return Variation(variation.by_row, Across.LINEAR) if patterns in stays_linear.get(assign.op, ()) else variation

    def _visit(self, body: Sequence[Statement], waiting: Waiting, around: Enclosing) -> None:
        for statement in body:
            match statement:
                case Assign():
                    self._assign(statement, waiting)
                case If(condition, then, otherwise):
                    divergence = self.of(condition) | INVARIANT
                    inside = (*around, (None, divergence))
                    self._visit(then, (*waiting, (self._live.at_else[statement], divergence)), inside)
                    has_left = bool(then) and isinstance(then[-1], Exit)
                    done = () if has_left else ((self._live.after[statement], divergence),)
                    self._visit(otherwise, (*waiting, *done), inside)
                case LabelledBlock(label, inner):
                    divergence = self.divergence.setdefault(label, INVARIANT)
                    inside = (*around, (label, divergence))
                    self._visit(inner, (*waiting, (self._live.after[statement], divergence)), inside)
                case Exit(label):
                    since = around[[name for name, _ in around].index(label) :]
                    divergence = reduce(Variation.__or__, [variation for _, variation in since], self.divergence[label])
                    self._is_settled &= divergence == self.divergence[label]
                    self.divergence[label] = divergence

    def _assign(self, assign: Assign, waiting: Waiting) -> None:
        variation, known = self.of_result(assign), self._of.get(assign.target)
        preserved = [divergence for live, divergence in waiting if divergence and assign.target in live]
        if preserved:
            self.masked.add(assign)
        for divergence in preserved:
            variation = Variation(variation.by_row or divergence.by_row, max(variation.across, divergence.across))
        if known is not None:
            across = variation.across if variation.across == known.across else Across.VARYING
            variation = Variation(variation.by_row or known.by_row, across)
        self._is_settled &= variation == known
        self._of[assign.target] = variation
