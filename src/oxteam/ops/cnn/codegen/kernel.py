"""Kernels: functions that write IR, and that are then compiled, cached and run on torch's threads.

A kernel's positional arguments are fixed when it is compiled. Its named ones are passed at each run, and their
annotations give their types. Sizes are among those, so a new shape needs no new code.
"""

import ctypes
import inspect
import struct
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import torch
from llvmlite import ir

from oxteam import jit
from oxteam.ops import threads
from oxteam.ops.cnn.codegen.builder import Builder
from oxteam.ops.cnn.codegen.values import BYTE, DOUBLE, FLOAT, INT, Value

# Each is a number or a tensor when the kernel is run, and a `Value` while it is written.
Int = Annotated[Any, INT]
Real = Annotated[Any, DOUBLE]
Floats = Annotated[Any, FLOAT.as_pointer()]
Doubles = Annotated[Any, DOUBLE.as_pointer()]
Bytes = Annotated[Any, BYTE.as_pointer()]

_ENTRY = "run"


def lanes() -> int:
    return jit.vector_bytes() // 4


class Kernel:
    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        hints = get_type_hints(write, include_extras=True)
        self._parameters = {name: hints[name] for name in inspect.getfullargspec(write).kwonlyargs}
        kinds = [kind for hint in self._parameters.values() for kind in _kinds(hint)]
        self._words = struct.Struct("q" + "".join("d" if kind == DOUBLE else "q" for kind in kinds))
        self._compiled: dict[Hashable, jit.Function] = {}

    def run(self, thread_count: int, *fixed: Hashable, **arguments: Any) -> None:
        if (function := self._compiled.get(key := (fixed, jit.processor()))) is None:
            name = self._write.__module__, self._write.__name__
            loaded = jit.load(_ENTRY, (name, fixed, _generator()), partial(self._text, fixed))
            function = self._compiled.setdefault(key, loaded)
        words = [0]  # the next job
        for parameter in self._parameters:
            for each in given if isinstance(given := arguments[parameter], tuple) else (given,):
                words.append(each.data_ptr() if isinstance(each, torch.Tensor) else each)
        task = (ctypes.c_int64 * len(words)).from_buffer_copy(self._words.pack(*words))
        threads.spread(function.address, thread_count, 1, task)

    def _text(self, fixed: tuple[Hashable, ...]) -> str:
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT, INT, INT.as_pointer()]), _ENTRY)
        f, places = Builder(function, lanes()), iter(range(1, self._words.size))
        f.thread, f.next_job = Value(f.ir, function.args[0]), function.args[2]

        def read(hint: Any) -> Any:
            if hasattr(hint, "_fields"):
                return hint(*map(read, get_type_hints(hint, include_extras=True).values()))
            word = f.ir.gep(function.args[2], [INT(next(places))])
            return Value(f.ir, f.ir.load(f.ir.bitcast(word, hint.__metadata__[0].as_pointer())))

        self._write(f, *fixed, **{name: read(hint) for name, hint in self._parameters.items()})
        f.ir.ret_void()
        return str(module)


def _kinds(hint: Any) -> Iterator[Any]:
    """Of a value, or of each field of a named tuple."""
    fields = get_type_hints(hint, include_extras=True).values() if hasattr(hint, "_fields") else [hint]
    return (field.__metadata__[0] for field in fields)


@cache
def _generator() -> str:
    return jit.digest_of(Path(__file__).parents[1].rglob("*.py"))
