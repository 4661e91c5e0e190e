"""Warns when large whole numbers, such as timestamps, become float32 and so lose their last digits."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from oxteam.kernels import ir
from oxteam.kernels.ir import Assign, Atom, Program

_EXACT_UP_TO = 2**24
# A difference or a remainder is usually small again, and is the cure.
_KEEPING_SIZE = {"copy", "select", "add", "offset", "mul", "neg", "abs", "min", "max"}


def warn(program: Program, numbers: Sequence[Any], arrays: Sequence[Any]) -> None:
    for source, location in _converted(program).items():
        if isinstance(source, int):
            name, values = program.arrays[source].name, arrays[source]
        else:
            name, values = "An argument", np.array([numbers[program.numbers.index(source)]])
        if not isinstance(values, np.ndarray) or values.dtype.itemsize < 4 or not values.size:
            continue
        if (largest := max(int(values.max()), -int(values.min()))) > _EXACT_UP_TO and _is_rounded(values):
            warnings.warn(
                f"{program.locations[location]}\n{name} holds whole numbers as large as {largest}, which lose digits "
                "in this kernel's 32-bit floats. Subtract a common start from them first, or pass precision=64. "
                "With precision=32 there is no warning.",
                RuntimeWarning,
                stacklevel=3,
            )


def _is_rounded(values: Any) -> bool:
    return bool(np.any(values.astype(np.float32) != values))


@lru_cache(maxsize=256)
def _converted(program: Program) -> dict[Any, int]:
    """The arrays, by number, and the arguments that become floats at their full size; and where they do."""
    sources = defaultdict[Atom, list[Assign]](list)
    for assign in (every := ir.assignments(program.body)):
        sources[assign.target].append(assign)
    found: dict[Any, int] = {}
    unseen, seen = [(assign.args[0], assign.location) for assign in every if assign.op == "to_float"], set()
    while unseen:
        atom, location = unseen.pop()
        if atom in seen or atom.type != "int":
            continue
        seen.add(atom)
        if atom in program.numbers:
            found[atom] = location
        for assign in sources[atom]:
            if assign.op == "load":
                found[assign.array] = location
            elif assign.op in _KEEPING_SIZE:
                unseen += [(arg, location) for arg in assign.args]
    return found
