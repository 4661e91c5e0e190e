"""A whole kernel, translated for one kind of arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np

from oxteam.kernels.ir import Atom, Const, Program, Var, constant, widest
from oxteam.kernels.language import casts, library, reduction, vectors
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
    reduce: str | None = None
    bins: int | None = None
    is_flat: bool = False  # a summary's cells in one line, without the summary

    @property
    def is_summary(self) -> bool:
        return bool(self.reduce or self.bins or self.is_flat)


@dataclass(frozen=True)
class Translation:
    program: Program
    captures: Sequence[Capture]
    fixed: Mapping[int, int]  # values that it relies on, by their places among the numbers and then the arrays' extents

    def holds_for(self, numbers: Sequence[Any], arrays: Sequence[Any]) -> bool:
        given = [*numbers, *(extent for array in arrays for extent in array.shape)] if self.fixed else []
        return all(given[at] == value for at, value in self.fixed.items())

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
    first = _Translator(function, arguments, options, widened=False)
    translation = first.translation()
    if first.emit.casts_to_float64 and translation.program.float_bits == 32:
        return _Translator(function, arguments, options, widened=True).translation()
    return translation


class _Translator:
    """A float32 kernel that casts to float64 is `widened`: it runs in 64 bits, and rounds where NumPy would."""

    def __init__(
        self, function: FunctionType, arguments: Mapping[str, Any], options: CompileOptions, widened: bool
    ) -> None:
        source = source_of(function)
        self.emit = emit = Emitter(source.location(source.node))
        self._function, self._options, self._widened = function, options, widened
        self._inputs = Inputs(emit, rounds_to_float32=widened)
        # Those of `Summary.numbers`.
        self._summary = [emit.variable("int") for _ in range((options.axes + 1) * options.is_summary)]
        self._given = {name: self._inputs.declare(name, value, is_argument=True) for name, value in arguments.items()}
        self._frame = Frame(function, emit, self._inputs, options.backend == "python")
        self._shape: tuple[int, ...] = ()

    def translation(self) -> Translation:
        emit, inputs, options = self.emit, self._inputs, self._options
        axes = 2 if options.reduce else 1 if options.is_summary else options.axes
        emit.small.update(cell := tuple(emit.variable("int") for _ in range(axes)))
        if options.reduce:
            cells, part = self._summary[:2]
            results = reduction.partial_results(self._frame, options.reduce, cell, cells, part, self._summands)
        else:
            results = self._values(self._cell_at(cell[0]) if options.is_summary else cell)
        bits = options.precision or _float_bits([options.dtype, *(array.dtype for array in inputs.arrays)], options)
        dtype, results = self._stored(results, bits)
        floats = f"float{bits}"
        program = Program(
            name=self._function.__name__,
            cell=cell,
            numbers=(*self._summary, *inputs.numbers),
            arrays=tuple(replace(a, dtype=min(a.dtype, floats)) if a.dtype[0] == "f" else a for a in inputs.arrays),
            body=without_dead_code(emit.body, results),
            results=tuple(map(emit.require_fit, results)),
            cell_shape=(len(results),) if options.reduce else self._shape,
            dtype=dtype,
            float_bits=64 if self._widened else bits,
            locations=list(emit.locations),
            reduced_shape=self._shape,
        )
        given = program.given[len(self._summary) :]
        return Translation(program, inputs.captures, {given.index(var): n for var, n in inputs.fixed.items()})

    def _cell_at(self, place: Atom) -> tuple[Atom, ...]:
        return reduction.unravelled(self.emit, place, self._summary[2:])

    def _values(self, cell: tuple[Atom, ...]) -> list[Atom]:
        returned = self._frame.run({self._function.__code__.co_varnames[0]: cell, **self._given})
        self._shape = _shape_of(returned := vectors.as_tuples(self._frame, returned), self.emit)
        if self._options.image and self._shape not in ((), (3,), (4,)):
            raise self.emit.unsupported(
                f"A colour is a grey, (red, green, blue) or those and alpha, not {in_words(returned)}."
            )
        if self._options.bins and self._shape not in ((), (2,)):
            raise self.emit.unsupported(
                f"With bins=, a kernel returns a bin or (bin, weight), not {in_words(returned)}."
            )
        return list(atoms_of(returned))

    def _summands(self, place: Atom) -> list[Atom]:
        return self.emit.alike(self._values(self._cell_at(place)), "int")

    def _stored(self, results: list[Atom], bits: int) -> tuple[str, list[Atom]]:
        """The output's type, and the results as they go into it."""
        emit, options = self.emit, self._options
        if options.image:
            return "uint8", [_level(self._frame, result) for result in emit.alike(results)]
        if self._widened and not all(casts.is_cast(result, "float32") for result in results):
            bits = 64
        if options.bins:
            message = f"The bin {{}} is not one of 0 to {options.bins - 1}. Clamp it, or give it bin 0 and weight 0."
            results = [emit.whole(results[0]), *results[1:]]
            emit.check(emit.between(0, results[0], options.bins - 1), "index", message, results[0])
            if len(results) == 1:
                return "int32", results
        natural = {"bool": "bool", "int": "int64", "float": f"float{bits}"}[widest(*results)]
        if all(casts.is_cast(result, "uint64") for result in results):
            natural = "uint64"
        dtype = natural if options.is_summary else options.dtype or natural
        for name, holders in ("uint32", ("uint32", "int64", "uint64")), ("uint64", ("uint64",)):
            if dtype in holders and all(casts.is_cast(result, name) for result in results):
                return dtype, results  # as their bits, which spares a GPU numbers beyond its ints
        if (kind := np.dtype(dtype).kind) in "iu":
            return dtype, [casts.fitted(emit, result, dtype) for result in results]
        return dtype, [emit.cast(result, "bool" if kind == "b" else "float") for result in results]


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


def _level(frame: Frame, result: Atom) -> Atom:
    if result.type == "int":
        return frame.emit.op("min", "int", frame.emit.op("max", "int", result, constant(0)), constant(255))
    return frame.emit.scalar(frame.inline(library.colour_level, frame.emit.cast(result, "float")))
