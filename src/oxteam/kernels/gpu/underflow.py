"""GPUs flush subnormal floats, those below 1.2e-38, to zero. This finds the cases in which that changes a result.

Mostly it does not: the tail of a Gaussian adds nothing to a sum. But `m * r**-3.0` can lose everything. So the shader
watches each float that may underflow and later be magnified, and reports if one did. The dispatch is then run again
with about 1e-38 in place of each such float. The true value lies between the two, so if both runs agree, it stands.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.kernels import ir
from oxteam.kernels.ir import Assign, Atom, Const, Program, Var
from oxteam.kernels.liveness import dependencies

SMALLEST_NORMAL = 2.0**-126
_NEGLIGIBLE = 1e-32  # as a difference in a result; a sum of many flushed terms stays below it

# The operations that can underflow, and when their true result is not zero. Lower exponentials are zero on a CPU too.
_IS_NONZERO = {
    "add": "{0} != -{1}",
    "sub": "{0} != {1}",
    "mul": "{0} != 0.0 && {1} != 0.0",
    **dict.fromkeys(("div", "pow", "atan2"), "{0} != 0.0"),
    "exp": "{0} > -104.0",
    "exp2": "{0} > -150.0",
    "load": "magnitude({0}) != 0u",  # of its own result
}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_NEVER_MAGNIFYING = {"add", "sub", "neg", "abs", "copy", "narrow", "select", "hypot", "isnan", "isinf", "to_int"}
_NEVER_MAGNIFYING |= {"exp", "exp2", "expm1", "log1p", "sin", "cos", "tanh", "atan", "erf", "erfc", "rint", "trunc"}


def watched_variables(program: Program) -> set[Var]:
    """The floats in which an error of 1e-38 may grow."""
    magnified = [arg for assign in ir.assignments(program.body) if _magnifies(assign) for arg in assign.args]
    floats = dependencies(program.body, [arg for arg in magnified if arg.type == "float"])
    return {var for var in floats if var.type == "float"}


def watch(op: str, target: str, args: Sequence[str]) -> str:
    """WGSL to follow the assignment of `target`."""
    if op not in _IS_NONZERO:
        return ""
    is_nonzero = _IS_NONZERO[op].format(*args)
    return f"if (abs({target}) < SMALLEST_NORMAL && {is_nonzero}) {{ {target} = underflow({target}, {args[0]}); }}"


def functions(is_rerun: str) -> str:
    """The stand-in varies with the operand, or two of them would cancel in a difference."""
    return f"""
const SMALLEST_NORMAL = {SMALLEST_NORMAL!r}f;
var<private> has_underflowed: bool;
fn underflow(x: f32, operand: f32) -> f32 {{
  has_underflowed = true;
  let bits = (bitcast<u32>(x) & 0x80000000u) | 0x800000u | ((bitcast<u32>(operand) * 2654435761u) >> 9u);
  return select(x, bitcast<f32>(bits), {is_rerun});
}}
fn report_underflow() {{ if (has_underflowed) {{ atomicStore(&out.underflowed, 1u); }} }}
"""


def agree(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    differs = first != second  # few do, and this is much faster than the test below
    with np.errstate(all="ignore"):
        return np.allclose(first[differs], second[differs], rtol=1e-6, atol=_NEGLIGIBLE, equal_nan=True)


def _magnifies(assign: Assign) -> bool:
    sizes = [_size(arg) for arg in assign.args]
    if assign.op == "mul":
        return not any(size is not None and size <= 1 for size in sizes)
    if assign.op == "div":
        return sizes[1] is None or sizes[1] < 1
    if assign.op in _COMPARISONS:
        return not any(size is not None and size > _NEGLIGIBLE for size in sizes)
    return assign.op not in _NEVER_MAGNIFYING


def _size(atom: Atom) -> float | None:
    return abs(atom.value) if isinstance(atom, Const) else None
