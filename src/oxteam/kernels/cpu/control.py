"""A kernel's statements, for a block of cells at once. Where cells diverge, each branch runs under a mask.

Code with effects runs only while some cell is active. When none is, control jumps to `escape`: the nearest place where
masked-out cells wait.
"""

from collections.abc import Sequence

from oxteam.kernels import faults, ir
from oxteam.kernels.cpu import arithmetic
from oxteam.kernels.cpu.builder import Operand
from oxteam.kernels.cpu.lanes import BlockValue, Lanes, Mask
from oxteam.kernels.cpu.memory import Load
from oxteam.kernels.cpu.uniformity import Across
from oxteam.kernels.faults import code_of
from oxteam.kernels.ir import Assign, Check, Exit, If, LabelledBlock, Statement

_MOST_UNTESTED = 8  # statements that cannot fault; this few are cheaper to run fully masked than to branch around


class ControlFlow:
    def __init__(self, lanes: Lanes, arrays: Sequence[Operand], stop: Operand, stopped: str) -> None:
        self._lanes, self._b, self._uniformity = lanes, lanes.b, lanes.uniformity
        self._arrays, self._stop, self._stopped = arrays, stop, stopped
        self._ends: dict[int, str] = {}
        self._arrived: dict[int, list[Operand]] = {}

    def body(self, body: Sequence[Statement], escape: str) -> None:
        lanes, b = self._lanes, self._b
        for statement in body:
            match statement:
                case Assign(target):
                    lanes.write(target, self._value(statement), statement in self._uniformity.masked)
                case Check(holds, value, location):
                    is_bad = [b.inverted(row) for row in lanes.read(holds).rows]
                    lanes.fault_if(is_bad, code_of(location, faults.FAILED_CHECK), lanes.read(value).rows[0])
                case If(condition) if self._uniformity.of(condition):
                    self._divergent_if(statement, escape)
                case If():
                    self._uniform_if(statement, escape)
                case LabelledBlock():
                    self._block(statement, escape)
                case Exit(label) if self._uniformity.divergence[label]:
                    arrived = self._arrived[label]
                    lanes.store(arrived, lanes.combined("or", [b.load(slot) for slot in arrived], lanes.mask))
                    lanes.mask = lanes.every(False)
                    b.jump(escape)
                case Exit(label):
                    b.jump(self._ends[label])

    def _value(self, assign: Assign) -> BlockValue:
        lanes, b = self._lanes, self._b
        if assign.op == "load":
            return Load(lanes, assign, self._arrays[assign.array]).value()
        if assign.op in ("copy", "within"):
            return lanes.read(assign.args[0])
        args, variation = [lanes.read(arg) for arg in assign.args], self._uniformity.of_result(assign)
        element, rows, overflows = lanes.elements[assign.target.type], [], []
        for row in range(lanes.layout.rows if variation.by_row else 1):
            operands = [lanes.vector(arg, row) if variation.across is Across.VARYING else arg.row(row) for arg in args]
            if assign.op == "offset" and not variation:  # lets LLVM drop the checks of a loop's own counter
                result, overflowed = b.op("add nsw", *operands), None
            else:
                result, overflowed = arithmetic.compute(b, assign.op, element, *operands)
            if overflowed and variation.across is Across.LINEAR:
                last_overflows = b.op("icmp sgt", result, 2 ** (lanes.layout.int_bits - 1) - lanes.width)
                overflowed = b.op("or", overflowed, last_overflows)
            rows.append(result)
            overflows += [overflowed] if overflowed else []
        if overflows:
            lanes.fault_if(overflows, code_of(assign.location, faults.OVERFLOW))
        return BlockValue(rows, variation.across)

    def _uniform_if(self, branch: If, escape: str) -> None:
        b, otherwise, end = self._b, self._b.label(), self._b.label()
        b.jump_if(b.inverted(self._lanes.read(branch.condition).rows[0]), otherwise)
        self.body(branch.then, escape)
        b.jump(end)
        b.begin(otherwise)
        self.body(branch.otherwise, escape)
        b.begin(end)

    def _divergent_if(self, branch: If, escape: str) -> None:
        lanes, before = self._lanes, self._lanes.mask
        holds = lanes.read(branch.condition).rows
        then, otherwise = (lanes.combined("and", before, rows) for rows in (holds, list(map(self._b.inverted, holds))))
        left = self._under(then, branch.then), self._under(otherwise, branch.otherwise)
        self._resume(branch, before, lanes.combined("or", *left), escape)

    def _under(self, mask: Mask, body: Sequence[Statement]) -> Mask:
        """Returns the cells that reach the body's end."""
        lanes, end = self._lanes, self._b.label()
        lanes.mask = mask
        is_harmless = all(isinstance(s, Exit) or (isinstance(s, Assign) and not s.may_fault) for s in body)
        if not is_harmless or len(body) > _MOST_UNTESTED:
            self._b.jump_if(self._b.inverted(lanes.any(mask)), end)
        self.body(body, end)
        self._b.begin(end)
        return lanes.mask

    def _block(self, block: LabelledBlock, escape: str) -> None:
        lanes, b, diverges = self._lanes, self._b, self._uniformity.divergence[block.label]
        top, end, before = b.label(), b.label(), lanes.mask
        self._ends[block.label] = end
        if diverges:
            self._arrived[block.label] = lanes.mask_slots()
            lanes.store(self._arrived[block.label], lanes.every(False))
        b.begin(top)
        if block.repeats and self._may_be_long(block):
            b.jump_if(b.op("icmp ne", b.load(self._stop, "volatile"), 0), self._stopped, rarely=True)
        self.body(block.body, end if diverges else escape)
        if block.repeats:
            b.jump(top)
        b.begin(end)
        if diverges:
            arrived = [b.load(slot) for slot in self._arrived[block.label]]
            self._resume(block, before, lanes.combined("or", lanes.mask, arrived), escape)

    def _resume(self, statement: Statement, before: Mask, remaining: Mask, escape: str) -> None:
        if ir.leaving([statement]):
            self._lanes.mask = remaining
            self._b.jump_if(self._b.inverted(self._lanes.any(remaining)), escape)
        else:
            self._lanes.mask = before

    def _may_be_long(self, loop: LabelledBlock) -> bool:
        """An innermost `for` over 32-bit numbers ends within seconds, so it need not test for Ctrl-C."""
        is_counted = any(assign.op == "within" for assign in ir.assignments(loop.body))
        return not is_counted or bool(ir.loops_in(loop.body)) or self._lanes.layout.int_bits > 32
