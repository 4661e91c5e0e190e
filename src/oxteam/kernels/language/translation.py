"""A whole kernel, translated for one kind of arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np

from oxteam.kernels.ir import Atom, Const, Program, Var, constant, widest
from oxteam.kernels.language import functions, library
from oxteam.kernels.language.emitter import Emitter
from oxteam.kernels.language.inputs import Capture, Inputs, gather, normalised, type_key
from oxteam.kernels.language.source import source_of
from oxteam.kernels.language.statements import Frame
from oxteam.kernels.language.values import Value, atoms_of, in_words
from oxteam.kernels.liveness import without_dead_code


@dataclass(frozen=True)
class CompileOptions:
    """What a translation depends on besides the arguments' types."""

    axes: int
    dtype: str | None
    precision: int | None
    image: bool
    backend: str


@dataclass(frozen=True)
class Translation:
    program: Program
    captures: Sequence[Capture]

    def captured_arrays(self) -> list[Any] | None:
        """The captured arrays. None if a captured value has changed so that the kernel must be translated again."""
        arrays: list[Any] = []
        for capture in self.captures:
            try:
                value = normalised(capture.fetch(), capture.name, False)
            except (LookupError, AttributeError):
                return None
            if type_key(value, False) != capture.form:
                return None
            gather(value, False, [], arrays)
        return arrays


def translate(function: FunctionType, arguments: Mapping[str, Any], options: CompileOptions) -> Translation:
    """`arguments` are normalised, and omit the first, which is the cell."""
    source = source_of(function)
    emit = Emitter(source.location(source.node))
    cell = tuple(emit.variable("int") for _ in range(options.axes))
    emit.small.update(cell)
    inputs = Inputs(emit)
    given = {name: inputs.declare(name, value, is_argument=True) for name, value in arguments.items()}
    frame = Frame(function, emit, inputs, options.backend == "python")
    returned = frame.run({function.__code__.co_varnames[0]: cell, **given})

    cell_shape, results = _shape_of(returned, emit), list(atoms_of(returned))
    float_bits = options.precision or _float_bits([options.dtype, *(array.dtype for array in inputs.arrays)], options)
    if options.image:
        if cell_shape not in ((), (3,), (4,)):
            raise emit.unsupported(
                f"A colour is a grey, (red, green, blue) or those and alpha, not {in_words(returned)}."
            )
        dtype, results = "uint8", [_level(frame, result) for result in emit.alike(results)]
    else:
        dtype = options.dtype or {"bool": "bool", "int": "int64", "float": f"float{float_bits}"}[widest(*results)]
        results = [_stored(frame, result, np.dtype(dtype)) for result in results]
    floats = f"float{float_bits}"
    arrays = tuple(replace(a, dtype=min(a.dtype, floats)) if a.dtype[0] == "f" else a for a in inputs.arrays)
    program = Program(
        name=function.__name__,
        cell=cell,
        numbers=tuple(inputs.numbers),
        arrays=arrays,
        body=without_dead_code(emit.body, results),
        results=tuple(map(emit.require_fit, results)),
        cell_shape=cell_shape,
        dtype=dtype,
        float_bits=float_bits,
        locations=list(emit.locations),
    )
    return Translation(program, inputs.captures)


def _float_bits(dtypes: Sequence[str | None], options: CompileOptions) -> int:
    if "float64" in dtypes:
        return 64
    return 32 if "float32" in dtypes or options.backend == "webgpu" or options.image else 64


def _shape_of(value: Value, emit: Emitter) -> tuple[int, ...]:
    if isinstance(value, Var | Const):
        return ()
    if not isinstance(value, tuple) or len(shapes := {_shape_of(part, emit) for part in value}) != 1:
        raise emit.unsupported(f"A kernel returns a number or a tuple of them, not {in_words(value)}.")
    return (len(value), *shapes.pop())


def _stored(frame: Frame, result: Atom, dtype: np.dtype[Any]) -> Atom:
    if dtype.kind in "iu":
        return functions.fitted(dtype, frame, result)
    return frame.emit.cast(result, "bool" if dtype.kind == "b" else "float")


def _level(frame: Frame, result: Atom) -> Atom:
    if result.type == "int":
        return frame.emit.op("min", "int", frame.emit.op("max", "int", result, constant(0)), constant(255))
    return frame.emit.scalar(frame.inline(library.colour_level, frame.emit.cast(result, "float")))
