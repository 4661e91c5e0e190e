"""A kernel's inputs: its arguments, and the variables that it captures from enclosing scopes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oxteam.errors import UserError
from oxteam.kernels.faults import MOST_AXES
from oxteam.kernels.ir import Array, Atom, NumpyType, Var, constant
from oxteam.kernels.language import casts
from oxteam.kernels.language.emitter import Emitter
from oxteam.kernels.language.values import ArrayView, StaticObject, Value
from oxteam.kernels.remote_array import RemoteArray

_LONGEST_TUPLE = 64  # a longer constant is an array


@dataclass(frozen=True)
class ByIdentity:
    identity: int
    value: Any = field(compare=False)  # held, so that no other object takes its id


def normalised(value: Any, name: str, is_argument: bool) -> Any:
    """A Python number, a tuple, an array that back ends can read, or else the object as it is."""
    if not is_argument and _is_cast(value):
        return value
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    if isinstance(value, bool | int | float):
        return next(kind(value) for kind in (bool, int, float) if isinstance(value, kind))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return value  # its fields are found by name
    if isinstance(value, tuple if is_argument else tuple | list) and len(value) <= _LONGEST_TUPLE:
        return tuple(normalised(part, name, is_argument) for part in value)
    if isinstance(value, RemoteArray | type) or not _is_array_like(value):
        return value
    if np.ma.is_masked(value):
        raise UserError(f"{name} has masked values, which a kernel would read like any other. Pass {name}.filled(...).")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{name} cannot be read as an array: {error}") from error
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8 or array.ndim > MOST_AXES:
        raise UserError(
            f"{name} is an array of {array.dtype} with {array.ndim} axes. A kernel reads bools, whole numbers and "
            f"floats, with up to {MOST_AXES} axes. For other data, use `team.map(function, items)`."
        )
    if array.ndim == 0:
        return array.item()
    dtype = np.float32 if array.dtype.name == "float16" else array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["C", "A"])


def type_key(value: Any, is_argument: bool) -> Hashable:
    """All that a translation depends on, of a normalised value."""
    if _is_cast(value):
        return value.dtype, value.item()
    if isinstance(value, bool | int | float):
        return type(value).__name__ if is_argument else repr(value)
    if type(value) is tuple:
        return tuple(type_key(part, is_argument) for part in value)
    if isinstance(value, np.ndarray | RemoteArray):
        return np.ndarray, value.dtype, value.ndim
    return (str, value) if isinstance(value, str) else ByIdentity(id(value), value)


def _is_cast(value: Any) -> bool:
    """Such as an outside `np.uint32(7)`. The 64-bit types that NumPy gives unasked stay plain numbers."""
    return isinstance(value, np.unsignedinteger | np.int8 | np.int16 | np.int32)


def _is_array_like(value: Any) -> bool:
    return isinstance(value, tuple | list) or hasattr(value, "__array__") or hasattr(value, "__array_interface__")


@dataclass(frozen=True)
class Capture:
    """A value from an enclosing scope. Each call looks it up again, as Python would."""

    name: str
    fetch: Callable[[], Any]
    form: Hashable


def gather(value: Any, is_argument: bool, numbers: list[Any], arrays: list[Any]) -> None:
    """List a normalised value's numbers and arrays, in the order in which `Inputs` declares them."""
    if isinstance(value, np.ndarray | RemoteArray):
        arrays.append(value)
    elif type(value) is tuple:
        for part in value:
            gather(part, is_argument, numbers, arrays)
    elif is_argument and isinstance(value, bool | int | float):
        numbers.append(value)


class Inputs:
    def __init__(self, emit: Emitter, rounds_to_float32: bool) -> None:
        """With `rounds_to_float32`, arrays of floats are read as if cast to that."""
        self.fixed: dict[Atom, int] = {}  # the extents and arguments whose values the translation has relied on
        self._rounds_to_float32 = rounds_to_float32
        self._values: dict[Atom, Any] = {}
        self.numbers: list[Var] = []
        self.arrays: list[Array] = []
        self.captures: list[Capture] = []
        self._emit = emit
        self._found: dict[Hashable, Value] = {}

    def numpy_type(self, array: int) -> NumpyType:
        dtype = self.arrays[array].dtype
        return NumpyType("float32", "cast") if self._rounds_to_float32 and dtype[0] == "f" else NumpyType(dtype, "read")

    def fixed_value(self, atom: Atom) -> int | None:
        """This call's value of an extent or an argument. Another value will need another translation."""
        return self.fixed.setdefault(atom, self._values[atom]) if atom in self._values else None

    def fixed_shape(self, view: ArrayView, axes: int | None = None) -> list[int]:
        return [self.fixed_value(extent) or 0 for extent in self.arrays[view.array].shape[len(view.chosen) :][:axes]]

    def capture(self, key: Hashable, name: str, fetch: Callable[[], Any]) -> Value:
        if key not in self._found:
            value = normalised(fetch(), name, False)
            self.captures.append(Capture(name, fetch, type_key(value, False)))
            self._found[key] = self.declare(name, value, False)
        return self._found[key]

    def declare(self, name: str, value: Any, is_argument: bool) -> Value:
        if isinstance(value, np.ndarray | RemoteArray):
            shape = tuple(self._emit.variable("int") for _ in range(value.ndim))
            self._emit.small.update(shape)
            self._values.update(zip(shape, value.shape, strict=True))
            self.arrays.append(Array(name, value.dtype.name, shape))
            return ArrayView(len(self.arrays) - 1)
        if type(value) is tuple:
            return tuple(self.declare(f"{name}[{at}]", part, is_argument) for at, part in enumerate(value))
        if _is_cast(value):
            return casts.converted(self._emit, constant(value.item()), value.dtype.name)
        if not isinstance(value, bool | int | float):
            return StaticObject(value)
        if not is_argument:
            return constant(value)
        self.numbers.append(self._emit.variable(constant(value).type))
        self._values[self.numbers[-1]] = value
        return self.numbers[-1]
