"""A whole kernel, translated for one kind of arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np

from oxteam.kernels.ir import Atom, Const, Program, Var
from oxteam.kernels.language import functions, library
from oxteam.kernels.language.emitter import Emitter
from oxteam.kernels.language.inputs import Inputs, Outsider, form_of, gather, tidied
from oxteam.kernels.language.source import source_of
from oxteam.kernels.language.statements import Frame
from oxteam.kernels.language.values import Value, atoms_of, constant, in_words, widest
from oxteam.kernels.liveness import without_dead_code


@dataclass(frozen=True)
class Wishes:
    """What else a translation depends on."""

    axes: int
    dtype: str | None
    precision: int | None
    image: bool
    backend: str


@dataclass(frozen=True)
class Translation:
    program: Program
    outsiders: Sequence[Outsider]

    def outside_arrays(self) -> list[Any] | None:
        """The arrays that the kernel finds around it. None if anything there has changed too much for this program."""
        arrays: list[Any] = []
        for outsider in self.outsiders:
            try:
                value = tidied(outsider.fetch(), outsider.name, False)
            except (LookupError, AttributeError):
                return None
            if form_of(value, False) != outsider.form:
                return None
            gather(value, False, [], arrays)
        return arrays


def translate(function: FunctionType, arguments: Mapping[str, Any], wishes: Wishes) -> Translation:
    """`arguments` are tidied, and leave out the first, which is the cell."""
    source = source_of(function)
    emit = Emitter(source.site(source.node))
    cell = tuple(emit.variable("int") for _ in range(wishes.axes))
    emit.small.update(cell)
    inputs = Inputs(emit)
    given = {name: inputs.argument(name, value) for name, value in arguments.items()}
    frame = Frame(function, emit, inputs, wishes.backend == "python")
    returned = frame.run({function.__code__.co_varnames[0]: cell, **given})

    cell_shape, results = _shape_of(returned, emit), list(atoms_of(returned))
    float_bits = wishes.precision or _float_bits([wishes.dtype, *(array.dtype for array in inputs.arrays)], wishes)
    if wishes.image:
        if cell_shape not in ((), (3,), (4,)):
            raise emit.refusal(f"A colour is a grey, (red, green, blue) or those and alpha, not {in_words(returned)}.")
        dtype, results = "uint8", [_level(frame, result) for result in emit.alike(results)]
    else:
        dtype = wishes.dtype or {"bool": "bool", "int": "int64", "float": f"float{float_bits}"}[widest(*results)]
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
        sites=list(emit.sites),
    )
    return Translation(program, inputs.outsiders)


def _float_bits(dtypes: Sequence[str | None], wishes: Wishes) -> int:
    if "float64" in dtypes:
        return 64
    return 32 if "float32" in dtypes or wishes.backend == "webgpu" or wishes.image else 64


def _shape_of(value: Value, emit: Emitter) -> tuple[int, ...]:
    if isinstance(value, Var | Const):
        return ()
    if not isinstance(value, tuple) or len(shapes := {_shape_of(part, emit) for part in value}) != 1:
        raise emit.refusal(f"A kernel returns a number or a tuple of them, not {in_words(value)}.")
    return (len(value), *shapes.pop())


def _stored(frame: Frame, result: Atom, dtype: np.dtype[Any]) -> Atom:
    if dtype.kind in "iu":
        return functions.fitted(dtype, frame, result)
    return frame.emit.cast(result, "bool" if dtype.kind == "b" else "float")


def _level(frame: Frame, result: Atom) -> Atom:
    if result.type == "int":
        return frame.emit.op("min", "int", frame.emit.op("max", "int", result, constant(0)), constant(255))
    return frame.emit.scalar(frame.inline(library.colour_level, frame.emit.cast(result, "float")))
