"""A program as a function in memory."""

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path

from oxteam import jit
from oxteam.kernels.cpu.function import NAME, llvm_text
from oxteam.kernels.cpu.plan import BlockLayout
from oxteam.kernels.ir import Program


class Compiled:
    """Call `run` with the addresses of the two arrays of words. It releases the GIL."""

    def __init__(self, function: jit.Function) -> None:
        self._function = function  # which owns the code's memory
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
        self.run: Callable[[int, int], int] = signature(function.address)


@lru_cache(maxsize=512)
def compiled(program: Program, layout: BlockLayout) -> Compiled:
    return Compiled(jit.load(NAME, (program.digest, layout, generator_digest()), partial(llvm_text, program, layout)))


@cache
def generator_digest() -> str:
    return jit.digest_of([*Path(__file__).parent.glob("*.py"), *Path(__file__).parents[1].glob("*.py")])
