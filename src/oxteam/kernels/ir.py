"""The typed intermediate representation: one operation per statement, structured control flow, all calls inlined."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

Type = Literal["bool", "int", "float"]  # each widens to the next

# Operations on ints that fault when their result does not fit. `offset` is a sum that is known to fit.
# The last few fault only where ints have 32 bits. `unsigned32` reads the low 32 bits as a number without a sign.
OVERFLOWING = frozenset({"add", "sub", "mul", "neg", "abs", "floordiv", "shl", "to_int"})
OVERFLOWING |= {"unsigned32", "add64", "sub64", "mul64", "shl64"}
# Operations on the low 32 or 64 bits of ints, such as `mul32`. Each wraps, and gives its bits as a signed number.
_WRAPPING: dict[str, Callable[[int, int, int], int]] = {
    "add": lambda a, b, bits: a + b,
    "sub": lambda a, b, bits: a - b,
    "mul": lambda a, b, bits: a * b,
    "shl": lambda a, b, bits: a << b % bits,
    "lshr": lambda a, b, bits: a % 2**bits >> b % bits,
    "udiv": lambda a, b, bits: a % 2**bits // (b % 2**bits),
}
WRAPPING: dict[str, Callable[[int, int], int]] = {
    f"{name}{bits}": lambda a, b, exact=exact, bits=bits: signed(exact(a, b, bits), bits)  # type: ignore[misc]
    for name, exact in _WRAPPING.items()
    for bits in (32, 64)
}
# Functions of floats, by their names in C.
UNARY_MATHS = (
    *("sqrt", "floor", "ceil", "trunc", "rint", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "tgamma", "lgamma"),
)
BINARY_MATHS = ("pow", "atan2", "fmod", "hypot", "copysign")
SMALL = 2**30  # with 32-bit ints every extent is below this, so that `offset` cannot overflow


@dataclass(frozen=True)
class NumpyType:
    """The type that NumPy would give a value. Only the translation looks at it.

    One that was `read` from an array works as a Python number until it meets a `cast` one. A `maybe` is cast on
    some paths only.
    """

    name: str
    origin: Literal["read", "cast", "maybe"]


@dataclass(frozen=True)
class Var:
    number: int
    type: Type
    numpy: NumpyType | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Const:
    value: bool | int | float
    type: Type
    numpy: NumpyType | None = field(default=None, compare=False)


Atom = Var | Const


@dataclass(frozen=True, eq=False)
class Assign:
    """`within(counter, start, stop)` is the counter, known to be in that range. `load` reads `array`."""

    target: Var
    op: str
    args: tuple[Atom, ...]
    location: int
    array: int = -1

    @property
    def may_fault(self) -> bool:
        return self.op == "load" or (self.op in OVERFLOWING and self.target.type == "int")


@dataclass(frozen=True, eq=False)
class Check:
    """Raises its location's error, about `value`, unless `holds`."""

    holds: Atom
    value: Atom
    location: int


@dataclass(frozen=True, eq=False)
class Debug:
    """A line of Python, with a {} for each of `args`. Only programs for the Python back end have these."""

    code: str
    args: tuple[Atom, ...]
    location: int


@dataclass(frozen=True, eq=False)
class If:
    condition: Atom
    then: list["Statement"]
    otherwise: list["Statement"]


@dataclass(frozen=True, eq=False)
class LabelledBlock:
    """`Exit(label)` jumps to its end. If it `repeats` it is a loop, which only an `Exit` ends."""

    label: int
    body: list["Statement"]
    repeats: bool = False


@dataclass(frozen=True, eq=False)
class Exit:
    label: int


Statement = Assign | Check | Debug | If | LabelledBlock | Exit


@dataclass(frozen=True)
class SourceLocation:
    """A line of the user's code. A `Check`'s has the name of its error, and a message with a {} for the value."""

    file: str
    line: int
    text: str
    error: str = ""
    message: str = ""
    array: int = -1  # the array that a load reads

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}:\n    {self.text}"


@dataclass(frozen=True)
class Array:
    name: str
    dtype: str
    shape: tuple[Var, ...]


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    cell: tuple[Var, ...]
    numbers: tuple[Var, ...]
    arrays: tuple[Array, ...]
    body: list[Statement]
    results: tuple[Atom, ...]
    cell_shape: tuple[int, ...]  # how the results of one cell are laid out
    dtype: str  # of the output
    float_bits: int
    locations: Sequence[SourceLocation]
    reduced_shape: tuple[int, ...] = ()  # of what `reduce=` gives

    @property
    def given(self) -> tuple[Var, ...]:
        """What a call supplies and all cells share: its numbers, then each array's extents."""
        return (*self.numbers, *(extent for array in self.arrays for extent in array.shape))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    @cached_property
    def loops(self) -> list[LabelledBlock]:
        return loops_in(self.body)

    @cached_property
    def uses_floats(self) -> bool:
        return any(atom.type == "float" for atom in self._used())

    @cached_property
    def needs_wide_ints(self) -> bool:
        if any(assign.op in ("lshr64", "udiv64") for assign in assignments(self.body)):
            return True
        return not all(fits(int(a.value), 32) for a in self._used() if isinstance(a, Const) and a.type == "int")

    def _used(self) -> list[Atom]:
        return [*self.results, *(atom for statement in walk(self.body) for atom in reads(statement))]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def constant(number: bool | int | float) -> Const:
    return Const(number, "bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float")


def widest(*atoms: Atom, at_least: Type = "bool") -> Type:
    return max([at_least, *(atom.type for atom in atoms)], key=get_args(Type).index)


def fits(number: int, bits: int) -> bool:
    return bool(-(2 ** (bits - 1)) <= number < 2 ** (bits - 1))


def signed(number: int, bits: int) -> int:
    """The number whose two's complement is those low bits."""
    return int((number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))


def is_uint32(result: Atom) -> bool:
    """Whether a result's low 32 bits are to be stored as a number without a sign."""
    return result.numpy == NumpyType("uint32", "cast")


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, If):
            yield from walk(statement.then)
            yield from walk(statement.otherwise)
        elif isinstance(statement, LabelledBlock):
            yield from walk(statement.body)


def reads(statement: Statement) -> tuple[Atom, ...]:
    match statement:
        case Assign(args=args) | Debug(args=args):
            return args
        case Check(holds, value):
            return holds, value
        case If(condition):
            return (condition,)
    return ()


def assignments(body: Sequence[Statement]) -> list[Assign]:
    return [statement for statement in walk(body) if isinstance(statement, Assign)]


def loops_in(body: Sequence[Statement]) -> list[LabelledBlock]:
    return [statement for statement in walk(body) if isinstance(statement, LabelledBlock) and statement.repeats]


def leaving(body: Sequence[Statement]) -> set[int]:
    """The labels outside `body` that it may exit to."""
    every = list(walk(body))
    return {s.label for s in every if isinstance(s, Exit)} - {s.label for s in every if isinstance(s, LabelledBlock)}
