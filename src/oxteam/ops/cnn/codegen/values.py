"""Values of the code being generated. Python's operators on them emit instructions."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

INT, INT32, BYTE, FLOAT, DOUBLE = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.FloatType(), ir.DoubleType()


def constant(kind: Any, number: float) -> Any:
    return ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)


def _arithmetic(integer: str, real: str = "", reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def operate(self: "Value", other: Any) -> "Value":
        builder, right = self.builder, self.like(other)
        if isinstance(self.raw.type, ir.PointerType):
            assert integer == "add"
            return Value(builder, builder.gep(self.raw, [right]))
        operands = (right, self.raw) if reflected else (self.raw, right)
        return Value(builder, getattr(builder, real if self.is_real else integer)(*operands))

    return operate


def _comparison(sign: str) -> Callable[["Value", Any], "Value"]:
    def compare(self: "Value", other: Any) -> "Value":
        instruction = self.builder.fcmp_ordered if self.is_real else self.builder.icmp_signed
        return Value(self.builder, instruction(sign, self.raw, self.like(other)))

    return compare


class Value:
    """A number, a vector or a pointer. A pointer moves by elements, and whole numbers divide as in C."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw

    @property
    def is_real(self) -> bool:
        return getattr(self.raw.type, "element", self.raw.type) in (FLOAT, DOUBLE)

    def like(self, other: Any) -> Any:
        """`other` as an operand beside this one."""
        if isinstance(other, Value):
            return other.raw
        return constant(INT if isinstance(self.raw.type, ir.PointerType) else self.raw.type, other)

    def to(self, element: Any) -> "Value":
        """Converted to floats or doubles."""
        kind = ir.VectorType(element, self.raw.type.count) if isinstance(self.raw.type, ir.VectorType) else element
        convert = "sitofp" if not self.is_real else "fpext" if element == DOUBLE else "fptrunc"
        return Value(self.builder, getattr(self.builder, convert)(self.raw, kind))

    def is_nan(self) -> "Value":
        return Value(self.builder, self.builder.fcmp_unordered("uno", self.raw, self.raw))

    def __bool__(self) -> bool:
        raise TypeError("A value is only known when the kernel runs. Use `Builder.when`.")

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")


class Variable:
    """A value that changes, as in a loop. LLVM keeps it in a register."""

    def __init__(self, start: Value) -> None:
        self._builder = start.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(start.raw.type)
        self.value = start

    @property
    def value(self) -> Any:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)
