"""What an expression can stand for while a kernel is translated. Only its atoms exist when the kernel runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from oxteam.kernels.ir import Atom, Const, Var, constant


@dataclass(frozen=True)
class ArrayView:
    """An array, with its first axes already indexed."""

    array: int
    chosen: tuple[Atom, ...] = ()


INPUT = (-1, "")


@dataclass(frozen=True)
class Vector:
    """A small array, whose items are atoms or its rows.

    Changing one makes a new value, which is right only if no other name sees the same memory. `sharing` tells: it has
    the depth of the call and the place at which each array that this may be was first named, or `INPUT`.
    """

    items: tuple["Value", ...]
    sharing: frozenset[tuple[int, str]] = field(default=frozenset(), repr=False)


@dataclass(frozen=True, eq=False)
class StaticObject:
    """A module, a function or another object that is known at compile time."""

    value: Any


@dataclass(frozen=True)
class Range:
    start: Atom
    stop: Atom
    step: Atom


@dataclass(frozen=True)
class Enumerated:
    items: "Value"
    start: Atom


@dataclass(frozen=True)
class MaybeUnset:
    """A name that only some paths have given a value."""

    is_set: Atom
    value: "Value"


@dataclass(frozen=True)
class Incompatible:
    """A name that different paths bind to different kinds of value. That is an error only if it is used."""


Value = Atom | tuple["Value", ...] | Vector | ArrayView | StaticObject | Range | Enumerated | MaybeUnset | Incompatible


def atoms_of(value: Value) -> Iterator[Atom]:
    match value:
        case Var() | Const():
            yield value
        case tuple():
            for part in value:
                yield from atoms_of(part)
        case Vector(items):
            yield from atoms_of(items)
        case ArrayView(_, chosen):
            yield from chosen
        case Range(start, stop, step):
            yield from (start, stop, step)
        case MaybeUnset(is_set, inner):
            yield from atoms_of((is_set, inner))


def sharing_of(value: Value | None) -> frozenset[tuple[int, str]]:
    match value:
        case Vector():
            return value.sharing
        case tuple():
            return frozenset().union(*map(sharing_of, value))
        case MaybeUnset(_, inner) | Enumerated(inner):
            return sharing_of(inner)
    return frozenset()


def named(value: Value, depth: int, place: str) -> Value:
    """With each array that is new marked as first named there."""
    if isinstance(value, tuple):
        return tuple(named(part, depth, f"{place}.{at}") for at, part in enumerate(value))
    if isinstance(value, Vector) and not value.sharing:
        return replace(value, sharing=frozenset([(depth, place)]))
    return value


def zipped(values: Sequence[Value | None], join: Callable[[list[Atom]], Atom]) -> Value:
    """A value with the structure that `values` share, and `join` of their atoms at each place. None means unset."""
    if any(value is None or isinstance(value, MaybeUnset) for value in values):
        inner = [value.value if isinstance(value, MaybeUnset) else value for value in values]
        some = next(value for value in inner if value is not None)
        blank = zipped([some], lambda atoms: Const(False, "bool"))
        flags = [value.is_set if isinstance(value, MaybeUnset) else constant(value is not None) for value in values]
        joined = zipped([blank if value is None else value for value in inner], join)
        return joined if isinstance(joined, Incompatible) else MaybeUnset(join(flags), joined)
    first, every = values[0], list[Any](values)
    if all(isinstance(value, Var | Const) for value in every):
        return join(every)
    if any(type(value) is not type(first) for value in every):
        return Incompatible()
    match first:
        case tuple() if all(len(value) == len(first) for value in every):
            parts = tuple(zipped(column, join) for column in zip(*every, strict=True))
            return Incompatible() if Incompatible() in parts else parts
        case Vector():
            items = zipped([vector.items for vector in every], join)
            return Vector(items, sharing_of(tuple(every))) if isinstance(items, tuple) else items
        case ArrayView(array, chosen) if all((view.array, len(view.chosen)) == (array, len(chosen)) for view in every):
            columns = zip(*(view.chosen for view in every), strict=True)
            return replace(first, chosen=tuple(join(list(column)) for column in columns))
        case Range():
            return Range(*(join(list(column)) for column in zip(*map(atoms_of, every), strict=True)))
        case StaticObject() if all(known.value is first.value for known in every):
            return first
    return Incompatible()


def in_words(value: Value) -> str:
    match value:
        case Var(type=kind) | Const(type=kind):
            return "an int" if kind == "int" else f"a {kind}"
        case tuple():
            return f"a tuple of {len(value)}"
        case Vector(items):
            return f"a vector of {len(items)}"
        case ArrayView():
            return "an array"
        case StaticObject(None):
            return "None"
        case StaticObject(known):
            return f"a {type(known).__name__}"
    return "a range" if isinstance(value, Range) else "an iterator"
