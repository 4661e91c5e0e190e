"""The public interface: `@oxteam.kernel` and `Kernel.over`."""

import asyncio
import functools
import inspect
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
from numpy.typing import DTypeLike

import oxteam
from oxteam.errors import UserError, require_positive, size_in_words
from oxteam.kernels import ir
from oxteam.kernels.call import Call, StopFlag
from oxteam.kernels.distributed import lineage
from oxteam.kernels.distributed.array import DistributedArray, Lineage
from oxteam.kernels.distributed.buffer_pool import BufferPool
from oxteam.kernels.distributed.devices import registry_of
from oxteam.kernels.distributed.run import KernelProgress, RunOptions
from oxteam.kernels.gpu.engine import unsupported_reason
from oxteam.kernels.language.inputs import gather, normalised, type_key
from oxteam.kernels.language.source import source_of
from oxteam.kernels.language.translation import CompileOptions, Translation, translate
from oxteam.kernels.remote_array import RemoteArray

if TYPE_CHECKING:
    from oxteam.team.team import Team

BACKENDS = ("auto", "cpu", "webgpu", "python")
_MOST_TRANSLATIONS = 256
_MEMORY = psutil.virtual_memory().total


def kernel(function: Callable[..., Any]) -> "Kernel":
    """Make a kernel of a function that computes one cell. Its first argument is the cell's indices, as a tuple."""
    return function if isinstance(function, Kernel) else Kernel(function)


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType) or function.__code__.co_argcount < 1:
            raise UserError("A kernel is a plain function whose first argument is the cell: def name(at, ...).")
        if inspect.iscoroutinefunction(function):
            raise UserError("A kernel is not `async`. To await one, use `await name.over(...).run_async(...)`.")
        source_of(function)  # read it now, before its file can change
        functools.update_wrapper(self, function)
        self.__kernel_function__, self._signature = function, inspect.signature(function, follow_wrapped=False)
        self._translations: dict[Hashable, Translation] = {}

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """The function itself, for one cell."""
        return self.__kernel_function__(*args, **keywords)

    def over(
        self,
        shape: int | Sequence[int],
        team: "Team | None" = None,
        backend: str = "auto",
        dtype: DTypeLike | None = None,
        *,
        precision: int | None = None,
        keep: bool = False,
        image: bool = False,
        spread: bool = False,
        workers: int | None = None,
        timeout: float | None = None,
        on_progress: Callable[[KernelProgress], object] | None = None,
        on_join: Callable[[str], object] | None = None,
    ) -> "BoundKernel":
        """A function that takes the kernel's other arguments, and computes every cell of `shape`."""
        extents = _extents(shape)
        require_positive(workers=workers)
        if backend not in BACKENDS:
            raise UserError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
        if precision not in (None, 32, 64):
            raise UserError(f"precision is the bits of a float, 32 or 64, not {precision!r}.")
        if image and (len(extents) != 2 or dtype is not None or keep):
            raise UserError("An image's shape is (height, width), and it takes neither dtype nor keep.")
        if team is not None and not isinstance(team, oxteam.Team):
            raise UserError(f"team must be a Team, such as oxteam.Team.connect() gives, not {team!r}.")
        if workers and (team is None or backend == "python"):
            raise UserError('Waiting for workers needs a team, and a backend other than "python".')
        options = RunOptions(registry_of(team), backend, spread, workers or 0, timeout, on_progress, on_join)
        compile_options = CompileOptions(len(extents), _dtype_name(dtype), precision, image, backend)
        return BoundKernel(self, extents, compile_options, options, BufferPool() if keep else None)

    def _prepare(
        self, compile_options: CompileOptions, args: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[ir.Program, list[Any], list[Any]]:
        """The program for these arguments, with its numbers and its arrays."""
        try:
            bound = self._signature.bind(None, *args, **keywords)
        except TypeError as error:
            raise UserError(f"The arguments do not fit {self.__kernel_function__.__name__}: {error}.") from None
        bound.apply_defaults()
        arguments = {name: normalised(value, name, True) for name, value in list(bound.arguments.items())[1:]}
        key = compile_options, type_key(values := tuple(arguments.values()), True)
        known = self._translations.get(key)
        if known is None or (outside := known.captured_arrays()) is None:
            if len(self._translations) >= _MOST_TRANSLATIONS:
                self._translations = {}
            known = self._translations[key] = translate(self.__kernel_function__, arguments, compile_options)
            outside = known.captured_arrays() or []
        numbers, arrays = list[Any](), list[Any]()
        gather(values, True, numbers, arrays)
        if wide := [number for number in numbers if isinstance(number, int) and not ir.fits(number, 64)]:
            raise UserError(f"A kernel's whole numbers must fit in 64 bits, and {wide[0]} does not.")
        return known.program, numbers, arrays + outside


@dataclass(frozen=True)
class BoundKernel:
    _kernel: Kernel
    _shape: tuple[int, ...]
    _compile_options: CompileOptions
    _options: RunOptions
    _buffers: BufferPool | None  # None unless results are kept

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        program, numbers, arrays = self._kernel._prepare(self._compile_options, args, keywords)
        call, options = Call(program, self._shape, tuple(numbers), tuple(a.shape for a in arrays)), self._options
        if options.backend == "webgpu" and (reason := unsupported_reason(call)):
            raise UserError(f'{program.name} cannot run with backend="webgpu": a GPU {reason}. Or use backend="cpu".')
        output = DistributedArray((*self._shape, *program.cell_shape), np.dtype(program.dtype), bool(self._buffers))
        if (size := math.prod(output.shape) * output.dtype.itemsize) > _MEMORY:
            raise UserError(
                f"The output would take {size_in_words(size)}, and this machine has {size_in_words(_MEMORY)}."
            )
        remote = None
        if self._buffers:
            remote = RemoteArray(output, options.registry)  # made first, so that a failure frees the output's rows
            output.local = self._buffers.empty(output.shape, output.dtype)
        if size:
            inputs = [self._input(array, known.dtype) for array, known in zip(arrays, program.arrays, strict=True)]
            lineage.make(output, Lineage(call, inputs, options.backend), options)
        else:
            output.add(None, output.rows)
        if self._compile_options.image:
            from PIL import Image

            return Image.fromarray(output.local)
        return remote or output.local

    async def run_async(self, /, *args: Any, **keywords: Any) -> Any:
        """The same call, awaited. Cancelling it stops the work. Callbacks run on another thread."""
        cancelled = StopFlag()
        launch = replace(self, _options=replace(self._options, cancelled=cancelled))
        try:
            return await asyncio.to_thread(launch, *args, **keywords)
        finally:
            cancelled.set()

    def _input(self, array: Any, dtype: str) -> DistributedArray:
        if isinstance(array, RemoteArray) and array.dtype == dtype:
            return array._array_for(self._options.registry)
        with np.errstate(over="ignore"):
            return DistributedArray.of(np.asarray(array, dtype))


def _extents(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        extents = ()
    if not 1 <= len(extents) <= 3 or min(extents) < 0:
        raise UserError(f"The shape must be 1, 2 or 3 whole numbers, none negative, not {shape!r}.")
    return extents


def _dtype_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    with suppress(TypeError):
        if (found := np.dtype(dtype)).kind in "biu" or found.name in ("float32", "float64"):
            return str(found.name)
    raise UserError(f"dtype must be bool, a whole-number type, float32 or float64, not {dtype!r}.")
