"""A block's values and its mask of active cells, in LLVM."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from oxteam.kernels.cpu.builder import Builder, Operand, counting, literal
from oxteam.kernels.cpu.plan import BlockLayout
from oxteam.kernels.cpu.uniformity import Across, Uniformity, Variation
from oxteam.kernels.ir import Atom, Const, Program, Var

Mask = list[Operand]  # a vector for each row


@dataclass(frozen=True)
class BlockValue:
    """A value for each cell of a block: an operand for each row, or one for all."""

    rows: Sequence[Operand]
    across: Across

    def row(self, row: int) -> Operand:
        return self.rows[row % len(self.rows)]


class Lanes:
    def __init__(self, program: Program, layout: BlockLayout) -> None:
        self.b, self.program, self.layout = Builder(), program, layout
        self.uniformity = Uniformity(program, layout.row_axis, layout.column_axis)
        self.width = layout.columns if layout.columns > 1 else 0
        real = "double" if program.float_bits > 32 else "float"
        self.elements = {"bool": "i1", "int": f"i{layout.int_bits}", "float": real}
        self.fault_label = self.b.label()
        self.fault_code, self.fault_value = self.b.slot("i64", 0), self.b.slot("i64", 0)
        self._slots: dict[Var, list[Operand]] = {}
        self._mask = self.mask_slots()

    def mask_slots(self) -> list[Operand]:
        return [self.b.slot("i1", self.width) for _ in range(self.layout.rows)]

    def every(self, is_active: bool) -> Mask:
        return [literal(is_active, "i1", self.width)] * self.layout.rows

    @property
    def mask(self) -> Mask:
        return [self.b.load(slot) for slot in self._mask]

    @mask.setter
    def mask(self, mask: Mask) -> None:
        self.store(self._mask, mask)

    def store(self, slots: Sequence[Operand], mask: Mask) -> None:
        for slot, row in zip(slots, mask, strict=True):
            self.b.store(slot, row)

    def combined(self, op: str, mask: Mask, other: Sequence[Operand]) -> Mask:
        return [self.b.op(op, row, self.b.splat(other[at % len(other)], self.width)) for at, row in enumerate(mask)]

    def any(self, flags: Sequence[Operand]) -> Operand:
        return self.b.any(reduce(partial(self.b.op, "or"), flags))

    def read(self, atom: Atom) -> BlockValue:
        if isinstance(atom, Const):
            return BlockValue([literal(atom.value, self.elements[atom.type])], Across.UNIFORM)
        return BlockValue([self.b.load(slot) for slot in self._slots_of(atom)], self.uniformity.of(atom).across)

    def write(self, target: Var, value: BlockValue, masked: bool = False) -> None:
        variation, b = self.uniformity.of(target), self.b
        active = self._active(variation) if masked else None
        for row, slot in enumerate(self._slots_of(target)):
            new = self.vector(value, row) if variation.across is Across.VARYING else value.row(row)
            b.store(slot, b.select(active[row], new, b.load(slot)) if active else new)

    def vector(self, value: BlockValue, row: int) -> Operand:
        operand = value.row(row)
        if value.across is Across.UNIFORM and not operand.name.startswith("%") and self.width:
            return Operand(f"<{', '.join([str(operand)] * self.width)}>", operand.element, self.width)
        splat = self.b.splat(operand, self.width)
        return self.b.op("add", splat, counting(splat.element, self.width)) if value.across is Across.LINEAR else splat

    def fault_if(self, is_bad: Sequence[Operand], code: int, value: Operand | None = None) -> None:
        """Fault if `is_bad` holds for any active cell. Only a block of one cell reports `value`."""
        b = self.b
        with b.rarely(self.any(is_bad)):
            b.store(self.fault_code, literal(code, "i64"))
            if value is not None and not self.width:
                b.store(self.fault_value, b.cast("sext", value, "i64"))
            b.jump_if(self.any(self.combined("and", self.mask, is_bad)), self.fault_label)

    def _active(self, variation: Variation) -> Mask:
        """The mask, reduced to the rows and columns that a variable of that variation stores."""
        mask = self.mask if variation.by_row else [reduce(partial(self.b.op, "or"), self.mask)]
        return mask if variation.across is Across.VARYING else [self.b.any(row) for row in mask]

    def _slots_of(self, var: Var) -> list[Operand]:
        if var not in self._slots:
            variation = self.uniformity.of(var)
            lanes, rows = self.width * (variation.across is Across.VARYING), self.layout.rows if variation.by_row else 1
            self._slots[var] = [self.b.slot(self.elements[var.type], lanes) for _ in range(rows)]
        return self._slots[var]
