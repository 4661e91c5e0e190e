"""NumPy's scalar types, which an explicit cast brings into a kernel: their promotion, wrapping and rounding.

A back end has one type of int and one of float. A float32 among 64-bit floats is rounded after each operation. A uint32
or a uint64 is held as the signed number that has the same bits, and every other whole number as its value.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from oxteam.kernels.ir import Atom, Const, NumpyType, constant, signed, widest

if TYPE_CHECKING:
    from oxteam.kernels.language.emitter import Emitter

_ZERO = constant(0)


def typed(atom: Atom, numpy: NumpyType | None) -> Atom:
    return replace(atom, numpy=numpy if atom.type != "bool" else None)


def is_cast(atom: Atom, *names: str) -> bool:
    return atom.numpy is not None and atom.numpy.origin == "cast" and (not names or atom.numpy.name in names)


def is_held_as_bits(atom: Atom) -> bool:
    return is_cast(atom, "uint32", "uint64")


def promoted(*atoms: Atom) -> NumpyType | None:
    """The type in which NumPy would combine them. None if all are Python's own numbers."""
    if not (known := [atom.numpy for atom in atoms if atom.numpy]):
        return None
    dtype = np.result_type(*(each.name for each in known))
    has_cast = any(each.origin != "read" for each in known)
    if widest(*atoms) == "float" and dtype.kind != "f":
        return NumpyType("float64", "read")
    if widest(*atoms) != "float" and dtype.kind == "f" and not has_cast:
        return NumpyType("int64", "read")
    return NumpyType(dtype.name, "cast" if has_cast else "read")


def joined(atoms: Sequence[Atom]) -> Const:
    """A zero of the type that can hold whichever of them a path gives."""
    kind, numpy = widest(*atoms), promoted(*atoms)
    if numpy and numpy.name.startswith("float") != (kind == "float"):
        numpy = None
    if numpy and numpy.origin == "cast" and numpy.name != "uint64" and not all(map(is_cast, atoms)):
        numpy = replace(numpy, origin="maybe")
    return Const(0, kind, numpy)


def like(emit: "Emitter", atom: Atom, form: Atom) -> Atom:
    if form.numpy and is_cast(form):
        return converted(emit, atom, form.numpy.name)
    return typed(emit.cast(atom, form.type), form.numpy)


def plain(emit: "Emitter", atom: Atom) -> Atom:
    """As one of Python's own numbers."""
    bits = typed(atom, None)
    if isinstance(bits, Const) and is_held_as_bits(atom):
        return constant(int(bits.value) % 2 ** _width(atom))
    if is_cast(atom, "uint32"):
        return emit.op("unsigned32", "int", bits)
    if is_cast(atom, "uint64"):
        emit.check(emit.compare("ge", bits, _ZERO), "overflow", "This uint64 is too large to use as a plain int.")
    return bits


def bits_to_float(emit: "Emitter", atom: Atom) -> Atom:
    """In halves, as back ends convert only signed numbers. Only their sum is rounded."""
    bits, half = typed(atom, None), _width(atom) // 2
    upper, lower = emit.op(f"lshr{2 * half}", "int", bits, constant(half)), _masked(emit, bits, half)
    return emit.maths("add", emit.maths("mul", upper, constant(2.0**half)), lower)


def fitted(emit: "Emitter", atom: Atom, name: str) -> Atom:
    """As a plain whole number, which must be one that the type holds."""
    limits, atom, message = np.iinfo(name), emit.cast(atom, "int"), f"{{}} does not fit in {name}."
    # By shifts, as a 32-bit back end cannot write down the limits of the wider types.
    if limits.min == 0:
        emit.check(emit.compare("ge", atom, _ZERO), "overflow", message, atom)
    if limits.bits < 64:
        beyond = emit.arithmetic("shr", atom, constant(limits.bits - (limits.min < 0)))
        emit.check(emit.between(-1, beyond, 0), "overflow", message, atom)
    return atom


def converted(emit: "Emitter", atom: Atom, name: str) -> Atom:
    """`np.<name>(atom)`. As in NumPy, one of its own whole numbers wraps, and any other number must fit."""
    if is_cast(atom, name):
        return atom
    if name.startswith("float"):
        number = emit.cast(atom, "float")
        return typed(emit.maths("narrow", number) if name == "float32" else number, NumpyType(name, "cast"))
    if atom.type == "int" and atom.numpy and atom.numpy.origin != "maybe":
        widens = is_cast(atom, "uint32") and name.endswith("64")
        return _wrapped(emit, plain(emit, atom) if widens else typed(atom, None), name)
    number = emit.cast(atom, "int")
    if isinstance(number, Const) and np.iinfo(name).min <= number.value <= np.iinfo(name).max:
        return _wrapped(emit, constant(signed(int(number.value), 64)), name)
    if name == "int64":
        emit.require_fit(number)
    return _wrapped(emit, fitted(emit, number, name), name)


def in_floats(emit: "Emitter", atoms: Sequence[Atom], compute: Callable[..., Atom]) -> Atom:
    """`compute` of plain numbers, at the precision in which NumPy would work."""
    numpy = promoted(*atoms)
    if numpy == NumpyType("float32", "cast"):
        return converted(emit, compute(*(_in_float32(emit, atom) for atom in atoms)), "float32")
    result = compute(*(emit.cast(atom, "float") if is_held_as_bits(atom) else plain(emit, atom) for atom in atoms))
    if result.type == "float" and not (numpy and numpy.name.startswith("float")):
        numpy = NumpyType("float64", "read")
    return typed(result, numpy and (numpy if result.type == "float" else replace(numpy, origin="read")))


def whole_arithmetic(emit: "Emitter", op: str, left: Atom, right: Atom, name: str) -> Atom:
    """All but `/` and `**`."""
    a, b = (typed(converted(emit, atom, name), None) for atom in (left, right))
    width, is_bits = max(32, np.iinfo(name).bits), name in ("uint32", "uint64")
    if op in ("add", "sub", "mul"):
        result = emit.op(f"{op}{width}", "int", a, b)
    elif op == "shl" or (op == "shr" and is_bits):
        shifted = emit.op(f"{'shl' if op == 'shl' else 'lshr'}{width}", "int", a, b)
        result = emit.select(emit.between(0, b, width - 1), shifted, _ZERO)
    elif op in ("floordiv", "mod") and is_bits:
        emit.check(emit.compare("ne", b, _ZERO), "zero", "A whole number is divided by zero.")
        result = emit.op(f"udiv{width}", "int", a, b)
        if op == "mod":
            result = emit.op(f"sub{width}", "int", a, emit.op(f"mul{width}", "int", result, b))
    else:
        result = emit.arithmetic(op, a, b)
    return typed(result, NumpyType(name, "cast")) if is_bits else _wrapped(emit, result, name)


def inverted(emit: "Emitter", atom: Atom) -> Atom:
    numpy = promoted(atom)
    if numpy and numpy.origin == "cast" and atom.type == "int":
        return whole_arithmetic(emit, "xor", atom, _wrapped(emit, constant(-1), numpy.name), numpy.name)
    return typed(emit.arithmetic("xor", atom, constant(-1)), numpy)


def comparable(emit: "Emitter", left: Atom, right: Atom) -> list[Atom]:
    """Plain numbers that are in the same order as these."""
    atoms, numpy = [left, right], promoted(left, right)
    if numpy == NumpyType("float32", "cast"):
        return [_in_float32(emit, atom) for atom in atoms]
    if numpy and numpy.name in ("uint32", "uint64") and any(map(is_held_as_bits, atoms)):
        limits = np.iinfo(numpy.name)
        if all(is_cast(atom) or (isinstance(atom, Const) and 0 <= atom.value <= limits.max) for atom in atoms):
            top = constant(-(2 ** (limits.bits - 1)))
            return [emit.op("xor", "int", typed(converted(emit, atom, numpy.name), None), top) for atom in atoms]
    return emit.alike(atoms, "int")


def _in_float32(emit: "Emitter", atom: Atom) -> Atom:
    if isinstance(atom, Const) and not is_held_as_bits(atom):  # which must stay one, for `x ** 2`
        with np.errstate(over="ignore"):
            return constant(float(np.float32(atom.value)))
    return typed(converted(emit, atom, "float32"), None)


def _wrapped(emit: "Emitter", number: Atom, name: str) -> Atom:
    limits = np.iinfo(name)
    if limits.bits == 32:
        number = emit.op("add32", "int", number, _ZERO)
    elif limits.bits < 32:
        number = _masked(emit, number, limits.bits)
        if limits.min:
            number = emit.arithmetic("add", emit.op("xor", "int", number, constant(-limits.min)), constant(limits.min))
    return typed(number, NumpyType(name, "cast"))


def _masked(emit: "Emitter", number: Atom, bits: int) -> Atom:
    return emit.op("and", "int", number, constant(2**bits - 1))


def _width(atom: Atom) -> int:
    return 32 if is_cast(atom, "uint32") else 64
