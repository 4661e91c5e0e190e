"""A program as a compute shader, with one invocation per cell.

Operating systems kill long shaders, and some GPU drivers silently end long loops. So a cell may run only so many loop
iterations in one dispatch. It then saves its variables and pauses, and the next dispatch resumes it.

WGSL cannot exit from nested blocks. The variable `seek` emulates that: while it is not 0, statements are skipped until
the place that it names, which is the end of a block or, on resuming, the top of a loop.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache

import numpy as np

from oxteam.kernels import faults, ir
from oxteam.kernels.faults import Declined, code_of
from oxteam.kernels.gpu import operations, underflow
from oxteam.kernels.gpu.device import HAS_RUN, WORKGROUP
from oxteam.kernels.ir import Assign, Atom, Check, Const, Exit, If, LabelledBlock, Program, Statement, Var
from oxteam.kernels.liveness import Liveness

_TYPES = {"bool": "bool", "int": "i32", "float": "f32"}
_FROM_WORD = {"bool": "({} != 0u)", "int": "bitcast<i32>({})", "float": "bitcast<f32>({})"}
_TO_WORD = {"bool": "u32({})", "int": "bitcast<u32>({})", "float": "bitcast<u32>({})"}
_FINISHED, _PAUSING = "1u", "2u"


class Word(IntEnum):
    """The call's words. After them come the first row of each array's buffer, and the values of `Program.given`."""

    CELLS = 0
    MAX_ITERATIONS = 1
    CAN_PAUSE = 2
    FIRST_CELL = 3  # three words
    SHAPE = 6  # three words
    IS_RERUN = 9  # see underflow.py
    END = 10


def preamble(words: int) -> str:
    return f"""
struct Out {{ paused: atomic<u32>, faults: atomic<u32>, code: u32, cell: u32, value: i32, mark: u32,
  iterations: atomic<u32>, underflowed: atomic<u32>, rounds: u32, out_of_range: atomic<u32>,
  values: array<u32> }}
@group(0) @binding(0) var<uniform> words: array<vec4<u32>, {-(-words // 4)}>;
@group(0) @binding(1) var<storage, read_write> out: Out;
@group(0) @binding(2) var<storage, read_write> state: array<u32>;
"""


@lru_cache(maxsize=256)
def shader_of(program: Program) -> tuple[str, int]:
    """Its text, and the words of state that a cell needs in order to pause."""
    writer = _ShaderWriter(program)
    return writer.text(), 1 + len(writer.saved)


def _word(at: int) -> str:
    return f"words[{at // 4}][{at % 4}]"


def _top_of(loop: LabelledBlock) -> str:
    return f"{2 * loop.label + 3}u"


def _end_of(label: int) -> str:
    return f"{2 * label + 4}u"


class _ShaderWriter:
    def __init__(self, program: Program) -> None:
        self._program, self._constants = program, dict[str, str]()
        self._watched = underflow.watched_variables(program)
        assigned = {assign.target for assign in ir.assignments(program.body)}
        self._assigned = sorted(assigned, key=lambda var: var.number)
        live = frozenset().union(*Liveness(program).at_top.values())
        self.saved = [var for var in self._assigned if var in live]

    def text(self) -> str:
        program, arrays = self._program, len(self._program.arrays)
        body, results = list(self._body(program.body)), list(self._results())
        lines = [
            preamble(Word.END + arrays + len(program.given)),
            *(f"@group(0) @binding({3 + at}) var<storage, read> array{at}: array<u32>;" for at in range(arrays)),
            operations.FUNCTIONS,
            underflow.functions(f"{_word(Word.IS_RERUN)} != 0u"),
            "fn fail(code: u32, cell: u32, value: i32) { report_underflow();",
            "if (atomicAdd(&out.faults, 1u) == 0u) { out.code = code; out.cell = cell; out.value = value; } }",
            f"@compute @workgroup_size({WORKGROUP}) fn main(@builtin(global_invocation_id) id: vec3<u32>) {{",
            f"let cell = id.x; let cells = {_word(Word.CELLS)}; let can_pause = {_word(Word.CAN_PAUSE)} != 0u;",
            f"if (cell >= cells) {{ return; }} if (cell == 0u) {{ out.mark = {HAS_RUN}u; out.rounds += 1u; }}",
            *self._inputs(),
            *(f"let {name} = {value};" for value, name in self._constants.items()),
            *(f"var {self._name(var)}: {_TYPES[var.type]};" for var in self._assigned),
            f"var iterations_left = {_word(Word.MAX_ITERATIONS)}; var seek = 0u; var paused_at = 0u;",
            *(self._resuming() if program.loops else ()),
            *body,
            "report_underflow();",
            *(self._pausing() if program.loops else ()),
            *results,
            "}",
        ]
        return "\n".join(lines)

    def _inputs(self) -> Iterator[str]:
        program = self._program
        yield "var carried = cell;"
        for axis, var in reversed(list(enumerate(program.cell))):
            extent = _word(Word.SHAPE + axis)
            yield f"carried += {_word(Word.FIRST_CELL + axis)};"
            yield f"let {self._name(var)} = i32(carried % {extent}); carried /= {extent};"
        for at, var in enumerate(program.given, Word.END + len(program.arrays)):
            yield f"var {self._name(var)} = {_FROM_WORD[var.type].format(_word(at))};"
            yield self._watch(var, "load", [var])

    def _resuming(self) -> Iterator[str]:
        yield f"if (can_pause) {{ seek = state[cell]; if (seek == {_FINISHED}) {{ return; }}"
        for at, var in enumerate(self.saved, 1):
            yield f"{self._name(var)} = {_FROM_WORD[var.type].format(f'state[{at}u * cells + cell]')};"
        yield "}"

    def _pausing(self) -> Iterator[str]:
        iterations = f"{_word(Word.MAX_ITERATIONS)} - iterations_left"
        yield f"if (cell % {WORKGROUP}u == 0u) {{ atomicAdd(&out.iterations, {iterations}); }}"
        yield f"if (seek == {_PAUSING}) {{ atomicStore(&out.paused, 1u); if (can_pause) {{ state[cell] = paused_at;"
        for at, var in enumerate(self.saved, 1):
            yield f"state[{at}u * cells + cell] = {_TO_WORD[var.type].format(self._name(var))};"
        yield f"}} return; }} if (can_pause) {{ state[cell] = {_FINISHED}; }}"

    def _results(self) -> Iterator[str]:
        for at, result in enumerate(results := self._program.results):
            yield f"out.values[cell * {len(results)}u + {at}u] = {_TO_WORD[result.type].format(self._name(result))};"

    def _name(self, atom: Atom) -> str:
        """Constants are named too, or the compiler would refuse a division by zero that no cell reaches."""
        return (
            f"v{atom.number}"
            if isinstance(atom, Var)
            else self._constants.setdefault(_literal(atom), f"c{len(self._constants)}")
        )

    def _watch(self, target: Var, op: str, args: Sequence[Atom]) -> str:
        return underflow.watch(op, self._name(target), list(map(self._name, args))) if target in self._watched else ""

    def _body(self, body: Sequence[Statement]) -> Iterator[str]:
        may_seek, is_guarded = bool(ir.loops_in(body)), False
        for statement in body:
            holds_loop = bool(ir.loops_in([statement]))
            if is_guarded and (holds_loop or may_seek):
                yield "}"
                is_guarded = False
            if may_seek and not holds_loop:
                yield "if (seek == 0u) {"
                is_guarded = True
            yield from self._statement(statement)
            may_seek = holds_loop or bool(ir.leaving([statement]))
        if is_guarded:
            yield "}"

    def _entered(self, body: Sequence[Statement], condition: str = "true") -> str:
        resumed = [f"seek == {_top_of(loop)}" for loop in ir.loops_in(body)]
        return " || ".join([f"(seek == 0u && {condition})", *resumed])

    def _statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Assign(op="load"):
                yield from self._load(statement)
                yield self._watch(statement.target, "load", [statement.target])
            case Assign(target, op, args, location):
                if (template := operations.template_of(op, target.type)) is None:
                    raise Declined(f"has no {op.removeprefix('t')} function")
                names = [self._name(atom) for atom in (*args, target)]
                yield f"{names[-1]} = {template.format(*names)};"
                yield self._watch(target, op, args)
                if statement.may_fault:
                    yield _fault_if(operations.overflow_test(op).format(*names), code_of(location, faults.OVERFLOW))
            case Check(holds, value, location):
                yield _fault_if(f"!{self._name(holds)}", code_of(location, faults.FAILED_CHECK), self._name(value))
            case If(condition, then, otherwise):
                holds_loop, test = bool(ir.loops_in([statement])), self._name(condition)
                yield f"if ({self._entered(then, test) if holds_loop else test}) {{"
                yield from self._body(then)
                yield f"}} else if ({self._entered(otherwise)}) {{" if holds_loop else "} else {"
                yield from self._body(otherwise)
                yield "}"
            case LabelledBlock(label, body, repeats):
                yield f"if ({self._entered([statement])}) {{"
                if repeats:
                    yield f"if (seek == {_top_of(statement)}) {{ seek = 0u; }} loop {{"
                    pause = f"paused_at = {_top_of(statement)}; seek = {_PAUSING}; break;"
                    yield f"if (iterations_left == 0u) {{ {pause} }}"
                    yield "iterations_left -= u32(seek == 0u);"
                yield from self._body(body)
                if repeats:
                    yield "if (seek != 0u) { break; } }"
                yield f"if (seek == {_end_of(label)}) {{ seek = 0u; }} }}"
            case Exit(label):
                yield f"seek = {_end_of(label)};"

    def _load(self, load: Assign) -> Iterator[str]:
        array, target = self._program.arrays[load.array], self._name(load.target)
        yield "{ var at = 0u;"
        for axis, pair in enumerate(zip(load.args, array.shape, strict=True)):
            index, extent = map(self._name, pair)
            yield f"{{ var index = {index} + select(0i, {extent}, {index} < 0i);"
            yield _fault_if(f"index < 0i || index >= {extent}", code_of(load.location, faults.BAD_INDEX + axis), index)
            if axis == 0:  # the buffer may begin at any row, and wrap round
                yield f"index -= i32({_word(Word.END + load.array)}); index += select(0i, {extent}, index < 0i);"
            yield f"at = at * u32({extent}) + u32(index); }}"
        dtype, words = np.dtype(array.dtype), f"array{load.array}"
        if dtype.itemsize < 4:
            bits, word = 8 * dtype.itemsize, f"{words}[at / {4 // dtype.itemsize}u]"
            word = f"bitcast<i32>({word})" if dtype.kind == "i" else word
            value = f"extractBits({word}, at % {4 // dtype.itemsize}u * {bits}u, {bits}u)"
            yield f"{target} = {_TYPES[load.target.type]}({value});"
        else:
            yield f"{target} = {_FROM_WORD[load.target.type].format(f'{words}[at * {dtype.itemsize // 4}u]')};"
            too_wide = [f"{target} < 0i"] * (dtype.kind == "u")
            too_wide += [f"bitcast<i32>({words}[at * 2u + 1u]) != ({target} >> 31u)"] * (dtype.itemsize == 8)
            if too_wide:
                yield _fault_if(" || ".join(too_wide), code_of(load.location, faults.OVERFLOW))
        yield "}"


def _fault_if(condition: str, code: int, value: str = "0i") -> str:
    return f"if ({condition}) {{ fail({code}u, cell, {value}); return; }}"


def float_word(number: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.uint32))


def _literal(constant: Const) -> str:
    if constant.type == "bool":
        return str(constant.value).lower()
    if constant.type == "int":
        return operations.LEAST_INT if constant.value == -(2**31) else f"{constant.value}i"
    (value,) = struct.unpack("f", struct.pack("I", word := float_word(constant.value)))
    if 0 < abs(value) < underflow.SMALLEST_NORMAL:
        return f"underflow(special({word}u), special({word}u))"
    return f"bitcast<f32>({word}u)" if math.isfinite(value) else f"special({word}u)"
