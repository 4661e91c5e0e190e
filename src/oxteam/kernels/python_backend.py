"""The Python back end, for debugging. Its code has the kernel's own line numbers and names, and may print."""

import ast
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.kernels import faults, ir
from oxteam.kernels.call import Call, StopFlag
from oxteam.kernels.faults import CellFault, code_of
from oxteam.kernels.ir import Assign, Atom, Check, Debug, Exit, If, LabelledBlock, Program, Statement, Var

_SYMBOLS = {"add": "+", "offset": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "shr": ">>"}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_TEMPLATES = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _SYMBOLS.items()},
    "copy": "{}",
    "within": "{}",
    "select": "{1} if {0} else {2}",
    "not": "not {}",
    "neg": "-{}",
    "shl": "{} << _min({}, 64)",
    "unsigned32": "{} & 0xFFFFFFFF",
    "to_float": "_float({})",
    "narrow": "_float(_float32({}))",
}
_NUMPY_NAMES = {"pow": "power", **{name: f"arc{name[1:]}" for name in (*ir.UNARY_MATHS, "atan2") if name[0] == "a"}}

Line = tuple[int, str, int | None]  # indentation, code and source location


class PythonEngine:
    def compute(
        self, call: Call, arrays: Sequence[NDArray[Any]], rows: range, out: NDArray[Any], stop: StopFlag
    ) -> float:
        started, program = perf_counter(), call.program
        real = np.dtype(f"float{program.float_bits}").type
        cell_value, flat = _compiled(program), out.reshape(-1, len(program.results))
        with np.errstate(all="ignore"):
            given = [real(number) if isinstance(number, float) else number for number in call.given]
            for place, cell in enumerate(itertools.product(rows, *map(range, call.shape[1:]))):
                stop.check()
                try:
                    flat[place] = cell_value(arrays, stop, *cell, *given)
                except CellFault as fault:
                    fault.cell = cell
                    raise
        return perf_counter() - started


@lru_cache(maxsize=64)
def _compiled(program: Program) -> Callable[..., Any]:
    writer = _PythonWriter(program)
    lines: list[Line] = [
        (0, f"def cell(_arrays, _stop, {', '.join(map(writer.name, (*program.cell, *program.given)))}):", None),
        (1, "_exit = None", None),
        *writer.body(program.body, 1),
        (1, f"return ({''.join(f'{writer.result(result)}, ' for result in program.results)})", None),
    ]
    tree = ast.parse("\n".join("    " * depth + code for depth, code, _ in lines))
    first = program.locations[0] if program.locations else ir.SourceLocation("<kernel>", 1, "")
    numbers = [first.line]  # a line that is not from the kernel's file takes the number of the one before
    for _, _, location in lines:
        source = None if location is None else program.locations[location]
        numbers.append(source.line if source and source.file == first.file else numbers[-1])
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr):
            node.lineno = node.end_lineno = numbers[node.lineno]
            node.col_offset = node.end_col_offset = 0
    scope = writer.constants | _builtins(program.float_bits)
    exec(compile(tree, first.file, "exec"), scope)
    return scope["cell"]  # type: ignore[no-any-return]


class _PythonWriter:
    """Generated names begin with an underscore, so the user's own such names are hidden from the debugger."""

    def __init__(self, program: Program) -> None:
        self.constants: dict[str, Any] = {}
        self._program = program

    def name(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return f"_{atom.number}"
        if atom.type != "float":
            return f"({atom.value})"
        with np.errstate(over="ignore"):
            value = np.dtype(f"float{self._program.float_bits}").type(atom.value)
        self.constants[name := f"_constant{len(self.constants)}"] = value
        return name

    def result(self, atom: Atom) -> str:
        if atom.numpy and atom.numpy.name in ("uint32", "uint64") and atom.numpy.origin == "cast":
            return f"{self.name(atom)} & {np.iinfo(atom.numpy.name).max}"
        return self.name(atom)

    def body(self, body: Sequence[Statement], depth: int) -> Iterator[Line]:
        yield depth, "pass", None
        is_guarded = may_have_left = False
        for statement in body:
            if may_have_left:
                is_guarded = True
                yield depth, "if _exit is None:", None
            yield from self._statement(statement, depth + is_guarded)
            may_have_left = bool(ir.leaving([statement]))

    def _statement(self, statement: Statement, depth: int) -> Iterator[Line]:
        match statement:
            case Assign(target, location=location):
                yield depth, f"{self.name(target)} = {self._value(statement)}", location
            case Check(holds, value, location):
                failure = f"raise _fault({code_of(location, faults.FAILED_CHECK)}, (), {self.name(value)})"
                yield depth, f"if not {self.name(holds)}: {failure}", location
            case Debug(code, args, location):
                yield depth, code.format(*map(self.name, args)), location
            case If(condition, then, otherwise):
                yield depth, f"if {self.name(condition)}:", None
                yield from self.body(then, depth + 1)
                yield depth, "else:", None
                yield from self.body(otherwise, depth + 1)
            case LabelledBlock(label, body, repeats):
                if repeats:
                    yield depth, "while _exit is None and not _stop.check():", None
                yield from self.body(body, depth + repeats)
                yield depth, f"if _exit == {label}: _exit = None", None
            case Exit(label):
                yield depth, f"_exit = {label}", None

    def _value(self, assign: Assign) -> str:
        args = [self.name(arg) for arg in assign.args]
        if assign.op == "load":
            code = code_of(assign.location, faults.BAD_INDEX)
            value = f"_{assign.target.type}(_load(_arrays[{assign.array}], {code}, {', '.join(args)}))"
        elif assign.op in _TEMPLATES:
            value = _TEMPLATES[assign.op].format(*args)
        else:
            value = f"_{assign.op}({', '.join(args)})"
        if assign.may_fault and assign.target.type == "int":
            return f"_fitting({value}, {code_of(assign.location, faults.OVERFLOW)})"
        return value


def _builtins(float_bits: int) -> dict[str, Any]:
    real = np.dtype(f"float{float_bits}").type

    def like_c(function: Callable[[float], float], at_pole: float) -> Callable[[float], Any]:
        def compute(x: float) -> Any:
            try:
                return real(function(x))
            except (OverflowError, ValueError) as error:
                return real(math.inf if isinstance(error, OverflowError) or x == 0 else at_pole)

        return compute

    names = (*ir.UNARY_MATHS, *ir.BINARY_MATHS)
    functions: dict[str, Any] = {
        **{name: getattr(np, _NUMPY_NAMES.get(name, name), None) for name in names},
        **{function.__name__: function for function in (abs, min, max, int, bool, print, breakpoint)},
        **ir.WRAPPING,
        "erf": like_c(math.erf, 0),
        "erfc": like_c(math.erfc, 0),
        "isnan": math.isnan,
        "isinf": math.isinf,
        "tgamma": like_c(math.gamma, math.nan),
        "lgamma": like_c(math.lgamma, math.inf),
        "array": np.array,
        "float": real,
        "float32": np.float32,
        "to_int": lambda x: 2**64 if math.isinf(x) else int(x),
        "fault": CellFault,
        "load": _load,
        "fitting": _fitting,
    }
    return {f"_{name}": function for name, function in functions.items()}


def _fitting(number: int, code: int) -> int:
    if not ir.fits(number, 64):
        raise CellFault(code, ())
    return number


def _load(array: NDArray[Any], code: int, *indices: int) -> Any:
    for axis, (index, extent) in enumerate(zip(indices, array.shape, strict=True)):
        if not -extent <= index < extent:
            raise CellFault(code + axis, (), index)
    return array[indices]
