"""Writes statements. Python's meaning of each operator is spelt out here, once for all back ends."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from oxteam.errors import UserError
from oxteam.kernels import ir
from oxteam.kernels.ir import Assign, Atom, Check, Const, SourceLocation, Statement, Type, Var, constant, widest
from oxteam.kernels.language import casts
from oxteam.kernels.language.values import Value, in_words

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **ir.WRAPPING,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "shr": operator.rshift,
    "shl": lambda number, by: number << min(by, 2048),
}
_CASTS: dict[Type, Callable[[Any], Any]] = {"bool": bool, "int": int, "float": float}
_NEAR = 2**20
ZERO, ONE = constant(0), constant(1)


class Emitter:
    def __init__(self, location: SourceLocation) -> None:
        self.body: list[Statement] = []
        self.location = location
        self.locations: dict[SourceLocation, int] = {}
        self.small: set[Atom] = set()  # coordinates and extents
        self.casts_to_float64 = False
        self._numbers = itertools.count()

    def number(self) -> int:
        """Greater than that of every variable and label so far."""
        return next(self._numbers)

    def variable(self, kind: Type) -> Var:
        return Var(self.number(), kind)

    def variable_like(self, form: Atom) -> Var:
        return Var(self.number(), form.type, form.numpy)

    def here(self, error: str = "", message: str = "", array: int = -1) -> int:
        location = replace(self.location, error=error, message=message, array=array)
        return self.locations.setdefault(location, len(self.locations))

    def unsupported(self, problem: str) -> UserError:
        cure = "For Python beyond what kernels allow, use `team.map(function, items)`."
        return UserError(f"{self.location}\n{problem} {cure}")

    @contextmanager
    def into(self, body: list[Statement]) -> Iterator[list[Statement]]:
        outer, self.body = self.body, body
        try:
            yield body
        finally:
            self.body = outer

    def op(self, name: str, kind: Type, *args: Atom, array: int = -1) -> Atom:
        if name in _FOLDS and len(known := [arg.value for arg in args if isinstance(arg, Const)]) == len(args):
            with suppress(ArithmeticError, ValueError):  # it is then raised only if a cell gets there
                return Const(_CASTS[kind](_FOLDS[name](*known)), kind)
        for arg in args:
            self.require_fit(arg)
        self.body.append(Assign(target := self.variable(kind), name, args, self.here(array=array), array))
        return target

    def copy(self, target: Var, source: Atom) -> None:
        self.body.append(Assign(target, "copy", (self.require_fit(casts.like(self, source, target)),), self.here()))

    def merge(self, bodies: Sequence[list[Statement]], atoms: Sequence[Atom]) -> Var:
        """A phi node: a new variable, which the end of each body sets to its own atom."""
        target = self.variable_like(casts.joined(atoms))
        for body, atom in zip(bodies, atoms, strict=True):
            with self.into(body):
                self.copy(target, atom)
        return target

    def require_fit(self, atom: Atom) -> Atom:
        if isinstance(atom, Const) and atom.type == "int" and not ir.fits(int(atom.value), 64):
            raise self.unsupported("A kernel's whole numbers must fit in 64 bits.")
        return atom

    def check(self, holds: Atom, error: str, message: str, value: Atom = ZERO) -> None:
        if holds != constant(True):
            self.body.append(Check(holds, self.require_fit(value), self.here(error, message)))

    def atom(self, value: Value) -> Atom:
        """A number, with its NumPy type."""
        if not isinstance(value, Var | Const):
            raise self.unsupported(f"A number is needed here, not {in_words(value)}.")
        return value

    def scalar(self, value: Value) -> Atom:
        """A number, as one of Python's own."""
        return casts.plain(self, self.atom(value))

    def whole(self, value: Value) -> Atom:
        if (atom := self.scalar(value)).type == "float":
            raise self.unsupported("A whole number is needed here, not a float. Divide with //, or use int().")
        return self.cast(atom, "int")

    def cast(self, value: Value, kind: Type) -> Atom:
        if casts.is_held_as_bits(atom := self.atom(value)) and isinstance(atom, Var) and kind != "int":
            return casts.bits_to_float(self, atom) if kind == "float" else self.compare("ne", atom, ZERO)
        if (atom := self.scalar(atom)).type == kind:
            return atom
        if isinstance(atom, Const):
            with suppress(OverflowError, ValueError):
                return Const(_CASTS[kind](atom.value), kind)
        if kind == "bool":
            return self.compare("ne", atom, ZERO)
        if atom.type == "bool":
            return self.select(atom, self.cast(ONE, kind), self.cast(ZERO, kind))
        if kind == "int":
            self.check(self.negated(self.op("isnan", "bool", atom)), "value", "NaN cannot become a whole number.")
        return self.op(f"to_{kind}", kind, atom)

    def alike(self, values: Sequence[Value], at_least: Type = "bool") -> list[Atom]:
        kind = widest(*map(self.atom, values), at_least=at_least)
        return [self.cast(value, kind) for value in values]

    def negated(self, value: Value) -> Atom:
        return self.op("not", "bool", self.cast(value, "bool"))

    def select(self, condition: Atom, then: Value, otherwise: Value) -> Atom:
        form = casts.joined(both := [self.atom(then), self.atom(otherwise)])
        a, b = (casts.like(self, atom, form) for atom in both)
        if isinstance(condition, Const):
            return a if condition.value else b
        if a.type == "bool" and b == constant(False):
            return self.op("and", "bool", condition, a)
        if a == constant(True):
            return self.op("or", "bool", condition, b)
        return casts.typed(self.op("select", a.type, condition, a, b), form.numpy)

    def compare(self, name: str, left: Value, right: Value) -> Atom:
        return self.op(name, "bool", *casts.comparable(self, self.atom(left), self.atom(right)))

    def between(self, low: int, atom: Atom, high: int) -> Atom:
        return self.op("and", "bool", self.compare("ge", atom, constant(low)), self.compare("le", atom, constant(high)))

    def maths(self, name: str, *args: Value) -> Atom:
        return self.op(name, "float", *self.alike(args, "float"))

    def arithmetic(self, name: str, left: Value, right: Value) -> Atom:
        """All but `**`, and `//` and `%` of floats, which the library has."""
        if name in ("and", "or", "xor") and (pair := self.alike([left, right]))[0].type == "bool":
            return self.op(name, "bool", *pair)
        if name in ("and", "or", "xor", "shl", "shr"):
            left, right = self.whole(left), self.whole(right)
        a, b = self.alike([left, right], "int")
        if name in ("shl", "shr"):
            self.check(self.compare("ge", b, ZERO), "value", "A shift by {} bits is negative.", b)
        if name in ("div", "floordiv", "mod") and a.type == "int":
            self.check(self.compare("ne", b, ZERO), "zero", "A whole number is divided by zero.")
        if name == "div":
            return self.maths("div", a, b)
        if name in ("add", "sub") and a in self.small and isinstance(b, Const) and abs(b.value) < _NEAR:
            return self.op("offset", "int", a, constant(b.value if name == "add" else -b.value))
        return self.op(name, a.type, a, b)
