"""The built-in, `math` and NumPy functions that kernels may call."""

import math
from collections.abc import Callable
from functools import partial, reduce, wraps
from types import FunctionType
from typing import Any, Protocol

import numpy as np

from oxteam.kernels import ir
from oxteam.kernels.ir import Atom, Const, Type, constant
from oxteam.kernels.language import casts, generator, library
from oxteam.kernels.language.emitter import ONE, ZERO, Emitter
from oxteam.kernels.language.inputs import Inputs
from oxteam.kernels.language.values import ArrayView, Enumerated, Range, Value, Vector, in_words

_LARGEST_UNROLLED_POWER = 16
_INT_LIMIT = constant(2**31)


class Scope(Protocol):
    emit: Emitter
    inputs: Inputs

    def inline(self, function: Any, /, *args: Value) -> Value: ...

    def shape_of(self, array: ArrayView | Vector) -> tuple[Atom, ...]: ...

    def item(self, items: Value, index: Value) -> Value: ...

    def items_of(self, items: Value) -> tuple[Value, ...]: ...

    def place_in(self, items: tuple[Value, ...] | Vector, index: Value) -> Atom: ...


def binary(name: str, frame: Scope, left: Value, right: Value) -> Atom:
    emit = frame.emit
    a, b = emit.atom(left), emit.atom(right)
    if not (numpy := casts.promoted(a, b)):
        return _plain_binary(name, frame, a, b)
    if name == "div" or numpy.name.startswith("float"):
        if ir.widest(a, b) != "float" and name != "div":  # a uint64 with a signed type
            a = emit.cast(a, "float")
        return casts.in_floats(emit, [a, b], partial(_plain_binary, name, frame))
    if numpy.origin == "read":
        result = _plain_binary(name, frame, emit.scalar(a), emit.scalar(b))
        return casts.typed(result, numpy if result.type == "int" else None)
    if name != "pow":
        return casts.whole_arithmetic(emit, name, a, b, numpy.name)
    exponent = _natural(emit, emit.whole(b))
    base, one = (casts.converted(emit, atom, numpy.name) for atom in (a, ONE))
    return emit.atom(frame.inline(library.int_power, base, exponent, one))


def signed(name: str, frame: Scope, x: Value) -> Atom:
    emit, atom = frame.emit, frame.emit.atom(x)
    if atom.type == "int" and (numpy := casts.promoted(atom)) and numpy.origin == "cast":
        negative = binary("sub", frame, ZERO, atom := casts.converted(emit, atom, numpy.name))
        return negative if name == "neg" else emit.select(emit.compare("lt", atom, ZERO), negative, atom)
    (number,) = emit.alike([atom], "int")
    return casts.typed(emit.op(name, number.type, number), atom.numpy)


def _plain_binary(name: str, frame: Scope, left: Atom, right: Atom) -> Atom:
    emit = frame.emit
    if name == "pow":
        return emit.scalar(_power(frame, left, right))
    if name in ("floordiv", "mod") and "float" in (left.type, right.type):
        function = library.float_mod if name == "mod" else library.float_floordiv
        return emit.scalar(frame.inline(function, *emit.alike([left, right])))
    return emit.arithmetic(name, left, right)


def _natural(emit: Emitter, exponent: Atom) -> Atom:
    message = "A whole number is raised to the power {}. Make the base a float."
    emit.check(emit.compare("ge", exponent, ZERO), "value", message, exponent)
    return exponent


def _power(frame: Scope, base: Atom, exponent: Atom) -> Value:
    emit = frame.emit
    if isinstance(exponent, Const):
        whole = exponent.type != "float" and exponent.value >= 0
        if isinstance(base, Const) and base.type == "int" and whole and exponent.value <= 1024:
            return constant(base.value**exponent.value)
        if isinstance(base, Const) and base.value == 2 and exponent.value in range(-126, 128):
            return constant(2.0**exponent.value)
        if exponent.value in range(-_LARGEST_UNROLLED_POWER, _LARGEST_UNROLLED_POWER + 1):
            base, one = emit.alike([base, ONE], "int" if whole else "float")
            product = reduce(partial(emit.arithmetic, "mul"), [base] * abs(int(exponent.value)) or [one])
            return emit.maths("div", one, product) if exponent.value < 0 else product
        if exponent.value == 0.5:
            return emit.maths("sqrt", base)
        if not whole:
            return emit.maths("pow", base, exponent)
    if "float" in (base.type, exponent.type):
        return emit.maths("pow", base, exponent)
    base, exponent = emit.alike([base, exponent], "int")
    return frame.inline(library.int_power, base, _natural(emit, exponent), ONE)


def _items(frame: Scope, values: tuple[Value, ...]) -> tuple[Value, ...]:
    if len(values) == 1:
        values = frame.items_of(values[0])
    if not values:
        raise frame.emit.unsupported("This needs at least one number.")
    return values


def _extreme(name: str, frame: Scope, *values: Value) -> Value:
    form = casts.joined(atoms := list(map(frame.emit.atom, _items(frame, values))))
    first, *others = (casts.like(frame.emit, atom, form) for atom in atoms)
    for other in others:
        is_known = isinstance(first, Const) and isinstance(other, Const)
        if first.type == "int" and not is_known and not casts.is_held_as_bits(form):
            first = casts.typed(frame.emit.op(name, "int", first, other), form.numpy)
        else:
            first = frame.emit.select(frame.emit.compare("lt" if name == "min" else "gt", other, first), other, first)
    return first


def _folded(name: str, start: Atom, frame: Scope, values: Value) -> Atom:
    kind: Type | None = "bool" if start.type == "bool" else None
    for item in _items(frame, (values,)):
        start = binary(name, frame, start, frame.emit.cast(item, kind) if kind else item)
    return start


def _maths(name: str, frame: Scope, x: Value) -> Atom:
    return frame.emit.maths(name, x)


def _maths_of_two(name: str, frame: Scope, x: Value, y: Value) -> Atom:
    return frame.emit.maths(name, x, y)


def _rounded(name: str, kind: Type, frame: Scope, x: Value) -> Atom:
    if frame.emit.scalar(x).type != "float":
        return frame.emit.cast(x, "int")
    return frame.emit.cast(frame.emit.maths(name, x), kind)


def _round(kind: Type, frame: Scope, x: Value, digits: Value | None = None) -> Value:
    if digits is None:
        return _rounded("rint", kind, frame, x)
    return frame.emit.cast(frame.inline(library.rounded_to, x, frame.emit.whole(digits)), frame.emit.scalar(x).type)


def _test(name: str, frame: Scope, x: Value) -> Atom:
    return frame.emit.op(name, "bool", x) if (x := frame.emit.scalar(x)).type == "float" else constant(False)


def _log(frame: Scope, x: Value, base: Value | None = None) -> Atom:
    natural = frame.emit.maths("log", x)
    return natural if base is None else frame.emit.maths("div", natural, frame.emit.maths("log", base))


def _hypot(frame: Scope, first: Value, *others: Value) -> Value:
    return reduce(partial(frame.emit.maths, "hypot"), others, frame.emit.maths("abs", first))


def _fmod(frame: Scope, x: Value, y: Value) -> Value:
    a, b = frame.emit.alike([x, y], "int")
    return frame.emit.maths("fmod", a, b) if a.type == "float" else frame.inline(library.truncated_rest, a, b)


def _cast(kind: Type, frame: Scope, x: Value) -> Atom:
    return frame.emit.cast(x, kind)


def _converted(name: str, frame: Scope, x: Value) -> Atom:
    frame.emit.casts_to_float64 |= name == "float64"
    return casts.converted(frame.emit, frame.emit.atom(x), name)


def _in_floats(function: Callable[..., Value]) -> Callable[..., Value]:
    """NumPy's version of a function, which keeps a float32 as one."""

    @wraps(function)
    def keeping(frame: Scope, *args: Value) -> Value:
        emit = frame.emit
        return casts.in_floats(emit, list(map(emit.atom, args)), lambda *plain: emit.scalar(function(frame, *plain)))

    return keeping


def _random(distribution: Callable[..., Any], frame: Scope, seed: Value, *counters: Value) -> Value:
    drawn = frame.inline(distribution, _random_words(distribution, frame, seed, counters))
    return frame.emit.scalar(drawn)


def _random_integer(frame: Scope, seed: Value, *counters: Value, low: Value = ZERO, high: Value = _INT_LIMIT) -> Value:
    emit, words = frame.emit, _random_words(generator.integers, frame, seed, counters)
    most = emit.arithmetic("sub", emit.arithmetic("sub", emit.whole(high), ONE), low := emit.whole(low))
    emit.check(emit.compare("eq", emit.arithmetic("shr", most, constant(32)), ZERO), "value", generator.BAD_RANGE)
    return emit.arithmetic("add", low, frame.inline(generator.integers, words, casts.converted(emit, most, "uint32")))


def _random_words(distribution: Callable[..., Any], frame: Scope, seed: Value, counters: tuple[Value, ...]) -> Value:
    def call(function: Callable[..., Any], *args: Any) -> Value:
        return frame.inline(function, *(constant(arg) if isinstance(arg, int) else arg for arg in args))

    if any(isinstance(counter, tuple) for counter in counters):
        raise frame.emit.unsupported("A counter is a whole number. Spread a cell's indices with a star, as in *at.")
    return generator.drawn(call, distribution, seed, counters)  # type: ignore[no-any-return]


def length(frame: Scope, items: Value) -> Atom:
    if not isinstance(items, tuple | ArrayView | Vector):
        raise frame.emit.unsupported(f"len() takes an array or a tuple, not {in_words(items)}.")
    return constant(len(items)) if isinstance(items, tuple) else frame.shape_of(items)[0]


def _range(frame: Scope, first: Value, stop: Value | None = None, step: Value = ONE) -> Range:
    made = Range(*map(frame.emit.whole, (ZERO, first, step) if stop is None else (first, stop, step)))
    frame.emit.check(frame.emit.compare("ne", made.step, ZERO), "value", "The step of a range is zero.")
    return made


def _enumerate(frame: Scope, items: Value, start: Value = ZERO) -> Enumerated:
    return Enumerated(items, frame.emit.whole(start))


_C_NAMES = {"gamma": "tgamma"} | {f"arc{name[1:]}": name for name in (*ir.UNARY_MATHS, "atan2") if name[0] == "a"}
_BY_NAME = [
    (getattr(module, name), _C_NAMES.get(name, name))
    for module in (math, np)
    for name in (*ir.UNARY_MATHS, *ir.BINARY_MATHS, *_C_NAMES)
    if hasattr(module, name)
]
_OPERATORS: dict[Any, str] = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div"}
_OPERATORS |= {np.floor_divide: "floordiv", np.mod: "mod", np.power: "pow", np.left_shift: "shl", np.right_shift: "shr"}
_OPERATORS |= {np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor"}

# Each is called with the frame, then the arguments.
PRIMITIVES: dict[Any, Callable[..., Value]] = {
    **{function: partial(_maths if name in ir.UNARY_MATHS else _maths_of_two, name) for function, name in _BY_NAME},
    **{function: partial(binary, name) for function, name in _OPERATORS.items()},
    **{getattr(math, name): partial(_rounded, name, "int") for name in ("floor", "ceil", "trunc")},
    **{getattr(np, name): partial(_rounded, name, "float") for name in ("floor", "ceil", "trunc")},
    **{getattr(module, name): partial(_test, name) for module in (math, np) for name in ("isnan", "isinf")},
    **{getattr(np, f"{u}int{n}"): partial(_converted, f"{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64)},
    **{getattr(np, name): partial(_converted, name) for name in ("float32", "float64")},
    **{function: partial(_cast, "bool") for function in (bool, np.bool_)},
    **{function: partial(signed, "abs") for function in (abs, np.abs)},
    **{function: partial(_maths, "abs") for function in (math.fabs, np.fabs)},
    **{function: partial(_round, "float") for function in (np.round, np.around)},
    int: partial(_cast, "int"),
    float: partial(_cast, "float"),
    round: partial(_round, "int"),
    pow: partial(binary, "pow"),
    min: partial(_extreme, "min"),
    max: partial(_extreme, "max"),
    sum: partial(_folded, "add", ZERO),
    any: partial(_folded, "or", constant(False)),
    all: partial(_folded, "and", constant(True)),
    len: length,
    range: _range,
    enumerate: _enumerate,
    math.prod: partial(_folded, "mul", ONE),
    math.log: _log,
    math.hypot: _hypot,
    np.fmod: _fmod,
    np.negative: partial(signed, "neg"),
    np.logical_not: lambda frame, x: frame.emit.negated(x),
    generator.uniform: partial(_random, generator.uniform),
    generator.normal: partial(_random, generator.normal),
    generator.integers: _random_integer,
}
PRIMITIVES |= {
    function: _in_floats(PRIMITIVES[function])
    for function in (np.fabs, *(function for function, _ in _BY_NAME if isinstance(function, np.ufunc)))
}
# The library has each of these under the same name.
_OF_BOTH = "gcd lcm radians degrees isfinite"
_OF_MATH = f"{_OF_BOTH} factorial isqrt isclose"
_OF_NUMPY = f"{_OF_BOTH} minimum maximum fmin fmax clip sign where square heaviside logaddexp logical_and logical_or"
LIBRARY_FUNCTIONS: dict[Any, Any] = {
    **{getattr(math, name): getattr(library, name) for name in _OF_MATH.split()},
    **{getattr(np, name): getattr(library, name) for name in _OF_NUMPY.split()},
    divmod: library.quotient_and_rest,
    np.deg2rad: library.radians,
    np.rad2deg: library.degrees,
}


def is_library_function(function: FunctionType) -> bool:
    return function.__module__ in (library.__name__, generator.__name__)
