"""Translates expressions."""

import ast
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from types import FunctionType
from typing import Any

import numpy as np

from oxteam.errors import count
from oxteam.kernels.ir import Assign, Atom, Const, Debug, If, Statement, Var, constant
from oxteam.kernels.language import casts, functions, vectors
from oxteam.kernels.language.emitter import ZERO, Emitter
from oxteam.kernels.language.inputs import Inputs
from oxteam.kernels.language.source import look_up, source_of
from oxteam.kernels.language.values import (
    ArrayView,
    Incompatible,
    MaybeUnset,
    StaticObject,
    Value,
    Vector,
    in_words,
    zipped,
)

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.MatMult: "matmul",
    ast.Pow: "pow",
    ast.LShift: "shl",
    ast.RShift: "shr",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_MOST_EAGER = 12  # statements that cannot fault; this few are cheaper to run than to branch around
_LIBRARIES = ("numpy", "scipy", "torch", "random", "statistics")

_ELEMENTWISE = {abs, pow, np.clip, np.where, np.round, np.around, np.bool_, np.float32, np.float64}
_ELEMENTWISE |= {getattr(np, f"{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64)}

Lazy = Callable[[], Value]


@dataclass(frozen=True, eq=False)
class _Method:
    compute: Callable[..., Value]
    array: Value


def _has_slice(index: ast.expr) -> bool:
    return any(isinstance(part, ast.Slice) for part in (index.elts if isinstance(index, ast.Tuple) else [index]))


class Expressions:
    """Translates the expressions of one inlined call. `names` holds the current value of each local name."""

    def __init__(self, function: FunctionType, emit: Emitter, inputs: Inputs, debugging: bool) -> None:
        self.function, self.source = function, source_of(function)
        self.emit, self.inputs, self.debugging = emit, inputs, debugging
        self.names: dict[str, Value] = {}

    def inline(self, function: Any, /, *args: Value, **keywords: Value) -> Value:
        raise NotImplementedError

    def locate(self, node: ast.stmt | ast.expr) -> None:
        """Errors from here on point at `node`. Those of our own library point at the user's call."""
        if not functions.is_library_function(self.function):
            self.emit.location = self.source.location(node)

    def value(self, node: ast.expr) -> Value:
        self.locate(node)
        emit = self.emit
        match node:
            case ast.Constant(bool() | int() | float() as number):
                return constant(number)
            case ast.Constant(str() | None as known):
                return StaticObject(known)
            case ast.Name(name):
                return self._named(name)
            case ast.Tuple(parts) | ast.List(parts):
                return tuple(self._unpacked(parts))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                operands = self.value(left), self.value(right)
                self.locate(node)
                return vectors.binary(OPERATORS[type(op)], self, *operands)
            case ast.UnaryOp(ast.Not(), operand):
                return emit.negated(self.truth(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return self._each(partial(functions.signed, "neg", self), self.value(operand))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._each(self._positive, self.value(operand))
            case ast.UnaryOp(ast.Invert(), operand):
                return self._each(self._inverted, self.value(operand))
            case ast.BoolOp(op, operands):
                return self._short_circuit(isinstance(op, ast.And), operands, self.value)
            case ast.Compare(left, ops, others):
                return self._chain(self.value(left), ops, others)
            case ast.IfExp(test, then, otherwise):
                return self._either(self.truth(test), partial(self.value, then), partial(self.value, otherwise))
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name, ast.unparse(node))
            case ast.Subscript(owner, index):
                return self._subscript(self.value(owner), index, ast.unparse(node))
            case ast.Call():
                return self._call(node)
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                raise emit.unsupported("A kernel cannot have a comprehension. Write a loop.")
        raise emit.unsupported(f"A kernel cannot have `{ast.unparse(node)}`.")

    def truth(self, node: ast.expr) -> Atom:
        if isinstance(node, ast.BoolOp):
            return self.emit.scalar(self._short_circuit(isinstance(node.op, ast.And), node.values, self.truth))
        return self.emit.cast(self.value(node), "bool")

    def shape_of(self, array: ArrayView | Vector) -> tuple[Atom, ...]:
        if isinstance(array, Vector):
            return tuple(map(constant, vectors.shape_of(array)))
        return self.inputs.arrays[array.array].shape[len(array.chosen) :]

    def items_of(self, items: Value) -> tuple[Value, ...]:
        if isinstance(items, tuple):
            return items
        if not vectors.is_array(items):
            raise self.emit.unsupported(f"A tuple or a short vector is needed here, not {in_words(items)}.")
        vector = vectors.of(self, items)
        return tuple(self.item(vector, constant(at)) for at in range(len(vector.items)))

    def place_in(self, items: tuple[Value, ...] | Vector, index: Value) -> Atom:
        """The index, checked, and counted from the start."""
        emit, length = self.emit, len(items if isinstance(items, tuple) else items.items)
        if isinstance(items, Vector):
            self._refuse_masks([index])
        message = f"The index {{}} is out of range for {in_words(items)}."
        emit.check(emit.between(-length, at := emit.whole(index), length - 1), "index", message, at)
        return emit.arithmetic("mod", at, constant(length))

    def indices(self, index: ast.expr) -> list[Value | slice]:
        if isinstance(index, ast.Tuple) and _has_slice(index):
            return [part for node in index.elts for part in self.indices(node)]
        if not isinstance(index, ast.Slice):
            return list(key) if isinstance(key := self.value(index), tuple) else [key]
        bounds = [part and self.emit.whole(self.value(part)) for part in (index.lower, index.upper, index.step)]
        if any(isinstance(bound, Var) for bound in bounds) or bounds[2] == ZERO:
            raise self.emit.unsupported("A kernel can take a slice only between constants. Loop over the indices.")
        return [slice(*(int(bound.value) if isinstance(bound, Const) else None for bound in bounds))]

    def as_vectors(self, values: Sequence[Value | None], bodies: Sequence[list[Statement]]) -> list[Any]:
        """What paths give, each at the end of its body. If one is a vector, then a row of an array is read as one."""
        read = list(values)
        for at, (value, body) in enumerate(zip(values, bodies, strict=True)):
            if isinstance(value, ArrayView) and any(isinstance(other, Vector) for other in values):
                with self.emit.into(body):
                    read[at] = vectors.of(self, value)
        return read

    def item(self, items: Value, index: Value) -> Value:
        emit = self.emit
        if isinstance(items, ArrayView):
            return self._element(items, index if isinstance(index, tuple) else (index,))
        if not isinstance(items, tuple | Vector) or not items:
            raise emit.unsupported(f"Only arrays and tuples can be indexed, not {in_words(items)}.")
        if isinstance(items, Vector) and isinstance(index, tuple):
            return vectors.sliced(self, items, index)
        at = self.place_in(items, index)
        if isinstance(vector := items, Vector):
            items = tuple(
                replace(row, sharing=vector.sharing) if isinstance(row, Vector) else row for row in vector.items
            )
        assert isinstance(items, tuple)
        if isinstance(at, Const):
            return items[int(at.value)]
        length = len(items)
        is_at = [emit.compare("eq", at, constant(place)) for place in range(length)]

        def pick(atoms: list[Atom]) -> Atom:
            return reduce(lambda so_far, n: emit.select(is_at[n], atoms[n], so_far), range(1, length), atoms[0])

        problem = "This tuple's items are unlike things, so its index must be a constant."
        return self._usable(zipped(items, pick), problem)

    def _element(self, view: ArrayView, indices: tuple[Value, ...]) -> Value:
        array = self.inputs.arrays[view.array]
        self._refuse_masks(indices)
        chosen = (*view.chosen, *map(self.emit.whole, indices))
        if len(chosen) > len(array.shape):
            axes = "1 axis" if len(array.shape) == 1 else f"{len(array.shape)} axes"
            raise self.emit.unsupported(f"{array.name} has {axes}, but is given {len(chosen)} indices.")
        if len(chosen) < len(array.shape):
            return ArrayView(view.array, chosen)
        kind = constant({"b": False, "f": 0.0}.get(array.dtype[0], 0)).type
        return casts.typed(self.emit.op("load", kind, *chosen, array=view.array), self.inputs.numpy_type(view.array))

    def _refuse_masks(self, indices: Sequence[Value]) -> None:
        if any(isinstance(index, Var | Const) and index.type == "bool" for index in indices):
            raise self.emit.unsupported("NumPy takes a bool for a mask, not an index. Use int().")

    def _each(self, compute: Callable[..., Value], *values: Value) -> Value:
        return vectors.each(self, compute, *values) if any(map(vectors.is_array, values)) else compute(*values)

    def _positive(self, value: Value) -> Atom:
        return self.emit.cast(atom, "int") if (atom := self.emit.atom(value)).type == "bool" else atom

    def _inverted(self, value: Value) -> Atom:
        if (atom := self.emit.atom(value)).type == "bool":
            raise self.emit.unsupported("Python and NumPy disagree about `~` of a bool. Write `not`.")
        return casts.inverted(self.emit, atom)

    def _usable(self, value: Value, problem: str) -> Value:
        if isinstance(value, Incompatible):
            raise self.emit.unsupported(problem)
        return value

    def _named(self, name: str) -> Value:
        if name in self.names:
            problem = f"{name} may be unlike things here, such as two arrays, or a number and a tuple."
            if isinstance(value := self._usable(self.names[name], problem), MaybeUnset):
                self.emit.check(value.is_set, "unbound", f"{name} is used before it has a value.")
                return value.value
            return value
        if name in (*self.function.__code__.co_varnames, *self.function.__code__.co_cellvars):
            raise self.emit.unsupported(f"{name} is used before it has a value.")
        return self._capture((self.function, name), name, partial(look_up, self.function, name))

    def _capture(self, key: Hashable, name: str, fetch: Callable[[], Any]) -> Value:
        try:
            return self.inputs.capture(key, name, fetch)
        except (LookupError, AttributeError, TypeError):
            raise self.emit.unsupported(f"{name} is not defined.") from None

    def _unpacked(self, nodes: Sequence[ast.expr]) -> list[Value]:
        values: list[Value] = []
        for node in nodes:
            values += self.items_of(self.value(node.value)) if isinstance(node, ast.Starred) else [self.value(node)]
        return values

    def _attribute(self, owner: Value, name: str, text: str) -> Value:
        if isinstance(owner, StaticObject):
            return self._capture((id(owner.value), name), text, partial(getattr, owner.value, name))
        if vectors.is_array(owner) and name in vectors.METHODS:
            return StaticObject(_Method(vectors.METHODS[name], owner))
        if vectors.is_array(owner) and name == "T":
            return vectors.transposed(self, owner)
        if isinstance(owner, ArrayView | Vector) and name in ("shape", "ndim", "size"):
            shape = self.shape_of(owner)
            if name == "size":
                return reduce(partial(self.emit.arithmetic, "mul"), shape[1:], shape[0])
            return shape if name == "shape" else constant(len(shape))
        hint = f"An array has shape, ndim, size, T, {', '.join(vectors.METHODS)}." if vectors.is_array(owner) else ""
        raise self.emit.unsupported(f"A kernel cannot use .{name} of {in_words(owner)}. {hint}".strip())

    def _subscript(self, owner: Value, index: ast.expr, text: str) -> Value:
        if _has_slice(index):
            indices = self.indices(index)
            if isinstance(owner, tuple) and isinstance(index, ast.Slice) and isinstance(part := indices[0], slice):
                return owner[part]
            return vectors.sliced(self, owner, indices)
        key = self.value(index)
        if isinstance(owner, StaticObject) and isinstance(key, StaticObject | Const):
            fetch = partial(operator.getitem, owner.value, key.value)
            return self._capture((id(owner.value), repr(key.value), "item"), text, fetch)
        return self.item(owner, key)

    def _either(self, condition: Atom, then: Lazy, otherwise: Lazy) -> Value:
        if isinstance(condition, Const):
            return then() if condition.value else otherwise()
        emit, values = self.emit, []
        bodies: tuple[list[Statement], list[Statement]] = [], []
        for body, lazy in zip(bodies, (then, otherwise), strict=True):
            with emit.into(body):
                values.append(lazy())

        values = self.as_vectors(values, bodies)
        both = [*bodies[0], *bodies[1]]
        if len(both) <= _MOST_EAGER and all(isinstance(s, Assign) and not s.may_fault for s in both):
            emit.body += both
            joined = zipped(values, lambda atoms: emit.select(condition, *atoms))
        else:
            joined = zipped(values, partial(emit.merge, bodies))
            emit.body.append(If(condition, *bodies))
        problem = f"This is either {in_words(values[0])} or {in_words(values[1])}; they must be alike."
        return self._usable(joined, problem)

    def _short_circuit(self, is_and: bool, operands: Sequence[ast.expr], read: Callable[[ast.expr], Value]) -> Value:
        first = self.emit.scalar(read(operands[0]))
        if len(operands) == 1:
            return first
        rest = partial(self._short_circuit, is_and, operands[1:], read)
        settled = constant(not is_and) if first.type == "bool" else first
        holds = self.emit.cast(first, "bool")
        return self._either(holds, rest, lambda: settled) if is_and else self._either(holds, lambda: settled, rest)

    def _chain(self, left: Value, ops: Sequence[ast.cmpop], others: Sequence[ast.expr]) -> Value:
        right = self.value(others[0])
        if len(ops) == 1 and type(ops[0]) in _COMPARISONS and StaticObject not in (type(left), type(right)):
            return self._each(partial(self._compare, ops[0]), left, right)
        holds = self._compare(ops[0], left, right)
        if len(ops) == 1:
            return holds
        return self._either(holds, partial(self._chain, right, ops[1:], others[1:]), lambda: constant(False))

    def _compare(self, op: ast.cmpop, left: Value, right: Value) -> Atom:
        emit = self.emit
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(right, tuple):
                raise emit.unsupported(f"`in` takes a tuple, not {in_words(right)}.")
            matches = [self._compare(ast.Eq(), left, item) for item in right]
            holds = reduce(partial(emit.op, "or", "bool"), matches, emit.cast(ZERO, "bool"))
        elif isinstance(op, ast.Eq | ast.NotEq | ast.Is | ast.IsNot) and StaticObject in (type(left), type(right)):
            equal = isinstance(left, StaticObject) and isinstance(right, StaticObject) and left.value == right.value
            holds = constant(bool(equal))
        elif isinstance(op, ast.Eq | ast.NotEq) and isinstance(left, tuple) and isinstance(right, tuple):
            matches = [self._compare(ast.Eq(), *pair) for pair in zip(left, right, strict=False)]
            holds = reduce(partial(emit.op, "and", "bool"), matches, emit.scalar(constant(len(left) == len(right))))
        elif type(op) in _COMPARISONS:
            return emit.compare(_COMPARISONS[type(op)], left, right)
        else:
            raise emit.unsupported("Numbers are compared with ==, not with `is`.")
        return emit.negated(holds) if isinstance(op, ast.NotIn | ast.NotEq | ast.IsNot) else holds

    def _call(self, node: ast.Call) -> Value:
        called, name = self.value(node.func), ast.unparse(node.func)
        function = called.value if isinstance(called, StaticObject) and isinstance(called.value, Hashable) else None
        if function in (print, breakpoint):
            return self._debug(name, function, node)
        is_elementwise = function in _ELEMENTWISE or isinstance(function, np.ufunc)
        function = functions.LIBRARY_FUNCTIONS.get(function) or getattr(function, "__kernel_function__", function)
        primitive, args = functions.PRIMITIVES.get(function), list[Value]()
        if isinstance(function, _Method):
            primitive, args = function.compute, [function.array]
        elif function in vectors.PRIMITIVES:
            primitive, is_elementwise = vectors.PRIMITIVES[function], False
        is_users = isinstance(function, FunctionType) and str(function.__module__).split(".")[0] not in _LIBRARIES
        if not (primitive or is_users) or any(keyword.arg is None for keyword in node.keywords):
            raise self.emit.unsupported(
                f"A kernel cannot call {name}. It can call scalar functions of `math` and NumPy, those of short "
                "vectors, `oxteam.random`, and your own."
            )
        args += self._unpacked(node.args)
        keywords = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        self.locate(node)
        compute = partial(primitive, self) if primitive else partial(self.inline, function)
        try:
            inspect.signature(compute).bind(*args, **keywords)
        except TypeError:
            given = " and ".join([count(len(args), "argument"), *keywords])
            raise self.emit.unsupported(f"In a kernel, {name} cannot take {given}.") from None
        return self._each(partial(compute, **keywords), *args) if is_elementwise else compute(*args, **keywords)

    def _debug(self, name: str, function: Any, node: ast.Call) -> Value:
        if not self.debugging:
            raise self.emit.unsupported(f'A kernel can call {name} only with backend="python".')
        parts = [
            part.value if isinstance(part, ast.FormattedValue) else part
            for arg in node.args
            for part in (arg.values if isinstance(arg, ast.JoinedStr) else [arg])
        ]
        self.debug(f"_{function.__name__}(*{{}})", tuple(self._unpacked(parts)))
        return StaticObject(None)

    def debug(self, code: str, value: Value) -> None:
        atoms: list[Atom] = []

        def spelt(part: Value) -> str:
            if isinstance(part, Var | Const):
                atoms.append(self.emit.scalar(part) if casts.is_cast(part, "uint32") else part)
                return "{}"
            if isinstance(part, tuple):
                return f"({''.join(f'{spelt(item)}, ' for item in part)})"
            if isinstance(part, Vector):
                return f"_array({spelt(part.items)})"
            if isinstance(part, ArrayView):
                return f"_arrays[{part.array}][{spelt(part.chosen)}]"
            words = part.value if isinstance(part, StaticObject) and isinstance(part.value, str) else in_words(part)
            return repr(words).replace("{", "{{").replace("}", "}}")

        line = code.format(spelt(value))
        self.emit.body.append(Debug(line, tuple(atoms), self.emit.here()))
