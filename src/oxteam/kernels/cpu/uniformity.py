"""How each variable differs across a block of cells, and where cells part ways.

A block has a few rows, each a vector of columns. What is the same along a row is computed once for the row, and
what is the same down the rows once for all of them: a matrix product then keeps its sums in registers, unasked.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

from oxteam.kernels.ir import Assign, Atom, Block, Exit, If, Program, Statement
from oxteam.kernels.liveness import Live, Liveness


class Along(IntEnum):
    """How a value differs from one column to the next."""

    SAME = 0
    COUNTS = 1  # it rises by one, and so only the first column's is kept
    ANY = 2


@dataclass(frozen=True)
class Spread:
    by_row: bool = False
    along: Along = Along.SAME

    def __bool__(self) -> bool:
        return self.by_row or bool(self.along)

    def __or__(self, other: "Spread") -> "Spread":
        """Of something that depends on both."""
        return Spread(self.by_row or other.by_row, Along.ANY if self.along or other.along else Along.SAME)


UNIFORM = Spread()
Waiting = tuple[
    tuple[Live, Spread], ...
]  # for each place where other cells wait: what they will read, and who they are


class Spreads:
    def __init__(self, program: Program, row_axis: int | None, column_axis: int | None) -> None:
        self._of: dict[Atom, Spread] = {}
        if row_axis is not None:
            self._of[program.cell[row_axis]] = Spread(by_row=True)
        if column_axis is not None:
            self._of[program.cell[column_axis]] = Spread(along=Along.COUNTS)
        self.parting: dict[int, Spread] = {}  # by label: how the cells differ that exit to it at different times
        self.masked: set[Assign] = set()  # those that must spare the values of waiting cells
        self._live = Liveness(program)
        self._is_settled = False
        while not self._is_settled:
            self._is_settled = True
            self._visit(program.body, (), ())

    def of(self, atom: Atom) -> Spread:
        return self._of.get(atom, UNIFORM)

    def of_result(self, assign: Assign) -> Spread:
        spreads = [self.of(arg) for arg in (assign.args[:1] if assign.op == "within" else assign.args)]
        spread, alongs = reduce(Spread.__or__, spreads, UNIFORM), [spread.along for spread in spreads]
        still_counts = {
            **dict.fromkeys(("copy", "within"), ([Along.COUNTS],)),
            **dict.fromkeys(("add", "offset"), ([Along.COUNTS, Along.SAME], [Along.SAME, Along.COUNTS])),
            "sub": ([Along.COUNTS, Along.SAME],),
        }
        return Spread(spread.by_row, Along.COUNTS) if alongs in still_counts.get(assign.op, ()) else spread

    def _visit(
        self, body: Sequence[Statement], waiting: Waiting, around: tuple[tuple[int | None, Spread], ...]
    ) -> None:
        """`around` has, from the outside in, each enclosing block's label or None for an `if`, and its parting."""
        for statement in body:
            match statement:
                case Assign():
                    self._assign(statement, waiting)
                case If(condition, then, otherwise):
                    parting = self.of(condition) | UNIFORM
                    inside = (*around, (None, parting))
                    self._visit(then, (*waiting, (self._live.at_else[statement], parting)), inside)
                    has_left = bool(then) and isinstance(then[-1], Exit)
                    done = () if has_left else ((self._live.after[statement], parting),)
                    self._visit(otherwise, (*waiting, *done), inside)
                case Block(label, inner):
                    parting = self.parting.setdefault(label, UNIFORM)
                    self._visit(inner, (*waiting, (self._live.after[statement], parting)), (*around, (label, parting)))
                case Exit(label):
                    since = around[[name for name, _ in around].index(label) :]
                    parting = reduce(Spread.__or__, [spread for _, spread in since], self.parting[label])
                    self._is_settled &= parting == self.parting[label]
                    self.parting[label] = parting

    def _assign(self, assign: Assign, waiting: Waiting) -> None:
        spread, known = self.of_result(assign), self._of.get(assign.target)
        spared = [parting for live, parting in waiting if parting and assign.target in live]
        if spared:
            self.masked.add(assign)
        for parting in spared:
            spread = Spread(spread.by_row or parting.by_row, max(spread.along, parting.along))
        if known is not None:
            spread = Spread(spread.by_row or known.by_row, spread.along if spread.along == known.along else Along.ANY)
        self._is_settled &= spread == known
        self._of[assign.target] = spread
