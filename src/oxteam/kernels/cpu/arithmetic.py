"""Each operation in LLVM, on scalars or vectors.

Cells that are masked out compute too, on anything at all, so no operation here may trap or give an undefined value.
Nothing is fused or reordered: a float sum has the bits that Python's has.
"""

from oxteam.kernels import ir
from oxteam.kernels.cpu.builder import Builder, Operand, literal
from oxteam.kernels.cpu.vector_math import VectorMath

_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "eq": "oeq", "ne": "une"}
_INT_TESTS = {"lt": "slt", "le": "sle", "gt": "sgt", "ge": "sge", "eq": "eq", "ne": "ne"}
_INTRINSICS = {"abs": "fabs"} | {name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")}


def compute(b: Builder, op: str, element: str, *args: Operand) -> tuple[Operand, Operand | None]:
    """The result, and whether it overflowed."""
    x = args[0]
    if op == "select":
        return b.select(*args), None
    if op == "to_float":
        return b.cast("sitofp", x, element), None
    if op == "to_int":
        limit = 2.0 ** (int(element[1:]) - 1)
        fits = b.op("and", b.op("fcmp oge", x, -limit), b.op("fcmp olt", x, limit))
        return b.cast("fptosi", b.select(fits, x, 0), element), b.inverted(fits)
    if op == "unsigned32" and element == "i32":
        return x, b.op("icmp slt", x, 0)
    if op == "unsigned32":
        return b.op("and", x, 2**32 - 1), None
    if op in ir.WRAPPING and op.endswith("64") and element == "i32":
        return _of_ints(b, op[:-2], *args)
    if op in ir.WRAPPING:
        return b.cast(
            "sext", _wrapping(b, op[:-2], *(b.cast("trunc", arg, f"i{op[-2:]}") for arg in args)), element
        ), None
    return _of_ints(b, op, *args) if x.element[0] == "i" else (_of_floats(b, op, *args), None)


def _wrapping(b: Builder, op: str, x: Operand, y: Operand) -> Operand:
    if op in ("shl", "lshr"):
        y = b.op("and", y, int(x.element[1:]) - 1)
    elif op == "udiv":
        y = b.intrinsic("umax", y, literal(1, y.element, y.lanes))
    return b.op(op, x, y)


def _of_floats(b: Builder, op: str, *args: Operand) -> Operand:
    x = args[0]
    if op in _FLOAT_OPS:
        return b.op(_FLOAT_OPS[op], *args)
    if op in _FLOAT_TESTS:
        return b.op(f"fcmp {_FLOAT_TESTS[op]}", *args)
    if op in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[op], *args)
    match op:
        case "neg":
            return b.new(x.element, x.lanes, f"fneg {x}")
        case "isnan":
            return b.op("fcmp uno", x, x)
        case "isinf":
            return b.op("fcmp oeq", b.intrinsic("fabs", x), float("inf"))
        case "narrow":
            return b.cast("fpext", b.cast("fptrunc", x, "float"), x.element)
        case "hypot" if x.element == "float":  # Windows has no hypotf
            return b.cast("fptrunc", _from_library(b, op, *(b.cast("fpext", arg, "double") for arg in args)), "float")
        case "exp":
            return VectorMath(b, x).exp()
        case "log":
            return VectorMath(b, x).log()
        case "sin" | "cos":
            return VectorMath(b, x).sine(op == "cos", lambda: _from_library(b, op, x))
    return _from_library(b, op, *args)


def _from_library(b: Builder, op: str, *args: Operand) -> Operand:
    assert op in (*ir.UNARY_MATHS, *ir.BINARY_MATHS), op
    x = args[0]
    name = op + "f" * (x.element == "float")
    lanes = [b.call(name, x.element, 0, *(b.lane(arg, lane) for arg in args)) for lane in range(x.lanes or 1)]
    return b.vector(lanes) if x.lanes else lanes[0]


def _of_ints(b: Builder, op: str, x: Operand, y: Operand | None = None) -> tuple[Operand, Operand | None]:
    bits, zero = int(x.element[1:]), literal(0, x.element, x.lanes)
    if op == "not":
        return b.inverted(x), None
    if y is None:
        negative, is_least = b.op("sub", zero, x), b.op("icmp eq", x, -(2 ** (bits - 1)))
        return negative if op == "neg" else b.intrinsic("smax", x, negative), is_least
    if op in _INT_TESTS:
        return b.op(f"icmp {_INT_TESTS[op]}", x, y), None
    match op:
        case "and" | "or" | "xor":
            return b.op(op, x, y), None
        case "offset":
            return b.op("add", x, y), None
        case "min" | "max":
            return b.intrinsic(f"s{op}", x, y), None
        case "add" | "sub" | "mul":
            pair = f"{{{x.type}, {Operand('', 'i1', x.lanes).type}}}"
            both = b.call(f"llvm.s{op}.with.overflow.{x.suffix}", pair, 0, x, y)
            return b.new(x.element, x.lanes, f"extractvalue {both}, 0"), b.new("i1", x.lanes, f"extractvalue {both}, 1")
        case "shl" | "shr":
            by = b.intrinsic("umin", y, literal(bits - 1, x.element, x.lanes))
            if op == "shr":
                return b.op("ashr", x, by), None
            lost = b.op("icmp ne", b.op("ashr", shifted := b.op("shl", x, by), by), x)
            return shifted, b.op("or", lost, b.op("and", b.op("icmp ne", by, y), b.op("icmp ne", x, 0)))
    overflows = b.op("and", b.op("icmp eq", x, -(2 ** (bits - 1))), b.op("icmp eq", y, -1))
    is_constant = not y.name.startswith("%")
    y = b.select(b.op("or", overflows, b.op("icmp eq", y, 0)), literal(1, x.element, x.lanes), y)
    if x.lanes and bits == 32 and not is_constant:  # no processor divides vectors of ints, and this is exact
        quotient = b.cast("fptosi", b.op("fdiv", b.cast("sitofp", x, "double"), b.cast("sitofp", y, "double")), "i32")
    else:
        quotient = b.op("sdiv", x, y)
    rest = b.op("sub", x, b.op("mul", quotient, y))
    rounds_down = b.op("and", b.op("icmp ne", rest, 0), b.op("icmp slt", b.op("xor", rest, y), 0))
    if op == "mod":
        return b.op("add", rest, b.select(rounds_down, y, 0)), None
    return b.op("add", quotient, b.cast("sext", rounds_down, x.element)), overflows
