"""Control flow, memory and vector instructions for the code being generated.

A Python loop over `Builder.range` runs once, and emits a loop. One over Python's own `range` is unrolled.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from torch.utils import _pytree as pytree

from oxteam.ops.cnn.codegen.values import BYTE, FLOAT, INT, INT32, Value, Variable, constant

_SUFFIXES = {"float": "f32", "double": "f64", "i8": "i8"}


class Builder:
    def __init__(self, function: Any, lanes: int) -> None:
        self.ir = ir.IRBuilder(function.append_basic_block())
        self.lanes = lanes  # floats in a vector
        # These two are set in a kernel's outermost function.
        self.thread: Any = None
        self.next_job: Any = None

    def integer(self, number: Any) -> Any:
        return number if isinstance(number, Value) else self._wrap(INT(number))

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
        index = Variable(self.integer(start))
        for _ in self._repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def jobs(self, count: Any) -> Iterator[Any]:
        """Each of `range(count)` goes to whichever thread is free. Results must not depend on which that is."""
        job = Variable(self.integer(0))

        def claim() -> Any:
            job.value = self._wrap(self.ir.atomic_rmw("add", self.next_job, INT(1), "monotonic"))
            return job.value < count

        for _ in self._repeat(claim):
            yield job.value

    def vectors(self, count: Any) -> Iterator[tuple[Any, Any]]:
        """The offset of each vector in `count` elements, and its mask: None, but for a last one that is not full."""
        whole = count - (count & (self.lanes - 1))
        for offset in self.range(0, whole, self.lanes):
            yield offset, None
        with self.when(whole < count):
            yield whole, self.mask(count - whole)

    def when(self, condition: Any) -> Any:
        return self.ir.if_then(condition.raw)

    def either(self, condition: Any) -> Any:
        """Gives two context managers, for the two branches."""
        return self.ir.if_else(condition.raw)

    def call(self, write: Callable[..., None], *arguments: Any) -> None:
        """Emit `write(builder, *arguments)` as a function apart, whose loops then have all the registers."""
        leaves, structure = pytree.tree_flatten(arguments)
        passed = [leaf.raw for leaf in leaves if isinstance(leaf, Value)]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in passed])
        function = ir.Function(self.ir.module, kind, self.ir.module.get_unique_name(write.__name__))
        function.linkage = "internal"
        function.attributes.add("noinline")
        inner, received = Builder(function, self.lanes), iter(function.args)
        leaves = [inner._wrap(next(received)) if isinstance(leaf, Value) else leaf for leaf in leaves]
        write(inner, *structure.unflatten(leaves))
        inner.ir.ret_void()
        self.ir.call(function, passed)

    def select(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        typed = next((each for each in (chosen, otherwise) if isinstance(each, Value)), self.integer(0))
        return self._wrap(self.ir.select(condition.raw, typed.like(chosen), typed.like(otherwise)))

    def min(self, value: Any, bound: Any) -> Any:
        return self.select(value > bound, bound, value)

    def max(self, value: Any, bound: Any) -> Any:
        return self.select(value < bound, bound, value)

    def mask(self, count: Any) -> Any:
        """The first `count` lanes."""
        lanes = self._wrap(ir.Constant(ir.VectorType(INT32, self.lanes), list(range(self.lanes))))
        return lanes < self.splat(self._wrap(self.ir.trunc(count.raw, INT32)))

    def full(self, number: float, element: Any = FLOAT) -> Any:
        return self._wrap(constant(ir.VectorType(element, self.lanes), number))

    def splat(self, value: Any) -> Any:
        first = self.ir.insert_element(self.full(0, value.raw.type).raw, value.raw, INT32(0))
        return self._wrap(self.ir.shuffle_vector(first, first, self.full(0, INT32).raw))

    def as_byte(self, value: Any) -> Any:
        return self._wrap(self.ir.trunc(value.raw, BYTE))

    def scalar(self, pointer: Any) -> Any:
        return self._wrap(self.ir.load(pointer.raw))

    def load(self, pointer: Any, mask: Any = None) -> Any:
        """Lanes that are masked off are not read, and give zero."""
        zeros = self.full(0, pointer.raw.type.pointee).raw
        address = self.ir.bitcast(pointer.raw, zeros.type.as_pointer())
        if mask is None:
            return self._wrap(self.ir.load(address, align=1))
        name = f"llvm.masked.load.{self._suffix(zeros)}.p0"
        return self._intrinsic(name, zeros.type, address, INT32(1), mask.raw, zeros)

    def store(self, pointer: Any, value: Any, mask: Any = None) -> None:
        address = self.ir.bitcast(pointer.raw, value.raw.type.as_pointer())
        if mask is None:
            self.ir.store(value.raw, address, align=1)
        else:
            name = f"llvm.masked.store.{self._suffix(value.raw)}.p0"
            self._intrinsic(name, ir.VoidType(), value.raw, address, INT32(1), mask.raw)

    def gather(self, pointer: Any, stride: Any, last: Any) -> Any:
        """A vector of elements that are `stride` apart. Lanes after `last` repeat that one."""
        vector = self.full(0).raw
        for lane in range(self.lanes):
            element = self.scalar(pointer + self.min(last, lane) * stride)
            vector = self.ir.insert_element(vector, element.raw, INT32(lane))
        return self._wrap(vector)

    def transpose(self, vectors: list[Any]) -> list[Any]:
        """Of a square. Interleaving the first half's rows with the second's, once for each bit of the size, does it."""
        half, rows = self.lanes // 2, [vector.raw for vector in vectors]
        order = [lane + side for lane in range(half) for side in (0, self.lanes)]
        masks = [ir.Constant(ir.VectorType(INT32, self.lanes), [at + shift for at in order]) for shift in (0, half)]
        for _ in range(half.bit_length()):
            rows = [self.ir.shuffle_vector(rows[at], rows[at + half], mask) for at in range(half) for mask in masks]
        return [self._wrap(row) for row in rows]

    def prefetch(self, pointer: Any) -> None:
        address = self.ir.bitcast(pointer.raw, BYTE.as_pointer())
        self._intrinsic("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))  # read, L2, data

    def fma(self, left: Any, right: Any, term: Any) -> Any:
        """`left * right + term`, rounded once."""
        return self._elementwise("fma", left.raw, left.like(right), left.like(term))

    def sqrt(self, value: Any) -> Any:
        return self._elementwise("sqrt", value.raw)

    def exp(self, value: Any) -> Any:
        """Of floats, to within two roundings. It levels off beyond ±87."""
        value = self.max(self.min(value, 87.0), -87.0)
        power = self._elementwise("rint", (value * math.log2(math.e)).raw)
        rest = self.fma(power, 0.693359375 - math.log(2), self.fma(power, -0.693359375, value))  # the first is exact
        series = self.full(1 / math.factorial(7))
        for degree in reversed(range(7)):
            series = self.fma(series, rest, 1 / math.factorial(degree))
        bits = self.ir.bitcast((power + (2.0**23 + 127)).raw, self.full(0, INT32).raw.type)  # the exponent is lowest
        return series * self._wrap(self.ir.bitcast(self.ir.shl(bits, self.full(23, INT32).raw), value.raw.type))

    def _repeat(self, condition: Callable[[], Any]) -> Iterator[None]:
        head, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(head)
        self.ir.position_at_end(head)
        self.ir.cbranch(condition().raw, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(head)
        self.ir.position_at_end(after)

    def _elementwise(self, name: str, *operands: Any) -> Any:
        return self._intrinsic(f"llvm.{name}.{self._suffix(operands[0])}", operands[0].type, *operands)

    def _intrinsic(self, name: str, returns: Any, *operands: Any) -> Any:
        module, kind = self.ir.module, ir.FunctionType(returns, [operand.type for operand in operands])
        return self._wrap(self.ir.call(module.globals.get(name) or ir.Function(module, kind, name), operands))

    def _suffix(self, vector: Any) -> str:
        return f"v{self.lanes}{_SUFFIXES[str(vector.type.element)]}"

    def _wrap(self, raw: Any) -> Any:
        return Value(self.ir, raw)
