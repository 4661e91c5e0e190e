"""Writes one function of LLVM's text form."""

import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

_RARELY = '!prof !{!"branch_weights", i32 1, i32 100000}'
_SUFFIXES = {"float": "f32", "double": "f64"}


@dataclass(frozen=True)
class Operand:
    name: str
    element: str
    lanes: int = 0  # 0: not a vector

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """As intrinsics are named."""
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIXES.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def literal(value: float, element: str, lanes: int = 0) -> Operand:
    if element in _SUFFIXES:
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", np.float32(value) if element == "float" else value).hex()
    else:
        text = str(int(value))
    return Operand(f"<{', '.join([f'{element} {text}'] * lanes)}>" if lanes else text, element, lanes)


def counting(element: str, lanes: int) -> Operand:
    return Operand(f"<{', '.join(f'{element} {lane}' for lane in range(lanes))}>", element, lanes)


class Builder:
    def __init__(self) -> None:
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declared: dict[str, str] = {}
        self._numbers = itertools.count()

    def text(self, head: str) -> str:
        return "\n".join([*self._declared.values(), f"define {head} {{", *self._slots, *self._lines, "}"])

    def line(self, code: str) -> None:
        self._lines.append(code)

    def new(self, element: str, lanes: int, code: str) -> Operand:
        self._lines.append(f"%v{(number := next(self._numbers))} = {code}")
        return Operand(f"%v{number}", element, lanes)

    def op(self, name: str, a: Operand, b: Operand | float) -> Operand:
        b = b if isinstance(b, Operand) else literal(b, a.element, a.lanes)
        return self.new("i1" if "cmp " in name else a.element, a.lanes, f"{name} {a}, {b.name}")

    def inverted(self, flag: Operand) -> Operand:
        return self.op("xor", flag, 1)

    def select(self, condition: Operand, a: Operand, b: Operand | float) -> Operand:
        b = b if isinstance(b, Operand) else literal(b, a.element, a.lanes)
        return self.new(a.element, a.lanes, f"select {condition}, {a}, {b}")

    def cast(self, name: str, a: Operand, element: str) -> Operand:
        return a if a.element == element else self.new(element, a.lanes, f"{name} {a} to {type_of(element, a.lanes)}")

    def call(self, name: str, element: str, lanes: int, *args: Operand) -> Operand:
        result, kinds = type_of(element, lanes), ", ".join(arg.type for arg in args)
        self._declared[name] = f"declare {result} @{name}({kinds}) nounwind willreturn memory(none)"
        return self.new(element, lanes, f"call {result} @{name}({', '.join(map(str, args))})")

    def intrinsic(self, name: str, *args: Operand) -> Operand:
        return self.call(f"llvm.{name}.{args[0].suffix}", args[0].element, args[0].lanes, *args)

    def splat(self, a: Operand, lanes: int) -> Operand:
        if a.lanes or not lanes:
            return a
        one = self.new(a.element, lanes, f"insertelement {type_of(a.element, lanes)} poison, {a}, i32 0")
        return self.new(a.element, lanes, f"shufflevector {one}, {one}, <{lanes} x i32> zeroinitializer")

    def lane(self, a: Operand, lane: int) -> Operand:
        return self.new(a.element, 0, f"extractelement {a}, i32 {lane}") if a.lanes else a

    def vector(self, scalars: list[Operand]) -> Operand:
        made = Operand("poison", scalars[0].element, len(scalars))
        for lane, scalar in enumerate(scalars):
            made = self.new(made.element, made.lanes, f"insertelement {made}, {scalar}, i32 {lane}")
        return made

    def any(self, flags: Operand) -> Operand:
        return self.call(f"llvm.vector.reduce.or.{flags.suffix}", "i1", 0, flags) if flags.lanes else flags

    def slot(self, element: str, lanes: int) -> Operand:
        """A variable, which starts at zero. It is named by its address, and typed by what it holds."""
        name, kind = f"%s{next(self._numbers)}", type_of(element, lanes)
        self._slots += [f"{name} = alloca {kind}", f"store {kind} zeroinitializer, ptr {name}"]
        return Operand(name, element, lanes)

    def place(self, base: Operand, element: str, offset: Operand | int, lanes: int = 0) -> Operand:
        """Like a slot, `offset` elements after the address `base`."""
        offset = offset if isinstance(offset, Operand) else literal(offset, "i64")
        return Operand(self.new("ptr", 0, f"getelementptr {element}, ptr {base.name}, {offset}").name, element, lanes)

    def load(self, slot: Operand, kind: str = "") -> Operand:
        return self.new(slot.element, slot.lanes, f"load {kind} {slot.type}, ptr {slot.name}{_alignment(slot)}")

    def store(self, slot: Operand, value: Operand) -> None:
        self.line(f"store {value}, ptr {slot.name}{_alignment(slot)}")

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        """Start a basic block, which the code so far falls through to."""
        self._lines += [f"br label %{label}", f"{label}:"]

    def jump(self, label: str) -> None:
        self._lines += [f"br label %{label}", f"{self.label()}:"]

    def jump_if(self, condition: Operand, label: str, rarely: bool = False) -> None:
        rest = self.label()
        self._lines += [f"br {condition}, label %{label}, label %{rest}{f', {_RARELY}' * rarely}", f"{rest}:"]

    @contextmanager
    def rarely(self, condition: Operand) -> Iterator[None]:
        rare, rest = self.label(), self.label()
        self._lines += [f"br {condition}, label %{rare}, label %{rest}, {_RARELY}", f"{rare}:"]
        yield
        self.begin(rest)

    @contextmanager
    def counted(self, start: Operand, stop: Operand, step: int) -> Iterator[Operand]:
        """A loop of at least one iteration."""
        counter, top = self.slot(start.element, 0), self.label()
        self.store(counter, start)
        self.begin(top)
        yield (now := self.load(counter))
        self.store(counter, following := self.op("add nsw", now, step))
        self.jump_if(self.op("icmp slt", following, stop), top)


def _alignment(slot: Operand) -> str:
    return "" if slot.name.startswith("%s") else ", align 1"
