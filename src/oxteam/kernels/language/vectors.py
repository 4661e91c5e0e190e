"""Short vectors and small local arrays. Each element is a variable, so their shapes are fixed at compile time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from oxteam.kernels.ir import Atom, Const, NumpyType, Var, constant
from oxteam.kernels.language import casts, functions
from oxteam.kernels.language.emitter import ONE, ZERO
from oxteam.kernels.language.functions import Scope
from oxteam.kernels.language.values import INPUT, ArrayView, StaticObject, Value, Vector, atoms_of, in_words, zipped

MOST_ELEMENTS = 256
_NONE = StaticObject(None)


def is_array(value: Value) -> bool:
    return isinstance(value, Vector | ArrayView)


def of(frame: Scope, value: Value) -> Vector:
    """An array's row is read here, and the translation then holds only for rows of that length."""
    if isinstance(value, Vector):
        return value
    if isinstance(value, ArrayView):
        shape = frame.inputs.fixed_shape(value)
        _require_small(frame, shape)
        rows = [frame.item(value, constant(at)) for at in range(shape[0])]
        return Vector(tuple(of(frame, row) if shape[1:] else row for row in rows), frozenset([INPUT]))
    if not isinstance(value, tuple) or not value:
        raise frame.emit.unsupported(f"A short vector is needed here, not {in_words(value)}.")
    items = tuple(part if isinstance(part, Var | Const) else of(frame, part) for part in value)
    if len({shape_of(item) for item in items}) > 1:
        raise frame.emit.unsupported("The rows of this array differ in length.")
    form = casts.joined(list(atoms_of(items)))
    return _vector(each(frame, lambda atom: casts.like(frame.emit, atom, form), Vector(items)))


def shape_of(value: Value) -> tuple[int, ...]:
    return (len(value.items), *shape_of(value.items[0])) if isinstance(value, Vector) else ()


def each(frame: Scope, compute: Callable[..., Value], *values: Value) -> Value:
    """`compute` of the elements at each place, broadcast as in NumPy. The result is a new array."""
    values = tuple(of(frame, value) if isinstance(value, ArrayView | tuple) else value for value in values)
    try:
        shape = np.broadcast_shapes(*map(shape_of, values))
    except ValueError:
        shapes = " and ".join(str(shape_of(value)) for value in values)
        raise frame.emit.unsupported(f"The shapes {shapes} do not go together.") from None
    if not shape:
        return compute(*values)
    _require_small(frame, shape)

    def row(value: Value, at: int) -> Value:
        is_split = isinstance(value, Vector) and len(shape_of(value)) == len(shape)
        return _vector(value).items[at % len(_vector(value).items)] if is_split else value

    return Vector(tuple(each(frame, compute, *(row(value, at) for value in values)) for at in range(shape[0])))


def binary(name: str, frame: Scope, left: Value, right: Value) -> Value:
    if name == "matmul":
        return _dot(frame, left, right)
    if is_array(left) or is_array(right):
        return each(frame, partial(_of_elements, name, frame), left, right)
    return functions.binary(name, frame, left, right)


def overwritten(frame: Scope, old: Value, new: Value) -> Value:
    """`old[...] = new`, which keeps the shape and the type of `old`."""
    result = each(frame, partial(_stored_like, frame), old, new)
    if shape_of(result) != shape_of(old):
        raise frame.emit.unsupported(f"The shape {shape_of(result)} does not fit into {shape_of(old)}.")
    return result


def with_item(frame: Scope, vector: Value, indices: Sequence[Value | slice], new: Value) -> Value:
    """`vector[indices] = new`. With an index that is not constant, every element is chosen anew."""
    if not indices:
        return overwritten(frame, vector, new)
    if not isinstance(vector, Vector):
        raise frame.emit.unsupported("This array is given too many indices.")
    items, index, emit = list(vector.items), indices[0], frame.emit
    if isinstance(index, slice):
        places = range(len(items))[index]
        part = sliced(frame, vector, indices)
        for place, row in zip(places, _vector(overwritten(frame, part, new)).items, strict=True):
            items[place] = with_item(frame, items[place], indices[1:], row)
    elif isinstance(at := frame.place_in(vector, index), Const):
        items[int(at.value)] = with_item(frame, items[int(at.value)], indices[1:], new)
    else:
        for place, old in enumerate(items):
            choose = partial(emit.select, emit.compare("eq", at, constant(place)))
            items[place] = each(frame, choose, with_item(frame, old, indices[1:], new), old)
    return replace(vector, items=tuple(items))


def sliced(frame: Scope, array: Value, indices: Sequence[Value | slice]) -> Value:
    if not indices:
        return array
    if not isinstance(index := indices[0], slice):
        return sliced(frame, frame.item(array, index), indices[1:])
    if isinstance(array, ArrayView) and all(part == slice(None) for part in indices):
        return array
    if isinstance(array, ArrayView):
        length, sharing = frame.inputs.fixed_shape(array, axes=1)[0], frozenset([INPUT])
    else:
        length, sharing = len(of(frame, array).items), of(frame, array).sharing
    _require_small(frame, [len(places := range(length)[index])])
    rows = tuple(sliced(frame, frame.item(array, constant(at)), indices[1:]) for at in places)
    return replace(of(frame, rows), sharing=sharing)


def as_tuples(frame: Scope, value: Value) -> Value:
    if is_array(value):
        value = of(frame, value).items
    return tuple(as_tuples(frame, part) for part in value) if isinstance(value, tuple) else value


def _vector(value: Value) -> Vector:
    assert isinstance(value, Vector)
    return value


def _require_small(frame: Scope, shape: Sequence[int]) -> None:
    if not 0 < (size := math.prod(shape)) <= MOST_ELEMENTS:
        raise frame.emit.unsupported(
            f"A kernel works on whole arrays of 1 to {MOST_ELEMENTS} numbers, and this has {size}. Loop over its "
            "indices."
        )


def _of_elements(name: str, frame: Scope, left: Value, right: Value) -> Value:
    if name in ("add", "mul") and frame.emit.atom(left).type == frame.emit.atom(right).type == "bool":
        name = "or" if name == "add" else "and"  # as NumPy's arrays of bools do
    return functions.binary(name, frame, left, right)


def _stored_like(frame: Scope, old: Value, new: Value) -> Atom:
    return casts.like(frame.emit, frame.emit.atom(new), frame.emit.atom(old))


def _of_dtype(frame: Scope, dtype: Value, default: Atom) -> Callable[[Atom], Value]:
    if isinstance(dtype, StaticObject) and dtype.value is None:
        return lambda atom: casts.like(frame.emit, atom, default)
    known = dtype.value if isinstance(dtype, StaticObject) else None
    cast = functions.PRIMITIVES.get(known if known in (bool, int, float) else _scalar_type(known))
    if cast is None:
        raise frame.emit.unsupported("dtype must be bool, a whole-number type, float32 or float64.")
    return partial(cast, frame)


def _scalar_type(dtype: Any) -> Any:
    try:
        return None if dtype is None else np.dtype(dtype).type
    except TypeError:
        return None


def _array(frame: Scope, items: Value, dtype: Value = _NONE) -> Value:
    form = casts.joined(list(atoms_of(vector := of(frame, items))))
    default = NumpyType(f"{form.type}64", "read")
    return each(frame, _of_dtype(frame, dtype, casts.typed(form, form.numpy or default)), vector)


def _full(frame: Scope, shape: Value, fill_value: Value, dtype: Value = _NONE) -> Value:
    extents = []
    for extent in map(frame.emit.whole, shape if isinstance(shape, tuple) else (shape,)):
        if (known := extent.value if isinstance(extent, Const) else frame.inputs.fixed_value(extent)) is None:
            raise frame.emit.unsupported("The shape of a local array must be constant, or an argument, or an array's.")
        extents.append(max(0, int(known)))
    _require_small(frame, extents)
    return _array(frame, reduce(lambda item, n: (item,) * n, reversed(extents), fill_value), dtype)


def _filled(fill: float, frame: Scope, shape: Value, dtype: Value = _NONE) -> Value:
    return _full(frame, shape, constant(fill), dtype)


def _filled_like(fill: Atom, frame: Scope, array: Value) -> Value:
    return overwritten(frame, of(frame, array), fill)


def _eye(frame: Scope, n: Value) -> Value:
    places = range(shape_of(_filled(0.0, frame, (n, n)))[0])
    return _array(frame, tuple(tuple(constant(float(i == j)) for j in places) for i in places))


def transposed(frame: Scope, array: Value) -> Vector:
    if len(shape := shape_of(vector := of(frame, array))) > 2:
        raise frame.emit.unsupported("A kernel can transpose only a matrix.")
    columns = zip(*(_vector(row).items for row in vector.items), strict=True) if shape[1:] else None
    return vector if columns is None else replace(vector, items=tuple(map(Vector, columns)))


def _elements(frame: Scope, array: Value) -> Iterator[Atom]:
    return atoms_of(array if isinstance(array, Var | Const) else of(frame, array))


def _total(name: str, frame: Scope, array: Value) -> Value:
    """NumPy's sums and products widen small whole numbers."""
    atoms = [frame.emit.cast(atom, "int") if atom.type != "float" else atom for atom in _elements(frame, array)]
    return reduce(partial(functions.binary, name, frame), atoms[1:], atoms[0])  # type: ignore[arg-type]


def _folded(function: Any, frame: Scope, array: Value) -> Value:
    first, *others = _elements(frame, array)
    start = frame.inline(functions.LIBRARY_FUNCTIONS[function], first, first)
    return reduce(partial(frame.inline, functions.LIBRARY_FUNCTIONS[function]), others, start)


def _mean(frame: Scope, array: Value) -> Value:
    vector = of(frame, array)
    return functions.binary("div", frame, _total("add", frame, vector), constant(math.prod(shape_of(vector))))


def _dot(frame: Scope, left: Value, right: Value) -> Value:
    a, b = of(frame, left), of(frame, right)
    if len(shape_of(a)) > 2 or shape_of(a)[-1] != shape_of(b)[0]:
        raise frame.emit.unsupported(f"The shapes {shape_of(a)} and {shape_of(b)} have no matrix product.")
    if len(shape_of(a)) == 2:
        return Vector(tuple(_dot(frame, row, b) for row in a.items))
    if len(shape_of(b)) > 2:
        raise frame.emit.unsupported("A kernel multiplies only vectors and matrices.")
    return reduce(partial(binary, "add", frame), map(partial(binary, "mul", frame), a.items, b.items))


def _norm(frame: Scope, array: Value) -> Value:
    floats = Vector(tuple(_elements(frame, binary("mul", frame, of(frame, array), constant(1.0)))))
    return functions.PRIMITIVES[np.sqrt](frame, _dot(frame, floats, floats))


def _distance(frame: Scope, p: Value, q: Value) -> Value:
    return frame.emit.scalar(_norm(frame, binary("sub", frame, of(frame, p), of(frame, q))))


def _cross(frame: Scope, left: Value, right: Value) -> Value:
    a, b = of(frame, left), of(frame, right)
    if not shape_of(a) == shape_of(b) == (3,):
        raise frame.emit.unsupported("A cross product is of two vectors of 3.")

    def term(i: int, j: int) -> Value:
        return functions.binary("mul", frame, a.items[i % 3], b.items[j % 3])

    return Vector(tuple(functions.binary("sub", frame, term(i + 1, i + 2), term(i + 2, i + 1)) for i in range(3)))


def _outer(frame: Scope, left: Value, right: Value) -> Value:
    row = Vector(tuple(_elements(frame, right)))
    _require_small(frame, [len(column := list(_elements(frame, left))), len(row.items)])
    return Vector(tuple(binary("mul", frame, atom, row) for atom in column))


def _copy(frame: Scope, array: Value) -> Value:
    return zipped([replace(of(frame, array), sharing=frozenset())], lambda atoms: atoms[0])


# Each is called with the frame, then the arguments. A method's first argument is its array.
METHODS: dict[str, Callable[..., Value]] = {
    "sum": partial(_total, "add"),
    "prod": partial(_total, "mul"),
    "min": partial(_folded, np.minimum),
    "max": partial(_folded, np.maximum),
    "any": partial(_folded, np.logical_or),
    "all": partial(_folded, np.logical_and),
    "mean": _mean,
    "dot": _dot,
    "copy": _copy,
    "astype": _array,
}
PRIMITIVES: dict[Any, Callable[..., Value]] = {
    **{getattr(np, name): method for name, method in METHODS.items() if name != "astype"},
    np.array: _array,
    np.full: _full,
    np.zeros: partial(_filled, 0.0),
    np.empty: partial(_filled, 0.0),
    np.ones: partial(_filled, 1.0),
    np.zeros_like: partial(_filled_like, ZERO),
    np.ones_like: partial(_filled_like, ONE),
    np.eye: _eye,
    np.matmul: _dot,
    np.cross: _cross,
    np.outer: _outer,
    np.linalg.norm: _norm,
    math.dist: _distance,
    tuple: lambda frame, items: items if isinstance(items, tuple) else frame.items_of(items),
}
