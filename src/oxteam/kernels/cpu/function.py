"""The function that each thread runs: it takes boxes of cells from a shared list, and goes through each by blocks.

It is given two arrays of 64-bit words. The first, which the threads share, has the words of `Header`, the arrays'
addresses, and the values of `Program.given`. In the second it describes a fault: its code, its value, and the first
cell of its block. It returns 1 if it has done so.
"""

from contextlib import ExitStack
from enum import IntEnum

from oxteam.kernels.cpu.builder import Operand, literal
from oxteam.kernels.cpu.control import ControlFlow
from oxteam.kernels.cpu.lanes import BlockValue, Lanes
from oxteam.kernels.cpu.memory import element_of, store_results
from oxteam.kernels.cpu.plan import BlockLayout
from oxteam.kernels.cpu.uniformity import Across
from oxteam.kernels.ir import Program

NAME = "run"


class Header(IntEnum):
    NEXT_BOX = 0
    BOX_COUNT = 1
    BOXES = 2  # the address of each box's start and stop on each axis
    STOP = 3  # the address of a flag
    OUT = 4  # the address that row 0 would have
    STRIDES = 5  # of the output, in elements; three words
    END = 8


def llvm_text(program: Program, layout: BlockLayout) -> str:
    lanes = Lanes(program, layout)
    b, axes, whole = lanes.b, range(len(program.cell)), lanes.elements["int"]
    shared, report = Operand("%shared", "ptr"), Operand("%report", "ptr")

    def word(at: int, element: str = "i64") -> Operand:
        return b.load(Operand(b.place(shared, "i64", at).name, element))

    for at, var in enumerate(program.given, Header.END + len(program.arrays)):
        given = word(at, "double" if var.type == "float" else "i64")
        given = b.cast("fptrunc" if var.type == "float" else "trunc", given, lanes.elements[var.type])
        lanes.write(var, BlockValue([given], Across.UNIFORM))
    arrays = [word(Header.END + at, "ptr") for at in range(len(program.arrays))]
    boxes, out, stop = word(Header.BOXES, "ptr"), word(Header.OUT, "ptr"), b.place(word(Header.STOP, "ptr"), "i64", 0)
    strides = [word(Header.STRIDES + axis) for axis in axes]

    next_box, finished = b.label(), b.label()
    b.begin(next_box)
    box = b.new("i64", 0, f"atomicrmw add {shared}, i64 1 monotonic")
    b.jump_if(b.op("icmp sge", box, word(Header.BOX_COUNT)), finished)
    b.jump_if(b.op("icmp ne", b.load(stop, "volatile"), 0), finished)
    bounds = b.place(boxes, "i64", b.op("mul", box, 2 * len(axes)))
    with ExitStack() as loops:
        places: dict[int, list[Operand]] = {}
        for axis in layout.order:
            start, end = (b.cast("trunc", b.load(b.place(bounds, "i64", 2 * axis + at)), whole) for at in (0, 1))
            first = loops.enter_context(b.counted(start, end, layout.extent(axis)))
            # A block that would cross the edge is moved back, and so computes some cells twice.
            if axis == layout.column_axis:
                places[axis] = [b.intrinsic("smin", first, b.op("sub", end, layout.columns))]
            else:
                last, rows = b.op("sub", end, 1), range(layout.extent(axis))
                places[axis] = [b.intrinsic("smin", b.op("add", first, row), last) for row in rows]
            across = Across.LINEAR if axis == layout.column_axis else Across.UNIFORM
            lanes.write(program.cell[axis], BlockValue(places[axis], across))
        lanes.mask = lanes.every(True)
        ControlFlow(lanes, arrays, stop, finished).body(program.body, finished)
        for row in range(layout.rows):
            offset = literal(0, "i64")
            for axis in axes:
                place = b.cast("zext", places[axis][row % len(places[axis])], "i64")
                offset = b.op("add", offset, b.op("mul", place, strides[axis]))
            stride = None if layout.column_axis in (None, axes[-1]) else strides[layout.column_axis or 0]
            store_results(lanes, row, b.place(out, element_of(program.dtype), offset), stride)
    b.jump(next_box)

    b.begin(lanes.fault_label)
    cell = [b.cast("zext", lanes.read(var).rows[0], "i64") for var in program.cell]
    for at, value in enumerate([b.load(lanes.fault_code), b.load(lanes.fault_value), *cell]):
        b.store(b.place(report, "i64", at), value)
    b.line("ret i32 1")
    b.line(f"{finished}:")
    b.line("ret i32 0")
    return b.text(f'i32 @{NAME}({shared}, {report}) nounwind "min-legal-vector-width"="512"')
