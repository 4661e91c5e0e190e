"""Liveness analysis and dead-code elimination."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from oxteam.kernels import ir
from oxteam.kernels.ir import Assign, Atom, Exit, If, LabelledBlock, Program, Statement, Var

Live = frozenset[Var]


def variables(atoms: Iterable[Atom]) -> Live:
    return frozenset(atom for atom in atoms if isinstance(atom, Var))


def dependencies(body: Sequence[Statement], wanted: Iterable[Atom]) -> set[Var]:
    """`wanted`, and every variable that they are computed from."""
    sources = defaultdict[Var, list[Atom]](list)
    for assign in ir.assignments(body):
        sources[assign.target] += assign.args
    found: set[Var] = set()
    unseen = list(wanted)
    while unseen:
        if isinstance(atom := unseen.pop(), Var) and atom not in found:
            found.add(atom)
            unseen += sources[atom]
    return found


def without_dead_code(body: list[Statement], results: Sequence[Atom]) -> list[Statement]:
    """A load stays even if nothing uses it, as its index may be out of range."""

    def stays(statement: Statement) -> bool:
        return not isinstance(statement, Assign) or statement.op == "load"

    used = dependencies(body, [*results, *(atom for s in ir.walk(body) if stays(s) for atom in ir.reads(s))])

    def swept(statement: Statement) -> Statement:
        match statement:
            case If(condition, then, otherwise):
                return If(condition, sweep(then), sweep(otherwise))
            case LabelledBlock(label, inner, repeats):
                return LabelledBlock(label, sweep(inner), repeats)
        return statement

    def sweep(statements: list[Statement]) -> list[Statement]:
        return [swept(s) for s in statements if stays(s) or (isinstance(s, Assign) and s.target in used)]

    return sweep(body)


class Liveness:
    """The variables whose values may yet be read, at the places where control can wait or resume."""

    def __init__(self, program: Program) -> None:
        self.after: dict[If | LabelledBlock, Live] = {}
        self.at_else: dict[If, Live] = {}
        self.at_top: dict[LabelledBlock, Live] = {}
        self._after_label: dict[int, Live] = {}
        self._before(program.body, variables(program.results))

    def _before(self, body: Sequence[Statement], live: Live) -> Live:
        for statement in reversed(body):
            match statement:
                case Exit(label):
                    live = self._after_label[label]
                case If(_, then, otherwise):
                    self.after[statement], self.at_else[statement] = live, self._before(otherwise, live)
                    live = self._before(then, live) | self.at_else[statement]
                case LabelledBlock():
                    live = self._before_block(statement, live)
                case Assign(target):
                    live -= {target}
            live |= variables(ir.reads(statement))
        return live

    def _before_block(self, block: LabelledBlock, live: Live) -> Live:
        self.after[block] = self._after_label[block.label] = live
        if not block.repeats:
            return self._before(block.body, live)
        top = self.at_top.get(block, frozenset())
        while (wider := self._before(block.body, top)) != top:
            top = wider
        self.at_top[block] = top
        return top
