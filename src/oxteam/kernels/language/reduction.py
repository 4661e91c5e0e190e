"""Makes a kernel of `reduce=` or `bins=` into an ordinary one, over the grid that `summary.Summary` lays out."""

from collections.abc import Callable, Sequence

from oxteam.kernels.ir import Atom, Exit, If, LabelledBlock, Statement, Var, constant
from oxteam.kernels.language import library
from oxteam.kernels.language.emitter import ZERO, Emitter
from oxteam.kernels.language.statements import Frame
from oxteam.kernels.summary import LANES


def unravelled(emit: Emitter, place: Atom, extents: Sequence[Var]) -> tuple[Atom, ...]:
    """The user's cell at that place in row-major order. `extents` omits the first axis."""
    cell: tuple[Atom, ...] = ()
    for extent in reversed(extents):
        cell, place = (emit.op("mod", "int", place, extent), *cell), emit.op("floordiv", "int", place, extent)
    emit.small.update(cell := (place, *cell))
    return cell


def partial_results(
    frame: Frame, how: str, cell: Sequence[Var], cells: Var, part: Var, values_at: Callable[[Atom], list[Atom]]
) -> list[Atom]:
    """The cell (p, lane) reduces every `LANES`-th place of part p. A min or max ends with whether it met any."""
    emit, location = frame.emit, frame.emit.location
    first = emit.op("add", "int", emit.op("mul", "int", cell[0], part), cell[1])
    counter, label, has_any = emit.variable("int"), emit.number(), emit.variable("bool")
    loop: list[Statement] = []
    with emit.into(loop):
        loop.append(If(emit.compare("ge", counter, part), [Exit(label)], []))
        place = emit.op("add", "int", first, emit.op("within", "int", counter, ZERO, part))
        is_inside = emit.compare("lt", place, cells)
        with emit.into([]) as inside:
            values = values_at(place)
            emit.location = location
            totals, errors = ([emit.variable(value.type) for value in values] for _ in range(2))
            for value, total, error in zip(values, totals, errors, strict=True):
                if how == "sum":
                    _add(frame, total, error, value)
                else:
                    best = frame.inline(library.minimum if how == "min" else library.maximum, total, value)
                    emit.copy(total, emit.select(has_any, best, value))
            emit.copy(has_any, constant(True))
        loop.append(If(is_inside, inside, []))
        emit.copy(counter, emit.op("offset", "int", counter, constant(LANES)))
    for variable in (counter, has_any, *totals, *errors):
        emit.copy(variable, constant(False))
    emit.body.append(LabelledBlock(label, loop, repeats=True))
    if how != "sum":
        return [*totals, emit.cast(has_any, totals[0].type)]
    if totals[0].type != "float":
        return list(totals)
    return [emit.scalar(frame.inline(library.corrected, *pair)) for pair in zip(totals, errors, strict=True)]


def _add(frame: Frame, total: Var, error: Var, value: Atom) -> None:
    emit, rounded = frame.emit, frame.emit.arithmetic("add", total, value)
    if total.type == "float":
        emit.copy(error, emit.maths("add", error, frame.inline(library.lost_in_sum, total, value, rounded)))
    emit.copy(total, rounded)
